"""The table of commands and learners in the manual is true, cell by cell."""

import json
import re
from pathlib import Path
from typing import get_args, get_type_hints

import pytest

import playout
from playout.cli.commands import COMMANDS
from playout.domains.maze import MazeConfig
from tests import kinds
from tests.toys import ROOT, named

KIND = {"task train": "passfail", "slate online": "slate-online", "text loop": "text-loop"}
SHORT = {"mapox": "--explore 1", "merl": "--explore 1", "inverse": "--explore 1 --inverse-steps 1"}
SHORT |= {"borl": "--explore 1 --trials 1 --trial-steps 1", "es": "--directions 2"}
SHORT |= {"search": "--evaluators 2"}


def cells():
    lines = (
        (ROOT / "docs/learners.md").read_text().partition("| Command |")[2].partition("\n\n")[0].splitlines()
    )
    groups = [re.findall("`(.*?)`", cell) for cell in lines[0].split("|")]
    for line in lines[2:]:
        command, *marks, own = (cell.strip() for cell in line.split("|")[1:-1])
        for learners, mark in zip(groups, marks, strict=False):
            yield from ((command.strip("`"), learner, "yes" in mark) for learner in learners)
        yield from ((command.strip("`"), learner, True) for learner in re.findall("`(.*?)`", own))


def tiny(command, learner):
    """A command of `kinds`, less the flags that belong to its own learner."""
    words = " ".join(kinds.command(KIND.get(command, command.split()[0])))
    words = re.sub(r" --(learner|explore|directions) \S+", "", words)
    if command == "task train" and learner == "ppo":
        words = words.replace(named("terms"), named("climb"))
    return f"{words} --learner {learner} --steps 1 {SHORT.get(learner, '')}".split()


@pytest.mark.parametrize(("command", "learner"), [cell[:2] for cell in cells() if cell[2]])
def test_each_pairing_in_the_table_trains(command, learner, cli):
    assert json.loads(cli(*tiny(command, learner), "--out", "run", "--json").out)["steps"] == 1
    assert f'learner = "{learner}"' in Path("run/config.toml").read_text()


@pytest.mark.parametrize(("command", "learner"), [cell[:2] for cell in cells() if not cell[2]])
def test_every_other_is_refused_with_its_reason(command, learner, cli):
    said = cli(*command.split(), "--learner", learner, status=2).err
    assert re.fullmatch(rf"error: {learner} does not suit this task: .{{30,}}\. Use one of .*\n", said)


def test_the_table_leaves_nothing_out():
    offered = {
        (name, learner)
        for name, command in COMMANDS.items()
        if hasattr(command.config, "learner") and name != "demo"
        for learner in get_args(get_type_hints(command.config)["learner"])
        if learner != "auto"
    }
    assert offered == {cell[:2] for cell in cells() if cell[2]}


def test_python_gives_the_reason_too():
    with pytest.raises(playout.InputError, match="ppo does not suit this task: its policy sees nothing"):
        playout.train(MazeConfig(learner="ppo"))
