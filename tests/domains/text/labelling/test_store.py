import os
import signal
import sqlite3
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from playout import InputError
from playout.domains.text.labelling import store as module
from playout.domains.text.labelling.answers import Question
from playout.domains.text.labelling.store import GAP, read_answers
from tests.labelling import OUT, choose, questions, rows, stocked
from tests.toys import ROOT


def test_every_response_is_shown_in_every_place_and_the_choice_is_stored_by_its_own_index():
    with stocked(questions(100)) as store:
        places = Counter(choose(store, "Ana", " bad").question.responses.index(" bad") for _ in range(100))
    assert places.keys() == {0, 1, 2, 3}
    assert {(row["best"], row["sample1"]) for row in rows()} == {(1, " bad")}
    assert Counter(row["shown"].index(1) for row in rows()) == places


def test_a_ticket_is_held_until_it_is_answered_and_takes_one_answer():
    with stocked(questions(3)) as store:
        ticket = store.ticket("Ana")
        assert store.ticket("Ana") == ticket
        assert store.ticket("Bo").question.prompt == "prompt 1"
        assert not store.answer(ticket.id, "Bo", "same")
        assert [store.answer(ticket.id, "Ana", verdict) for verdict in ("bad", "bad", "same")] == [1, 1, 0]
        assert store.ticket("Ana").question.prompt == "prompt 2"
    assert [(row["verdict"], row["best"], row["labeller"]) for row in rows()] == [("bad", None, "Ana")]


def test_undo_goes_back_through_the_answers_and_returns_an_edit_as_a_draft():
    with stocked(questions(4)) as store:
        first = store.ticket("Ana")
        store.answer(first.id, "Ana", "edited", 2, "better")
        store.answer((second := store.ticket("Ana")).id, "Ana", "skip")
        store.ticket("Ana")
        store.undo(second.id, "Bo")
        assert store.latest("Ana") == (second.id, 1)
        for _ in range(2):  # as with a double click
            store.undo(second.id, "Ana")
        assert (store.ticket("Ana"), store.latest("Ana"), len(rows())) == (second, (first.id, 1), 1)
        store.undo(first.id, "Ana")
        assert (store.ticket("Ana").draft, rows()) == ((2, " better"), [])
        assert [choose(store, "Ana").question.prompt[-1] for _ in range(4)] == [*"0123"]
    assert all("completion" not in row for row in rows())
    assert [path.name for path in sorted(Path().iterdir())] == ["labels.jsonl", "labels.sqlite"]


@pytest.mark.parametrize(
    ("prompt", "typed", "stored", "best"),
    [
        ("It was", "fine", " fine", 2),
        ("It was", ", well", ", well", 2),
        ("It was", " bad", " bad", 1),
        ([{"role": "user", "content": "Well?"}], " Fine\n", " Fine\n", 2),
    ],
)
def test_a_demonstration_is_the_best_response(prompt, typed, stored, best):
    with stocked([Question(prompt, (" good", " bad"))]) as store:
        store.answer(store.ticket("Ana").id, "Ana", "edited", 0, typed)
    [row] = rows()
    assert (row["prompt"], row["best"]) == (prompt, best)
    assert row["completion"] == row[f"sample{best}"] == stored


@pytest.mark.parametrize(
    "given",
    [
        ("best",),
        ("best", 4),
        ("best", -1),
        ("same", 0),
        ("edited", 0),
        ("edited", 0, " \n"),
        ("best", 0, "x"),
    ],
)
def test_an_answer_that_makes_no_sense_changes_nothing(given):
    with stocked(questions(1)) as store:
        ticket = store.ticket("Ana")
        with pytest.raises(InputError):
            store.answer(ticket.id, "Ana", *given)
        assert (store.ticket("Ana"), rows()) == (ticket, [])


def test_a_repeat_goes_to_someone_else_at_once_or_to_the_same_labeller_later():
    with stocked(questions(40), repeat=0.25) as store:
        alone = [int(choose(store, "Ana").question.prompt[7:]) for _ in range(GAP + 5)]
        assert alone == [*range(GAP + 4), 3]
        assert [choose(store, "Bo").question.prompt[7:] for _ in range(3)] == ["7", "11", str(GAP + 4)]


def test_a_skip_is_no_label_and_is_not_asked_again():
    with stocked(questions(2), repeat=1) as store:
        store.answer(store.ticket("Ana").id, "Ana", "skip")
        assert store.counts()[:3] == (0, 1, 2)
        assert store.ticket("Bo").question.prompt == "prompt 1"
    assert rows() == []


