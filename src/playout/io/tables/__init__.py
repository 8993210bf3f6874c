"""The one table reader and writer: CSV, TSV, JSON Lines and Parquet, with or without gzip."""

from playout.io.tables.files import (
    as_csv,
    as_json_lines,
    check_destination,
    joined,
    read_pieces,
    read_table,
    table_format,
    write_table,
)
from playout.io.tables.table import Table, column_key

__all__ = [
    "Table",
    "as_csv",
    "as_json_lines",
    "check_destination",
    "column_key",
    "joined",
    "read_pieces",
    "read_table",
    "table_format",
    "write_table",
]
