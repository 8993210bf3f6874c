"""Finding the command, and turning the way it ends into a message and an exit status."""

import difflib
import io
import logging
import os
import select
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from playout.cli.commands import COMMANDS
from playout.cli.parsing import Command, check_inputs, parse
from playout.errors import InputError, PlayoutError, blaming_excess, describe, printable
from playout.io.version import __version__
from playout.parallel.ranks import LeaderError, launched_rank


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say(record.getMessage())


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit with 0 on success, 2 on bad input, 130 when interrupted and 1 on any other failure."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a terminal that cannot show all of Unicode
    logger, notes = logging.getLogger("playout"), _Notes()
    logger.setLevel(logging.INFO)
    logger.addHandler(notes)
    try:
        _dispatch(list(sys.argv[1:] if arguments is None else arguments))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except (PlayoutError, OSError) as error:
        if isinstance(error, BrokenPipeError) and _reader_has_gone():  # as with `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        if not isinstance(error.__cause__, LeaderError):
            _say(f"error: {error}")
        return 2 if isinstance(error, InputError) else 1
    finally:
        logger.removeHandler(notes)
    return 0


def _reader_has_gone() -> bool:
    (stdout := select.poll()).register(1, select.POLLERR)
    return bool(stdout.poll(0))


def _say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def _run(command: Command, config: Any, options: Any) -> None:
    if launched_rank() is None:
        check_inputs(config, options)
        command.run(config, options)
        return
    from playout.core.backend import join_ranks

    ranks = join_ranks(f"{config} {options}")
    if not command.shared:
        ranks.on_leader(lambda: command.run(config, options))
    elif ranks.leads:
        command.run(config, replace(options, ranks=ranks))
    else:
        logging.getLogger("playout").setLevel(logging.ERROR)
        with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
            command.run(config, replace(options, ranks=ranks))


def _dispatch(arguments: list[str]) -> None:
    for name, command in COMMANDS.items():
        words = name.split()
        if arguments[: len(words)] == words:
            if {"-h", "--help"} & {*arguments}:
                from playout.cli.help import print_help

                print_help(name, command, arguments[len(words) :])
            config, options = parse(name, command, arguments[len(words) :])
            try:
                with blaming_excess(vars(config)):
                    _run(command, config, options)
            except SystemExit as error:
                raise PlayoutError(f"the task's code raised {describe(error)}") from error
            return
    group = [name for name in COMMANDS if arguments and name.startswith(f"{arguments[0]} ")]
    rest = arguments[bool(group) :]
    if arguments == ["--version"]:
        print(f"playout {__version__}")
    elif rest in ([], ["-h"], ["--help"]):
        print("Train, sample and evaluate policies that are judged by something with no gradient.\n")
        print("usage: playout COMMAND [--help]\n")
        for name in group or COMMANDS:
            print(f"  {name:<19}{COMMANDS[name].summary}")
    else:
        typed = " ".join(arguments[: 1 + bool(group)])
        close = difflib.get_close_matches(typed, group or COMMANDS, n=1)
        hint = f"did you mean {close[0]!r}?" if close else f"expected one of {', '.join(group or COMMANDS)}"
        raise InputError(f"there is no command {typed!r}; {hint}")
