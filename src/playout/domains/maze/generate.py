"""Random mazes with their paths and instructions."""

import os
import random
from pathlib import Path
from typing import NamedTuple

from playout.domains.maze.config import GenerateConfig, LayoutConfig
from playout.domains.maze.files import write_mazes
from playout.domains.maze.maze import FREE, GOAL, TRAP, Grid, Maze, default_limit, default_start, search_paths
from playout.errors import InputError
from playout.io.files import make_folder
from playout.io.settings import checked
from playout.parallel.ranks import derive_seed

SPLITS = {"train": 240, "dev": 60, "test": 1000}
_ORIGINAL = LayoutConfig()
_PATIENCE = 10_000
"""How many unsolvable mazes in a row show that there are too many traps."""


class Generated(NamedTuple):
    mazes: list[Maze]
    unsolvable: int
    """How many more were drawn, and dropped."""


def random_grid(rng: random.Random, size: int, traps: int) -> Grid:
    """The goal is in a corner. No trap lies in the last row or column, as in the original."""
    inner = range(1, size + 1)
    grid = [[FREE if r in inner and c in inner else TRAP for c in range(size + 2)] for r in range(size + 2)]
    goal = rng.choice((1, size)), rng.choice((1, size))
    grid[goal[0]][goal[1]] = GOAL
    taken = goal, default_start(grid)
    for row, column in rng.sample(
        [(r, c) for r in inner[:-1] for c in inner[:-1] if (r, c) not in taken], traps
    ):
        grid[row][column] = TRAP
    return grid


def generate(count: int, prefix: str, seed: int, layout: LayoutConfig = _ORIGINAL) -> Generated:
    """`count` solvable mazes. Each instruction describes one of its maze's paths, drawn uniformly."""
    size, room = layout.size, (layout.size - 1) ** 2 - 2
    traps = round(2 * size**2 / 7) if layout.traps is None else layout.traps
    if traps > room:
        raise InputError(f"traps should be at most {room} at size {size}, found {traps}")
    rng, dropped, in_a_row = random.Random(seed), 0, 0
    mazes: list[Maze] = []
    while len(mazes) < count:
        grid = random_grid(rng, size, traps)
        start, limit = default_start(grid), default_limit(grid)
        if paths := search_paths(grid, start, limit - 1, layout.max_paths, rng):
            gold, in_a_row = rng.choice(paths), 0
            mazes.append(
                Maze(f"{prefix}-{len(mazes)}", grid, layout._instruction(gold), start, limit, paths, gold)
            )
            continue
        dropped, in_a_row = dropped + 1, in_a_row + 1
        if in_a_row == _PATIENCE:
            raise InputError(
                f"none of {_PATIENCE:,} mazes of size {size} with {traps} traps has a path; use fewer"
            )
    return Generated(mazes, dropped)


def generate_splits(layout: LayoutConfig, seed: int) -> dict[str, Generated]:
    return {
        split: generate(
            vars(layout)[f"{split}_mazes"] or count, split, derive_seed(seed, "mazes", split), layout
        )
        for split, count in SPLITS.items()
    }


def write_splits(config: GenerateConfig, folder: Path) -> dict[str, Generated]:
    """The same mazes that a run with this seed would generate."""
    files = {split: folder / f"{split}.jsonl" for split in SPLITS}
    if taken := [path for path in files.values() if path.exists()]:
        raise InputError(f"{taken[0]} exists already. Choose another --out.")
    splits = generate_splits(config, config.seed)
    make_folder(folder, folder)
    for split, made in splits.items():
        write_mazes(files[split], made.mazes)
    return splits


def generate_mazes(config: GenerateConfig, out: str | os.PathLike[str]) -> dict[str, Path]:
    """Do what `playout maze generate` does, and return the file of each split."""
    return {split: Path(out, f"{split}.jsonl") for split in write_splits(checked(config), Path(out))}
