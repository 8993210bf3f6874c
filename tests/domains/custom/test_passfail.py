"""A user's problems, vocabulary and verifier."""

import itertools
import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import playout
from examples import programs
from playout import PassFail, PlayoutError
from playout.core.backend import seeded_globals
from playout.core.episodes import sequences
from playout.domains.custom import TaskConfig
from playout.domains.custom.sequences import sequence_setup
from tests import toys

NAME = f"{__name__}:task"
NAMES = {"one": "1", "two": "2", "three": "3"}
SUMS = [
    {"words": " plus ".join(words), "total": sum(int(NAMES[word]) for word in words)}
    for count in (1, 2, 3)
    for words in itertools.product(NAMES, repeat=count)
]
TERMS = PassFail(
    train=SUMS[:12] + SUMS[12::2],
    dev=SUMS[13::4],
    test=SUMS[15::4],
    context=lambda problem: problem["words"],
    vocabulary=["1", "2", "3", "."],
    stop=".",
    max_length=4,
    verify=lambda problem, tokens: sum(map(int, tokens[:-1])) == problem["total"],
    gold=lambda problem: [NAMES[word] for word in problem["words"].split()[::2]] + ["."],
)
"""Write the terms of a sum, told only whether they add up."""
task = TERMS


@pytest.fixture
def offer(monkeypatch):
    """Changes fields of the task that `NAME` names."""
    return lambda **changes: monkeypatch.setitem(globals(), "task", replace(TERMS, **changes))


def every_sequence(rng, **changes):
    setup = sequence_setup(replace(TERMS, train=SUMS[2:3], **changes), width=4)
    episodes = playout.rollout(setup.task, setup.policy, setup.train, samples=500, rng=rng)
    [case] = setup.train.cases
    verdicts = dict(zip(sequences(episodes), episodes.returns.tolist(), strict=True))
    assert [*case.search(100)] == sorted((s for s in verdicts if verdicts[s]), key=lambda s: (len(s), s))
    return {"".join(case.rules.decode(written)): verdict for written, verdict in verdicts.items()}


def test_a_sequence_ends_at_a_stop_at_its_length_or_where_nothing_is_legal(rng):
    assert every_sequence(rng, max_length=2) == {".": 0, "1.": 0, "2.": 0, "3.": 1}
    grammar = {(): "1 2", ("1",): "2 .", ("1", "2"): "3 ."}
    found = every_sequence(rng, legal=lambda problem, tokens: grammar.get(tokens, []))
    assert found == {"2": 0, "1.": 0, "12.": 1, "123": 0}
    plain = {"vocabulary": ["1", "2"], "stop": (), "gold": None, "max_length": 2}
    found = every_sequence(rng, **plain, verify=lambda problem, tokens: tokens == ("2", "1"))
    assert found == {"11": 0, "12": 0, "21": 1, "22": 0}


def test_a_run_searches_asks_the_verifier_each_thing_once_and_plays_a_users_file(cli, offer):
    asked = Counter()

    def verify(problem, tokens):
        asked[id(problem), tokens] += 1
        return TERMS.verify(problem, tokens)

    offer(verify=verify, train=SUMS[:12], dev=[{"words": "one", "total": 1}])
    flags = ["--steps", 20, "--eval-every", 20, "--width", 24, "--batch-size", 12, "--out", "run", "--json"]
    result = json.loads(cli("task", "train", NAME, *flags).out)
    assert max(asked.values()) == 1
    assert (result["empty_buffers"], result["unseen"]) == (0, 1)
    assert result["unseen_exact_match"] == result["exact_match"] <= result["success"]

    Path("sums.csv").write_text("Words,total\none,1\none,5\n")
    printed = cli("sample", "run", "--code", NAME, "--problems", "sums.csv", "--greedy").out
    assert printed == "pass: one → 1 .\nfail: one → 1 .\n"
    table = playout.load("run", code=NAME).sample(problems="sums.csv", greedy=True)
    assert table["sequence"].to_list() == [["1", "."]] * 2

    offer(vocabulary=["3", "2", "1", "."])
    assert "the vocabulary, or the words" in cli("eval", "run", "--code", NAME, status=2).err


@pytest.mark.parametrize(
    "settings",
    [
        {"learner": "merl"},
        {"learner": "borl", "trials": 2, "trial_steps": 1},
        {"learner": "mapox", "search": 0, "explore": 3},
    ],
    ids=lambda settings: settings["learner"],
)
def test_a_verifier_that_raises_is_named_and_the_mended_run_ends_as_an_unbroken_one(offer, settings):
    def fragile(problem, tokens):
        return TERMS.verify(problem, tokens) + 0 // (problem is not TERMS.train[20])

    def features(problem, tokens):
        return [len(tokens), len(tokens) == len(problem["words"].split()) // 2 + 2]

    config = TaskConfig(task=NAME, steps=3, width=4, batch_size=10, checkpoint_every=1, **settings)
    offer(features=features)
    playout.train(config, "whole")
    offer(features=features, verify=fragile)
    named = r"verify failed on training problem 20 \(\{.*plus.*\) and the sequence \['.*: ZeroDivisionError"
    with pytest.raises(PlayoutError, match=named):
        playout.train(config, "run")
    offer(features=features)
    run = playout.resume("run", code=NAME)
    assert (
        Path("run/policy/weights.safetensors").read_bytes()
        == Path("whole/policy/weights.safetensors").read_bytes()
    )
    assert run.sample(features=True)["features"].list.len().to_list() == [2] * 6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"verify": lambda problem, tokens: None}, "should return True or False, found None"),
        ({"context": lambda problem: problem["text"]}, "context failed on training problem 0"),
        ({"context": lambda problem: " "}, "at least one word"),
        ({"vocabulary": ["1", "1", "."]}, "has '1' more than once"),
        ({"vocabulary": [1, 2]}, "a list of strings"),
        ({"stop": "end"}, "stop has the token 'end'"),
        ({"gold": lambda problem: "1 4"}, "has the token '4', which is not in the vocabulary"),
        ({"legal": lambda problem, tokens: []}, "no token may begin a sequence for training problem 0"),
        ({"max_length": 0}, "max_length should be"),
        ({"dev": []}, "the dev problems should be a list with at least one"),
        ({"features": lambda problem, tokens: [float("nan")]}, "should return finite numbers"),
    ],
)
def test_a_faulty_task_is_refused_before_anything_is_written(cli, offer, change, message):
    offer(**change)
    assert message in cli("task", "train", NAME, "--learner", "merl", status=2).err
    assert not Path("runs").exists()


def climb_with_context():
    return replace(toys.twos(), context=lambda heights: heights[:, None])


def test_a_setup_gets_the_same_learners_if_it_has_a_context(cli, offer):
    flags = ["--learner", "inverse", "--explore", 2, "--inverse-steps", 2, "--steps", 20, "--batch-size", 5]
    assert (
        "inverse needs the task's `context`" in cli("task", "train", toys.named("twos"), *flags, status=2).err
    )
    result = json.loads(cli("task", "train", f"{__name__}:climb_with_context", *flags, "--json").out)
    assert (result["success"], result["empty_buffers"], result["unseen"]) == (1, 0, 0)


def test_in_the_program_example_most_programs_that_give_the_answer_are_wrong():
    with seeded_globals(0):
        cases = sequence_setup(programs.task(), width=4).dev.cases
    found = [[*case.search(1000)] for case in cases]
    assert all(case.gold in solutions for case, solutions in zip(cases, found, strict=True))
    assert torch.tensor([*map(len, found)]).median() > 10
