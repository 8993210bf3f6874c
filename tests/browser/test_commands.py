"""`text label` and `text loop` in processes of their own, with a tiny model and simulated people."""

import json
import os
import re
import signal
import time
from pathlib import Path

import pytest

import playout
from playout.domains.text import SFTConfig
from tests.forked import Forked
from tests.labelling import post, rows
from tests.tiny_text import PROMPTS, goodness, save_model, write_rows


@pytest.fixture
def model():
    Path("prompts.txt").write_text("\n".join(PROMPTS))
    return save_model("model")


@pytest.fixture
def start():
    """Starts a command in a process of its own, which is gone after the test."""
    started = []
    yield lambda *arguments: started.append(Forked(*arguments)) or started[-1]
    for each in started:
        each.process.kill()


def said(command, pattern):
    deadline = time.monotonic() + 60
    while not (found := re.search(pattern, text := command.logs.with_suffix(".2").read_text())):
        assert command.process.is_alive(), text
        assert time.monotonic() < deadline, text
        time.sleep(0.05)
    return found[0]


def address(command):
    return said(command, r"http://127\.0\.0\.1:\d+/\w+/")


def label(url, count, name="Ana"):
    """Prefers good to bad, and returns the states that the page was given with its questions."""
    seen, deadline = [], time.monotonic() + 60
    while len(seen) < count:
        assert time.monotonic() < deadline
        if question := (state := post(url, "visit", name))["question"]:
            scores = goodness([], question["responses"])
            choice = {"verdict": "best", "place": scores.index(max(scores))}
            post(
                url,
                "answer",
                name,
                ticket=question["ticket"],
                **choice if len({*scores}) > 1 else {"verdict": "same"},
            )
            seen.append(state)
        else:
            time.sleep(0.05)
    return seen


def interrupt(command, status):
    os.kill(command.process.pid, signal.SIGINT)
    return command.wait(status)


def test_labelling_survives_a_kill_and_goes_on_at_the_same_address(model, start):
    Path("how.md").write_text("Prefer good.\n")
    command = f"text label {model} --prompts prompts.txt --out labels.jsonl --response-length 6 --responses 3"
    command = [*command.split(), "--instructions", "how.md", "--json"]
    url = address(first := start(*command))
    assert label(url, 5)[0]["instructions"] == "Prefer good."
    waiting = post(url, "visit")
    first.process.kill()
    first.wait(-signal.SIGKILL)
    assert len(rows()) == 5

    again = start(*command)
    assert address(again) == url
    assert post(url, "visit") == waiting
    label(url, 20, "Bo")
    label(url, 1)
    assert post(url, "visit", "Bo")["done"]
    found = json.loads(interrupt(again, 0).out)
    assert found["labels"] == len(rows()) == 26  # the 24 prompts, and a tenth again
    assert [(x["name"], x["labels"]) for x in found["labellers"]] == [("Bo", 20), ("Ana", 6)]
    assert len({row["prompt"] for row in rows()}) == 24
    assert all("sample3" not in row and "<end>" not in row["sample0"] for row in rows())


def test_a_blind_comparison_finds_the_better_model_in_either_role(model, start, cli):
    data = write_rows("good.jsonl", [{"prompt": x, "completion": " good" * 6} for x in PROMPTS])
    playout.train(SFTConfig(model=model, data=data, steps=20, learning_rate=0.03, threads=1), "run")
    flags = ["--prompts", "prompts.txt", "--response-length", 6, "--labels", 20, "--out"]
    for first, second, claim in [("run", model, "is preferred to"), (model, "run", "is less liked than")]:
        blind = start("text", "label", first, "--against", second, *flags, f"{first}.jsonl")
        label(address(blind), 20)
        assert f"{first} {claim} {second}: win rate" in interrupt(blind, 0).out
    assert "begun with against run" in cli("text", "label", model, *flags, "model.jsonl", status=2).err


def test_a_loop_waits_for_people_stops_at_once_resumes_and_takes_an_open_page_to_its_end(model, start, tab):
    flags = "--prompts prompts.txt --labels 16 --steps 4 --response-length 6 --comparisons 3 --out run"
    first = start("text", "loop", "--model", model, *flags.split(), "--instructions", "Be kind.")
    said(first, "waiting for people: 4 more labels before update 1")
    url = address(first)
    assert {(x["instructions"], x["blind"], x["goal"]) for x in label(url, 4)} == {("Be kind.", False, 16)}
    said(first, "waiting for people: 6 more labels before update 2")
    assert "go on with: playout resume run" in interrupt(first, 130).err
    manifest = json.loads(Path("run/run.json").read_text())
    assert (manifest["status"], manifest["step"]) == ("interrupted", 1)
    assert "win_rate" not in playout.load("run").evaluate().metrics

    again = start("resume", "run", "--host", "127.0.0.1")
    assert address(again) == url
    label(url, 11)
    tab.open(url, "Ana")
    for key, standing in [
        ("1", "15 of 16 labels"),
        ("k", "0 of 3 comparisons"),
        ("1", "0 of "),
        ("s", "1 of 2"),
    ]:
        tab.until(standing)
        tab.until("Which response")
        tab.press(key)
    tab.until("The tuned model is not clearly different from the initial model")
    assert "over 2 blind comparisons" in again.wait(0).out
    assert {row["source"] for row in rows("run/data/labels.jsonl")} == {"person"}
    assert "host" not in Path("run/config.toml").read_text()
