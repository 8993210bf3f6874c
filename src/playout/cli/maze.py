"""The commands for the blind maze."""

from dataclasses import dataclass
from pathlib import Path

from playout.cli.parsing import Command, Options
from playout.domains.maze.config import GenerateConfig
from playout.io.terminal import counted


@dataclass(frozen=True, kw_only=True)
class _Folder(Options):
    out: Path = Path("mazes")
    """The folder for the three files. None of them may exist yet."""


def _generate(config: GenerateConfig, options: _Folder) -> None:
    from playout.domains.maze.generate import write_splits

    splits = write_splits(config, options.out)
    counts = {split: len(made.mazes) for split, made in splits.items()}
    unsolvable = sum(made.unsolvable for made in splits.values())
    listed = ", ".join(f"{count:,} {split}" for split, count in counts.items())
    options.show(
        {"out": str(options.out), **counts, "unsolvable": unsolvable},
        f"Wrote {listed} mazes to {options.out}, and dropped {counted(unsolvable, 'unsolvable one')}.\n"
        "To train on them, give the files to playout maze train as --train, --dev and --test.",
    )


COMMANDS = {
    "maze generate": Command(
        "write random mazes with paths and instructions", GenerateConfig, _Folder, _generate
    ),
}
