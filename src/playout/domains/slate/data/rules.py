"""Business rules: what they say, what that means for each row, and which picks they allow.

An exclusion comes before a pin, and a pin before a cap, toward which it counts. This module needs no torch.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import polars as pl

from playout.domains.slate.data.cells import category, names_in, numbers_in
from playout.errors import InputError, brief
from playout.io.settings import read_toml
from playout.io.tables import Table, column_key
from playout.io.terminal import logger

log = logger(__name__)

Array = Any
"""Of NumPy or of torch. Functions that take either are given its module as `xp`."""
GivenRules = str | os.PathLike[str] | Mapping[str, Any]

_FLAGS = ({"false", "0", "no"}, {"true", "1", "yes"})
_LARGEST = 10**6


class Limits(NamedTuple):
    """What the rules say of each candidate. There are G caps."""

    barred: Array
    """Bool [..., N]"""
    pin: Array
    """[..., N], its position from 1, or 0."""
    group: Array
    """[..., N, G], a number for its value in each capped column."""
    room: Array
    """[..., N, G], how many more items with that value the list may have."""


@dataclass(frozen=True)
class Rules:
    pin: dict[str, int] = field(default_factory=dict)
    """An item's position."""
    exclude: dict[str, list[str] | dict[str, float]] = field(default_factory=dict)
    """For a column, the values that bar an item, or the bounds `below` and `above` which they do."""
    cap: dict[str, int | dict[str, int]] = field(default_factory=dict)
    """For a column, the most items with any one value, or with each of some values."""

    def __bool__(self) -> bool:
        return bool(self.pin or self.exclude or self.cap)

    @classmethod
    def read(cls, given: GivenRules) -> Self:
        source = "rules" if isinstance(given, Mapping) else given
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"rules should be a dict or the path of a TOML file, found {brief(given)}")

        def refuse(what: str, expected: str, found: object) -> NoReturn:
            raise InputError(f"{source}: {what} should be {expected}, found {brief(found)}")

        def whole(what: str, value: Any, least: int) -> int:
            if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
                refuse(what, f"a whole number from {least} up", value)
            return min(int(value), _LARGEST)

        def exclusion(what: str, value: Any) -> list[str] | dict[str, float]:
            if isinstance(value, Mapping):
                numbers = all(type(x) in (int, float) and abs(x) < 1e300 for x in value.values())
                if not (value and numbers and value.keys() <= {"below", "above"}):
                    refuse(what, "values, or bounds such as { below = 1, above = 99 }", value)
                return {side: float(bound) for side, bound in value.items()}
            values = value if isinstance(value, list | tuple | set) else [value]
            if not all(isinstance(x, str | int | float | np.generic | None) for x in values):
                refuse(what, "text, numbers, true or false", value)
            return sorted({spelling for x in values for spelling in _spellings(x)})

        def cap(what: str, value: Any) -> int | dict[str, int]:
            if not isinstance(value, Mapping):
                return whole(what, value, 0)
            return {name: whole(f"{what}.{x}", n, 0) for x, n in value.items() for name in _spellings(x)}

        parts = given if isinstance(given, Mapping) else read_toml(Path(given))
        if not parts and not isinstance(given, Mapping):
            log.warning("%s has no rules, so none apply", given)
        for name, part in parts.items():
            if name not in ("pin", "exclude", "cap"):
                refuse("a section", "pin, exclude or cap", name)
            if not isinstance(part, Mapping):
                refuse(name, f"a table of names and values, as under [{name}]", part)
        pins = {category(item): whole(f"pin.{item}", x, 1) for item, x in parts.get("pin", {}).items()}
        if len(set(pins.values())) < len(pins):
            refuse("pin", "one item for each position", pins)
        return cls(
            pins,
            {column_key(str(c)): exclusion(f"exclude.{c}", x) for c, x in parts.get("exclude", {}).items()},
            {column_key(str(c)): cap(f"cap.{c}", x) for c, x in parts.get("cap", {}).items()},
        )

    def cells(self, table: Table) -> pl.DataFrame:
        """All that `limits` needs from those of the columns that `table` has."""
        found = [
            names_in(table, name, optional=True).alias(f"cap {name}") for name in self.cap if name in table
        ]
        for name, rule in self.exclude.items():
            if name in table:
                found.append(pl.Series(f"exclude {name}", _excluded(table, name, rule)))
        return pl.DataFrame(found)

    def room(self, column: str) -> tuple[dict[str, int], int]:
        """The caps on some values, and on any other. Empty cells have none unless they are named."""
        most = self.cap[column]
        return (most, _LARGEST) if isinstance(most, dict) else ({"": _LARGEST}, most)

    def limits(self, cells: pl.DataFrame, items: list[Any], source: Path) -> Limits:
        """For rows with these `cells`, and these names of their `items`."""
        for name in [*(f"exclude {c}" for c in self.exclude), *(f"cap {c}" for c in self.cap)]:
            if name not in cells.columns:
                rule, _, column = name.partition(" ")
                raise InputError(f"{source}: expected a column named {column!r}, which the rules {rule} by")
        barred = np.zeros(len(items), bool)
        for name in self.exclude:
            barred |= cells.get_column(f"exclude {name}").fill_null("" in self.exclude[name]).to_numpy()
        group, room = np.zeros((2, len(items), len(self.cap)), np.int64)
        for index, name in enumerate(self.cap):
            values, numbers = cells.get_column(f"cap {name}").to_list(), dict[str, int]()
            group[:, index] = [numbers.setdefault(value, len(numbers)) for value in values]
            most, otherwise = self.room(name)
            room[:, index] = np.array([most.get(value or "", otherwise) for value in numbers])[
                group[:, index]
            ]
        return Limits(barred, np.array([self.pin.get(item, 0) for item in items], np.int64), group, room)


