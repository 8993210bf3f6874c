"""Reading tables, whole or a piece at a time."""

import json
import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import IO, Any

import polars as pl

from playout.errors import InputError, brief
from playout.io import limits
from playout.io.json_text import SURROGATE, read_records
from playout.io.tables.delimited import read_delimited
from playout.io.tables.parquet import read_parquet
from playout.io.tables.table import Table, column_keys
from playout.io.text import open_text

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
    frame = pl.concat([piece.frame for piece in pieces], how="diagonal")
    nested: dict[str, int] = {}
    for piece, start in zip(pieces, accumulate(map(len, pieces), initial=0), strict=False):
        nested = {name: start + row for name, row in piece.nested.items()} | nested
    quoted = {name for piece in pieces for name in piece.frame.columns if name not in piece.unquoted}
    return replace(
        pieces[0],
        frame=frame,
        places=array("q", chain.from_iterable(piece.places for piece in pieces)),
        nested=nested,
        unquoted=frozenset(frame.columns) - quoted,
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
        yield from _read_json(path, file) if kind == "jsonl" else read_delimited(path, file, kind, expect)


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
    columns, quoted = {}, set()
    headers.pop("", None)  # as a data frame calls its index
    for key in headers:
        cells = columns[key] = [row.get(key) for row in rows]
        for row, cell in enumerate(cells):
            if isinstance(cell, str):
                quoted.add(key)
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
    return Table(
        path, frame, places, unit, nested=nested, unquoted=frozenset(columns) - quoted, headers=headers
    )
