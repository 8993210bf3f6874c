"""`--help` says what a run would really get, and has a place for every flag."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

from playout.cli.commands import COMMANDS
from playout.cli.completion import POSITIONAL, offered, parts
from playout.cli.main import main
from playout.cli.parsing import ALIASES, parse
from playout.domains.gym import GymConfig
from playout.io.folder import RunFolder
from tests import kinds
from tests.released.surface import ask, rows

BY_RULE = {
    "gym": "stop_at max_episode_steps batch_steps",
    "maze": "dev_paths",
    "text": "template_date stop_at_eos",
    "text-sft": "template_date steps max_length response_length",
    "text-reward": "steps",
    "slate": "k expand generator evaluator best_of",
    "slate-online": "k expand generator",
}
"""The defaults for which help gives a rule, as most depend on the task or the data."""


def help_of(name, *more):
    """The box and the words of each flag, under each of its names."""
    found = rows(ask(main, *name.split(), *more, "--help"))
    return {flag: (title, words) for title, usage, words in found for flag in re.findall(r"-[\w-]+", usage)}


usual_help = cache(help_of)


def flag_of(key):
    return f"--{key.replace('_', '-')}"


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_shown_with_its_aliases_in_words(name):
    shown = usual_help(name)
    for key, hint in offered(COMMANDS[name]).items():
        if POSITIONAL not in parts(hint):
            _, words = shown[flag_of(key)]
            assert not re.search(r"^\(|^$|default: ?(None)?\)|[Bb]y default.*\((optional|default)", words), (
                key
            )
            assert all(shown[alias] == shown[flag_of(key)] for alias in ALIASES.get(key, ()))


def promised(words, line):
    """The default that these words of the help give a command line, read as a user would."""
    usual, *cases = re.search(r"\(default: (.*)\)$", words)[1].split("; ")
    learner = re.findall(r"--learner (\S+)", line)
    lists = [case.removeprefix("with ").split(": ", 1) for case in cases if case.startswith("with ")]
    lists = [values for flags, values in lists if any(flag in line for flag in flags.split(" or "))]
    for value in ", ".join([*lists, usual]).split(", "):
        value, _, learners = value.removeprefix("otherwise ").partition(" for ")
        if not learners or {*learner} & {*learners.split("/")}:
            return value
    return None


class StoredError(Exception):
    pass


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("gym", "--learner ppo"),
        ("gym", "--learner mc"),
        ("custom", "--learner es"),
        ("maze", "--learner raml"),
        ("maze", "--learner merl --network gru"),
        ("maze", "--learner inverse --paths none"),
        ("maze", "--learner mapo --network original"),
        ("text", "--learner grpo"),
        ("text", "--learner ppo --lora-rank 0"),
        ("text", "--learner dapo"),
        ("text-sft", ""),
        ("text-reward", ""),
        ("slate", "--learner q"),
        ("slate-online", "--learner mc"),
        ("inline", "--learner es --network reference"),
        ("mouselab", "--learner bayes"),
    ],
)
def test_a_run_gets_the_defaults_that_help_promises(cli, monkeypatch, kind, flags):
    def stop(folder, config):
        raise StoredError(config)

    tuning = "learner|explore|batch-size|kl-\\w+|lora-rank|response-length|hidden|quantiles|directions"
    words = re.sub(rf" --({tuning}) \S+", "", kinds.KINDS[kind]()).split() + flags.split()
    name = " ".join(words[:2])
    monkeypatch.setattr(RunFolder, "store", stop)
    with pytest.raises(StoredError) as stored:
        cli(*words)
    given, got = vars(parse(name, COMMANDS[name], words[2:])[0]), vars(stored.value.args[0])
    filled = {key: got[key] for key in given if given[key] is None and got[key] is not None}
    assert {"steps", "learning_rate"} & filled.keys()
    for key, value in filled.items():
        promise = promised(usual_help(name)[flag_of(key)][1], flags)
        typed = " ".join(map(str, value)) if isinstance(value, tuple) else str(value)
        assert promise == typed or key in BY_RULE.get(kind, "").split(), key


def test_the_few_flags_that_matter_come_first():
    first = [flag for flag, (title, _) in usual_help("text train").items() if title == "options"]
    assert first[2:6] == ["--model", "--prompts", "--reward", "--learner"]
    assert {"--steps", "--learning-rate", "--out"} <= {*first}
    assert usual_help("gym train")["--sigma"][0] == "evolution strategies options"


def test_a_flag_that_nobody_placed_stands_with_the_commands_own(monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class Windy(GymConfig):
        wind: float = 0.0
        """How hard it blows."""

    monkeypatch.setitem(COMMANDS, "gym train", COMMANDS["gym train"]._replace(config=Windy))
    assert help_of("gym train")["--wind"] == ("gym options", "How hard it blows. (default: 0.0)")


def test_a_suggested_flag_shows_no_none_either(cli):
    said = cli("gym", "train", "CartPole-v1", "--lrr", status=2).err
    assert "--learning-rate" in said
    assert "None" not in said


def test_a_config_file_supplies_the_defaults():
    Path("my.toml").write_text("learning-rate = 0.25")
    assert help_of("gym train", "--config", "my.toml")["--lr"][1].endswith("(default: 0.25)")
