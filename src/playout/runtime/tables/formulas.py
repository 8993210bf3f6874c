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
    text = pl.col(pl.String, pl.Categorical, pl.Enum).cast(pl.String)
    guarded = text.str.replace(f"^{_FORMULA}", "'$1")
    safe = frame.with_columns(pl.when(text.str.contains(_NEGATIVE)).then(text).otherwise(guarded))
    safe.columns = [re.sub(f"^{_FORMULA}", r"'\1", name) for name in safe.columns]
    return safe


def quoting(frame: pl.DataFrame) -> Literal["necessary", "non_numeric"]:
    """Quotes for all text, if a spreadsheet that splits at any usual delimiter would find a formula."""
    risky = any(re.search(_INNER, name) for name in frame.columns) or any(
        cells.str.contains(_INNER).any() for cells in frame if cells.dtype == pl.String
    )
    return "non_numeric" if risky else "necessary"


def unguard(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(pl.col(pl.String).str.replace(f"^'{_FORMULA}", "$1"))


def unguard_name(name: str) -> str:
    return re.sub(f"^'{_FORMULA}", r"\1", name)
