"""Keeping text from becoming a formula when a spreadsheet opens our CSV or TSV.

A cell that starts like a formula is written behind an apostrophe. So is one that
already has apostrophes there, which lets the reader undo the change exactly.
"""

import polars as pl

_FORMULA = r"('*[=+\-@\t\r])"


def guard(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(pl.col(pl.String).str.replace(f"^{_FORMULA}", "'$1"))


def unguard(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(pl.col(pl.String).str.replace(f"^'{_FORMULA}", "$1"))
