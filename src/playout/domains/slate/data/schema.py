"""What a run knows about its columns, and how that turns a table into arrays. It needs no torch."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from playout.domains.slate.data.cells import Kind, category, folded, vector_size
from playout.domains.slate.data.formats import Roles
from playout.domains.slate.data.rules import Rules
from playout.errors import InputError, brief
from playout.io.limits import Size
from playout.io.terminal import logger

_log = logger(__name__)

TRAINED, SERVED = (Size(most, "candidates times picks") for most in (100_000, 1_000_000))
"""How large one request may be, since every pick scores every candidate."""

LIMIT = 5.0  # standard deviations
_BLOCK = 20_000  # rows standardised at once
_NAMES = 1000  # values of a category, beyond which they are ids and not words
_FEW = 20  # rows that are quicker to copy one by one than by column, if there are more columns

_PART = re.compile(r"(.*?)(\d+)]?")

Encoded = tuple[NDArray[np.float16], NDArray[np.int32]]
"""A side's standardised numbers [U, F], and its categories [U, S]."""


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
    exact: bool = False
    """Whether it has whole numbers too long for single precision. Never in formats 1 and 2."""

    @property
    def unit(self) -> float:
        """What 1 of the standardised value is of x, near the centre."""
        return self.spread * self.deviation


@dataclass(frozen=True)
class Category:
    name: str
    values: list[str]
    """The commonest first."""
    common: int
    """How many of them were seen often enough to get a vector. The others get one number each."""
    slots: int = 0
    """For a bag, how many of its last entries count."""

    @cached_property
    def spellings(self) -> dict[str, str]:
        """Each value by its `folded` form, unless they are as many as ids."""
        return {} if self.slots or len(self.values) > _NAMES else {folded(x): x for x in self.values}

    def lookalike(self, cells: pl.Series) -> tuple[str, str] | None:
        """The first new value that is a known one but for its spelling, and that one."""
        for name in map(category, dict.fromkeys(cells.to_list()) if self.spellings else ()):
            if (known := self.spellings.get(folded(name), name)) != name and name not in self.values:
                return name, known
        return None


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

    @cached_property
    def families(self) -> list[dict[int, int]]:
        """Numbers whose names differ only in a last index, as a vector's do: each index, and its column."""
        found: dict[str, dict[int, int]] = defaultdict(dict)
        for column, number in enumerate(self.numbers):
            if part := _PART.fullmatch(number.name):
                found[part[1]][int(part[2])] = column
        return [family for family in found.values() if len(family) > 2][:8]

    def encode(self, cells: pl.DataFrame) -> Encoded:
        numbers = np.empty((len(cells), self.inputs), np.float16)
        if self.numbers:
            names = self.names[: len(self.numbers)]
            for start in range(0, len(cells), _BLOCK):
                block = cells.slice(start, _BLOCK) if len(cells) > _BLOCK else cells
                if len(names) > _FEW >= len(block):
                    raw = np.array(block[names].rows(), np.float64)
                else:  # column by column, since a whole frame waits for the threads of polars
                    raw = np.array([block.get_column(name).to_numpy() for name in names], np.float64).T
                numbers[start : start + _BLOCK] = self._standardized(raw)
        codes = [self._codes(cells.get_column(c.name), c, known) for c, known in self.known]
        return numbers, np.concatenate([np.empty((len(cells), 0), np.int32), *codes], axis=1)

    def _standardized(self, raw: NDArray[Any]) -> NDArray[np.float32]:
        centre, spread, mean, deviation, gaps = self.scaling
        raw = raw if self.origins is None else raw.astype(np.float64) - self.origins
        with np.errstate(over="ignore"):
            missing = np.isnan(values := raw.astype(np.float32, order="C"))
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
    def scaling(self) -> NDArray[np.float32]:
        rows = [[0 if n.exact else n.centre, n.spread, n.mean, n.deviation, n.gaps] for n in self.numbers]
        return np.array(rows, np.float32).T.copy()

    @cached_property
    def origins(self) -> NDArray[np.float64] | None:
        """The centres that are taken off in double precision, if any are."""
        origins = np.array([n.centre if n.exact else 0.0 for n in self.numbers])
        return origins if origins.any() else None

    @cached_property
    def known(self) -> Sequence[tuple[Category, dict[str, int]]]:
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
    compared: list[int] = field(default_factory=list)
    """The items' numbers that are compared within a list."""
    score_sign: int = 1
    """−1 if the logging ranker puts a lower score first."""
    by_position: bool = False
    """Whether a propensity is by item and position, whatever is above."""
    sides: dict[str, str] = field(default_factory=dict)
    """The key column of the `items` and of the `users`, if they came in side tables."""
    rules: Rules = field(default_factory=Rules)

    @property
    def comparable(self) -> int:
        """How many categories of the items, after their names, can be compared within a list."""
        return max(sum(not column.slots for column in self.items.categories) - 1, 0)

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

    def warn_of_unknown(
        self, cells: pl.DataFrame, codes: Sequence[NDArray[np.int32]], source: Path, warned: set[str]
    ) -> None:
        """Name each category whose values are all new, or new only in spelling. `warned` has those named."""
        for features, side in zip((self.items, self.users), codes, strict=True):
            ranges = zip(features.categories, side.min(0).tolist(), side.max(0).tolist(), strict=False)
            for column, lowest, highest in ranges:
                if column.name in warned:
                    continue
                if column.values and not (highest > 0 or column.slots):
                    _log.warning(
                        "%s: no %s here is known from training, which had values such as %s. "
                        "The ranks rest on the other columns.",
                        *(source, column.name, brief(column.values[0])),
                    )
                    warned.add(column.name)
                elif lowest < 0 and (alike := column.lookalike(cells.get_column(column.name))):
                    message = "%s: in %s, %s is new, and does not count as training's %s"
                    _log.warning(message, source, column.name, *map(brief, alike))
                    warned.add(column.name)

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        def features(side: dict[str, Any]) -> Features:
            return Features(
                [Number(**n) for n in side["numbers"]], [Category(**c) for c in side["categories"]]
            )

        items, users = features(fields["items"]), features(fields["users"])
        roles, rules = Roles(**fields["roles"]), Rules(**fields.get("rules", {}))
        return replace(cls(**fields), roles=roles, items=items, users=users, rules=rules)


def check_size(
    limit: Size,
    counts: NDArray[np.int64],
    lengths: NDArray[np.int64],
    source: Path,
    name_of: Callable[[int], str],
) -> None:
    """`name_of` gives the name of a request's list from its number."""
    worst = int((counts * lengths).argmax())
    if (size := int(counts[worst] * lengths[worst])) > limit.usual:
        which = f"list {brief(name)}" if (name := name_of(worst)) else "the request"
        asked = f"{lengths[worst]:,} picks (see -k) from {counts[worst]:,} candidates"
        limit.check(size, f"{source}: {which}, with {asked},")
