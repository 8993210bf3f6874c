"""The commands for the blind maze."""

import json
from dataclasses import dataclass
from pathlib import Path

from playout.cli.command import Command
from playout.cli.parsing import Options
from playout.domains.maze.config import GenerateConfig
from playout.runtime.terminal import printable


@dataclass(frozen=True, kw_only=True)
class _Folder(Options):
    out: Path = Path("mazes")
    """The folder for the three files. None of them may exist yet."""


def _generate(config: GenerateConfig, options: _Folder) -> None:
    from playout.domains.maze.generate import write_splits

    splits = write_splits(config, options.out)
    counts = {split: len(made.mazes) for split, made in splits.items()}
    unsolvable = sum(made.unsolvable for made in splits.values())
    if options.json:
        print(json.dumps({"out": str(options.out), **counts, "unsolvable": unsolvable}))
    else:
        listed = ", ".join(f"{count:,} {split}" for split, count in counts.items())
        print(
            printable(f"Wrote {listed} mazes to {options.out}, and dropped {unsolvable:,} unsolvable ones.")
        )


COMMANDS = {
    "maze generate": Command(
        "write random mazes with paths and instructions", GenerateConfig, _Folder, _generate
    ),
}
