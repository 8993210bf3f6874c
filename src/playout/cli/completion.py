"""Completion for a shell, from the same dataclasses that the flags come from."""

import argparse
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

from tyro.conf import Positional, Suppress, arg

from playout.cli.parsing import ALIASES, Command, Options

POSITIONAL, _HIDDEN = get_args(Positional[str])[1], get_args(Suppress[str])[1]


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
        for key, hint in offered(command).items():
            kinds = parts(hint)
            names = [key] if POSITIONAL in kinds else [f"--{key.replace('_', '-')}", *ALIASES.get(key, ())]
            if bool in kinds:
                parser.add_argument(*names, action="store_true")
            elif Path in kinds or str in kinds:
                many = POSITIONAL in kinds and ... in kinds  # as in tuple[Path, ...]
                vars(parser.add_argument(*names, nargs="+" if many else None))["complete"] = shtab.FILE
            else:
                parser.add_argument(*names, choices=[x for x in kinds if isinstance(x, str)] or None)
    print(shtab.complete(root, config.shell))


def offered(command: Command) -> dict[str, Any]:
    """The type of each field that a user can set."""
    hints = get_type_hints(flags := command.flags(), include_extras=True)
    return {x.name: hints[x.name] for x in fields(flags) if _HIDDEN not in parts(hints[x.name])}


def parts(hint: Any) -> list[Any]:
    """The types, literal values and annotations that a hint is made of."""
    return [part for each in get_args(hint) for part in parts(each)] if get_origin(hint) else [hint]


def completing(commands: dict[str, Command]) -> Command:
    return Command(
        "print a script for completion in a shell", _Config, Options, partial(_print_script, commands)
    )
