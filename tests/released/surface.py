"""What the Playout that is imported offers to a program, as facts. Run as a script, it prints them.

A fact is of what a user can see, so it says nothing of where a thing is defined or what it inherits from.
"""

import builtins
import dataclasses
import importlib
import inspect
import io
import pkgutil
import re
import sys
from contextlib import redirect_stderr, redirect_stdout
from importlib.metadata import distribution
from pathlib import Path
from typing import Literal, NamedTuple, get_args, get_origin, get_type_hints
from unittest import mock

import playout
import playout.domains
from playout.cli.commands import COMMANDS
from playout.cli.completion import parts
from playout.cli.help import default_cases
from playout.cli.parsing import ALIASES

STORED = Path(__file__).parents[1] / "stored"
EXISTS, REQUIRED = "exists", "is required"


class Fact(NamedTuple):
    owner: str
    """A name, a call or a command."""
    claim: str

    def __str__(self):
        return f"{self.owner}: {self.claim}"


def read(path):
    return {Fact(*line.split(": ", 1)) for line in path.read_text().splitlines()}


def breaks(before, after):
    """What would stop a program written against `before`: an offer that has gone, or a new demand."""
    gone = {fact for fact in before - after if not fact.claim.endswith(REQUIRED)}
    demands = {fact for fact in after - before if fact.claim.endswith(REQUIRED)}
    demands = {fact for fact in demands if Fact(fact.owner, EXISTS) in before and not _met(fact, before)}
    return sorted([*(f"no longer {fact}" for fact in gone), *(f"newly {fact}" for fact in demands)])


def _met(demand, before):
    """A flag and its aliases are one demand, which any of the names meets."""
    names = demand.claim.removesuffix(f" {REQUIRED}").split(" or ")
    return any(Fact(demand.owner, f"{name} {REQUIRED}") in before for name in names)


def surface():
    return {*python_facts(), *script_facts(), *unset_facts()}


def python_facts():
    names = [f"playout.domains.{module.name}" for module in pkgutil.iter_modules(playout.domains.__path__)]
    for module in (playout, *map(importlib.import_module, names)):
        for name in getattr(module, "__all__", ()):
            yield from facts_of(f"{module.__name__}.{name}", getattr(module, name))
    reranker = playout.domains.slate.load(STORED / "0.1-slate")
    yield from _members("playout.domains.slate.load()", type(reranker))
    mazes = playout.domains.maze.load_mazes(STORED / "0.1-maze/data/test.jsonl")
    yield from _members("playout.domains.maze.load_mazes()", type(mazes))


def facts_of(name, thing):
    yield Fact(name, EXISTS)
    if not inspect.isclass(thing):
        if callable(thing):
            yield from _parameters(name, inspect.signature(thing).parameters.values())
    elif issubclass(thing, Exception):
        for kind in thing.__mro__[1:-1]:
            if hasattr(builtins, kind.__name__) or kind.__name__ in playout.__all__:
                yield Fact(name, f"is caught as {kind.__name__}")
    else:
        yield from _members(name, thing)
        if getattr(thing, "_is_protocol", False):  # users write these, so each member is a demand
            yield from (Fact(name, f"{member} {REQUIRED}") for member in _member_names(thing))
        elif thing is not playout.Run:  # which only Playout makes
            yield from _parameters(name, inspect.signature(thing).parameters.values())


def _member_names(kind):
    declared = {name for base in kind.__mro__ for name in inspect.get_annotations(base)}
    names = {*dir(kind), *declared} - {*dir(tuple if issubclass(kind, tuple) else object)}
    return [name for name in names if not name.startswith("_") or name in ("__call__", "__len__")]


def _members(name, kind):
    for place, field in enumerate(getattr(kind, "_fields", ())):
        yield Fact(name, f"item {place} is {field}")
    for member in _member_names(kind):
        yield Fact(f"{name}.{member}", EXISTS)
        if inspect.isroutine(method := getattr(kind, member, None)):
            takes_self = inspect.isfunction(inspect.getattr_static(kind, member))
            parameters = [*inspect.signature(method).parameters.values()][takes_self:]
            yield from _parameters(f"{name}.{member}", parameters)


def _parameters(name, parameters):
    for place, parameter in enumerate(parameters):
        if not parameter.name.startswith("_"):
            yield from (Fact(name, claim) for claim in _claims(parameter, place))


