"""The data sets of Agarwal et al. 2019, which are pickles of dicts and NumPy arrays.

Loading a pickle can call anything that the file names. Here every name is refused but the
few that NumPy writes, and those get plain stand-ins: not even NumPy sees the file's values.
"""

import pickle
import random
import re
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic

from playout.domains.maze.config import Recipe
from playout.domains.maze.maze import Grid, Maze, default_limit, default_start
from playout.runtime.errors import InputError, brief
from playout.runtime.seeds import derive_seed
from playout.runtime.text import open_bytes


class _Dtype:
    def __init__(self, code: str, *flags: bool) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code  # the byte order


class _Array(list[Any]):
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        self[:] = _numbers(data, dtype, shape, "F" if fortran else "C")


def _numbers(data: bytes | str, dtype: _Dtype, shape: tuple[int, ...] = (), order: Any = "C") -> Any:
    if not re.fullmatch(r"[<>=|][biuf]\d", dtype.code) or 0 in shape[1:]:
        raise pickle.UnpicklingError(f"it holds an array of {brief(dtype.code)}, where numbers were expected")
    raw = data.encode("latin-1") if isinstance(data, str) else data  # Python 2 wrote bytes as text
    return np.frombuffer(raw, dtype.code).reshape(shape, order=order).tolist()


_STAND_INS = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": None,
    "numpy.core.multiarray._reconstruct": lambda *empty: _Array(),
    "numpy.core.multiarray.scalar": lambda dtype, data: _numbers(data, dtype),
    "numpy.core.numeric._frombuffer": lambda *parts: _numbers(*parts),
    "_codecs.encode": lambda text, encoding: text,
    "collections.OrderedDict": dict,
}


class _Restricted(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (key := f"{module}.{name}".replace("numpy._core", "numpy.core")) not in _STAND_INS:
            raise pickle.UnpicklingError(f"it asks for {brief(f'{module}.{name}')}, which is not plain data")
        return _STAND_INS[key]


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
        try:
            stored = _Restricted(file, encoding="latin-1").load()
        except Exception as error:  # a damaged pickle can raise anything
            raise InputError(f"{path} is not a pickle of mazes: {error}") from None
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
        name, grid, Recipe()._instruction(gold), default_start(grid), default_limit(grid), paths, gold
    )
