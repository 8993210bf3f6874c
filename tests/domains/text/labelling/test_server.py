import json
import socket
from pathlib import Path

import pytest

from playout import InputError
from playout.domains.text.labelling.answers import Question
from playout.domains.text.labelling.server import LARGEST_REQUEST, is_ours
from tests.labelling import fetch, post, questions, rows, serving, stocked


@pytest.fixture
def server():
    with stocked(questions(3)) as store, serving(store) as server:
        yield server


def test_only_requests_with_the_token_and_our_own_host_and_origin_are_served(server):
    root, ticket = f"http://127.0.0.1:{server.port}", post(server.url, "visit")["question"]["ticket"]
    assert server.url == f"{root}/{server.token}/"
    answer = {"json": {"name": "Ana", "ticket": ticket, "verdict": "same"}}
    for url, headers in [
        (f"{root}/", {}),
        (f"{root}/{'0' * 32}/", {}),
        (f"{root}/{server.token[:-1]}/", {}),
        (f"{root}/%C3%A9/", {}),
        (server.url, {"Host": f"elsewhere.example:{server.port}"}),
        (server.url, {"Origin": "http://elsewhere.example"}),
        (server.url, {"Origin": "http://127.0.0.1:1"}),
        (server.url, {"Origin": "null"}),
    ]:
        for reply in (fetch(url, headers=headers), fetch(url + "answer", "POST", headers=headers, **answer)):
            assert (reply.status, server.token.encode() in reply.data) == (403, False)
    assert rows() == []
    assert fetch(server.url + "answer", "POST", headers={"Origin": root}, **answer).status == 200
    assert "default-src 'none'" in fetch(server.url).headers["Content-Security-Policy"]


@pytest.mark.parametrize(
    ("header", "on_loopback", "in_public"),
    [
        ("localhost:9000", True, True),
        ("[::1]:80", True, True),
        ("given.example", True, True),
        ("192.0.2.7:80", False, True),
        ("localhost.example", False, False),
        ("127.0.0.1.example:80", False, False),
        ("a@localhost", False, False),
        ("", False, False),
    ],
)
def test_the_names_that_a_server_goes_by(header, on_loopback, in_public):
    assert [is_ours(header, "given.example", public) for public in (False, True)] == [on_loopback, in_public]


def test_bad_requests_are_refused_and_change_nothing(server):
    good = {"name": "Ana", "ticket": post(server.url, "visit")["question"]["ticket"], "verdict": "best"}
    for change in [{"place": 9}, {"place": "0"}, {"verdict": "x"}, {"other": 1}] + [
        {"place": 0, "name": name} for name in (" ", "a" * 61, "a\x1b[0m", "\ud800")
    ]:
        body = json.dumps(good | change)
        assert fetch(server.url + "answer", "POST", body=body).status == 400, change
    assert fetch(server.url + "answer", "POST", body="[" * 100_000).status == 400
    too_long = {"Content-Length": str(LARGEST_REQUEST + 1)}
    assert fetch(server.url + "answer", "POST", headers=too_long).status == 413  # before any of it is sent
    assert fetch(server.url + "answer", "POST", body=iter([b" " * (LARGEST_REQUEST + 1)])).status == 413
    assert rows() == []


def test_a_name_is_one_labeller_however_it_is_spaced_or_composed(server):
    assert post(server.url, "visit", " Zoe\u0308  K") == post(server.url, "visit", "Zoë K")


def test_a_second_tab_is_told_that_its_answer_came_too_late(server):
    ticket = post(server.url, "visit")["question"]["ticket"]
    first, again, other = (
        post(server.url, "answer", ticket=ticket, verdict=x) for x in ("same", "same", "bad")
    )
    assert first == again == other | {"note": ""}
    assert "was not counted" in other["note"]
    assert (first["labels"], first["undo"]) == (1, ticket)


def test_a_blind_comparison_gives_nothing_away_until_it_is_over():
    asked = [Question(f"prompt {n}", ("one", "two")) for n in range(8)]
    with stocked(asked, goal=8) as store, serving(store, rivals=("tuned", "initial")) as server:
        state = post(server.url, "visit")
        while question := state["question"]:
            assert question.keys() == {"ticket", "prompt", "responses", "draft"}
            assert "tuned" not in str([state, summary := post(server.url, "summary")])
            assert summary["comparison"] is None
            place = question["responses"].index("one")
            state = post(server.url, "answer", ticket=question["ticket"], verdict="best", place=place)
        found = post(server.url, "summary")["comparison"]
    assert (state["done"], found["rivals"], found["value"], found["lean"]) == (
        True,
        ["tuned", "initial"],
        1,
        1,
    )


def test_the_address_outlives_the_server_unless_its_port_is_taken_or_its_token_was_exposed():
    with stocked() as store:
        with serving(store) as first:
            assert Path(".link").stat().st_mode & 0o777 == 0o600
        with serving(store) as again:
            assert again.url == first.url
        with socket.create_server(("127.0.0.1", first.port)):
            with pytest.raises(InputError, match=f"port {first.port}: address already in use$"):
                serving(store, port=first.port)
            with serving(store) as moved:
                assert (moved.token, moved.port == first.port) == (first.token, False)
        Path(".link").chmod(0o644)
        with serving(store, "localhost") as renewed:
            assert renewed.token != first.token
            assert renewed.url.startswith("http://localhost:")