def _claims(parameter, place):
    if parameter.kind is parameter.VAR_POSITIONAL:
        yield f"takes any number of arguments from {place}"
    elif parameter.kind is parameter.VAR_KEYWORD:
        for options in get_args(parameter.annotation):  # Unpack[a TypedDict]
            for key, hint in get_type_hints(options).items():
                yield f"{key} is a keyword"
                yield from (f"{key} may be {choice!r}" for choice in _choices(hint))
                if key in options.__required_keys__:
                    yield f"{key} {REQUIRED}"
    else:
        key = parameter.name
        if parameter.kind is parameter.POSITIONAL_ONLY:
            key = f"argument {place}"
            yield f"{key} {EXISTS}"
        else:
            yield f"{key} is a keyword"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{key} is argument {place}"
        yield from (f"{key} may be {choice!r}" for choice in _choices(parameter.annotation))
        required = parameter.default is parameter.empty
        yield f"{key} {REQUIRED}" if required else f"{key} defaults to {_shown(parameter.default)}"


def _choices(hint):
    if get_origin(hint) is Literal:
        return get_args(hint)
    return [choice for part in get_args(hint) for choice in _choices(part)]


def _shown(value):
    """A repr that stays the same when a dataclass gains a field."""
    if not dataclasses.is_dataclass(value):
        return repr(value)
    given = [field.name for field in dataclasses.fields(value) if getattr(value, field.name) != field.default]
    return f"{type(value).__name__}({', '.join(f'{key}={getattr(value, key)!r}' for key in given)})"


def script_facts():
    scripts = {script.name: script.load() for script in distribution("playout").entry_points}
    for name, main in scripts.items():
        yield Fact(name, EXISTS)
        yield from (
            Fact(name, f"{flag} {EXISTS}") for flag in ("-h", "--help", "--version") if ask(main, flag)
        )
    listing = ask(scripts["playout"], "--help")
    for command in re.findall(r"^ +([a-z-]+(?: [a-z-]+)?)  ", listing, re.MULTILINE):
        yield from command_facts(f"playout {command}", ask(scripts["playout"], *command.split(), "--help"))


def unset_facts():
    """Which flags are left unset, as help no longer says, and the values that a run then gives them."""
    for name, command in COMMANDS.items():
        for field in dataclasses.fields(command.flags()):
            if field.default in (None, ()):
                shown = "None" if field.default is None else "nothing"
                negation = ["no-"] * (bool in parts(field.type))
                own = [f"--{no}{field.name.replace('_', '-')}" for no in ("", *negation)]
                for flag in (*own, *ALIASES.get(field.name, ())):
                    yield Fact(f"playout {name}", f"{flag} defaults to {shown}")
        for flag, learners in default_cases(command.config, {}).items():
            for learner, defaults in learners.items():
                line = " ".join(filter(None, ["playout", name, learner and f"--learner {learner}", flag]))
                yield from (Fact(line, f"{key} is {value!r}") for key, value in defaults.items())


def ask(main, *arguments):
    """What a console script prints when given these arguments, or nothing if it refuses them."""
    with (
        mock.patch.object(sys, "argv", ["playout", *arguments]),
        mock.patch.dict("os.environ", COLUMNS="120"),  # any wider, and boxes stand side by side
        redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")) as printed,
        redirect_stderr(io.StringIO()),
    ):
        try:
            status = main()
        except SystemExit as stop:
            status = stop.code
    printed.seek(0)
    return "" if status else re.sub(r"\x1b\[[\d;]*m", "", printed.read())


def command_facts(name, help_text):
    if help_text:
        yield Fact(name, EXISTS)
    place = 0
    for title, usage, words in rows(help_text):
        if usage.startswith("-"):
            keys = re.findall(r"(?:^|, )(--?\w[\w.-]*)", usage)
            values = usage.rpartition(keys[-1])[2].strip()
            claims = ["takes a value" if values else "is a switch"]
        elif title.startswith("positional"):
            keys, values, claims, place = [f"argument {place}"], usage, [EXISTS], place + 1
        else:
            continue  # the description of a group
        claims += ["takes several values"] * ("..." in values) + ["may repeat"] * ("(repeatable" in words)
        claims += [f"may be {x}" for group in re.findall(r"\{(.*?)\}", values) for x in group.split(",")]
        claims += [f"defaults to {x or 'nothing'}" for x in re.findall(r"\(default: ?(.*)\)$", words)]
        yield from (Fact(name, f"{key} {claim}") for key in keys for claim in claims)
        if words.endswith("(required)"):
            yield Fact(name, f"{' or '.join(keys)} {REQUIRED}")


def rows(help_text):
    """For each row in the boxes of a help text: the title of its box, how it is typed, and its words."""
    for title, box in re.findall(r"╭─ (.*?) ─*╮\n(.*?)╰", help_text, re.DOTALL):
        lines = "\n".join(line[2:-1].rstrip() for line in box.splitlines())
        for row in re.split(r"\n(?=\S)", lines):
            usage, *words = re.split(r"\s{2,}", row.strip())
            yield title, usage, " ".join(words)


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
