"""A mistyped path is refused at once, which is to say before torch is imported."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from playout.cli.commands import COMMANDS
from playout.cli.completion import POSITIONAL, offered, parts
from playout.cli.parsing import Options, check_inputs
from playout.domains.text import TextConfig
from playout.errors import InputError

REFUSING = """
import json, sys
from playout.cli.main import main
print({main(line) for line in json.load(sys.stdin)}, "torch" in sys.modules)
"""
WRITTEN = {"out", "picture", "tutor"}
NEEDED = {"text train": "--model m --reward r --prompts here", "text sample": "m --prompts here"}
NEEDED |= {"text export": "--out model", "gym train": "CartPole-v1", "task train": "toys:climb"}
NEEDED |= {"export": "--out a.onnx", "completion": "bash", "text serve": "m"}
NEEDED |= {"text sft": "--model m", "text dpo": "--model m", "slate evaluate": "--rank-column r"}
NEEDED |= {"text label": "m --prompts here --out a.jsonl", "text loop": "--model m --prompts here --labels 9"}
STRINGS = [
    "text train --model m --reward exact --reward gone.py:score --prompts here",
    "text dpo here --model m --reference runs/gone",
    "text sft here --model m --tools gone.py:TOOLS",
    "text train --model ./gone --reward r --prompts here",
    "text train --model m --reward runs/gone --prompts here",
    "text train --model m --reward gone.py:score --prompts here",
    "text sample some/where/gone --prompts here",
    "text reward here --policy ../gone",
    "task train gone.py:setup",
    "slate online here --simulator gone.py:user",
    "mouselab train --env gone.json",
    "eval here --judge /gone",
    "resume here --code gone.py:setup",
]


def with_each_path_mistyped(name):
    paths = {key: parts(x) for key, x in offered(COMMANDS[name]).items() if Path in parts(x)}
    places = [key for key in paths if POSITIONAL in paths[key]]
    for wrong in paths.keys() - WRITTEN:
        flag = [] if wrong in places else [f"--{wrong.replace('_', '-')}", "gone"]
        given = ["gone" if key == wrong else "here" for key in places]
        yield [*name.split(), *given, *NEEDED.get(name, "").split(), *flag]


@pytest.fixture
def here():
    Path("here").mkdir()
    Path("here/run.json").write_text(json.dumps({"format": 1, "domain": "", "status": "", "inputs": {}}))


@pytest.mark.usefixtures("here")
def test_every_input_of_every_command_is_refused_without_torch():
    lines = [line for name in COMMANDS for line in with_each_path_mistyped(name)]
    lines += [line.split() for line in STRINGS]
    done = subprocess.run(
        [sys.executable, "-c", REFUSING], input=json.dumps(lines), capture_output=True, text=True, check=True
    )
    assert done.stdout == "{2} False\n"
    assert done.stderr.count("no such file or folder") == len(lines) > 2 * len(COMMANDS)


def test_a_near_miss_is_suggested(cli):
    Path("runs/pole").mkdir(parents=True)
    assert "did you mean runs/pole?" in cli("eval", "rnus/poles", status=2).err
    assert "did you mean" not in cli("eval", "runs/maze", status=2).err
    assert "runs is not a run" in cli("eval", "runs", status=2).err


@pytest.mark.usefixtures("here")
def test_a_name_on_the_hub_or_of_a_module_is_no_path():
    config = TextConfig(model="here/model", prompts=Path("here"), reward="my.rewards:score")
    check_inputs(config, Options())
    with pytest.raises(InputError, match="here/model: no such"):
        check_inputs(replace(config, model="./here/model"), Options())
