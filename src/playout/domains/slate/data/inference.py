"""Learning a schema from the training rows of a log, and saying how each column was understood."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Collection
from itertools import pairwise

import numpy as np
import polars as pl
from numpy.typing import NDArray

from playout.domains.slate.config import LogConfig
from playout.domains.slate.data.cells import category, vector_size
from playout.domains.slate.data.log import Log
from playout.domains.slate.data.schema import LIMIT, Category, Features, Number, Schema
from playout.io.tables import column_key
from playout.io.terminal import counted

Rows = NDArray[np.int64]

_SAMPLE = 20_000  # rows from which a number's scaling is taken
_CODES = range(3, 65)  # whole numbers with so few values may well be codes, so they are categories too
_KNOWN, _VALUES = 2, 500_000  # how often a value must occur to have an effect, and the most that may
_COMMON, _VECTORS = 20, 10_000  # the same for having a vector
_RAMPS, _NARROWEST = 4, 0.01  # the numbers are kept in half precision, which blurs a narrower ramp
_SLOTS = 20
_UNORDERED_K = 10


def infer_schema(log: Log, events: pl.DataFrame, training: pl.DataFrame, config: LogConfig) -> Schema:
    """`events` are arranged list by list. Of all but the `training` ones, only their range is used."""
    rows, owner = training["row"].to_numpy(), training["list"].rle_id().to_numpy()
    items, users = _features(log, rows, owner, set(map(column_key, config.user_columns)))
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
        if cells.dtype == pl.Float32:
            if (number := _number(cells, sample)) is None:
                continue
            side.numbers.append(number)
            seen = cells.gather(sample).drop_nans().drop_nulls().to_numpy()
            if not (np.isfinite(seen).all() and (seen % 1 == 0).all() and len(np.unique(seen)) in _CODES):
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
    ramps = _ramps(((tamed - mean) / deviation).clip(-LIMIT, LIMIT))
    return Number(cells.name, float(centre), float(spread), mean, deviation, bool(missing.any()), ramps)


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
    values = sorted((name for name in counts if counts[name] >= _KNOWN), key=lambda n: (-counts[n], n))[
        :_VALUES
    ]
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
