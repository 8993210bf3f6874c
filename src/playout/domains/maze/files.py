"""Maze files: a table with a row for each maze, or one of the pickles of Agarwal et al. 2019."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import polars as pl
import pydantic

from playout.domains.maze.config import LayoutConfig
from playout.domains.maze.maze import FREE, GOAL, TRAP, Grid, Maze, default_limit, default_start
from playout.errors import InputError, brief
from playout.io import limits
from playout.io.pickles import load_pickle
from playout.io.tables import Table, read_table, write_table
from playout.io.terminal import counted, logger
from playout.io.text import open_bytes
from playout.parallel.ranks import derive_seed

log = logger(__name__)

MAX_STEPS = 1000
"""The longest instruction, and the highest step limit."""


def write_mazes(path: Path, mazes: Sequence[Maze]) -> None:
    write_table(path, pl.DataFrame([vars(maze) for maze in mazes], infer_schema_length=None))


def read_mazes(path: Path, tokens: int, seed: int = 0) -> list[Maze]:
    """Read and check mazes whose instructions use the tokens 1 to `tokens`. `seed` draws a pickle's."""
    if not is_pickle(path):
        return _read_table(path, tokens)
    mazes, pathless = read_pickle(path, seed)
    for maze in mazes:
        if fault := _grid_fault(maze.grid) or _fault(maze, tokens):
            raise InputError(f"{path}: maze {brief(maze.name)}: {fault}")
    if not mazes:
        raise InputError(f"{path} holds no maze with a path")
    if pathless:
        log.warning("%s: left out %s, with no path to describe", path, counted(pathless, "unsolvable maze"))
    return mazes


@dataclass(frozen=True)
class _MazeTable(Table):
    """Its errors name the maze as well as the line."""

    names: Sequence[str] = ()

    def error(self, row: int, message: str) -> InputError:
        return super().error(row, f"maze {brief(self.names[row])}: {message}")


def _read_table(path: Path, tokens: int) -> list[Maze]:
    plain = read_table(path, expect=["grid", "instruction"])
    names = [
        str(row) if name is None else name for row, name in enumerate(plain.texts("name", optional=True))
    ]
    table = _MazeTable(**{field.name: getattr(plain, field.name) for field in fields(plain)}, names=names)
    columns: list[list[Any]] = [
        names,
        table.values("grid", list[list[int]]),
        table.values("instruction", list[int]),
        table.values("start", tuple[int, int], optional=True),
        table.integers("limit", optional=True).to_list(),
        table.values("paths", list[list[int]], optional=True),
        table.values("gold", list[int], optional=True),
    ]
    mazes = []
    for row, (name, grid, instruction, start, limit, paths, gold) in enumerate(zip(*columns, strict=True)):
        if not (fault := _grid_fault(grid)):
            limit = default_limit(grid) if limit is None else limit
            mazes.append(Maze(name, grid, instruction, start or default_start(grid), limit, paths, gold))
            fault = _fault(mazes[-1], tokens)
        if fault:
            raise table.error(row, fault)
    return mazes


def _grid_fault(grid: list[list[int]]) -> str | None:
    if len(grid) < 3 or len({len(row) for row in grid}) > 1 or len(grid[0]) < 3:
        return f"the grid should be a rectangle of at least 3 by 3, found rows of {brief([*map(len, grid)])}"
    values = {value for row in grid for value in row}
    if unknown := values - {FREE, TRAP, GOAL}:
        return f"a cell should be 0 (free), -1 (trap) or 1 (goal), found {min(unknown)}"
    if {*grid[0], *grid[-1], *(row[0] for row in grid), *(row[-1] for row in grid)} != {TRAP}:
        return "the grid should include its border, with -1 in every cell of it"
    return None if GOAL in values else "the grid has no goal"


def _fault(maze: Maze, tokens: int) -> str | None:
    row, column = maze.start
    if not (0 <= row < len(maze.grid) and 0 <= column < len(maze.grid[0]) and maze.grid[row][column] == FREE):
        return f"the start {list(maze.start)} should be a free cell"
    if not 1 <= maze.limit <= MAX_STEPS:
        return f"the limit should be from 1 to {MAX_STEPS}, found {maze.limit}"
    for path in (maze.paths or []) + ([] if maze.gold is None else [maze.gold]):
        if not (set(path) <= {0, 1, 2, 3} and maze.is_solved_by(path)):
            return f"the path {path} does not end at the goal"
    if not 1 <= len(maze.instruction) <= MAX_STEPS:
        return f"the instruction should have 1 to {MAX_STEPS} tokens, found {len(maze.instruction)}"
    if unknown := [token for token in maze.instruction if not 1 <= token <= tokens]:
        hint = "; --tokens sets a new run's range" * (unknown[0] > 0)
        return f"instruction tokens should be from 1 to {tokens}, found {unknown[0]}{hint}"
    return None


class _State(pydantic.BaseModel):
    grid: Annotated[Grid, pydantic.Field(min_length=1)]


class _Trajectory(pydantic.BaseModel):
    actions: list[Annotated[int, pydantic.Field(ge=0, le=3)]]


class _Environment(pydantic.BaseModel):
    env_state: _State
    trajs: list[_Trajectory]


def is_pickle(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith((".pkl", ".pickle"))


def read_pickle(path: Path, seed: int) -> tuple[list[Maze], int]:
    """The mazes in the order of their names, unchecked, and how many more have no path.

    The files are pickles of dicts and NumPy arrays, with no instructions.
    As in the original, each maze's is drawn from its paths now.
    """
    with open_bytes(path) as file:
        stored = load_pickle(file, path, limits.unpacked(path), np.ndarray.tolist)
    if not isinstance(stored, dict):
        raise InputError(f"{path} should hold a dict from names to mazes, found {type(stored).__name__}")
    mazes = []
    for name in sorted(stored, key=str):
        try:
            entry = _Environment.model_validate(stored[name])
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            part = ".".join(map(str, first["loc"])) or "the entry"
            raise InputError(f"{path}: maze {brief(name)}: {part}: {first['msg']}") from None
        if paths := [trajectory.actions for trajectory in entry.trajs]:
            mazes.append(_maze(str(name), entry.env_state.grid, paths, seed))
    return mazes, len(stored) - len(mazes)


def _maze(name: str, grid: Grid, paths: list[list[int]], seed: int) -> Maze:
    gold = random.Random(derive_seed(seed, "gold", name)).choice(paths)
    return Maze(
        name, grid, LayoutConfig()._instruction(gold), default_start(grid), default_limit(grid), paths, gold
    )
