"""Absurd settings get one line. Each size here is beyond any address space, so no memory is ever taken."""

import re
from pathlib import Path

import pytest

import playout
from playout import PlayoutError
from playout.domains import mouselab, slate
from playout.domains.maze import MazeConfig
from playout.errors import blaming_excess
from tests import kinds

STORED, VAST = Path(__file__).parents[1] / "stored", 10**15


@pytest.mark.parametrize(
    ("kind", "flag", "value", "status", "message"),
    [
        ("custom", "--width", VAST, 1, f"out of memory; lower --width ({VAST}), or use less data"),
        ("custom", "--width", 2**62, 1, "out of memory; lower --width"),
        ("custom", "--samples-per-problem", VAST, 1, "out of memory; lower --samples-per-problem"),
        ("custom", "--width", 10**30, 2, f"--width ({10**30}) is too large or too small to compute with"),
        ("custom", "--clip", 1e300, 2, "--clip (1e+300) is too large"),
        ("custom", "--batch-size", 10**7 + 1, 2, "batch_size should be at most 10,000,000"),
        ("custom", "--threads", VAST, 2, "threads should be at most 4,096"),
        ("slate", "--expand", 1e18, 2, "expand should be at most 100,000,000"),
        ("slate", "-k", 10**30, 2, "is too large"),
    ],
)
def test_training_ends_in_one_line(kind, flag, value, status, message, cli):
    assert message in cli(*kinds.command(kind), flag, value, status=status).err.splitlines()[-1]


def test_python_gets_the_same_errors():
    run, rows = STORED / "0.1-maze", {"item_id": [1, 2], "kind": ["hats"] * 2, "favourite": ["hats"] * 2}
    reranker = slate.load(STORED / "0.1-slate")
    for flag, call in [
        (
            "--tokens",
            lambda: playout.train(MazeConfig(tokens=VAST, train_mazes=1, dev_mazes=1, test_mazes=1)),
        ),
        ("--best-of", lambda: playout.load(run).sample(best_of=VAST)),
        ("--best-of", lambda: playout.load(run).evaluate(best_of=VAST)),
        ("--best-of", lambda: reranker.rerank(rows | {"price": [1, 2], "rating": [1, 2]}, best_of=VAST)),
        ("--samples", lambda: mouselab.q(policy="random", samples=VAST)),
    ]:
        with pytest.raises(PlayoutError, match=re.escape(f"out of memory; lower {flag} ({VAST})")):
            call()


def test_a_huge_value_that_means_no_limit_works(cli):
    cli(
        *kinds.command("custom"),
        "--steps",
        10**30,
        "--stop-at",
        -100,
        "--minibatches",
        10**30,
        "--out",
        "run",
    )
    assert playout.load("run", trust_code=True).evaluate(batch_size=10**30).episodes > 0


def test_a_fault_in_a_users_code_is_not_put_down_to_a_setting():
    with pytest.raises(ZeroDivisionError), blaming_excess({"steps": 10**30}):
        divmod(1, 0)


def test_a_log_needs_something_to_tell_its_items_apart(cli):
    command, ignored = kinds.command("slate"), ("--ignore-columns", "item_id", "kind", "rating")
    assert "no column that tells the items of a list apart" in cli(*command, *ignored, "price", status=2).err
    cli(*command, *ignored, "--out", "run")
    assert slate.load("run").rerank({"price": [1, 2], "favourite": ["hats"] * 2})["rank"].sum() == 3
