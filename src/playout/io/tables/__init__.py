"""The one table reader and writer: CSV, TSV, JSON Lines and Parquet, with or without gzip."""

from playout.io.tables.read import joined, read_pieces, read_table, table_format
from playout.io.tables.table import Table, column_key
from playout.io.tables.write import check_destination, write_table

__all__ = [
    "Table",
    "check_destination",
    "column_key",
    "joined",
    "read_pieces",
    "read_table",
    "table_format",
    "write_table",
]
