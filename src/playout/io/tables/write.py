"""Writing tables: atomically, in the format that the extension names, a piece at a time."""

import gzip
import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, cast

import polars as pl

from playout.errors import InputError
from playout.io.files import atomic
from playout.io.tables.formulas import guard, quoting
from playout.io.tables.parquet import VERSION_KEY
from playout.io.tables.read import table_format
from playout.io.version import FORMATS


def check_destination(path: Path, *inputs: Path | None) -> str:
    """The format that `path` would be written in. Call this before the work that fills the table."""
    kind = table_format(path)
    if kind is None or path.name.lower().endswith((".json", ".json.gz", ".parquet.gz")):
        raise InputError(
            f"{path}: expected a name ending in .parquet, or in .csv, .tsv or .jsonl with or without .gz"
        )
    if path.is_dir():
        raise InputError(f"{path} is a folder; expected the name of a file")
    if path.exists() and any(source and source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"{path} is also the input; choose another name for the output")
    return kind


def write_table(path: Path, table: pl.DataFrame | pl.LazyFrame) -> None:
    """Write `table`. A lazy one streams, so it need not fit in memory. In CSV and TSV, lists become JSON."""
    kind = check_destination(path)
    with atomic(path) as scratch, ExitStack() as stack:
        if kind == "parquet":
            table.lazy().sink_parquet(scratch, metadata={VERSION_KEY: str(FORMATS["table"])})
            return
        file: IO[bytes] = stack.enter_context(scratch.open("wb"))
        if path.suffix.lower() == ".gz":
            file = cast(IO[bytes], stack.enter_context(gzip.GzipFile("", "wb", fileobj=file, mtime=0)))
        for index, piece in enumerate(_pieces(table)):
            if kind == "jsonl":
                text = piece.write_ndjson()
            else:
                separator = "\t" if kind == "tsv" else ","
                cells = guard(flat(piece))
                text = cells.write_csv(
                    separator=separator, include_header=index == 0, quote_style=quoting(cells)
                )
            file.write(text.encode())


def _pieces(table: pl.DataFrame | pl.LazyFrame) -> Iterator[pl.DataFrame]:
    yield table.lazy().clear().collect()  # so that even an empty table has its header
    yield from table.iter_slices() if isinstance(table, pl.DataFrame) else table.collect_batches()


def flat(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(
        pl.Series(
            column.name,
            [v if v is None else json.dumps(v, default=str) for v in column.to_list()],
            dtype=pl.String,
        )
        for column in frame
        if column.dtype.is_nested()
    )
