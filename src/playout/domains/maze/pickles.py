"""The data sets of Agarwal et al. 2019, which are pickles of dicts and NumPy arrays."""

import random
from pathlib import Path
from typing import Annotated

import numpy as np
import pydantic

from playout.domains.maze.config import LayoutConfig
from playout.domains.maze.maze import Grid, Maze, default_limit, default_start
from playout.errors import InputError, brief
from playout.io import limits
from playout.io.pickles import load_pickle
from playout.io.text import open_bytes
from playout.seeds import derive_seed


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

    The files hold no instructions. As in the original, each maze's is drawn from its paths now.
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
