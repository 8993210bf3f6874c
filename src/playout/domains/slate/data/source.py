"""What every log reader gives: tables with a row for each candidate."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import polars as pl

from playout.errors import InputError
from playout.io.tables import Table


@dataclass(frozen=True)
class Roles:
    """The columns that say what happened. Of these, only `item` and `query` are also features."""

    list: str = "list_id"
    position: str = "position"
    item: str = "item_id"
    click: str = "click"
    propensity: str | None = None
    time: str | None = None
    session: str | None = None
    query: str | None = None


@dataclass(frozen=True)
class Source:
    pieces: Iterable[Table]
    ordered: bool = True
    """Whether the positions are those at which the user saw the items."""
    categorical: Sequence[str] = ()
    sparse: bool = False
    """Whether a column that is absent is zero."""
    note: str | None = None
    """What the user should know about how the file was read."""


def table_of(path: Path, columns: Mapping[str, Any], places: Sequence[int], roles: Roles) -> Table:
    """The rows that a file of another layout stands for. `columns` has the default names of `roles`."""
    if not len(places):
        raise InputError(f"{path} has no lists")
    usual = Roles()
    names = {getattr(usual, role): getattr(roles, role) for role in ("list", "position", "item", "click")}
    frame = pl.DataFrame({names.get(name, name): cells for name, cells in columns.items()})
    return replace(Table.from_frame(frame, path), places=places, unit="line")