def test_a_question_that_is_left_goes_to_someone_else_and_a_late_answer_still_counts(monkeypatch):
    with stocked(questions(5), goal=1) as store:
        left = store.ticket("Ana")
        assert store.ticket("Bo") is None
        monkeypatch.setattr(module, "PATIENCE", -1)
        assert choose(store, "Bo").question.prompt == left.question.prompt
        assert store.ticket("Ana") is None
        assert store.answer(left.id, "Ana", "same")
    assert len(rows()) == 2


def test_many_labellers_with_two_tabs_each_give_exactly_the_labels_wanted():
    def label(name):
        while ticket := store.ticket(name):
            store.answer(ticket.id, name, "best", 0)

    with stocked(questions(120), goal=100, repeat=0.1) as store, ThreadPoolExecutor(10) as pool:
        list(pool.map(label, "ABCDE" * 2))
    asked = Counter(row["number"] for row in rows())
    assert asked.total() == 100
    assert all(times == 1 or (times, number % 10) == (2, 9) for number, times in asked.items())
    assert OUT.read_text() == "".join(answer.line() for answer in read_answers(OUT))


_KILLED = """
import os, pathlib
from playout.domains.text.labelling.store import Question, Store
store = Store(pathlib.Path("labels.jsonl"), {}, goal=9)
store.add([Question("prompt", ("a", "b"))] * 3)
store.answer(store.ticket("Ana").id, "Ana", "same")
print((ticket := store.ticket("Ana")).id, flush=True)
store._append = lambda turn: os.kill(os.getpid(), 9)
store.answer(ticket.id, "Ana", "bad")
"""


def test_a_kill_between_the_database_and_the_file_loses_nothing_and_the_retry_counts_once():
    paths = {"PYTHONPATH": str(ROOT / "src")}
    ending = subprocess.run(
        [sys.executable, "-c", _KILLED], capture_output=True, text=True, env=os.environ | paths
    )
    assert (ending.returncode, len(rows())) == (-signal.SIGKILL, 1)
    with stocked() as store:
        assert store.answer(ending.stdout.strip(), "Ana", "bad")
    assert [row["verdict"] for row in rows()] == ["same", "bad"]


def test_the_file_catches_up_after_a_full_disk():
    with stocked(questions(2)) as store:
        choose(store, "Ana")
        ticket = store.ticket("Ana")
        OUT.unlink()
        OUT.mkdir()
        with pytest.raises(IsADirectoryError):
            store.answer(ticket.id, "Ana", "same")
        OUT.rmdir()
        OUT.touch()
        assert store.answer(ticket.id, "Ana", "same")
    assert [row["verdict"] for row in rows()] == ["best", "same"]


def test_a_file_that_was_edited_is_set_aside():
    with stocked(questions(1)) as store:
        choose(store, "Ana")
    OUT.write_text(edited := OUT.read_text().replace("good", "fine"))
    with stocked():
        assert rows()[0]["sample0"] == " good"
    assert Path("labels.edited-1.jsonl").read_text() == edited


def sql(statement):
    with closing(sqlite3.connect("labels.sqlite")) as db:
        db.execute(statement)


@pytest.mark.parametrize(
    ("change", "subject", "message"),
    [
        (lambda: None, {"model": "b"}, "begun with model a, and this command has b"),
        (lambda: None, {"model": "a", "against": "b"}, "begun with against none, and this command has b"),
        (lambda: sql("PRAGMA user_version = 2"), {"model": "a"}, "labels format 2.*Upgrade"),
        (lambda: sql("PRAGMA application_id = 7"), {"model": "a"}, "another program's database"),
        (lambda: Path("labels.sqlite").write_text("text" * 99), {"model": "a"}, "is damaged"),
        (lambda: Path("labels.sqlite").unlink(), {"model": "a"}, "its database labels.sqlite does not"),
    ],
)
def test_labels_that_are_not_this_commands_are_left_alone(change, subject, message):
    with stocked(questions(1), subject={"model": "a"}) as store:
        choose(store, "Ana")
    change()
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(InputError, match=message), stocked(subject=subject):
        pass
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_second_writer_is_turned_away():
    for _ in ("new", "opened again"):
        with stocked(), pytest.raises(InputError, match="another process is writing"), stocked():
            pass
