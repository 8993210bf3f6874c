"""The re-ranker that a service loads: one file, one object, one method. The default one needs no torch."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import polars as pl
from numpy.typing import NDArray

from playout.domains.slate.data.cells import is_id, names_in, numbers_in, read_cells
from playout.domains.slate.data.formats import open_log
from playout.domains.slate.data.log import require_columns, with_zeros
from playout.domains.slate.data.rules import GivenRules, Limits, Rules, without_repeats
from playout.domains.slate.data.schema import SERVED, Schema, check_size
from playout.domains.slate.data.sides import SideTable, columns_of, kept_copy, with_sides
from playout.domains.slate.models.served import Batch, Picked, Searcher
from playout.errors import InputError, blaming_excess, brief, describe
from playout.io.folder import RunFolder
from playout.io.states import filled, read_state
from playout.io.tables import Table, column_key, joined

Candidates = pl.DataFrame | Mapping[str, Sequence[Any]] | Sequence[Mapping[str, Any]]
Side = Candidates | str | os.PathLike[str] | None

FILE = "reranker.safetensors"
_FEW = 50
_REQUEST = Path("candidates")


class _Engine(Protocol):
    @property
    def reads(self) -> str | None:
        """The role of a column that it uses, if there is one, besides the features."""

    def __call__(self, batch: Batch, k: int, best_of: int, backfill: bool) -> Iterator[Picked]: ...


class Reranker:
    """Get one from `playout.domains.slate.load`."""

    def __init__(
        self, schema: Schema, engine: _Engine, best_of: int, sides: Sequence[SideTable] = ()
    ) -> None:
        self._schema, self._engine, self._best_of, self._sides = schema, engine, best_of, sides
        self._warned: set[str] = set()

    def rerank(
        self,
        candidates: Candidates,
        k: int | None = None,
        *,
        best_of: int | None = None,
        rules: GivenRules | None = None,
        backfill: bool = False,
    ) -> pl.DataFrame:
        """The rows of `candidates`, in order, with a `rank` (from 1; null if not chosen) and a `score`.

        `candidates` is a polars or pandas frame, a dict of columns or a list of dicts, with the
        feature columns of the training log. Rows with the same list id are one request, and
        with no such column all are. `k`, `best_of` and `rules` replace the re-ranker's own.
        `backfill` adds a column of that name, with the order of the candidates that are left.
        """
        frame = _as_frame(candidates)
        return _with_ranks(frame, self._ranks(Table.from_frame(frame, _REQUEST), k, best_of, rules, backfill))

    def _ranks(
        self, table: Table, k: int | None, best_of: int | None, rules: GivenRules | None, backfill: bool
    ) -> list[pl.Series]:
        for name, value in (("k", k), ("best_of", best_of)):
            if value is not None and (not isinstance(value, int | np.integer) or value < 1):
                raise InputError(f"{name} should be a whole number from 1 up, found {brief(value)}")
        k, best_of = int(k or self._schema.k), int(best_of or self._best_of)
        in_force = self._schema.rules if rules is None else Rules.read(rules)
        (rank, later), score = np.zeros((2, len(table)), np.int64), np.zeros(len(table))
        if len(table):
            with blaming_excess({"k": k, "best_of": best_of}):
                batch, source = self._batch(table, k, in_force)
                for picked in self._engine(batch, k, best_of, backfill):
                    rows = source[picked.rows]
                    rank[rows], score[rows] = picked.places + 1, picked.scores
                    if backfill:
                        later[source[picked.others]] = picked.turns + 1
        whole = {"rank": rank} | ({"backfill": later} if backfill else {})
        ranks = [
            pl.Series(name, [x or None for x in places.tolist()], pl.Int64) for name, places in whole.items()
        ]
        return [ranks[0], pl.Series("score", score), *ranks[1:]]

    def _batch(self, table: Table, k: int, rules: Rules) -> tuple[Batch, NDArray[np.int64]]:
        """The requests end to end, and for each of their rows its row in the table."""
        schema, roles = self._schema, self._schema.roles
        require_columns(table.path, schema.kinds, columns_of(table, self._sides))
        numbers: dict[str, int] = {}
        names = names_in(table, roles.list).to_list() if roles.list in table else [""] * len(table)
        owner = [numbers.setdefault(name, len(numbers)) for name in names]
        source, count = np.argsort(owner, kind="stable"), np.bincount(owner)
        check_size(SERVED, count, np.minimum(count, k), table.path, lambda number: list(numbers)[number])
        cells = with_sides(table, self._sides, lambda part: read_cells(part, schema.kinds), "features")
        cells = schema.with_vectors(cells, table.path)
        items, users = schema.items.encode(cells), schema.users.encode(cells)
        schema.warn_of_unknown(cells, [items[1], users[1]], table.path, self._warned)

        limits, extra = None, None
        ids = (
            items[1][:, 0].tolist()
            if roles.item in schema.kinds
            else names_in(table, roles.item, True).to_list()
        )
        if rules or len({*zip(owner, ids, strict=True)}) < len(ids):
            ids = names_in(table, roles.item, optional=not rules.pin).to_list()
            ruled = with_sides(table, self._sides, rules.cells, repr((rules.exclude, [*rules.cap])))
            limits = without_repeats(rules.limits(ruled, ids, table.path), owner, ids)
            limits = Limits(*(x[source] for x in limits))
        if (role := self._engine.reads) and (name := getattr(roles, role)) in table:
            values = table.numbers(name, optional=True) if role == "click" else numbers_in(table, name)
            extra = values.to_numpy()[source]
        sides = (items, users) if len(count) == 1 else [(x[source], y[source]) for x, y in (items, users)]
        return Batch(count, *sides, limits, extra), source  # type: ignore[call-arg]


def rerank_file(
    reranker: Reranker,
    path: Path,
    k: int | None,
    best_of: int | None,
    *,
    backfill: bool,
    typed: bool,
    text_columns: Sequence[str],
    allow_pickle: bool,
) -> pl.DataFrame:
    """`rerank` for a file in any layout of log. See `Table.restored` for `typed`."""
    schema = reranker._schema
    source = open_log(path, schema.roles, allow_pickle=allow_pickle)
    table = joined(list(source.pieces))
    table.find(schema.roles.list)
    full = replace(table, frame=with_zeros(table.frame, schema.kinds)) if source.sparse else table
    ranks, roles = reranker._ranks(full, k, best_of, None, backfill), schema.roles
    numbers = {name for name, kind in schema.kinds.items() if kind == "number"}
    ids = {roles.list, roles.item, roles.session, roles.query, *filter(is_id, table.frame.columns)}
    ids |= {*schema.kinds} - numbers | {column_key(table.find(name)) for name in text_columns}
    amounts = numbers | {roles.position, roles.click, roles.propensity, "score"}
    return _with_ranks(table.restored(typed=typed, ids=ids, amounts=amounts), ranks)


def _with_ranks(frame: pl.DataFrame, ranks: list[pl.Series]) -> pl.DataFrame:
    """Add the columns. Any that the frame already has are kept, as `input_rank` and so on."""
    names = set(frame.columns)
    for name in names & {column.name for column in ranks}:
        kept = f"input_{name}"
        while kept in names:
            kept = f"input_{kept}"
        frame = frame.rename({name: kept})
    return frame.hstack(ranks)


def _as_frame(candidates: Candidates) -> pl.DataFrame:
    if isinstance(candidates, pl.DataFrame):
        return candidates
    try:
        if hasattr(candidates, "isna"):  # pandas, which polars would convert only with pyarrow
            candidates = candidates.astype(object).where(~candidates.isna(), None).to_dict("list")  # type: ignore[union-attr]
        if isinstance(candidates, str | os.PathLike):
            raise TypeError("a path")
        if isinstance(candidates, Mapping) and _are_short_and_plain(columns := candidates.values()):
            candidates = [dict(zip(candidates, row, strict=True)) for row in zip(*columns, strict=True)]
        return pl.DataFrame(candidates, strict=False, infer_schema_length=None)
    except (TypeError, ValueError, pl.exceptions.PolarsError) as error:
        raise InputError(
            f"candidates should be a data frame, a dict of columns or a list of dicts ({describe(error)})"
        ) from None


def _are_short_and_plain(columns: Collection[Any]) -> bool:
    """Whether polars makes the same of their rows, which it takes in one call and not one a column."""
    if any(type(cells) is not list for cells in columns):
        return False
    sizes = set(map(len, columns))
    return len(sizes) == 1 and 0 < min(sizes) <= _FEW and all(map(_is_plain, columns))


def _is_plain(cells: list[Any]) -> bool:
    types = set(map(type, cells)) - {type(None)}
    if int in types:
        return types <= {int, float} and all(abs(cell or 0) < 2**63 for cell in cells)
    return types <= {float} or types == {str}


def load(
    path: str | os.PathLike[str],
    *,
    device: str = "cpu",
    rules: GivenRules | None = None,
    items: Side = None,
    users: Side = None,
) -> Reranker:
    """The re-ranker of a finished run, from its folder or from a copy of `policy/reranker.safetensors`.

    `rules` replace those of training. So do the side tables `items` and `users`, which only a folder keeps.
    """
    path, given = Path(path), {"items": items, "users": users}
    if not path.is_file():
        folder = RunFolder(path)
        if not (domain := folder.read()["domain"]).startswith("slate"):
            raise InputError(f"{path} is a {domain} run; expected one from playout slate train or online")
        if not (path := folder.policy.with_name(FILE)).is_file():
            raise InputError(f"{folder.path} has not finished; run: {folder.command('resume')}")
        given = {name: kept_copy(folder.data, name) if side is None else side for name, side in given.items()}
    state = filled(*read_state(path, "reranker", "np"))
    if "schema" not in state or not state.keys() & {"shape", "search"}:
        raise InputError(f"{path} holds no re-ranker; expected a run's policy/{FILE}")
    schema = Schema.from_json(state["schema"])
    schema = schema if rules is None else replace(schema, rules=Rules.read(rules))
    keys = {"items": schema.roles.item, "users": "user_id"} | schema.sides
    sides = [_side_table(side, name, keys[name]) for name, side in given.items() if side is not None]
    if "search" in state:
        return Reranker(schema, Searcher(schema, **state["search"]), state["best_of"], sides)
    from playout.domains.slate.models.played import load_generator

    return Reranker(schema, load_generator(path, schema, device), state["best_of"], sides)


def _side_table(side: Any, name: str, key: str) -> SideTable:
    if isinstance(side, str | os.PathLike):
        return SideTable.read(Path(side), key)
    return SideTable(Table.from_frame(_as_frame(side), Path(name)), key)
