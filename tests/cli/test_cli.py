import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from playout.cli.commands import COMMANDS
from playout.cli.parsing import parse
from playout.errors import printable
from tests.toys import ROOT, named

CARTPOLE = ["gym", "train", "CartPole-v1"]
STORED = ROOT / "tests/stored"


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_imports_nothing_heavy(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "playout", *command.split(), "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert f"playout {command}" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "tyro" in imported
    assert not imported & {"torch", "polars", "numpy", "pydantic", "gymnasium", "transformers", "filelock"}


def test_flags_override_the_config_file_and_a_runs_config_reruns_it(cli):
    Path("my.toml").write_text('env_id = "FrozenLake-v1"\nsteps = 9\nbatch-size = 4\n', encoding="utf-8-sig")
    first = json.loads(cli("gym", "train", "--config", "my.toml", "--steps", 2, "--out", "a", "--json").out)
    stored = tomllib.loads(Path("a/config.toml").read_text())
    assert (first["steps"], stored["batch_size"], stored["learning_rate"]) == (2, 4, 2e-3)
    cli("gym", "train", "--config=a/config.toml", "--out", "b")
    for name in ("config.toml", "policy/weights.safetensors"):
        assert Path("a", name).read_bytes() == Path("b", name).read_bytes()


@pytest.mark.parametrize(
    ("alias", "flag", "value"),
    [
        ("--group-size", "--samples-per-problem", "3"),
        ("--num-generations", "--samples-per-problem", "3"),
        ("--num_generations", "--samples-per-problem", "3"),
        ("--max-new-tokens", "--response-length", "7"),
        ("--max-prompt-length", "--query-length", "9"),
        ("--lr", "--learning-rate", "0.5"),
        ("--clip-range", "--clip", "0.3"),
        ("--gae-lambda", "--lam", "0.5"),
        ("--ent-coef", "--entropy", "0.5"),
        ("--output-dir", "--out", "there"),
    ],
)
def test_an_alias_sets_what_its_flag_does(alias, flag, value):
    def parsed(*more):
        return parse("text train", COMMANDS["text train"], ["--model=m", "--prompts=p", "--reward=r", *more])

    assert parsed(alias, value) == parsed(flag, value) != parsed()


def test_the_demo_ends_with_what_it_did_and_what_to_open(cli):
    *_, what, _, outcome, last = cli("demo", "--steps", 20, "--test-mazes", 50).out.splitlines()
    assert "follow instructions through mazes" in what
    assert re.fullmatch(r"Better than the baseline: success \S+%, against \S+% \(untrained\)\.", outcome)
    assert Path(re.search(r"Open (\S+) ", last)[1]).is_file()


def test_json_is_one_object_on_stdout(cli):
    cli(*CARTPOLE, "--steps", 1, "--out", "run")
    result = json.loads(cli("eval", "run", "--json").out)
    assert result["episodes"] == 100
    assert result["ci95"][0] < result["mean_return"] < result["ci95"][1]
    assert len(json.loads(cli("sample", "run", "--nsamples", 3, "--json").out)["samples"]) == 3
    assert json.loads(cli("resume", "run", "--json").out)["mean_return"] == result["mean_return"]
    assert "contradict" in cli("sample", "run", "--greedy", "--temperature", 1, status=2).err
    assert "give a count" in cli("eval", "run", "--nsamples", 0, status=2).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["evil"], "did you mean 'eval'?"),
        (["gym", "play"], "no command 'gym play'"),
        ([*CARTPOLE, "--steps", "0"], "steps should be greater than or equal to 1, found 0"),
        ([*CARTPOLE, "--learning-rate", "nan"], "learning_rate should be a finite number"),
        ([*CARTPOLE, "--learner", "rloo", "--gamma", "0.9"], "gamma is a setting of ppo"),
        ([*CARTPOLE, "--learner", "grpo", "--samples-per-problem", "1"], "2 or more; found 1"),
        ([*CARTPOLE, "--kl-target", "1"], "kl_coef"),
        ([*CARTPOLE, "--device", "cuda:99"], "device 'cuda:99' is not available"),
        ([*CARTPOLE, "--device", "meta"], "device 'meta' is not available"),
        ([*CARTPOLE, "--config", "none.toml"], "none.toml: no such file"),
        (["task", "train", "nowhere:x"], "No module named 'nowhere'"),
        (["task", "train", "toys"], "expected MODULE:NAME"),
        (["task", "train", named("nothing")], "defines nothing called 'nothing'"),
        (["task", "train", named("Climb")], "should be a playout.Setup"),
        ([*CARTPOLE, "--out", f"{__file__}/run"], "not a directory"),
        (["eval", "none"], "none: no such file or folder"),
        (["resume", "."], "it has no run.json"),
        (["sample", STORED / "0.1-gym", "--out", "a.xlsx"], "expected a name ending in"),
    ],
)
def test_bad_input_exits_2_with_one_line_and_writes_nothing(cli, arguments, message):
    printed = cli(*arguments, status=2)
    assert message in printed.err
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("stepz = 3", "my.toml: unknown setting 'stepz'; did you mean 'steps'?"),
        ('steps = "3"', "my.toml: steps should be a valid integer, found '3'"),
        ("steps = true", "valid integer"),
        ("seed = 2020-01-01", "valid integer"),
        ("steps = ", "not valid TOML"),
    ],
)
def test_a_wrong_config_file_names_its_key(cli, content, message):
    Path("my.toml").write_text(content)
    assert message in cli("demo", "--config", "my.toml", status=2).err


@pytest.mark.parametrize(
    ("module", "arguments", "extra"),
    [
        ("gymnasium", CARTPOLE, "gym"),
        ("transformers", ["text", "sample", "m", "--prompts", "."], "text"),
    ],
)
def test_a_missing_extra_is_named(cli, monkeypatch, module, arguments, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install '.[{extra}]'" in cli(*arguments, status=2).err


def test_text_cannot_drive_the_terminal():
    assert printable("a\x1b[2J\r\u2028[red]é\n") == "a\\x1b[2J\\r\\u2028[red]é\n"
