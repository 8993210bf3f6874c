"""A log in memory: what happened in each row, checked, and the row's features."""

from collections.abc import Collection, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import chain, combinations
from pathlib import Path

import polars as pl

from playout.domains.slate.config import EvaluateConfig, ReadConfig
from playout.domains.slate.data.cells import Kind, guess_kind, names_in, narrowed, numbers_in, read_cells
from playout.domains.slate.data.formats import Roles, Source, open_log
from playout.domains.slate.data.rules import Rules
from playout.domains.slate.data.sides import SideTable, columns_of, open_sides, with_sides
from playout.errors import InputError, brief
from playout.io.tables import Table, column_key
from playout.io.terminal import logger

log = logger(__name__)

OPEN_BANDIT = "propensity_score"
_OPTIONAL = {
    "propensity": ("propensity", OPEN_BANDIT),
    "time": ("time", "timestamp", "datetime", "date"),
    "session": ("session_id", "session"),
    "query": ("query_id", "query", "qid", "user_id"),
}


@dataclass(frozen=True)
class Log:
    path: Path
    events: pl.DataFrame
    """A column for each of the `Roles`, null if unknown, and what the rules need to know of each row."""
    features: pl.DataFrame
    roles: Roles
    kinds: Mapping[str, Kind]
    ignored: Sequence[str]
    ordered: bool
    sides: Mapping[str, SideTable]
    rules: Rules


def read_training_log(config: ReadConfig) -> Log:
    """Read `config.log`, and work out from its first piece what each column is."""
    given = Roles(**{role: _key(getattr(config, f"{role}_column", None)) for role in vars(Roles())})  # type: ignore[arg-type]
    rules = Rules.read(path) if (path := getattr(config, "rules", None)) else Rules()
    source = open_log(config.log, given, config.log_format, config.allow_pickle)
    pieces = iter(source.pieces)
    first = next(pieces, None)
    if first is None:
        raise InputError(f"{config.log} has no lists")
    by_row = isinstance(config, EvaluateConfig) and (
        config.propensity_kind == "item-position" or OPEN_BANDIT in first
    )
    if by_row and given.list == Roles.list and given.list not in first:
        log.info("%s has no %s, so each row counts as a list of its own", config.log, given.list)
        first = next(pieces := map(_row_by_row, chain([first], pieces)))
    sides = open_sides({"items": config.items, "users": config.users}, given.item, first)
    named = (*config.user_columns, *config.categorical_columns, *config.ignore_columns)
    for role, name in (*vars(given).items(), *(("", name) for name in named)):
        if (
            name is not None
            and name not in first
            and (role or column_key(name) not in columns_of(first, sides.values()))
        ):
            hint = f". If it has another name, give that as --{role}-column." if role else ""
            raise InputError(
                f"{config.log}: expected a column named {name!r}, found {brief(first.frame.columns)}{hint}"
            )
    for first_role, second_role in combinations(
        ("list", "position", "item", "click", "propensity", "score"), 2
    ):
        if (name := getattr(given, first_role)) and name == getattr(given, second_role):
            raise InputError(f"the column {name!r} cannot be both the {first_role} and the {second_role}")
    ignored = set(map(column_key, config.ignore_columns))
    taken = ignored | set(vars(given).values())
    found = {
        role: getattr(given, role) or next((n for n in names if n in first and n not in taken), None)
        for role, names in _OPTIONAL.items()
    }
    roles = replace(given, **found)  # type: ignore[arg-type]
    skipped = ignored | (set(vars(roles).values()) - {roles.item, roles.query, roles.score})
    declared = map(column_key, (*config.categorical_columns, *source.categorical))
    categorical = {roles.item, roles.query, *declared, *(side.key for side in sides.values())}
    kinds: dict[str, Kind] = {roles.score: "number"} if roles.score and roles.score not in ignored else {}
    unusable: set[str] = set()

    def guessed(table: Table) -> Table:
        for name in table.frame.columns:
            if name not in kinds and name not in skipped | unusable:
                if kind := guess_kind(table, name, name in categorical):
                    kinds[name] = kind
                else:
                    unusable.add(name)
        return table

    for table in (first, *(side.table for side in sides.values())):
        guessed(table)
    source = replace(source, pieces=chain([first], map(guessed, pieces)))
    timed = getattr(config, "split", None) == "time"
    return replace(
        read_log(config.log, source, roles, kinds, sides, rules, timed), ignored=sorted(ignored | unusable)
    )


def _row_by_row(table: Table) -> Table:
    return replace(table, frame=table.frame.with_columns(pl.Series(Roles.list, table.places).cast(pl.String)))


def read_log(
    path: Path,
    source: Source,
    roles: Roles,
    kinds: Mapping[str, Kind],
    sides: Mapping[str, SideTable],
    rules: Rules,
    timed: bool = False,
) -> Log:
    """Read a log, or a table of candidates with no positions, whose columns are known."""

    def cells(table: Table) -> pl.DataFrame:
        return pl.DataFrame([*map(narrowed, read_cells(table, kinds))])

    events, features, headers = [], [], set()
    for table in source.pieces:
        ruled = with_sides(table, sides.values(), rules.cells, "rules")
        events.append(_events(table, roles, timed).with_columns(ruled))
        features.append(with_sides(table, sides.values(), cells, "features"))
        headers |= columns_of(table, sides.values())
    if source.note:
        log.info("%s: %s", path, source.note)
    if not source.sparse:
        require_columns(path, kinds, headers)
    joined = pl.concat(features, how="diagonal_relaxed")
    if source.sparse:
        joined = with_zeros(joined, kinds)
    read = Log(
        path, pl.concat(events, how="diagonal"), joined, roles, kinds, (), source.ordered, sides, rules
    )
    _refuse_repeats(read)
    return read


