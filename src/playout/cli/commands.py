"""Every command, in the order that `--help` lists them."""

from playout.cli import completion, doctor, inline, maze, mouselab, report, runs, slate, text
from playout.cli.command import Command, training
from playout.domains.registry import KINDS, config_type


def training_commands() -> dict[str, Command]:
    return {kind.command: training(kind.summary, config_type(name)) for name, kind in KINDS.items()}


def _grouped(*tables: dict[str, Command]) -> dict[str, Command]:
    """Those that begin with the same word, together."""
    every = {name: command for table in tables for name, command in table.items()}
    groups = [name.split()[0] for name in every]
    return dict(sorted(every.items(), key=lambda item: groups.index(item[0].split()[0])))


COMMANDS = _grouped(
    {"demo": training("train a maze policy in seconds, with no download", config_type("maze"))},
    training_commands(),
    *(module.COMMANDS for module in (text, maze, slate, inline, mouselab, report, runs, doctor)),
)
COMMANDS["completion"] = completion.completing(COMMANDS)
