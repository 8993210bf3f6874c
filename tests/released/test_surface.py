"""A program written against a release keeps working: all that the release offered is still offered."""

import re
from dataclasses import dataclass, field, make_dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Protocol, TypedDict, Unpack

import pytest
import tyro
from tyro.conf import FlagCreatePairsOff, OmitArgPrefixes, Positional, arg

from tests.released.surface import ask, breaks, command_facts, facts_of, read, surface

RELEASES = sorted(Path(__file__).parent.glob("*.txt"))


CORRECTED = re.compile(
    r"(playout text (train|sample|reward)|playout.domains.text.(Text|TextSample|Reward)Config): "
    r"(--|--no-)?(stop.at.eos defaults to False|response.length defaults to 24)"
)
"""These cut a conversation's reply short, or let it run on. For plain text they are still what is used."""
RETUNED = re.compile(
    r"playout (maze|task) train --learner merl: meta_learning_rate is 0.05"
    r"|playout maze train --learner \S+ --network original: (learning_rate is 0.005|steps is 2500)"
    r"|(playout (demo|maze train): --batch-|playout.domains.maze.MazeConfig: batch_)size defaults to 240"
)
"""With these MeRL depended on its seed, and the original network did not learn. Other runs still take 240."""


def test_all_that_each_release_offered_is_still_offered():
    today = surface()
    assert RELEASES
    for release in RELEASES:
        kept = {x for x in read(release) if not CORRECTED.fullmatch(str(x)) and not RETUNED.fullmatch(str(x))}
        broken = breaks(kept, today)
        assert not broken, "\n".join([f"programs written against {release.stem} would break:", *broken])


@pytest.mark.parametrize("shell", ["bash", "zsh", "tcsh"])
def test_the_choices_that_help_gives_only_in_words_are_still_offered(cli, shell):
    assert "playout" in cli("completion", shell).out


def changes(before, after):
    return breaks({*facts_of("f", before)}, {*facts_of("f", after)})


@pytest.mark.parametrize(
    ("after", "broken"),
    [
        (lambda a, b=1: None, "no longer f: c is a keyword"),
        (lambda x, b=1, *, c=2: None, "no longer f: a is a keyword"),
        (lambda a, /, b=1, *, c=2: None, "no longer f: a is a keyword"),
        (lambda a, c=2, b=1: None, "no longer f: b is argument 1"),
        (lambda a, *, b=1, c=2: None, "no longer f: b is argument 1"),
        (lambda a, b=3, *, c=2: None, "no longer f: b defaults to 1"),
        (lambda a, b, *, c=2: None, "newly f: b is required"),
        (lambda a, b=1, *, c=2, d: None, "newly f: d is required"),
    ],
)
def test_a_break_in_a_signature_is_caught(after, broken):
    assert broken in changes(lambda a, b=1, *, c=2: None, after)


def test_a_function_may_gain_parameters_and_defaults():
    assert changes(lambda a, b=1, *, c=2: None, lambda a=0, b=1, c=2, *, d=3: None) == []


def test_a_name_that_goes_is_caught_and_a_new_one_may_have_required_parameters():
    one, two = {*facts_of("f", lambda: None)}, {*facts_of("g", lambda a: None)}
    assert breaks(one, two) == ["no longer f: exists"]
    assert breaks(one, one | two) == []


def test_a_keyword_option_or_a_choice_that_goes_is_caught():
    class Before(TypedDict, total=False):
        seed: int
        split: Literal["auto", "module"] | None

    class After(TypedDict, total=False):
        split: Literal["auto", "project"] | None

    def before(**options: Unpack[Before]): ...
    def after(**options: Unpack[After]): ...

    assert changes(before, after) == ["no longer f: seed is a keyword", "no longer f: split may be 'module'"]


def test_a_class_may_gain_members_and_bases_but_not_lose_members():
    @dataclass
    class Before:
        a: int

        @property
        def size(self): ...
        def pad(self, flat): ...

    @dataclass
    class Grown(Before):
        b: int = 0

        def select(self, rows): ...

    @dataclass
    class Shrunk:
        a: int

        def pad(self, flat, value): ...

    assert changes(Before, Grown) == []
    assert changes(Before, Shrunk) == ["newly f.pad: value is required", "no longer f.size: exists"]


def test_fields_that_change_places_are_caught():
    class Before(NamedTuple):
        a: int
        b: int

    class After(NamedTuple):
        b: int
        a: int

    assert {"no longer f: item 0 is a", "no longer f: a is argument 0"} <= {*changes(Before, After)}


def test_a_protocol_that_asks_for_more_is_caught():
    class Before(Protocol):
        def step(self): ...

    class After(Before, Protocol):
        def close(self): ...

    assert changes(Before, After) == ["newly f: close is required"]


def test_an_error_that_escapes_its_handler_is_caught():
    before, after = type("Error", (ValueError,), {}), type("Error", (Exception,), {})
    assert changes(before, after) == ["no longer f: is caught as ValueError"]


FLAGS = {
    "run": (Positional[Path],),
    "model": (str,),
    "learner": (Literal["ppo", "rloo"], field(default="ppo")),
    "greedy": (bool, field(default=False)),
    "seed": (int, field(default=0)),
}


def command(**changed):
    fields = [(name, *rest) for name, rest in (FLAGS | changed).items() if rest]
    flags = make_dataclass("Flags", fields, kw_only=True)
    return {*command_facts("c", ask(lambda: tyro.cli(flags, config=[OmitArgPrefixes]), "--help"))}


@pytest.mark.parametrize(
    ("changed", "broken"),
    [
        ({"run": None}, "no longer c: argument 0 exists"),
        ({"out": (Positional[Path],)}, "newly c: argument 1 is required"),
        ({"seed": None}, "no longer c: --seed takes a value"),
        ({"seed": (int, field(default=1))}, "no longer c: --seed defaults to 0"),
        ({"seed": (int,)}, "newly c: --seed is required"),
        ({"steps": (int,)}, "newly c: --steps is required"),
        (
            {"greedy": (FlagCreatePairsOff[bool], field(default=False))},
            "no longer c: --no-greedy is a switch",
        ),
        ({"learner": (Literal["ppo", "grpo"], field(default="ppo"))}, "no longer c: --learner may be rloo"),
    ],
)
def test_a_break_in_a_command_is_caught(changed, broken):
    assert broken in breaks(command(), command(**changed))


def test_a_command_that_goes_is_caught():
    refused = ask(lambda: print("there is no such command") or 2, "--help")
    assert "no longer c: exists" in breaks(command(), {*command_facts("c", refused)})


def test_a_command_may_gain_flags_choices_aliases_and_groups():
    @dataclass(frozen=True)
    class Chance:
        """What decides the draws."""

        seed: Annotated[int, arg(aliases=["-s"])] = 0
        greedy: Annotated[bool, arg(aliases=["--argmax"])] = False
        temperature: float = 1.0

    grown = command(
        model=(Annotated[str, arg(name="policy", aliases=["--model"])],),
        learner=(Literal["grpo", "ppo", "rloo"], field(default="ppo")),
        greedy=None,
        seed=None,
        chance=(Chance, field(default=Chance())),
    )
    assert breaks(command(), grown) == []
