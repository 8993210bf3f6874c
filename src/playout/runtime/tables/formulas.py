"""Keeping text from becoming a formula when a spreadsheet opens our CSV or TSV.

A cell that starts like a formula is written behind an apostrophe. So is one that
already has apostrophes there, which lets the reader undo the change exactly. A negative
number is no formula, and stays a number.
"""

import polars as pl

_FORMULA = r"('*[=+\-@\t\r])"
_NEGATIVE = r"^-[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?$"


def guard(frame: pl.DataFrame) -> pl.DataFrame:
    text = pl.col(pl.String)
    guarded = text.str.replace(f"^{_FORMULA}", "'$1")
    return frame.with_columns(pl.when(text.str.contains(_NEGATIVE)).then(text).otherwise(guarded))


def unguard(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(pl.col(pl.String).str.replace(f"^'{_FORMULA}", "$1"))
