"""A user's problems, vocabulary and verifier."""

import itertools
import json
import random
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


class Bag(torch.nn.Module):
    """Sums the embeddings of the words, and those of the tokens written so far."""

    def __init__(self, words, tokens=4):
        super().__init__()
        self.word, self.token = torch.nn.Embedding(words, 16, 0), torch.nn.Embedding(tokens + 1, 16)
        self.head = torch.nn.Linear(16, tokens)

    def encode(self, words, numbers):
        return self.word(words).sum(1)

    def decode(self, encoded, written):
        return self.head((encoded[:, None] + self.token(written).cumsum(1)).relu())


class Peeking(Bag):
    def decode(self, encoded, written):
        return super().decode(encoded, written).flip(1)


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
        ({"context": None}, "give `context`, `numbers` or both"),
        ({"numbers": lambda problem: range(problem["total"])}, "1 for training problem 0 and 2 for training"),
        ({"numbers": lambda problem: [1e39]}, "numbers that float32 can hold"),
        ({"numbers": lambda problem: problem["words"].split()}, "numbers failed on training problem 0"),
        ({"network": Bag(5)}, "makes the module, not the module"),
        ({"network": lambda: Bag(5)}, "network(words) raised TypeError"),
        ({"network": lambda words: torch.nn.Linear(words, 4)}, "encode(words, numbers) and decode("),
        ({"network": lambda words: Bag(words - 1)}, "network.encode raised IndexError"),
        (
            {"network": lambda words: Bag(words, tokens=5)},
            "logits [B, T, A], here [3, 4, 4]; found [3, 4, 5]",
        ),
        ({"network": Peeking}, "network.decode looks ahead"),
    ],
)
def test_a_faulty_task_is_refused_before_anything_is_written(cli, offer, change, message):
    offer(**change)
    assert message in cli("task", "train", NAME, "--learner", "merl", status=2).err
    assert not Path("runs").exists()


def test_a_users_network_learns_and_is_stored(offer):
    offer(network=Bag, train=SUMS[:3], dev=SUMS[:3], test=SUMS[:3], max_length=2)
    playout.train(TaskConfig(task=NAME, steps=20, batch_size=3, samples_per_problem=0), "run")
    run = playout.load("run", code=NAME)
    assert isinstance(run.policy.network, Bag)
    assert run.sample(greedy=True)["sequence"].to_list() == [["1", "."], ["2", "."], ["3", "."]]


@pytest.mark.parametrize("words", [False, True])
def test_numbers_of_any_scale_generalise_where_the_same_as_words_draw_a_warning(offer, words, caplog):
    """Name the larger of two numbers, or, if the words ask for it, the smaller."""
    draw = random.Random(0)
    problems = [
        (draw.choice(["max", "min"] if words else ["max"]), draw.gauss(1e4, 50), draw.gauss(1e4, 50), 7)
        for _ in range(400)
    ]
    fields = {"train": problems[:200], "dev": problems[200:300], "test": problems[300:], "gold": None}
    fields |= {"vocabulary": ["a", "b"], "stop": (), "max_length": 1}
    fields |= {"verify": lambda p, tokens: (tokens == ("a",)) == ((p[1] > p[2]) == (p[0] == "max"))}
    offer(**fields, context=(lambda p: p[0]) if words else None, numbers=lambda p: p[1:])
    run = playout.train(TaskConfig(task=NAME, steps=40, width=16, samples_per_problem=0, eval_every=40))
    assert run.evaluate().mean_return > 0.9
    assert "decimals" not in caplog.text
    sequence_setup(replace(TERMS, **fields, context=list), width=4)
    assert "give them as `numbers`" in caplog.text


def test_a_held_out_check_tells_right_from_lucky_and_changes_no_weight(cli, offer):
    config = TaskConfig(task=NAME, steps=10, width=8, batch_size=12, samples_per_problem=0)
    offer(test=SUMS[:12])
    assert "lucky" not in playout.train(config, "plain").evaluate().metrics
    offer(test=SUMS[:12], check=lambda problem, tokens: [*tokens] == TERMS.gold(problem))
    run = playout.train(config, "run")
    assert len({Path(x, "policy/weights.safetensors").read_bytes() for x in ("plain", "run")}) == 1

    options = {"temperature": 1.0, "nsamples": 240}
    found, table = run.evaluate(**options).metrics, run.sample(**options)
    rows = table.select("problem", "sequence", "reward").rows()
    lucky = [reward == 1 and tokens != TERMS.gold(SUMS[problem]) for problem, tokens, reward in rows]
    assert table["lucky"].to_list() == lucky
    assert found["lucky"] == sum(lucky) / 240 > 0
    assert found["right"] == found["exact_match"] == pytest.approx(found["success"] - found["lucky"])
    assert cli("sample", "run", "--code", NAME, "--nsamples", 240).out.count("lucky: ") == sum(lucky)

    offer(test=SUMS[:12], check=lambda problem, tokens: None if "plus" in problem["words"] else False)
    found = playout.load("run", code=NAME).evaluate(**options).metrics
    assert (found["right"], found["lucky"]) == (0, table.filter(table["problem"] < 3)["reward"].mean())


@pytest.mark.parametrize(
    ("solvable", "samples", "warning"),
    [
        (1, 0, "67% of the training problems have no known solution after 1 update,"),
        (1, 2, "3 updates"),
        (2, 0, ""),
    ],
)
def test_training_warns_once_if_most_buffers_are_empty(offer, caplog, solvable, samples, warning):
    offer(train=SUMS[:solvable] + [{"words": "many", "total": 99}] * (3 - solvable), gold=None)
    playout.train(TaskConfig(task=NAME, steps=6, width=4, batch_size=3, samples_per_problem=samples))
    assert caplog.text.count("no known solution") == bool(warning)
    assert warning in caplog.text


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
