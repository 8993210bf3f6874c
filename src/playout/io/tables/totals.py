"""The rows of totals and averages that people add below a spreadsheet's data."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace

import polars as pl

from playout.errors import InputError, brief
from playout.io.tables.table import Table
from playout.io.terminal import logger

log = logger(__name__)

_MOST_ROWS = 4
_LABEL = re.compile(
    r"((grand |sub)?totals?|sum|average|avg|mean|count|totale?|totaal|summe|somme|suma"
    r"|gesamt(ergebnis|summe)?|ergebnis|mittelwert|moyenne|promedio)\s*:?",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[-+−]?[\d.,]+([eE][-+]?\d+)?")


def without_totals(last: Table, earlier: Callable[[], Iterable[Table]]) -> Table:
    """`last`, the end of a file, less the rows at its end that sum up the others.

    Such a row has a word like `Total` and numbers, of which one at least is its column's sum,
    mean or count. Only if there is such a word is `earlier` called, for the rest of the file.
    """
    end = len(last)
    while end > max(len(last) - _MOST_ROWS, 0) and _label(last, end - 1):
        end -= 1
    for first in range(end, len(last)):
        kept = replace(last, frame=last.frame[:first], places=last.places[:first])
        figures = _figures(earlier(), kept)
        if all(_sums_up(last, row, figures) for row in range(first, len(last))):
            for row in range(first, len(last)):
                log.warning("%s", last.error(row, f"left out the summary row {brief(_label(last, row))}"))
            return kept
    if end < len(last) and any(map(_is_number, last.frame.row(-1))):
        label = brief(_label(last, -1))
        log.warning(
            "%s", last.error(-1, f"{label} is no sum or mean of the rows above, so it counts as a row")
        )
    return last


def _is_number(cell: str | None) -> bool:
    return bool(_NUMBER.fullmatch((cell or "").strip()))


def _label(table: Table, row: int) -> str | None:
    words = [cell.strip() for cell in table.frame.row(row) if cell and cell.strip() and not _is_number(cell)]
    return words[0] if len(words) == 1 and _LABEL.fullmatch(words[0]) else None


def _floats(table: Table, name: str) -> pl.Series:
    try:
        return table.floats(name, optional=True)
    except InputError:  # which whoever uses the column will hear of
        return pl.Series([None] * len(table), dtype=pl.Float64)


def _figures(earlier: Iterable[Table], kept: Table) -> dict[str, tuple[float, int]]:
    """Each column's sum, and its count of numbers."""
    figures = dict.fromkeys(kept.frame.columns, (0.0, 0))
    for pieces in (earlier, [kept]):
        for piece in filter(len, pieces):
            for name, (total, count) in figures.items():
                values = _floats(piece, name)
                figures[name] = total + float(values.sum()), count + values.count()
    return figures


def _sums_up(table: Table, row: int, figures: dict[str, tuple[float, int]]) -> bool:
    label = (_label(table, row) or "").lower()
    for name, cell in table.frame.row(row, named=True).items():
        total, count = figures[name]
        if count and _is_number(cell) and (value := _floats(table, name)[row]) is not None:
            averages = label.startswith(("av", "m", "p"))
            expected = count if label.startswith("count") else total / count if averages else total
            decimals = len(re.split(r"[.,]", cell.strip() + ".")[1])
            # It may be shown rounded, unless it is a whole number beside a label that could be a response.
            if abs(value - expected) <= (0.51 * 10.0**-decimals if decimals else 0) + 1e-9 * abs(expected):
                return True
    return False
