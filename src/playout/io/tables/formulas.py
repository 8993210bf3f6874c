"""Keeping text from becoming a formula when a spreadsheet opens our CSV or TSV.

A cell that starts like a formula is written behind an apostrophe. So is one that
already has apostrophes there, which lets the reader undo the change exactly. A negative
number is no formula, and stays a number.
"""

import re
from typing import Literal

import polars as pl

_FORMULA = r"('*[=+\-@\t\r])"
_INNER = r"[,;\t][=+\-@]"
_NEGATIVE = r"^-[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?$"


def guard(frame: pl.DataFrame) -> pl.DataFrame:
    """The names of the columns are guarded too."""
    return pl.DataFrame(
        [_guarded(cells).alias(re.sub(f"^{_FORMULA}", r"'\1", cells.name)) for cells in frame]
    )


def _guarded(cells: pl.Series) -> pl.Series:
    if cells.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return cells
    text = cells.alias("text").cast(pl.String)  # its own name could be a pattern to polars
    return text.zip_with(
        text.str.contains(_NEGATIVE).fill_null(True), text.str.replace(f"^{_FORMULA}", "'$1")
    )


def quoting(frame: pl.DataFrame) -> Literal["necessary", "non_numeric"]:
    """Quotes for all text, if a spreadsheet that splits at any usual delimiter would find a formula."""
    risky = any(re.search(_INNER, name) for name in frame.columns) or any(
        cells.alias("text").str.contains(_INNER).any() for cells in frame if cells.dtype == pl.String
    )
    return "non_numeric" if risky else "necessary"


def unguard(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(pl.col(pl.String).str.replace(f"^'{_FORMULA}", "$1"))


def unguard_name(name: str) -> str:
    return re.sub(f"^'{_FORMULA}", r"\1", name)
