"""Reading and writing tables, whole or a piece at a time, in the format that the extension names."""

import gzip
import json
import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import IO, Any, cast

import polars as pl

from playout.errors import InputError, brief
from playout.io import limits
from playout.io.files import atomic
from playout.io.json_text import SURROGATE, first_keys, read_records
from playout.io.tables.delimited import guard, quoting, read_delimited
from playout.io.tables.parquet import VERSION_KEY, read_parquet
from playout.io.tables.table import Table, column_keys
from playout.io.text import open_text
from playout.io.version import FORMATS

_EXTENSIONS = {".csv": "csv", ".tsv": "tsv", ".parquet": "parquet"}
_EXTENSIONS |= dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl")
_RECORDS = 10_000  # in a piece of a JSON file
_encode = json.JSONEncoder(check_circular=False).encode


def table_format(path: Path) -> str | None:
    """`csv`, `tsv`, `jsonl` or `parquet`, by the extension before any `.gz`."""
    return _EXTENSIONS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def read_table(path: Path, expect: Sequence[str] = ()) -> Table:
    """Read a table with at least one row.

    `expect` lists column names the caller may ask for. In a delimited file, the first line
    that holds one of them is the header, and it decides the delimiter.
    """
    return joined(list(read_pieces(path, expect)))


def joined(pieces: Sequence[Table]) -> Table:
    """The table that the pieces of one file add up to."""
    if len(pieces) == 1:
        return pieces[0]
    frame = pl.concat([piece.frame for piece in pieces], how="diagonal_relaxed")
    nested: dict[str, int] = {}
    for piece, start in zip(pieces, accumulate(map(len, pieces), initial=0), strict=False):
        nested = {name: start + row for name, row in piece.nested.items()} | nested
    unquoted = [piece.unquoted for piece in pieces if piece.unquoted is not None]
    return replace(
        pieces[0],
        frame=frame,
        places=array("q", chain.from_iterable(piece.places for piece in pieces)),
        nested=nested,
        unquoted=pl.concat(unquoted, how="diagonal") if unquoted else None,
        headers={key: name for piece in pieces for key, name in piece.headers.items()},
    )


def read_pieces(path: Path, expect: Sequence[str] = ()) -> Iterator[Table]:
    """`read_table` in consecutive pieces, so that a large file need never be held as text.

    A piece of a JSON file has only the columns that its own records mention.
    """
    empty = True
    for piece in filter(len, _pieces(path, expect)):
        empty = False
        yield piece
    if empty:
        raise InputError(f"{path} has no rows")


def _pieces(path: Path, expect: Sequence[str]) -> Iterator[Table]:
    # Spreadsheets give this ending to a table with tabs.
    kind = "tsv" if path.name.lower().endswith((".txt", ".txt.gz")) else table_format(path)
    if kind is None:
        raise InputError(f"{path}: expected a table ending in {', '.join(_EXTENSIONS)}, or those with .gz")
    if kind == "parquet":
        yield read_parquet(path)
        return
    with open_text(path, long_lines=kind == "jsonl") as file:
        is_json = kind == "jsonl" or first_keys(path, file)  # whatever it is called
        yield from _read_json(path, file) if is_json else read_delimited(path, file, kind, expect)


def _read_json(path: Path, file: IO[str]) -> Iterator[Table]:
    unit, records = read_records(path, file)
    while (piece := _tabulate(path, islice(records, _RECORDS), unit)).places:
        yield piece


