"""What a run learns about its columns from the training rows."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Collection
from itertools import pairwise

import numpy as np
import polars as pl
from numpy.typing import NDArray

from playout.domains.slate.config import LogConfig
from playout.domains.slate.data.cells import category, vector_size
from playout.domains.slate.data.log import OPEN_BANDIT, Log
from playout.domains.slate.data.schema import LIMIT, Category, Features, Number, Schema
from playout.errors import InputError
from playout.io.tables import column_key
from playout.io.terminal import counted, logger

_log = logger(__name__)

Rows = NDArray[np.int64]

_SAMPLE = 20_000  # rows from which a number's scaling is taken
_CODES = range(3, 65)  # whole numbers with so few values may well be codes, so they are categories too
_LONG = 10**7  # a column with nothing below this may be codes, however many there are
_KNOWN, _VALUES = 2, 500_000  # how often a value must occur to have an effect, and the most that may
_COMMON, _VECTORS = 20, 10_000  # the same for having a vector
_RAMPS, _FINEST, _ALL_RAMPS = 4, 32, 400  # for each number; the default model has more, up to a total
_NARROWEST = 0.01  # the numbers are kept in half precision, which blurs a narrower ramp
_SLOTS = 20
_UNORDERED_K = 10
_SORTED = 0.6  # by how much more often a number may fall than rise down a list, or rise than fall
_COMPARED, _SCREENED = 6, 100_000  # numbers, and the rows that choose them


def infer_schema(log: Log, events: pl.DataFrame, training: pl.DataFrame, config: LogConfig) -> Schema:
    """`events` are arranged list by list. Of all but the `training` ones, only their range is used."""
    rows, owner = training["row"].to_numpy(), training["list"].rle_id().to_numpy()
    finer = _ALL_RAMPS // max(sum(cells.dtype.is_float() for cells in log.features), 1)
    ramps = (
        int(np.clip(finer, _RAMPS, _FINEST))
        if getattr(config, "learner", "") in ("auto", "search")
        else _RAMPS
    )
    items, users = _features(log, rows, owner, set(map(column_key, config.user_columns)), ramps)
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
    rates = np.bincount(places, seen["click"].to_numpy()) / np.bincount(places)
    falls = seen.sort("list", "place").select(
        (-pl.col("score").diff()).sign().filter(pl.col("place") > 0).sum()
    )
    kind = getattr(config, "propensity_kind", None)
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
        rates=rates.tolist(),
        compared=_compared(items, log, seen, rates) if log.ordered else [],
        score_sign=-1 if falls.item() < 0 else 1,
        by_position=kind == "item-position" if kind else log.roles.propensity == OPEN_BANDIT,
        sides={name: side.key for name, side in log.sides.items()},
        rules=log.rules,
    )


def _compared(items: Features, log: Log, seen: pl.DataFrame, rates: NDArray[np.float64]) -> list[int]:
    """At most a few: those for which the item above tells most about a click, against a stranger.

    A number that the lists are sorted by is left out, since the log never shows what the other order does.
    """
    seen = seen.sort("list", "place").head(_SCREENED)
    places, rows = seen["place"].to_numpy(), seen["row"].to_numpy()
    if not len(own := np.flatnonzero(places)):
        return []
    surprise = (seen["click"].to_numpy() - rates[places])[own]
    strangers = np.random.default_rng(0).permutation(own) - 1

    def evidence(column: int) -> float:
        x = Features([items.numbers[column]], []).encode(log.features[[items.numbers[column].name]][rows])[0]
        near, far = (x[own, 0].astype(float) - x[other, 0] for other in (own - 1, strangers))
        if abs(np.sign(near).sum()) > _SORTED * np.count_nonzero(near):
            return -1
        terms = np.stack([near - far, abs(near) - abs(far), np.sign(near) - np.sign(far)]) * surprise
        return float((terms.sum(1) ** 2 / (np.square(terms).sum(1) + 1e-9)).max())

    scalars = (n for n, x in enumerate(items.numbers) if x.name in log.kinds and x.name != log.roles.score)
    found = sorted((evidence(column), column) for column in scalars)[-_COMPARED:]
    return sorted(column for strength, column in found if strength >= 0)


def _features(
    log: Log, rows: Rows, owner: Rows, user_columns: Collection[str], ramps: int
) -> tuple[Features, Features]:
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
            if (number := _number(cells, sample, ramps)) is None:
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


def _number(cells: pl.Series, sample: Rows, count: int) -> Number | None:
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
    ramps = _ramps(((tamed - mean) / deviation).clip(-LIMIT, LIMIT), count)
    gaps, exact = bool(missing.any()), cells.dtype == pl.Float64
    return Number(cells.name, float(centre), float(spread), mean, deviation, gaps, ramps, exact)


def _ramps(values: NDArray[np.float64], count: int) -> list[list[float]]:
    knots = np.quantile(values, np.linspace(0, 1, count + 1)).tolist()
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
