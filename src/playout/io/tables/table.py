"""A table that remembers where its rows came from, and converts a column only when asked to.

Nothing is guessed on reading: the cells of a text file stay text until a domain asks
for numbers, so an id keeps its leading zeros and all of its digits.
"""

import json
import re
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

import polars as pl

from playout.errors import InputError, brief
from playout.io import limits
from playout.io.json_text import parse_cell
from playout.io.terminal import logger

log = logger(__name__)

MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?", "\\n"]
"""How programs and people write that a value is missing, in lower case."""
_FLAGS = {"true": "1", "yes": "1", "false": "0", "no": "0"}


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """The form in which column names are compared: `List ID`, `list-id` and `list_id` are one name."""
    key = re.sub(r"[\s_-]+", "_", name.strip().lower())
    return f"_{key}" if re.fullmatch(r"\*|\^.*\$", key) else key  # to polars, those would be patterns


def column_keys(names: Iterable[str], where: str) -> list[str]:
    keys = list(map(column_key, names))
    if len(set(keys)) < len(keys):
        for key, count in Counter(keys).items():
            if key and count > 1:
                raise InputError(f"{where}: {count} columns are named {key!r}")
    return keys


@dataclass(frozen=True)
class Table:
    path: Path
    frame: pl.DataFrame
    """The cells, under `column_key` names. An empty cell is null."""
    places: Sequence[int]
    """Where each row starts in the file, from 1."""
    unit: str = "line"
    """What `places` counts."""
    delimiter: str | None = None
    nested: dict[str, int] = field(default_factory=dict)
    """For each column that held a JSON list or object, the first such row."""
    unquoted: pl.DataFrame | None = None
    """For a JSON file, which cells are JSON themselves, since they held no string."""
    headers: dict[str, str] = field(default_factory=dict)
    """Each column's name as the file spells it."""

    @classmethod
    def from_frame(cls, frame: pl.DataFrame, source: Path) -> Self:
        blank = [name for name in frame.columns if not name.strip()]  # as a data frame calls its index
        keyed = frame.drop(blank) if blank else frame.clone()
        names = keyed.columns
        keys = column_keys(names, str(source))
        if keys != names:
            keyed.columns = keys
        return cls(
            source, keyed, range(1, frame.height + 1), "row", headers=dict(zip(keys, names, strict=True))
        )

    @cached_property
    def _keys(self) -> frozenset[str]:
        return frozenset(self.frame.columns)

    def __len__(self) -> int:
        return self.frame.height

    def __contains__(self, name: str) -> bool:
        return column_key(name) in self._keys

    def error(self, row: int, message: str) -> InputError:
        """An error that names the place of 0-based `row` in the file."""
        return InputError(f"{self.place(row)}: {message}")

    def place(self, row: int) -> str:
        return f"{self.path}, {self.unit} {self.places[row]}"

    def find(self, *names: str) -> str:
        """The first of `names` that is a column."""
        for name in names:
            if name in self:
                return name
        wanted = " or ".join(map(repr, names))
        raise InputError(f"{self.path}: expected a column named {wanted}, found {brief(self.frame.columns)}")

    def texts(self, name: str, *, optional: bool = False) -> pl.Series:
        return self._plain(name, optional, "text")

    def numbers(self, name: str, *, optional: bool = False) -> pl.Series:
        """Finite floats. `true`, `yes`, `false` and `no` count as 1 and 0."""
        values = self.floats(name, optional=optional)
        self._refuse(name, ~values.is_finite().fill_null(False), "a number")
        return values

    def floats(self, name: str, *, optional: bool = False) -> pl.Series:
        """As `numbers`, but NaN and infinity pass, and a cell that is no number becomes null."""
        cells = self._cells(name, optional)
        if cells.dtype.is_numeric() or (cells.dtype == pl.String and self.delimiter != ";"):
            values = cells.cast(pl.Float64, strict=False)
            if values.null_count() == cells.null_count() and cells.dtype != pl.Float32:
                return values
        return self._numerals(name, optional).cast(pl.Float64, strict=False)

    def integers(self, name: str, *, optional: bool = False) -> pl.Series:
        """Exact 64-bit integers. `3.0` and `3E+00` count as 3."""
        text = self._numerals(name, optional)
        exact = text.str.replace(r"\.0*$", "").cast(pl.Int64, strict=False)
        # From twelve digits up, an exponent is the sign that a spreadsheet has rounded the number.
        rough = pl.lit(text.cast(pl.Float64, strict=False))
        small = (
            pl.when((rough == rough.round()) & (rough.abs() < 1e11)).then(rough).cast(pl.Int64, strict=False)
        )
        values = exact.fill_null(pl.select(small).to_series())
        self._refuse(name, values.is_null(), "a whole number")
        return values

    def values(self, name: str, kind: Any, *, optional: bool = False) -> list[Any]:
        """Structured cells, JSON in a text file, each checked against a type such as `list[int]`."""
        import pydantic

        adapter = pydantic.TypeAdapter(kind)

        def validate(cell: Any) -> Any:
            if isinstance(cell, str):
                limits.check_lists(cell, name)
                try:
                    return adapter.validate_json(cell)
                except pydantic.ValidationError as error:
                    if error.errors()[0]["type"] != "json_invalid":
                        raise
                cell = parse_cell(cell, name)
            try:
                text = json.dumps(cell)
            except (TypeError, ValueError):
                raise InputError(f"{name} should hold only what JSON can, found {brief(cell)}") from None
            return adapter.validate_json(text)

        values = []
        for row, cell in enumerate(self._cells(name, optional).to_list()):
            try:
                values.append(None if cell is None else validate(cell))
            except InputError as error:
                raise self.error(row, str(error)) from None
            except pydantic.ValidationError as error:
                first = error.errors()[0]
                part = name + "".join(f"[{index}]" for index in first["loc"])
                raise self.error(row, f"{part}: {first['msg']}, found {brief(first['input'])}") from None
        return values

    def missing(self, name: str) -> pl.Series:
        """Which cells are empty, or say so, as `NA` does."""
        text = self.texts(name, optional=True).str.strip_chars().str.to_lowercase()
        return text.is_in(MISSING).fill_null(True)

    def as_saved(self, name: str) -> list[Any]:
        """Each cell with the type that the file gave it, which in CSV and TSV is text."""
        column = self._with_points(self._cells(name, optional=True))
        if self.unquoted is None or name not in self:
            return column.to_list()
        cells = zip(column, self.unquoted[column.name], strict=True)
        return [json.loads(cell) if unquoted else cell for cell, unquoted in cells]

    def restored(
        self, *, typed: bool, ids: Container[object] = (), amounts: Container[object] = ()
    ) -> pl.DataFrame:
        """The table under its own headers, to be written out again. No cell of the `ids` is respelled.

        If `typed`, the columns of a text file get the types of JSON. That respells `1.50`, which goes
        without saying only for the `amounts`.
        """
        columns = []
        for name, cells in self.frame.to_dict().items():
            cells = cells if name in ids else self._with_points(cells)
            if typed and cells.dtype == pl.String and self.unquoted is not None:
                cells = self._from_json(cells, self.unquoted[name])
            elif typed and self.delimiter:
                cells = self._from_text(cells, name in ids, name in amounts)
            columns.append(cells.alias(self.headers.get(name, name)))
        return pl.DataFrame(columns)

    def _from_text(self, cells: pl.Series, is_id: bool, is_amount: bool) -> pl.Series:
        if (numbers := _as_numbers(cells)) is None:
            return cells
        respelled = cells.filter(numbers.cast(pl.String) != cells)
        if is_id or not (is_amount or numbers.n_unique() == cells.n_unique()):
            return cells if len(respelled) else numbers
        if not is_amount and len(odd := respelled.filter(respelled.str.contains("[.eE]"))):
            said = f"{cells.name} is written as numbers, so {odd[0]} becomes {float(odd[0])}"
            log.warning("%s: %s. If it holds codes, add --text-columns %s.", self.path, said, cells.name)
        return numbers

    def _from_json(self, cells: pl.Series, unquoted: pl.Series) -> pl.Series:
        """Python's objects, where no type of polars holds the values exactly."""
        if not unquoted.any():
            return cells
        if unquoted.sum() == cells.count() and (numbers := _as_numbers(cells)) is not None:
            return numbers
        values = self.as_saved(cells.name)
        with suppress(pl.exceptions.PolarsError, TypeError, OverflowError):
            if (
                len(set(map(type, values)) - {type(None)}) == 1
                and (typed := pl.Series(values)).to_list() == values
            ):
                return typed
        return pl.Series(values, dtype=pl.Object)

    def _with_points(self, cells: pl.Series) -> pl.Series:
        """A column of numbers with decimal commas gets points instead."""
        with suppress(InputError):  # as for a thousands separator
            if (
                self.delimiter == ";"
                and (self.floats(cells.name, optional=True).is_not_null() | self.missing(cells.name)).all()
            ):
                return cells.str.replace(",", ".", literal=True)
        return cells

    def _cells(self, name: str, optional: bool) -> pl.Series:
        if optional and name not in self:
            return pl.Series(name, [None] * len(self), dtype=pl.String)
        cells = self.frame[column_key(self.find(name))]
        if not optional and cells.has_nulls():
            raise self.error(cells.is_null().arg_true()[0], f"{name} is missing")
        return cells

    def _plain(self, name: str, optional: bool, expected: str) -> pl.Series:
        cells = self._cells(name, optional)
        if cells.dtype.is_nested() or cells.name in self.nested:
            row = self.nested.get(cells.name, 0)
            raise self.error(row, f"{name} should be {expected}, found {brief(cells.to_list()[row])}")
        try:
            return cells.cast(pl.String)
        except pl.exceptions.PolarsError:
            raise InputError(f"{self.path}: {name} should be {expected}, found {cells.dtype}") from None

    def _numerals(self, name: str, optional: bool) -> pl.Series:
        """The column as text that a cast understands."""
        text = self._plain(name, optional, "a number").str.strip_chars().str.to_lowercase().replace(_FLAGS)
        text = text.str.replace("−", "-", literal=True)
        if self.delimiter != ";":
            return text
        # Semicolons come from locales with a decimal comma, where 1.234 may mean 1234.
        grouped = text.str.contains(r"^[+-]?[1-9]\d{0,2}\.\d{3}$")
        if text.str.contains(",").any() or not (text.str.contains(r"\.") & ~grouped).any():
            self._refuse(name, grouped, "a number with no thousands separator")
        return text.str.replace(",", ".", literal=True)

    def _refuse(self, name: str, wrong: pl.Series, expected: str) -> None:
        cells = self._cells(name, optional=True)
        rows = (wrong & cells.is_not_null()).arg_true()
        if len(rows):
            raise self.error(rows[0], f"{name} should be {expected}, found {brief(cells[rows[0]])}")


def _as_numbers(cells: pl.Series) -> pl.Series | None:
    """The column as numbers, if each cell is one to JSON and fits in 64 bits."""
    if not cells.str.contains(r"^-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?$").all():
        return None
    whole = cells.str.contains(r"^(0|-?[1-9]\d*)$").all()
    numbers = cells.cast(pl.Int64 if whole else pl.Float64, strict=False)
    return numbers if numbers.is_finite().sum() == cells.count() else None
