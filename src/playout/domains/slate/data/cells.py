"""A feature column's cells, as numbers, categories or lists of either."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, Literal, cast

import numpy as np
import polars as pl

from playout.errors import InputError, brief
from playout.io.json_text import parse_cell
from playout.io.tables import Table
from playout.io.terminal import logger

log = logger(__name__)

Kind = Literal["number", "category", "vector", "bag"]
"""A vector is a list of numbers of one length, and a bag a list of categories."""

_ID = re.compile(r"(.*_)?(id|ids|uuid)")
_INDEX = re.compile(r"unnamed:_\d+(\.\d+)?|_index_level_\d+_")  # the row numbers that pandas saves
_ROUNDED = re.compile(r"\s*-?\d([.,]\d+)?(E\+(1[1-9]|[2-9]\d)|e\+(1[6-9]|[2-9]\d))\s*")
_DRESSED = r"^\s*[-+]?\p{Sc}?\s*[-+]?\d[\d.,'\s]*(\p{Sc}|%|\s\p{L}{1,3})?\s*$"  # as $5, 1,200 or 3 kg
_FEW = 100


@lru_cache(maxsize=2**16, typed=True)
def category(cell: Any) -> str:
    """One spelling for a value however it was saved: 7, 7.0 and " 7" are all "7". Missing is empty."""
    if cell is None or cell != cell:
        return ""
    text = str(cell).strip()
    if text.lower() in ("true", "false"):
        return text.lower()
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def folded(name: str) -> str:
    """Without its case, its Unicode form or a full stop at the end."""
    return unicodedata.normalize("NFKC", name).lower().rstrip(".")


def is_id(name: str) -> bool:
    return bool(_ID.fullmatch(name))


def guess_kind(table: Table, name: str, categorical: bool) -> Kind | None:
    """None is for a column that cannot be a feature, such as a date."""
    cells, categorical = table.frame[name], categorical or is_id(name)
    if cells.dtype.is_temporal() or cells.dtype in (pl.Struct, pl.Map, pl.Binary, pl.Object):
        return None
    if _INDEX.fullmatch(name):
        return None
    text = cells.drop_nulls().head(1000).cast(pl.String) if cells.dtype == pl.String else None
    if name in table.nested and text is not None and text.str.starts_with("{").any():
        return None
    if cells.dtype.is_nested() or (text is not None and len(text) and text.str.contains(r"^\[.*\]$").all()):
        lists = [cell for cell in _lists(table, name)[:1000] if cell]
        fractions = any(isinstance(value, float) and value % 1 for cell in lists for value in cell)
        return "vector" if fractions and not categorical and len(set(map(len, lists))) == 1 else "bag"
    if categorical or cells.dtype in (pl.Categorical, pl.Enum) or _are_codes(cells):
        return "category"
    if text is None or table.floats(name, optional=True).null_count() == cells.null_count():
        return "number"
    # Where most cells are numbers, the others are more likely slips than categories.
    values, words = table.floats(name, optional=True), _words(table, name)
    if words.sum() <= (values.is_finite() & cells.str.contains(r"\d")).sum():
        return "number"
    if (spelled := cells.filter(words)).str.contains(_DRESSED).all():
        log.warning(
            "%s: %s is read as a category, since it has cells such as %s. If it is an amount, "
            "save it with a decimal point, and with no unit or thousands separator.",
            *(table.path, name, brief(spelled[0])),
        )
    elif twins := _lookalikes(spelled):
        log.warning("%s: in %s, %s and %s are different categories", table.path, name, *map(brief, twins))
    return "category"


def _lookalikes(cells: pl.Series) -> list[str]:
    """Two values that are the same once `folded`, if any are."""
    first: dict[str, str] = {}
    for value in cells.str.strip_chars().drop_nulls().unique(maintain_order=True):
        if (earlier := first.setdefault(folded(value), value)) != value:
            return [earlier, value]
    return []


def _are_codes(cells: pl.Series) -> bool:
    """Whether these are whole numbers, some with leading zeros or most too long for a measurement."""
    if not (cells.dtype == pl.String or cells.dtype.is_integer()):
        return False
    text = cells.drop_nulls().head(1000).cast(pl.String).str.strip_chars()
    long = 2 * text.str.contains(r"^-?\d{17,}$").sum() > len(text)
    return (long or text.str.contains(r"^0\d+$").any()) and text.str.contains(r"^(-?\d+|\D*)$").all()


def exact_texts(table: Table, name: str, optional: bool) -> pl.Series:
    """The cells as text. An id that has been rounded would pass for other ids, so it is refused."""
    texts = table.texts(name, optional=optional)
    if name not in table:
        return texts
    cells = table.frame.get_column(name)
    if cells.dtype.is_float():
        rounded = np.abs(cells.to_numpy()) >= 2 ** (24 if cells.dtype == pl.Float32 else 53)
        first = int(rounded.argmax()) if rounded.any() else None
    elif cells.dtype == pl.String:
        distinct = cells.unique(maintain_order=True) if len(cells) > _FEW else cells
        found = next((cell for cell in distinct.to_list() if cell and _ROUNDED.fullmatch(cell)), None)
        first = None if found is None else cells.index_of(found)
    else:
        return texts
    if first is not None:
        raise table.error(
            first,
            f"{name} should be an id with all its digits, found {brief(cells[first])}, which a spreadsheet "
            "or a column of floats has rounded. Keep the column as text.",
        )
    return texts


def names_in(table: Table, column: str, optional: bool = False) -> pl.Series:
    cells = exact_texts(table, column, optional)
    return pl.Series([category(cell) or None for cell in cells.to_list()], dtype=pl.String)


def read_cells(table: Table, kinds: Mapping[str, Kind]) -> pl.DataFrame:
    """Those of the columns that `table` has. A vector becomes the numbers `NAME[0]`, `NAME[1]` and so on."""
    ready, converted = [], []
    for name, dtype in zip(table.frame.columns, table.frame.dtypes, strict=True):
        match kinds.get(name):
            case "number" if dtype.is_numeric():
                ready.append(name)
            case "number":
                advice = f". If it holds categories, train with --categorical-columns {name}."
                converted.append(numbers_in(table, name, advice))
            case "category":
                converted.append(exact_texts(table, name, optional=True))
            case "bag":
                bags = [[category(value) for value in cell or ()] for cell in _lists(table, name)]
                converted.append(pl.Series(name, bags, dtype=pl.List(pl.String)))
            case "vector":
                converted += _vector(table, name)
    if len(ready) > 8:
        return table.frame[ready].hstack(converted)
    return pl.DataFrame([*map(table.frame.get_column, ready), *converted])  # which is quicker for a few


def narrowed(cells: pl.Series) -> pl.Series:
    """Numbers in single precision, unless that would round whole ones, which may be codes."""
    if not cells.dtype.is_numeric():
        return cells
    double, single = cells.cast(pl.Float64), cells.cast(pl.Float32)
    is_long = 2**24 < cast(float, double.abs().max() or 0) < 2**64
    return double if is_long and ((double % 1 == 0) & (double != single)).any() else single


def vector_size(name: str, columns: Iterable[str]) -> int:
    return sum(column.startswith(f"{name}[") for column in columns)


def _words(table: Table, name: str) -> pl.Series:
    """Which cells are neither numbers nor a way to write that one is missing."""
    return table.floats(name, optional=True).is_null() & ~table.missing(name)


def numbers_in(table: Table, name: str, advice: str = "") -> pl.Series:
    cells, values = table.frame[name], table.floats(name, optional=True)
    if values.null_count() > cells.null_count() and len(rows := _words(table, name).arg_true()):
        raise table.error(
            rows[0], f"{name} should be a number or empty, found {brief(cells[rows[0]])}{advice}"
        )
    return values


def _lists(table: Table, name: str) -> list[list[Any] | None]:
    lists = []
    for row, cell in enumerate(table.frame[name].to_list()):
        try:
            parsed = parse_cell(cell, name) if isinstance(cell, str) else cell
        except InputError as error:
            raise table.error(row, str(error)) from None
        flat = isinstance(parsed, list) and not any(isinstance(value, list | dict) for value in parsed)
        if parsed is not None and not flat:
            raise table.error(row, f'{name} should be a JSON list such as ["a", "b"], found {brief(cell)}')
        lists.append(parsed)
    return lists


def _vector(table: Table, name: str) -> list[pl.Series]:
    lists = _lists(table, name)
    size = next((len(cell) for cell in lists if cell), 0)
    for row, cell in enumerate(lists):
        if cell and (len(cell) != size or any(isinstance(value, str) for value in cell)):
            raise table.error(row, f"{name} should be a list of {size} numbers, found {brief(cell)}")
    parts = zip(*(cell or [None] * size for cell in lists), strict=True)
    return [pl.Series(f"{name}[{i}]", part, dtype=pl.Float32, strict=False) for i, part in enumerate(parts)]
