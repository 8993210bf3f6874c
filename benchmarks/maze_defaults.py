"""The maze with its default network: other instructions, and no searched paths at all."""

from collections.abc import Iterator

from _seeds import on_every_seed, percent
from _timing import print_table

from playout.domains.maze import MazeConfig

METHODS = {
    "none": MazeConfig(),
    "`--vocabulary 3 1 4 2`": MazeConfig(vocabulary=(3, 1, 4, 2)),
    "`--order forward`": MazeConfig(order="forward"),
    "`--paths none`": MazeConfig(paths="none"),
}


def rows() -> Iterator[list[object]]:
    for name, found in on_every_seed(METHODS):
        figures = [percent(found[key]) for key in ("success", "exact_match")]
        passing = sum(success >= 0.95 for success in found["success"])
        yield [
            name,
            *figures,
            f"{100 * min(found['exact_match']):.1f}",
            passing,
            f"{max(found['seconds']):.1f}",
        ]


if __name__ == "__main__":
    header = ["Flags", "Success, %", "Exact match, %", "Worst exact match, %", "Seeds at 95%", "Most seconds"]
    print_table("Maze defaults, 1,000 test mazes, 10 seeds", header, rows())
