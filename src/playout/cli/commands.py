"""Every command, in the order that `--help` lists them."""

from playout.cli import completion, doctor, inline, labelling, maze, mouselab, runs, slate, text
from playout.cli.parsing import Command


def _grouped(*tables: dict[str, Command]) -> dict[str, Command]:
    """Those that begin with the same word, together."""
    every = {name: command for table in tables for name, command in table.items()}
    groups = [name.split()[0] for name in every]
    return dict(sorted(every.items(), key=lambda item: groups.index(item[0].split()[0])))


COMMANDS = _grouped(
    {"demo": runs.DEMO},
    runs.training_commands(),
    *(module.COMMANDS for module in (text, labelling, maze, slate, inline, mouselab, runs, doctor)),
)
COMMANDS["completion"] = completion.completing(COMMANDS)
