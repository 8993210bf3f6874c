import json
import re
import subprocess
import tomllib
from collections import defaultdict
from dataclasses import fields
from pathlib import Path
from typing import get_type_hints

import pytest
import torch

import playout
from playout.cli import doctor
from playout.cli.commands import COMMANDS
from playout.cli.completion import POSITIONAL, offered, parts
from tests.toys import ROOT


def test_the_doctor_gives_the_versions_in_use(cli):
    found = json.loads(cli("doctor", "--json").out)
    assert found["playout"] == playout.__version__
    assert torch.__version__.startswith(found["packages"]["torch"])
    assert cli("--version").out == f"playout {playout.__version__}\n"
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {extra: {*names} for extra, names in found["extras"].items()} == {
        extra: {re.split("[<>=]", line)[0] for line in lines}
        for extra, lines in declared.items()
        if extra not in ("dev", "bench")
    }


def test_the_doctor_says_what_is_missing_and_how_to_get_it(cli, monkeypatch):
    monkeypatch.setitem(doctor._EXTRAS, "gym", ["no-such-package"])
    monkeypatch.setenv("PLAYOUT_CLANG", "no-such-clang")
    said = cli("doctor").out
    assert "no-such-package is missing: pip install '.[gym]'" in said
    assert "no-such-clang" in said
    assert said.endswith("only if you use: gym.\n")


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("mou", ["mouselab"]),
        ("slate r", ["rerank"]),
        ("gym train --learning", ["--learning-rate"]),
        ("gym train --gae", ["--gae-lambda"]),
        ("text train --max-new", ["--max-new-tokens"]),
        ("maze train --learner ma", ["mapo", "mapox"]),
        ("eval cl", ["clicks.sh"]),
        ("report one two cl", ["clicks.sh"]),
        ("report one two --ou", ["--out", "--output-dir"]),
    ],
)
def test_bash_completes(cli, typed, offered):
    Path("clicks.sh").write_text(cli("completion", "bash").out)
    script = (
        f". ./clicks.sh; COMP_WORDS=(playout {typed}); COMP_CWORD={len(typed.split())}; "
        '_shtab_playout; echo "${COMPREPLY[@]}"'
    )
    assert subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout.split() == offered


def test_a_flag_takes_the_same_kind_of_value_in_every_command():
    kinds = defaultdict(set)
    for command in COMMANDS.values():
        places = {name for name, hint in offered(command).items() if POSITIONAL in parts(hint)}
        for settings in (command.config, command.options):
            hints = get_type_hints(settings)
            for field in (x for x in fields(settings) if x.name not in places):
                found = {x if isinstance(x, type) else type(x) for x in parts(hints[field.name])}
                kinds[field.name].add(
                    frozenset(str if x is Path else x for x in found - {type(None), type(...)})
                )
    assert {name for name, found in kinds.items() if len(found) > 1} == {"trials"}  # the manual says why


SIXTH = '''
from dataclasses import dataclass
from playout.trainer.config import LearnConfig, RunConfig

@dataclass(frozen=True, kw_only=True)
class ClimbConfig(LearnConfig, RunConfig):
    """Climb a ladder."""
'''
SIXTH_RECIPE = """
from dataclasses import replace
from playout.trainer.defaults import resolved
from playout.trainer.recipe import rollout_recipe
from tests.toys import Recurrent, climb

def prepare(config, data):
    return resolved(config, steps=2)

def recipe(config, workspace):
    return rollout_recipe(config, workspace, replace(climb(), policy=Recurrent()))
"""


def test_a_new_domain_is_one_folder_and_one_line(cli, monkeypatch):
    from playout import domains
    from playout.cli.runs import training_commands
    from playout.domains.registry import KINDS, Kind

    Path("ladder").mkdir()
    Path("ladder/__init__.py").write_text(SIXTH)
    Path("ladder/recipe.py").write_text(SIXTH_RECIPE)
    monkeypatch.setattr(domains, "__path__", [*domains.__path__, str(Path.cwd())])
    monkeypatch.setitem(KINDS, "ladder", Kind("ladder", "ClimbConfig", "ladder train", "climb a ladder"))
    monkeypatch.setitem(COMMANDS, "ladder train", training_commands()["ladder train"])
    cli("ladder", "train", "--out", "run")
    assert json.loads(cli("eval", "run", "--json").out)["episodes"] == 3
