"""From a log to a run's requests: arranged list by list, split, encoded, and kept in the run's folder."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray

from playout.core.batch import take
from playout.domains.slate.config import LogConfig, ReadConfig
from playout.domains.slate.data.formats import TEST_LIST, open_log
from playout.domains.slate.data.inference import explain, infer_schema
from playout.domains.slate.data.log import Log, read_log, read_training_log
from playout.domains.slate.data.requests import Pool, Requests, Side, places_within
from playout.domains.slate.data.rules import Limits, without_repeats
from playout.domains.slate.data.schema import TRAINED, Features, Schema, check_size
from playout.domains.slate.data.sides import SideTable, kept_copy
from playout.errors import InputError, brief
from playout.io import terminal
from playout.io.files import file_hash
from playout.io.tables import read_table, write_table
from playout.io.terminal import counted
from playout.parallel.ranks import derive_seed
from playout.trainer.storage import load_state, save_state

logger = terminal.logger(__name__)

SPLITS = ("train", "dev", "test")
_TENSORS, _NAMES = "log.safetensors", "lists.parquet"
_TEST_PREFIX = "test/"
_DEV_SHARES, _DEV_LISTS = (0.05, 0.15), 1000  # the dev lists are this many, within these shares


@dataclass(frozen=True)
class Dataset:
    schema: Schema
    requests: Requests
    split: torch.Tensor
    """[P], each request's index in `SPLITS`."""

    def part(self, name: str) -> Requests:
        return take(self.requests, (self.split == SPLITS.index(name)).nonzero()[:, 0])

    def share_seen(self, requests: Requests) -> float:
        """The share of `requests` that have the id, the items and the responses of a training or dev list.

        Two logs may number their lists alike. So if most lists with a known id differ, none is counted.
        """
        seen = _contents(take(self.requests, (self.split != SPLITS.index("test")).nonzero()[:, 0]))
        both = _contents(requests).join(seen, on="list", suffix="_seen")
        same = len(both.filter(pl.col("content") == pl.col("content_seen")))
        return min(same / len(requests), 1) if 2 * same > len(both) else 0.0

    def save(self, folder: Path) -> None:
        pool = self.requests.pool
        assert pool.names is not None
        labels = pl.Series("split", SPLITS).gather(self.split.repeat_interleave(self.requests.count).numpy())
        write_table(
            folder / _NAMES, pool.names.rename({"list": "list_id", "item": "item_id"}).with_columns(labels)
        )
        tensors = vars(pool) | {"items": list(pool.items), "users": list(pool.users), "names": None}
        tensors["limits"] = pool.limits and list(pool.limits)
        state = {"pool": tensors, "requests": vars(self.requests) | {"pool": None}, "split": self.split}
        save_state(folder / _TENSORS, "slate-log", {"schema": self.schema.as_json(), **state})

    @classmethod
    def load(cls, folder: Path) -> Self:
        if not exists(folder):
            raise InputError(f"{folder.parent} is damaged: it has no {folder.name}/{_TENSORS}")
        state = load_state(folder / _TENSORS, "slate-log")
        names = read_table(folder / _NAMES).frame.select(list="list_id", item="item_id")
        sides = {side: Side(*state["pool"][side]) for side in ("items", "users")}
        limits = Limits(*state["pool"]["limits"]) if state["pool"].get("limits") else None
        pool = Pool(**state["pool"] | sides | {"names": names, "limits": limits})
        return cls(
            Schema.from_json(state["schema"]), Requests(**state["requests"] | {"pool": pool}), state["split"]
        )