def _spellings(value: object) -> set[str]:
    """A flag is one value, whether it is written as false, 0 or no."""
    name = category(value)
    flag = next((flag for flag in _FLAGS if name.lower() in flag), None)
    return {name} if flag is None else {name} | flag | {x.title() for x in flag} | {x.upper() for x in flag}


def _excluded(table: Table, name: str, rule: list[str] | dict[str, float]) -> Array:
    if isinstance(rule, list):
        barred = set(rule)
        return np.array([(x or "") in barred for x in names_in(table, name, optional=True).to_list()], bool)
    values = numbers_in(table, name).to_numpy()
    return (values < rule.get("below", -np.inf)) | (values > rule.get("above", np.inf))


def without_repeats(limits: Limits, owners: list[Any], items: list[Any]) -> Limits:
    """Of an item's rows in one list, only the first that is not barred may be picked."""
    barred, seen = limits.barred.copy(), set()
    for row, pair in enumerate(zip(owners, items, strict=True)):
        if pair[1] is not None and not barred[row]:
            barred[row] = pair in seen
            seen.add(pair)
    return limits._replace(barred=barred)


def reserved(limits: Limits, present: Array, k: int, pins: Iterable[int]) -> Limits:
    """The limits before the first of `k` picks from those `present` [B, N]. `pins` are positions in use."""
    barred = limits.barred | ~present
    limits = limits._replace(barred=barred, pin=limits.pin * (~barred & (limits.pin <= k)))
    for position in pins:
        limits = _counting(limits, limits.pin == position)
    return limits


def allowed(xp: Any, limits: Limits, position: int) -> Array:
    """Bool [B, N]. If the others run out before a pin's position, the pinned item ends the list."""
    waiting = ~limits.barred & (limits.pin > 0)
    others = ~limits.barred & ~waiting & ((limits.room < 1).sum(2) == 0)
    turn = xp.where(waiting, limits.pin, _LARGEST + 1)
    first = xp.amin(turn, 1)[:, None]
    due = (first <= position) | ~others.any(1)[:, None]
    return (due & waiting & (turn == first)) | (~due & others)


def after(limits: Limits, picked: Array) -> Limits:
    """The limits once the candidate that is `picked`, bool [B, N], is in each list."""
    return _counting(limits, picked & (limits.pin == 0))._replace(barred=limits.barred | picked)


def _counting(limits: Limits, one: Array) -> Limits:
    """With `one` [B, N] candidate of each list, or none, counted toward its caps."""
    alike = (limits.group == (limits.group * one[..., None]).sum(1)[:, None]) & one.any(1)[:, None, None]
    return limits._replace(room=limits.room - 1 * alike)
