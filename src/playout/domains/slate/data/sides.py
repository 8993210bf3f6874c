"""Side tables: a row for each item or each user, whose columns are joined to a log or a request."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path
from typing import Self

import polars as pl

from playout.domains.slate.data.cells import names_in
from playout.errors import InputError, brief
from playout.io.tables import Table, read_table
from playout.io.terminal import logger

log = logger(__name__)

Read = Callable[[Table], pl.DataFrame]
"""Gives what is wanted of a table's columns, with a row for each of its rows, or no column at all."""


class SideTable:
    def __init__(self, table: Table, key: str) -> None:
        self.table, self.key, self.warned = table, table.find(key), False
        self.rows: dict[str, int] = {}
        for row, name in enumerate(names_in(table, key).to_list()):
            if self.rows.setdefault(name, row) != row:
                raise table.error(row, f"{key} {brief(name)} comes twice; expected one row for each")
        self._read: dict[Hashable, pl.DataFrame] = {}

    @classmethod
    def read(cls, path: Path, key: str) -> Self:
        return cls(read_table(path, [key]), key)

    def rows_for(self, table: Table) -> list[int]:
        """One past the last stands for a key that it lacks."""
        names, absent = names_in(table, self.key, optional=True).to_list(), len(self.table)
        rows = [self.rows.get(name, absent) for name in names]
        if not self.warned and (
            lost := [x for x, row in zip(names, rows, strict=True) if x and row == absent]
        ):
            self.warned = True
            log.warning(
                "%s has no row for the %s of %d in %d rows of %s, such as %s. Their cells count as empty.",
                *(self.table.path, self.key, len(lost), len(rows), table.path, brief(lost[0])),
            )
        return rows

    def cells(self, read: Read, purpose: Hashable) -> pl.DataFrame:
        """With a last row of empty cells. It is read once for each `purpose`."""
        if purpose not in self._read:
            cells = read(self.table)
            self._read = dict([*self._read.items()][-8:]) | {
                purpose: pl.concat([cells, cells.clear(1)], rechunk=True)
            }
        return self._read[purpose]


def open_sides(paths: Mapping[str, Path | None], item: str, first: Table) -> dict[str, SideTable]:
    """The users' key is `user_id`, or else their first column that the log's `first` piece has."""
    sides = {}
    for name, path in paths.items():
        if path is not None:
            table = read_table(path, [item] if name == "items" else ["user_id", *first.frame.columns])
            shared = [x for x in ("user_id", *table.frame.columns) if x in table and x in first]
            if name == "users" and not shared:
                raise InputError(f"{path} and {first.path} should share a column to join by, such as user_id")
            sides[name] = SideTable(table, item if name == "items" else shared[0])
    return sides


def with_sides(table: Table, sides: Iterable[SideTable], read: Read, purpose: Hashable) -> pl.DataFrame:
    """What `read` gives of `table`, and of the side tables for the columns that `table` lacks."""
    cells = read(table)
    for side in sides:
        if side.key in table:
            theirs, have = side.cells(read, purpose), set(cells.columns)
            if wanted := [name for name in theirs.columns if name not in have]:
                found = theirs[wanted][pl.Series(side.rows_for(table), dtype=pl.UInt32)]
                cells = cells.hstack(found) if have else found
    return cells


def columns_of(table: Table, sides: Iterable[SideTable]) -> set[str]:
    return {*table.frame.columns}.union(*(side.table.frame.columns for side in sides if side.key in table))


def kept_copy(data: Path, name: str) -> Path | None:
    """A run's own copy of its `items` or `users`, which has the name that the file had."""
    return next((data / name).glob("*"), None)
