"""What a run learns about its columns from the training rows, and how that turns a table into tensors."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray

from playout.domains.slate.config import LogConfig
from playout.domains.slate.data.cells import Kind, category, vector_size
from playout.domains.slate.data.formats import Roles
from playout.domains.slate.data.log import Log
from playout.domains.slate.data.requests import Pool, Side
from playout.errors import InputError, brief
from playout.io.tables import column_key
from playout.io.terminal import counted, logger

_log = logger(__name__)

_LIMIT = 5.0  # standard deviations
_BLOCK = 20_000  # rows standardised at once
_FEW = 20  # rows that are quicker to copy one by one than to hand to the threads of polars

Rows = NDArray[np.int64]

_SAMPLE = 20_000  # rows from which a number's scaling is taken
_CODES = range(3, 65)  # whole numbers with so few values may well be codes, so they are categories too
_LONG = 10**7  # a column with nothing below this may be codes, however many there are
_KNOWN, _VALUES = 2, 500_000  # how often a value must occur to have an effect, and the most that may
_COMMON, _VECTORS = 20, 10_000  # the same for having a vector
_RAMPS, _NARROWEST = 4, 0.01  # the numbers are kept in half precision, which blurs a narrower ramp
_SLOTS = 20
_UNORDERED_K = 10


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
        raw = raw if self._origins is None else raw.astype(np.float64) - self._origins
        with np.errstate(over="ignore"):
            missing = np.isnan(values := raw.astype(np.float32, order="C"))
            values = ((np.arcsinh((values - centre) / spread) - mean) / deviation).clip(-_LIMIT, _LIMIT)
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
        rows = [[0 if n.exact else n.centre, n.spread, n.mean, n.deviation, n.gaps] for n in self.numbers]
        return np.array(rows, np.float32).T.copy()

    @cached_property
    def _origins(self) -> NDArray[np.float64] | None:
        """The centres that are taken off in double precision, if any are."""
        origins = np.array([n.centre if n.exact else 0.0 for n in self.numbers])
        return origins if origins.any() else None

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

    def warn_of_unknown(self, pool: Pool, source: Path, warned: set[str]) -> None:
        """Name each category that has no value from training. Those in `warned` have been named before."""
        for features, side in ((self.items, pool.items), (self.users, pool.users)):
            highest = side.categories.numpy().max(0).tolist()
            for column, code in zip(features.categories, highest, strict=False):
                if column.values and not (code > 0 or column.slots or column.name in warned):
                    warned.add(column.name)
                    _log.warning(
                        "%s: no %s here is known from training, which had values such as %s. "
                        "The ranks rest on the other columns.",
                        *(source, column.name, brief(column.values[0])),
                    )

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


def infer_schema(log: Log, events: pl.DataFrame, training: pl.DataFrame, config: LogConfig) -> Schema:
    """`events` are arranged list by list. Of all but the `training` ones, only their range is used."""
    rows, owner = training["row"].to_numpy(), training["list"].rle_id().to_numpy()
    items, users = _features(log, rows, owner, set(map(column_key, config.user_columns)))
    if not items.names:
        raise InputError(
            f"{log.path} has no column that tells the items of a list apart. Add a feature of the items, "
            f"or take {log.roles.item} out of --ignore-columns."
        )
    needed = {_column(name, log) for name in items.names + users.names}
    kinds = {name: kind for name, kind in log.kinds.items() if name in needed}
    seen = training.filter(pl.col("place") < pl.col("shown"))
    places = seen["place"].to_numpy() * log.ordered
    clicks, longest = events["click"].to_numpy(), int(events["shown"].to_numpy().max())
    return Schema(
        roles=log.roles,
        kinds=kinds,
        vectors={name: vector_size(name, log.features.columns) for name in kinds if kinds[name] == "vector"},
        items=items,
        users=users,
        ordered=log.ordered,
        k=longest if log.ordered else min(config.k or _UNORDERED_K, longest),
        top=float(clicks.max()) or 1.0,
        graded=bool((clicks % 1 == 0).all()),
        rates=(np.bincount(places, seen["click"].to_numpy()) / np.bincount(places)).tolist(),
    )


def _features(log: Log, rows: Rows, owner: Rows, user_columns: Collection[str]) -> tuple[Features, Features]:
    """The features of the items and of the users. `rows` are the training rows, list by list of `owner`."""
    rng = np.random.default_rng(0)
    sample = rows[np.sort(rng.permutation(len(rows))[:_SAMPLE])]
    pairs = rng.permutation(np.flatnonzero(owner[1:] == owner[:-1]))[:_SAMPLE]
    items, users = Features([], []), Features([], [])
    for cells in sorted(log.features, key=lambda c: (c.name != log.roles.item, c.dtype == pl.List, c.name)):
        is_item = cells.name == log.roles.item
        steady = len(pairs) and cells.gather(rows[pairs]).equals(cells.gather(rows[pairs + 1]))
        side = users if not is_item and (steady or _column(cells.name, log) in user_columns) else items
        if cells.dtype.is_float():
            if (number := _number(cells, sample)) is None:
                continue
            side.numbers.append(number)
            seen = cells.gather(sample).drop_nans().drop_nulls().to_numpy()
            if not (np.isfinite(seen).all() and (seen % 1 == 0).all() and len(np.unique(seen)) in _CODES):
                if number.exact and (seen >= _LONG).all() and len(np.unique(seen)) > _CODES[-1]:
                    said = (
                        f"{cells.name} is read as an amount, so {seen[0]:.0f} is much like {seen[0] + 1:.0f}"
                    )
                    _log.warning(
                        "%s: %s. If it holds codes, add --categorical-columns %s.", log.path, said, cells.name
                    )
                continue
        column, distinct = _category(cells.gather(rows))
        if is_item or (distinct > 1 and column.values):
            side.categories.append(column)
    return items, users


def _column(feature: str, log: Log) -> str:
    """The log's column that a feature comes from, which differs for the parts of a vector."""
    return feature if feature in log.kinds else feature.rpartition("[")[0]