def _tabulate(path: Path, records: Iterable[tuple[int, Any]], unit: str) -> Table:
    """JSON objects, each with its place in the file, as a table of text."""
    rows: list[dict[str, Any]] = []
    headers: dict[str, str] = {}
    places: list[int] = []
    names: list[str] | None = None
    for place, record in records:
        if not isinstance(record, dict) or not record:
            found = brief(record)
            raise InputError(f"{path}, {unit} {place}: expected a JSON object with fields, found {found}")
        if names != (names := list(record)):
            keys = column_keys(names, where := f"{path}, {unit} {place}")
            headers.update(zip(keys, names, strict=True))
            limits.COLUMNS.check(len(headers), where)
            if SURROGATE.search("".join(names)):
                raise InputError(f"{where}: a key holds half of a UTF-16 surrogate pair")
        rows.append(dict(zip(keys, record.values(), strict=True)))
        places.append(place)

    if rows:  # a table has a cell for each key that a record lacks
        limits.unpacked(path).check(16 * places[-1] * len(headers), path)
    nested: dict[str, int] = {}
    columns, unquoted = {}, {}
    headers.pop("", None)  # as a data frame calls its index
    for key in headers:
        cells = columns[key] = [row.get(key) for row in rows]
        unquoted[key] = [cell is not None and type(cell) is not str for cell in cells]
        for row, cell in enumerate(cells):
            if isinstance(cell, str):
                if not cell.isascii() and SURROGATE.search(cell):
                    raise InputError(
                        f"{path}, {unit} {places[row]}: {key} holds half of a UTF-16 surrogate pair"
                    )
            elif type(cell) is int or (type(cell) is float and math.isfinite(cell)):
                cells[row] = repr(cell)  # as json.dumps would, and far sooner
            elif cell is not None:
                try:
                    text = cells[row] = _encode(cell)
                except RecursionError:
                    raise limits.too_deep(f"{path}, {unit} {places[row]}: {key}") from None
                if len(text) > limits.NESTING:
                    limits.check_lists(text, f"{path}, {unit} {places[row]}: {key}")
                if isinstance(cell, list | dict):
                    nested.setdefault(key, row)
    frame = pl.DataFrame(columns, schema=dict.fromkeys(columns, pl.String))
    return Table(path, frame, places, unit, nested=nested, unquoted=pl.DataFrame(unquoted), headers=headers)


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
    """Write `table` atomically. A lazy one need not fit in memory. In CSV and TSV, lists become JSON."""
    kind = check_destination(path)
    with atomic(path) as scratch, ExitStack() as stack:
        if kind == "parquet":
            if isinstance(table, pl.DataFrame):
                table = table.with_columns(_as_text(cells) for cells in table if cells.dtype == pl.Object)
            table.lazy().sink_parquet(scratch, metadata={VERSION_KEY: str(FORMATS["table"])})
            return
        file: IO[bytes] = stack.enter_context(scratch.open("wb"))
        if path.suffix.lower() == ".gz":
            file = cast(IO[bytes], stack.enter_context(gzip.GzipFile("", "wb", fileobj=file, mtime=0)))
        for index, piece in enumerate(_batches(table)):
            text = as_json_lines(piece) if kind == "jsonl" else as_csv(piece, kind, header=index == 0)
            file.write(text.encode())


def _batches(table: pl.DataFrame | pl.LazyFrame) -> Iterator[pl.DataFrame]:
    yield table.lazy().clear().collect()  # so that even an empty table has its header
    yield from table.iter_slices() if isinstance(table, pl.DataFrame) else table.collect_batches()


def as_json_lines(frame: pl.DataFrame) -> str:
    if pl.Object not in frame.dtypes:
        with suppress(pl.exceptions.ComputeError):  # polars refuses a map whose keys are no text
            return frame.write_ndjson()
    return "".join(json.dumps(row, default=str) + "\n" for row in frame.iter_rows(named=True))


def as_csv(frame: pl.DataFrame, kind: str = "csv", *, header: bool = True) -> str:
    """With no cell that a spreadsheet would take for a formula."""
    cells = guard(
        frame.with_columns(_as_text(x) for x in frame if x.dtype.is_nested() or x.dtype == pl.Object)
    )
    separator = "\t" if kind == "tsv" else ","
    return cells.write_csv(separator=separator, include_header=header, quote_style=quoting(cells))


def _as_text(cells: pl.Series) -> pl.Series:
    texts = [x if x is None or isinstance(x, str) else json.dumps(x, default=str) for x in cells.to_list()]
    return pl.Series(cells.name, texts, dtype=pl.String)
