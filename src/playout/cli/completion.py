"""Completion for a shell, from the same dataclasses that the flags come from."""

import argparse
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

from tyro.conf import Positional, arg

from playout.cli.command import Command
from playout.cli.parsing import Options

_POSITIONAL = get_args(Positional[str])[1]


@dataclass(frozen=True, kw_only=True)
class _Config:
    """Print a script that completes commands, flags and their choices.

    To use it, add this to ~/.bashrc: eval "$(playout completion bash)"
    """

    shell: Annotated[Positional[Literal["bash", "zsh", "tcsh"]], arg(metavar="SHELL")]
    """bash, zsh or tcsh."""


def _print_script(commands: dict[str, Command], config: _Config, options: Options) -> None:
    import shtab

    root = argparse.ArgumentParser("playout")
    root.add_argument("--version", action="store_true")
    groups = {"": root.add_subparsers()}
    for name, command in commands.items():
        group, _, word = name.rpartition(" ")
        if group not in groups:
            groups[group] = groups[""].add_parser(group, help=f"the {group} commands").add_subparsers()
        parser = groups[group].add_parser(word, help=command.summary)
        hints: dict[str, list[Any]] = {}
        for kind in (command.config, command.options):
            every = get_type_hints(kind, include_extras=True)
            hints |= {
                field.name: _parts(every[field.name]) for field in fields(kind) if field.name != "ranks"
            }
        for key, parts in hints.items():
            flag = key if _POSITIONAL in parts else f"--{key.replace('_', '-')}"
            if bool in parts:
                parser.add_argument(flag, action="store_true")
            elif Path in parts or str in parts:
                many = _POSITIONAL in parts and ... in parts  # as in tuple[Path, ...]
                vars(parser.add_argument(flag, nargs="+" if many else None))["complete"] = shtab.FILE
            else:
                parser.add_argument(flag, choices=[part for part in parts if isinstance(part, str)] or None)
    print(shtab.complete(root, config.shell))


def _parts(hint: Any) -> list[Any]:
    """The types, literal values and annotations that a hint is made of."""
    return [part for each in get_args(hint) for part in _parts(each)] if get_origin(hint) else [hint]


def completing(commands: dict[str, Command]) -> Command:
    return Command(
        "print a script for completion in a shell", _Config, Options, partial(_print_script, commands)
    )