def with_zeros(frame: pl.DataFrame, wanted: Collection[str]) -> pl.DataFrame:
    """The numbers that a sparse file leaves out."""
    absent = [pl.lit(0, pl.Float32).alias(name) for name in wanted if name not in frame]
    return frame.with_columns(pl.col(pl.Float32, pl.Float64).fill_null(0), *absent)


def require_columns(source: Path, wanted: Collection[str], found: Container[str]) -> None:
    if missing := [name for name in wanted if name not in found]:
        more = f" (and {len(missing) - 1} more)" if len(missing) > 1 else ""
        raise InputError(
            f"{source}: expected a column named {missing[0]!r}{more}, as in the training log. "
            "Its cells may be empty, and a side table may give it (--items, --users)."
        )


def _key(name: str | None) -> str | None:
    return name and column_key(name)


def _events(table: Table, roles: Roles, timed: bool) -> pl.DataFrame:
    lists = names_in(table, roles.list)

    def refuse(wrong: pl.Series, column: str, expected: str) -> None:
        if len(rows := wrong.fill_null(False).arg_true()):
            cell = table.frame[column][rows[0]] if column in table else None
            found = "nothing" if cell is None else brief(cell)
            where = f" in list {brief(lists[rows[0]])}" if lists[rows[0]] else ""
            raise table.error(rows[0], f"{column}{where} should be {expected}, found {found}")

    def numbers(column: str | None) -> pl.Series:
        values = table.floats(column or "", optional=True)
        if column in table.frame.columns and values.null_count() > table.frame[column].null_count():
            text = table.texts(column, optional=True).str.strip_chars().str.to_lowercase()
            refuse(values.is_null() & ~text.is_in(["", "na", "null"]), column, "a number")
        return values.fill_nan(None)

    refuse(lists.is_null(), roles.list, "a name or a number")
    position, click, propensity = map(numbers, (roles.position, roles.click, roles.propensity))
    shown = position.is_not_null()
    refuse(position % 1 != 0, roles.position, "a whole number or empty")
    refuse(position < 0, roles.position, "0 or more, or empty for a candidate that was not shown")
    refuse(shown & ~click.is_between(0, 1e30).fill_null(False), roles.click, "a number from 0 up")
    if roles.position in table:
        refuse(~shown & (click > 0), roles.click, f"0 or empty where {roles.position} is empty")
    if roles.propensity is not None and roles.propensity in table:
        within = propensity.is_between(0, 1, closed="right").fill_null(False)
        refuse(shown & ~within, roles.propensity, "above 0 and at most 1")

    items = names_in(table, roles.item)
    refuse(items.is_null(), roles.item, "a name or a number")
    columns = {"list": lists, "item": items, "position": position}
    columns |= {"click": click.fill_null(0).cast(pl.Float32), "propensity": propensity}
    for role in ("session", "query"):
        name = getattr(roles, role) or ""
        columns[role] = names_in(table, name, optional=True).set(table.missing(name), None)
    columns["time"], columns["score"] = numbers(None), numbers(None)
    if roles.score and roles.score in table:
        columns["score"] = numbers_in(table, roles.score).fill_nan(None)
    if roles.time and (timed or roles.query):
        with suppress(*[] if timed else [InputError]):  # then it only helps to notice drift
            columns["time"] = _times(table, roles.time)
    for role in ("baseline", "rank"):
        columns[role] = ranks = numbers(name := getattr(roles, role))
        refuse((ranks % 1 != 0) | (ranks < 0), name, "a rank (1 for the top, and no score) or empty")
    return pl.DataFrame(columns)


def _times(table: Table, column: str) -> pl.Series:
    cells = table.frame[table.find(column)]
    if cells.dtype.is_temporal():
        cells = cells.to_physical().cast(pl.Float64)
    elif not (text := table.texts(column).str.strip_chars()).str.contains(r"^\d{4}[-/]\d\d[-/]\d\d").any():
        cells = table.floats(column)
    else:
        moments = {cell: _moment(cell) for cell in text.unique()}
        cells = text.replace_strict(moments, return_dtype=pl.Float64)
    if len(rows := cells.fill_nan(None).is_null().arg_true()):
        found = brief(table.frame[column][rows[0]])
        raise table.error(
            rows[0], f"{column} should be a number, or a date such as 2026-01-31, found {found}"
        )
    return cells


def _moment(text: str) -> float | None:
    try:
        moment = datetime.fromisoformat(text.replace("/", "-"))
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _refuse_repeats(read: Log) -> None:
    for role in ("position", "baseline", "rank"):
        places = read.events.select("list", role).drop_nulls()
        if len(repeated := places.filter(places.is_duplicated())):
            name, place = repeated.row(0)
            raise InputError(
                f"{read.path}: list {brief(name)} has more than one row with {getattr(read.roles, role)} "
                f"{place:g}; expected each position once in a list"
            )
