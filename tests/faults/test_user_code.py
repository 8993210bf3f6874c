"""A user's reward, verifier, simulator or task that exits, loses a pipe or hangs."""

import itertools
import json
import os
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from playout import PlayoutError
from playout.io import watchdog
from tests import kinds, toys


def misbehave():
    """Once the run has a checkpoint, as FAULT says."""
    match os.environ.get("FAULT") if [*Path().glob("run/checkpoints/step-*")] else None:
        case "exit":
            sys.exit()
        case "pipe":
            raise BrokenPipeError(32, "Broken pipe")
        case "hang":
            try:
                time.sleep(60)
            except Exception:
                time.sleep(60)


def text_reward(queries, responses):
    return misbehave() or [len(response) for response in responses]


def simulator(lists, items, responses):
    return misbehave() or np.full(len(lists), 0.5)


def own_reward():
    return replace(toys.climb(), reward=lambda episodes: misbehave() or torch.zeros(len(episodes)))


def own_task():
    class Task(toys.Climb):
        def step(self, *arguments):
            return misbehave() or super().step(*arguments)

    return replace(toys.climb(), task=Task())


def verifier():
    return replace(toys.terms(), verify=lambda text, tokens: misbehave() or len(tokens) == 2)


def command(where):
    name = f"{__file__}:{where}"
    if where == "text_reward":
        return [*kinds.command("text"), "--reward", name]
    if where == "simulator":
        return [*kinds.command("slate-online"), "--simulator", name]
    return ["task", "train", name, "--steps", 2, "--batch-size", 4, *["--search", 0] * (where == "verifier")]


WATCHED = ["text_reward", "simulator", "own_reward", "verifier"]


@pytest.mark.parametrize(
    ("where", "fault"),
    [*itertools.product([*WATCHED, "own_task"], ["exit", "pipe"]), *itertools.product(WATCHED, ["hang"])],
)
def test_the_run_fails_says_where_and_can_go_on(where, fault, cli, monkeypatch):
    monkeypatch.setenv("FAULT", fault)
    limit = ["--reward-timeout", 0.5] * (fault == "hang")
    said = cli(*command(where), *limit, "--out", "run", status=1).err.splitlines()[-1]
    assert {"exit": "SystemExit", "pipe": "Broken pipe", "hang": "no answer in 0.5 s"}[fault] in said
    assert f"{Path(__file__).name}, line" in said
    assert json.loads(Path("run/run.json").read_text())["status"] == "failed"
    monkeypatch.delenv("FAULT")
    cli("resume", "run", "--trust-code")


def test_a_module_that_exits_when_imported_is_bad_input(cli):
    Path("quitter.py").write_text("import sys\nsys.exit(0)\n")
    assert "SystemExit" in cli("task", "train", "quitter.py:task", status=2).err


def test_a_slow_function_is_named_once_and_its_answer_counts(monkeypatch, caplog):
    monkeypatch.setattr(watchdog, "_FIRST_NOTE", 0.01)

    def slow():
        while "waiting for the slow one" not in caplog.text:
            time.sleep(0.01)
        return 7

    assert watchdog.watched(slow, "the slow one", 30)() == 7
    assert f"{Path(__file__).name}, line" in caplog.text


def test_the_limit_holds_on_another_thread():
    with ThreadPoolExecutor() as threads:
        assert threads.submit(watchdog.watched(abs, "abs", 30), -2).result() == 2
        with pytest.raises(PlayoutError, match=r"sleep gave no answer in 0\.1 s"):
            threads.submit(watchdog.watched(time.sleep, "sleep", 0.1), 30).result()


def test_a_reader_that_has_had_enough_is_no_failure(cli):
    cli(*command("own_task"), "--out", "run")
    endless = shlex.join([*toys.PLAYOUT, "sample", "run", "--trust-code", "--nsamples", "0"])
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(toys.ROOT), *sys.path])}
    subprocess.run(["bash", "-o", "pipefail", "-c", f"{endless} | head -1"], check=True, env=env)


@pytest.mark.parametrize("out", ["my run; echo $HOME", "-it's"])
def test_a_suggested_command_can_be_pasted(out, cli):
    train = [*command("own_task"), f"--out={out}"]
    cli(*train)
    program, *suggested = shlex.split(cli(*train, status=2).err.rpartition("or: ")[2])
    assert program == "playout"
    assert "already finished" in cli(*suggested, "--trust-code").err