def _contents(requests: Requests) -> pl.DataFrame:
    """A hash of each list's items with their responses, in any order."""
    pool, count = requests.pool, requests.count.numpy()
    assert pool.names is not None
    rows = requests.start.numpy().repeat(count) + places_within(count)
    events = pool.names[rows].with_columns(click=pool.clicks.numpy()[rows])
    found = events.group_by("list").agg(content=(pl.struct("item", "click").hash() // 2**24).sum())
    return found.with_columns(pl.col("list").str.strip_prefix(_TEST_PREFIX))


def exists(folder: Path) -> bool:
    return (folder / _TENSORS).is_file()


def digest(folder: Path) -> str:
    return file_hash(folder / _TENSORS)


def make_dataset(config: LogConfig, needs_clicks: bool = True, reading: ReadConfig | None = None) -> Dataset:
    """Split as `config` says. `reading` is how to read the log, if that is not as in `config`."""
    log = _with_test_log(read_training_log(reading or config), config)
    events = _arranged(log, config.k)
    if unshown := events.filter(pl.col("shown") == 0)["list"].n_unique():
        if unshown == events["list"].n_unique():
            raise InputError(f"{log.path}: no row has a {log.roles.position}, so no list was shown")
        logger.info("left out %s in which nothing was shown", counted(unshown, "list"))
        events = events.filter(pl.col("shown") > 0)
    lists = events.filter(pl.col("list").is_first_distinct())
    if needs_clicks:
        _require_clicks(log, events, "the log")
    split = _split(lists, config)
    training = events.filter(split[events["list"].rle_id().to_numpy()] == 0)
    if needs_clicks:
        _require_clicks(log, training, "the lists kept for training")
    schema = infer_schema(log, events, training, config)
    sizes = ", ".join(f"{count:,} {name}" for name, count in zip(SPLITS, np.bincount(split), strict=True))
    totals = (
        f"{len(lists):,} lists ({sizes}), {len(events):,} rows, {events['click'].sum():,.0f} in responses"
    )
    logger.info("%s: %s. Its columns:\n%s", log.path, totals, explain(schema, log))
    if absent := sorted(log.rules.pin.keys() - {*events["item"].unique()}):
        logger.warning("%s has no item %s, which the rules pin", log.path, brief(absent[0]))
    return Dataset(schema, _requests(log, events, schema), torch.from_numpy(split))


def read_requests(path: Path, schema: Schema, allow_pickle: bool, data: Path = Path()) -> Requests:
    """Another log, or a table of candidates, in order of each list's first row. `data` is the run's."""
    copies = {name: copy for name in schema.sides if (copy := kept_copy(data, name))}
    sides = {name: SideTable.read(copy, schema.sides[name]) for name, copy in copies.items()}
    source = open_log(path, schema.roles, "auto", allow_pickle)
    log = read_log(path, source, schema.roles, schema.kinds, sides, schema.rules)
    events = _arranged(replace(log, ordered=schema.ordered), schema.k).sort("first", maintain_order=True)
    # Runs of the earlier formats rounded long numbers, and know their codes only in that form.
    rounded = {
        n.name: pl.Float32 for side in (schema.items, schema.users) for n in side.numbers if not n.exact
    }
    features = schema.with_vectors(log.features, path).cast(rounded)  # type: ignore[arg-type]
    requests = _requests(replace(log, features=features), events, schema)
    codes = [side.categories.numpy() for side in (requests.pool.items, requests.pool.users)]
    schema.warn_of_unknown(features, codes, path, set())
    return requests


def _require_clicks(log: Log, events: pl.DataFrame, where: str) -> None:
    if not events["click"].sum():
        raise InputError(f"{log.path}: {log.roles.click} is 0 throughout {where}; expected some clicks")


def _with_test_log(log: Log, config: LogConfig) -> Log:
    """Add the column `held`, and the rows of a log that is to be held out."""
    path = config.test_log
    if path is None and (config.log / TEST_LIST).is_file():
        path = config.log / TEST_LIST
    events = log.events.with_columns(held=False)
    if path is None:
        return replace(log, events=events)
    source = open_log(path, log.roles, config.log_format, config.allow_pickle)
    test = read_log(path, source, log.roles, log.kinds, log.sides, log.rules)
    held = test.events.with_columns(held=True)
    if held["list"].is_in(events["list"].implode()).any():  # both files number their lists from the start
        held = held.with_columns(list=_TEST_PREFIX + pl.col("list"))
    features = pl.concat([log.features, test.features], how="diagonal_relaxed")
    return replace(log, events=pl.concat([events, held], how="diagonal"), features=features)


def _arranged(log: Log, k: int | None) -> pl.DataFrame:
    """The events list by list, with each one's `row` in the log, `place` in its list, and the list's `shown`.

    Ties between candidates go to the first, so the logged order is the fallback. Where that would
    tell a policy what the log did or what the labels are, the candidates are shuffled instead.
    """
    events = log.events.with_row_index("row").with_columns(first=pl.col("row").min().over("list"))
    unshown = pl.col("position").is_null()
    if not log.ordered or events["propensity"].is_not_null().any():
        events = events.with_columns(lot=_lots(events["list"]) ^ _lots(events["item"]))
        events = events.with_columns(pl.col("lot") * 0x9E3779B97F4A7C15)
    ties = "row" if events["position"].is_null().all() else "item"
    order = ["list", unshown, "position" if log.ordered else "lot", ties]
    events = events.sort(order, maintain_order=True).with_columns(
        place=pl.int_range(pl.len()).over("list"),
        shown=(~unshown).sum().over("list").cast(pl.Int64).clip(upper_bound=k if log.ordered else None),
    )
    return _ruled(events.sort("list", "lot", maintain_order=True) if "lot" in events else events, log)


def _ruled(events: pl.DataFrame, log: Log) -> pl.DataFrame:
    """With the columns of `Limits`, if there are rules or repeats. Lists with nothing left are dropped."""
    if not log.rules and not events.select("list", "item").is_duplicated().any():
        return events
    items = events["item"].to_list()
    limits = without_repeats(log.rules.limits(events, items, log.path), events["list"].to_list(), items)
    events = events.with_columns(barred=limits.barred, pin=limits.pin)
    if log.rules.cap:
        events = events.with_columns(group=limits.group, room=limits.room)
    usable = ~limits.barred & (limits.room > 0).all(1)
    kept = events.filter(pl.col("list").is_in(events["list"].filter(usable).unique().implode()))
    if not len(kept):
        raise InputError(f"{log.path}: the rules leave no candidate in any list")
    if lost := events["list"].n_unique() - kept["list"].n_unique():
        logger.warning("left out %s in which the rules leave no candidate", counted(lost, "list"))
    return kept


def _limits(events: pl.DataFrame) -> Limits | None:
    if "barred" not in events:
        return None
    none = np.zeros((len(events), 0), np.int64)
    return Limits(*(_tensor(events[name].to_numpy() if name in events else none) for name in Limits._fields))


def _columns(events: pl.DataFrame, schema: Schema) -> dict[str, torch.Tensor]:
    """See `Pool.columns`."""
    roles, columns = schema.roles, {}
    if roles.score:
        columns["score"] = events["score"].fill_null(np.nan) * schema.score_sign
    if roles.query:
        columns["time"] = events["first" if events["time"].has_nulls() else "time"].cast(pl.Float64)
    for role in ("baseline", "rank"):
        if events[role].is_not_null().any():
            columns[role] = _places(events, role)
    return {name: _tensor(column) for name, column in columns.items()}


def _places(events: pl.DataFrame, role: str) -> pl.Series:
    """Only the order of a list's ranks matters, unless they leave gaps for items that the log does not have.

    That is so in a log of shown items alone, with propensities. Then a rank counts only where it is the row's
    own position, and all other rows get −2.
    """
    rank = pl.col(role) - (0 if events[role].min() == 0 else 1)
    dense = pl.col(role).rank("dense").over("list").cast(pl.Int64) - 1
    gaps, complete = events.select(a=(rank != dense).any(), b=pl.col("propensity").is_not_null().all()).row(0)
    if gaps and complete and not events["position"].has_nulls():
        dense = pl.when(rank == pl.col("position").rank("dense") - 1).then("place").otherwise(-2)
    return events.select(dense.fill_null(-1)).to_series()


def _lots(names: pl.Series) -> pl.Series:
    """A number for each name that looks random, and is the same on any machine."""
    lots = {
        name: int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest())
        for name in names.unique()
    }
    return names.replace_strict(lots, return_dtype=pl.UInt64)


def _split(lists: pl.DataFrame, config: LogConfig) -> NDArray[np.int64]:
    """Each list's index in `SPLITS`. No cut falls inside a session, or between lists of the same moment.

    The dev lists are always a random share, since the latest lists are the most useful ones to train on.
    """
    name = pl.col("list")  # which stands in for a missing session, and must not pass for another
    unit = pl.coalesce("session", pl.when(name.is_in(pl.col("session").implode())).then(" " + name), name)
    units = lists.select(unit.rank("dense") - 1).to_series().to_numpy()
    lots = np.random.default_rng(derive_seed(config.seed, "split")).permutation(len(lists))[units]

    def last(among: NDArray[np.bool_], count: float, by: NDArray[Any]) -> NDArray[np.bool_]:
        values, sizes = np.unique(by[among], return_counts=True)
        if len(values) < 2:
            what = "lists or sessions" if by is lots else "distinct times"
            raise InputError(f"{config.log} has too few {what} to hold out for validation and testing")
        later = among.sum() - sizes.cumsum()[:-1]
        return among & (by > values[np.abs(later - count).argmin()])

    test = lists["held"].to_numpy()
    if not test.any():
        moments = lists.select(pl.coalesce("time", "first").min().over(unit)).to_series().to_numpy()
        test = last(~test, config.test_share * len(lists), moments if config.split == "time" else lots)
    wanted = _DEV_LISTS * (4 if getattr(config, "score_column", None) else 1)  # they decide how far to depart
    dev = last(~test, np.clip(wanted, *(share * (~test).sum() for share in _DEV_SHARES)), lots)
    return (2 * test + dev).astype(np.int64)


def _requests(log: Log, events: pl.DataFrame, schema: Schema) -> Requests:
    owner = events["list"].rle_id().to_numpy().astype(np.int64)
    count, lists = np.bincount(owner), events.filter(pl.col("list").is_first_distinct())
    start, shown = np.cumsum(count) - count, lists["shown"].to_numpy()
    order = np.empty_like(owner)
    order[start[owner] + events["place"].to_numpy()] = places_within(count)
    known = shown.all() and not events.filter(pl.col("place") < pl.col("shown"))["propensity"].has_nulls()
    cells = schema.with_vectors(log.features, log.path)
    pool = Pool(
        items=_side(cells, events["row"], schema.items),
        users=_side(cells, events["row"], schema.users),
        clicks=_tensor(events["click"]),
        order=torch.from_numpy(order),
        propensities=_tensor(events["propensity"].fill_null(1)) if known else None,
        names=events.select("list", "item"),
        limits=_limits(events),
        columns=_columns(events, schema),
    )
    length = np.minimum(np.where(shown > 0, shown, count), schema.k)
    query = lists.select(
        pl.coalesce("q" + pl.col("query"), "l" + pl.col("list")).rank("dense").cast(pl.Int64)
    )
    requests = Requests(pool, *map(_tensor, (start, count, length, shown, query.to_series())))
    check_size(TRAINED, count, length, log.path, lambda number: lists["list"][number])
    return requests


def _tensor(values: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(values))


def _side(cells: pl.DataFrame, rows: pl.Series, features: Features) -> Side:
    """Encode each distinct combination of the features once."""
    if not features.names:
        return Side(*map(_tensor, (np.zeros(len(rows), np.int64), *features.encode(cells.head(1)))))
    columns = cells[features.names]
    _, firsts, entry = np.unique(columns.hash_rows().gather(rows), return_index=True, return_inverse=True)
    by_place = np.argsort(firsts)  # so that the numbering does not depend on the hash
    encoded = features.encode(columns[rows.gather(firsts[by_place])])
    return Side(*map(torch.from_numpy, (np.argsort(by_place)[entry], *encoded)))