def _number(cells: pl.Series, sample: Rows) -> Number | None:
    values = cells.to_numpy()
    missing = np.isnan(values)
    finite = values[np.isfinite(values)]
    if not len(finite) or (finite.min() == finite.max() and not missing.any()):
        return None
    seen = values[sample][np.isfinite(values[sample])].astype(np.float64)
    seen = seen if len(seen) else finite.astype(np.float64)
    low, centre, high = np.quantile(seen, [0.1, 0.5, 0.9])
    spread = (high - low) / 2 or seen.std() or float(finite.max() - finite.min()) or 1.0
    tamed = np.arcsinh((seen - centre) / spread)
    mean, deviation = float(tamed.mean()), float(tamed.std()) or 1.0
    ramps = _ramps(((tamed - mean) / deviation).clip(-_LIMIT, _LIMIT))
    gaps, exact = bool(missing.any()), cells.dtype == pl.Float64
    return Number(cells.name, float(centre), float(spread), mean, deviation, gaps, ramps, exact)


def _ramps(values: NDArray[np.float64]) -> list[list[float]]:
    knots = np.quantile(values, np.linspace(0, 1, _RAMPS + 1)).tolist()
    return [
        [low, high, float(((values - low) / (high - low)).clip(0, 1).mean())]
        for low, high in pairwise(knots)
        if high - low > _NARROWEST
    ]


def _category(cells: pl.Series) -> tuple[Category, int]:
    """The column, and how many values it has in all."""
    slots = 0
    if cells.dtype == pl.List:
        slots = min(int(cells.list.len().fill_null(0).to_numpy().max()), _SLOTS)
        cells = cells.list.tail(_SLOTS).explode().drop_nulls()
    counts: Counter[str] = Counter()
    for cell, count in cells.alias("cell").value_counts().iter_rows():
        counts[category(cell)] += count
    known = (name for name in counts if counts[name] >= _KNOWN)
    values = sorted(known, key=lambda name: (-counts[name], name))[:_VALUES]
    common = sum(counts[name] >= _COMMON for name in values[:_VECTORS])
    return Category(cells.name, values, common, slots), len(counts)


def explain(schema: Schema, log: Log) -> str:
    """How each column was understood."""
    lines: dict[str, list[str]] = defaultdict(list)
    for role, name in vars(schema.roles).items():
        if name is not None:
            lines["response" if role == "click" else role].append(name)
    for side, features in (("item", schema.items), ("user", schema.users)):
        numbers = {number.name for number in features.numbers}
        for column in features.categories:
            label = "number and category" if column.name in numbers else "bag" if column.slots else "category"
            lines[f"{side} {label}"].append(f"{column.name} ({counted(len(column.values), 'value')})")
        coded = {column.name for column in features.categories}
        for number in features.numbers:
            name = _column(number.name, log)
            label = "vector" if name != number.name else "number with gaps" if number.gaps else "number"
            if name not in coded and name not in lines[f"{side} {label}"]:
                lines[f"{side} {label}"].append(name)
    lines["constant or unique"] = [name for name in log.kinds if name not in schema.kinds]
    lines["ignored"] = list(log.ignored)
    return "\n".join(
        textwrap.fill(", ".join(names), 110, initial_indent=f"  {label:<26}", subsequent_indent=" " * 28)
        for label, names in lines.items()
        if names
    )
