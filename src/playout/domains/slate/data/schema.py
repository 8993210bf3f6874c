"""What a run learned about its columns, and how that turns any later table into tensors."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray

from playout.domains.slate.data.cells import Kind, category, vector_size
from playout.domains.slate.data.requests import Side
from playout.domains.slate.data.source import Roles
from playout.errors import InputError

LIMIT = 5.0  # standard deviations
_BLOCK = 20_000  # rows standardised at once
_FEW = 20  # rows that are quicker to copy one by one than to hand to the threads of polars


@dataclass(frozen=True)
class Number:
    """x becomes (asinh((x − centre) / spread) − mean) / deviation, which tames a heavy tail."""

    name: str
    centre: float
    spread: float
    mean: float
    deviation: float
    gaps: bool
    """Whether training saw it missing. If so, the network is told when it is."""
    ramps: list[list[float]] = field(default_factory=list)
    """For each stretch between two quantiles of the standardised values: its ends, and how far along it
    the average value lies. Empty in a schema of format 1."""


@dataclass(frozen=True)
class Category:
    name: str
    values: list[str]
    """The commonest first."""
    common: int
    """How many of them were seen often enough to get a vector. The others get one number each."""
    slots: int = 0
    """For a bag, how many of its last entries count."""


@dataclass(frozen=True)
class Features:
    """The columns of the items, or of the users."""

    numbers: list[Number]
    categories: list[Category]
    """Bags come last. The items' first is the item's own name."""

    @cached_property
    def names(self) -> list[str]:
        return list(dict.fromkeys([n.name for n in self.numbers] + [c.name for c in self.categories]))

    @cached_property
    def inputs(self) -> int:
        return len(self.numbers) + sum(number.gaps for number in self.numbers)

    @property
    def starts(self) -> list[int]:
        """All categories are numbered in one series: for each column, a spare number and then its values."""
        return list(accumulate((1 + len(column.values) for column in self.categories), initial=1))[:-1]

    def encode(self, cells: pl.DataFrame, entry: torch.Tensor) -> Side:
        """`cells` has a row for each entry."""
        numbers = torch.empty(len(cells), self.inputs, dtype=torch.float16)
        if self.numbers:
            columns = cells[self.names[: len(self.numbers)]]
            blocks = columns.iter_slices(_BLOCK) if len(cells) > _BLOCK else [columns]
            for block, target in zip(blocks, numbers.split(_BLOCK), strict=True):
                raw = block.to_numpy() if len(block) > _FEW else np.array(block.rows(), np.float64)
                target.copy_(torch.from_numpy(self._standardized(raw)))
        codes = [self._codes(cells.get_column(c.name), c, known) for c, known in self._known]
        categories = np.concatenate([np.empty((len(cells), 0), np.int32), *codes], axis=1)
        return Side(entry, numbers, torch.from_numpy(categories))

    def _standardized(self, raw: NDArray[Any]) -> NDArray[np.float32]:
        centre, spread, mean, deviation, gaps = self._scaling
        values = raw.astype(np.float32, order="C")
        missing = np.isnan(values)
        with np.errstate(over="ignore"):
            values = ((np.arcsinh((values - centre) / spread) - mean) / deviation).clip(-LIMIT, LIMIT)
        values[missing] = 0
        return np.concatenate([values, missing[:, gaps > 0]], axis=1)

    @staticmethod
    def _codes(cells: pl.Series, column: Category, known: dict[str, int]) -> NDArray[np.int32]:
        unseen: dict[str, int] = {}

        def code(name: str) -> int:
            return known.get(name) or unseen.setdefault(name, -1 - len(unseen))

        values = cells.to_list()
        if not column.slots:
            distinct = {cell: code(category(cell)) for cell in dict.fromkeys(values)}
            return np.array([distinct[cell] for cell in values], np.int32)[:, None]
        bags = [[code(name) for name in (bag or ())[-column.slots :]] for bag in values]
        return np.array([bag + [0] * (column.slots - len(bag)) for bag in bags], np.int32)

    @cached_property
    def _scaling(self) -> NDArray[np.float32]:
        return np.array(
            [[n.centre, n.spread, n.mean, n.deviation, n.gaps] for n in self.numbers], "f4"
        ).T.copy()

    @cached_property
    def _known(self) -> Sequence[tuple[Category, dict[str, int]]]:
        return [
            (column, {name: code for code, name in enumerate(column.values, start + 1)})
            for column, start in zip(self.categories, self.starts, strict=True)
        ]


@dataclass(frozen=True)
class Schema:
    roles: Roles
    kinds: dict[str, Kind]
    """The columns that a table of candidates needs."""
    vectors: dict[str, int]
    """The length of each."""
    items: Features
    users: Features
    ordered: bool
    k: int
    top: float
    """The largest response."""
    graded: bool
    """Whether the responses are whole numbers."""
    rates: list[float]
    """The mean response at each position in training: the position-only baseline."""

    @property
    def comparable(self) -> int:
        """How many categories of the items, after their names, can be compared within a list."""
        return sum(not column.slots for column in self.items.categories) - 1

    def with_vectors(self, cells: pl.DataFrame, source: Path) -> pl.DataFrame:
        """`cells`, with the parts of any vector that is missing in every row."""
        for name, size in self.vectors.items():
            if not (found := vector_size(name, cells.columns)):
                cells = cells.with_columns(
                    pl.lit(None, pl.Float32).alias(f"{name}[{i}]") for i in range(size)
                )
            elif found != size:
                raise InputError(
                    f"{source}: {name} should hold {size} numbers, as in training; found {found}"
                )
        return cells

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        def features(side: dict[str, Any]) -> Features:
            return Features(
                [Number(**n) for n in side["numbers"]], [Category(**c) for c in side["categories"]]
            )

        items, users = features(fields["items"]), features(fields["users"])
        return replace(cls(**fields), roles=Roles(**fields["roles"]), items=items, users=users)
