"""Reading a table of problems for a task whose only description of them is its own test problems."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from playout.core.batch import Batch, has_rows, map_leaves
from playout.errors import InputError, brief
from playout.io.tables import Table, read_table


def read_like(like: Batch, path: Path) -> Batch:
    """Problems with the structure of `like`.

    Each key or field of it is a column, and so is each key in a list of dicts. Problems that
    are one bare tensor or list come from the column `problem`.
    """
    if isinstance(like, list) and isinstance(like[0], dict):
        columns = read_like({key: [row.get(key) for row in like] for key in like[0]}, path)
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    names = iter(expected := _names(like))
    table = read_table(path, expect=expected)
    return map_leaves(lambda part: _column(table, next(names), part), like)


def _names(like: Batch) -> list[str]:
    if has_rows(like):
        return ["problem"]
    parts = (
        like._asdict() if hasattr(like, "_asdict") else vars(like) if dataclasses.is_dataclass(like) else like
    )
    if not isinstance(parts, dict) or any(isinstance(part, dict | tuple) for part in parts.values()):
        raise InputError(
            "these problems have no flat, named parts to match with columns; give Setup a `read`"
        )
    return list(parts)


def _column(table: Table, name: str, like: Any) -> Any:
    if not has_rows(like):
        return like
    if isinstance(like, list):
        kind, kinds = type(like[0]), set(map(type, like)) - {type(None)}
        if str in kinds and len(kinds) > 1 and table.delimiter is None:  # as with answers of 4 and "four"
            return table.as_saved(table.find(name))
        if kind not in (str, int, float, bool, list, tuple, dict):
            raise InputError(
                f"a table cannot hold the {kind.__name__} objects in {name}; give Setup a `read`"
            )
        return table.texts(name).to_list() if kind is str else _cells(table, name, kind)

    sample = torch.as_tensor(like[:1]).cpu()
    cell: Any = bool if sample.dtype == torch.bool else float if sample.is_floating_point() else int
    for _ in sample.shape[1:]:
        cell = list[cell]
    rows = []
    for row, value in enumerate(_cells(table, name, cell)):
        try:
            rows.append(torch.tensor(value, dtype=sample.dtype).view_as(sample[0]))
            fits = np.shape(value) == sample.shape[1:]
        except (ValueError, RuntimeError, OverflowError):
            fits = False
        if not fits:
            expected = f"{str(sample.dtype).removeprefix('torch.')} of shape {list(sample.shape[1:])}"
            raise table.error(row, f"{name} should be {expected}, found {brief(value)}")
    return torch.stack(rows) if isinstance(like, Tensor) else torch.stack(rows).numpy()


def _cells(table: Table, name: str, kind: Any) -> list[Any]:
    if kind is bool:
        flags = table.integers(name)
        if len(wrong := (~flags.is_between(0, 1)).arg_true()):
            raise table.error(wrong[0], f"{name} should be true or false, found {flags[wrong[0]]}")
        return (flags == 1).to_list()
    if kind is int:
        return table.integers(name).to_list()
    return table.numbers(name).to_list() if kind is float else table.values(name, kind)
