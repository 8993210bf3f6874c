"""Batches: anything with one row for each problem or episode.

A batch is a tensor or array (rows first), a list (one item a row), or a dict, tuple,
NamedTuple or dataclass of batches. Any other value inside one is shared by all rows.
"""

import copy
import dataclasses
import hashlib
import json
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from playout.errors import InputError

Batch: TypeAlias = Any
B = TypeVar("B")


def map_leaves(function: Callable[..., Any], first: Batch, *others: Batch) -> Batch:
    """Apply `function` to the matching leaves of batches that have one structure."""
    if isinstance(first, Tensor):  # by far the commonest case, so it comes first
        return function(first, *others)
    if isinstance(first, dict):
        return {key: map_leaves(function, item, *(o[key] for o in others)) for key, item in first.items()}
    if isinstance(first, tuple):
        items = [map_leaves(function, *group) for group in zip(first, *others, strict=True)]
        return type(first)(*items) if hasattr(first, "_fields") else tuple(items)
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        mapped = copy.copy(first)
        for field in dataclasses.fields(first):
            parts = (getattr(batch, field.name) for batch in (first, *others))
            object.__setattr__(mapped, field.name, map_leaves(function, *parts))
        return mapped
    return function(first, *others)


def leaves(batch: Batch) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, batch)
    return found


def has_rows(leaf: Any) -> bool:
    return isinstance(leaf, list) or (isinstance(leaf, Tensor | np.ndarray) and leaf.ndim > 0)


def count_rows(batch: Batch, name: str = "problems") -> int:
    sizes = {len(leaf) for leaf in leaves(batch) if has_rows(leaf)}
    if not sizes:
        raise InputError(
            f"{name} should be a tensor, a list, or a dict or tuple of them; found {type(batch)}"
        )
    if len(sizes) > 1:
        raise InputError(f"every part of {name} should have the same number of rows; found {sorted(sizes)}")
    return sizes.pop()


def take(batch: B, rows: Tensor) -> B:
    """The given rows of a batch. They may repeat."""

    def pick(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.index_select(0, rows.to(leaf.device)) if leaf.ndim else leaf
        if isinstance(leaf, list):
            return [leaf[row] for row in rows.tolist()]
        return leaf[rows.cpu().numpy()] if has_rows(leaf) else leaf

    return map_leaves(pick, batch)


def to_device(batch: B, device: torch.device) -> B:
    return map_leaves(lambda leaf: leaf.to(device) if isinstance(leaf, Tensor) else leaf, batch)


def select_rows(owner: object, state: B, rows: Tensor) -> B:
    """Rows of a task's state or a policy's memory: by the owner's `select` if it has one."""
    return getattr(owner, "select", take)(state, rows)


def fingerprint(batch: Batch) -> str:
    """A hash of a batch's content. An object with no plain content counts only by its type."""

    def plain(value: Any) -> Any:
        if isinstance(value, Tensor):
            value = value.detach().cpu()
            value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return [value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        return leaves(value) if dataclasses.is_dataclass(value) else type(value).__name__

    return hashlib.sha256(json.dumps(batch, default=plain, skipkeys=True).encode()).hexdigest()


def row_keys(batch: Batch) -> Iterator[Hashable]:
    """For each row, a key that equal rows share, however many zeros pad them."""

    def keys(leaf: Any) -> Iterator[Hashable]:
        if isinstance(leaf, Tensor):
            leaf = (leaf.float() if leaf.dtype == torch.bfloat16 else leaf).detach().cpu().numpy()
        if isinstance(leaf, list) or leaf.dtype.hasobject:
            return map(repr, leaf)
        return (row.tobytes().rstrip(b"\0") for row in leaf.reshape(len(leaf), leaf.size // len(leaf)))

    return zip(*(keys(leaf) for leaf in leaves(batch) if has_rows(leaf)), strict=True)
