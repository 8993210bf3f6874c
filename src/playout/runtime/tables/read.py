"""Reading tables.

Text formats are split by the standard library's parsers, because they report the line
of a fault and do not pad a short row in silence. Rows move into polars in chunks.
"""

import csv
import io
import json
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import IO, Any

import polars as pl

from playout.runtime.errors import InputError, brief
from playout.runtime.tables.formulas import unguard
from playout.runtime.tables.table import Table, column_key
from playout.runtime.text import open_bytes, open_text
from playout.runtime.version import check_format

VERSION_KEY = "playout.table_format"
_EXTENSIONS = {".csv": "csv", ".tsv": "tsv", ".parquet": "parquet"}
_EXTENSIONS |= dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl")
_CHUNK = 20_000
_PREAMBLE = 20  # how many lines may stand above the header

Row = tuple[int, dict[str, str | None]]
"""A row's place in the file, and its cells."""


def table_format(path: Path) -> str | None:
    """`csv`, `tsv`, `jsonl` or `parquet`, by the extension before any `.gz`."""
    return _EXTENSIONS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def read_table(path: Path, expect: Sequence[str] = ()) -> Table:
    """Read a table with at least one row.

    `expect` lists column names the caller may ask for. In a delimited file, the first line
    that holds one of them is the header, and it decides the delimiter.
    """
    kind = table_format(path)
    if kind is None:
        raise InputError(f"{path}: expected a table ending in {', '.join(_EXTENSIONS)}, or those with .gz")
    if kind == "parquet":
        table = _read_parquet(path)
    else:
        with open_text(path) as file:
            table = _read_json(path, file) if kind == "jsonl" else _read_delimited(path, file, kind, expect)
    if not len(table):
        raise InputError(f"{path} has no rows")
    return table


def _keys(names: Iterable[str], where: str) -> list[str]:
    keys = [column_key(name) for name in names]
    for key, count in Counter(keys).items():
        if key and count > 1:
            raise InputError(f"{where}: {count} columns are named {key!r}")
    return keys


def _gather(rows: Iterator[Row]) -> tuple[pl.DataFrame, Sequence[int]]:
    frames, places = [], array("q")
    while chunk := list(islice(rows, _CHUNK)):
        places.extend(place for place, _ in chunk)
        names = dict.fromkeys(name for _, cells in chunk for name in cells)
        columns = {name: [cells.get(name) for _, cells in chunk] for name in names}
        frames.append(pl.DataFrame(columns, schema=dict.fromkeys(names, pl.String)))
    return pl.concat(frames, how="diagonal") if frames else pl.DataFrame(), places


def _read_parquet(path: Path) -> Table:
    with open_bytes(path) as file:
        source = file if isinstance(file, io.BufferedReader) else io.BytesIO(file.read())
        try:
            version = pl.read_parquet_metadata(source).get(VERSION_KEY, "1")
            check_format("table", int(version) if version.isdecimal() else version, path)
            source.seek(0)
            frame = pl.read_parquet(source)
        except pl.exceptions.PolarsError as error:
            raise InputError(f"{path} is not a readable Parquet file: {error}") from None
    frame.columns = _keys(frame.columns, str(path))
    return Table(path, frame, range(1, frame.height + 1), unit="row")


def _read_json(path: Path, file: IO[str]) -> Table:
    is_array = next((line for line in file if line.strip()), "").lstrip().startswith("[")
    file.seek(0)
    unit = "row" if is_array else "line"
    nested: dict[str, int] = {}
    quoted: set[str] = set()

    def parse(text: str, first_line: int) -> Any:
        try:
            return json.loads(text.rstrip())
        except json.JSONDecodeError as error:
            line = first_line + error.lineno - 1
            raise InputError(
                f"{path}, line {line}: not valid JSON ({error.msg} at column {error.colno}); "
                "expected one object a line, or one array of objects"
            ) from None
        except (RecursionError, ValueError):
            raise InputError(f"{path}, line {first_line}: too deeply nested, or a number too long") from None

    def rows(records: Iterable[tuple[int, Any]]) -> Iterator[Row]:
        for row, (place, record) in enumerate(records):
            where = f"{path}, {unit} {place}"
            if not isinstance(record, dict) or not record:
                raise InputError(f"{where}: expected a JSON object with fields, found {brief(record)}")
            cells = dict(zip(_keys(record, where), record.values(), strict=True))
            for name, value in cells.items():
                if isinstance(value, list | dict):
                    nested.setdefault(name, row)
                if isinstance(value, str):
                    quoted.add(name)
                    if not value.isascii() and re.search("[\ud800-\udfff]", value):
                        raise InputError(f"{where}: {name} holds half of a UTF-16 surrogate pair")
                elif value is not None:
                    cells[name] = json.dumps(value)
            yield place, cells

    if is_array:
        frame, places = _gather(rows(enumerate(parse(file.read(), 1), 1)))
    else:
        frame, places = _gather(rows((n, parse(line, n)) for n, line in enumerate(file, 1) if line.strip()))
    return Table(path, frame, places, unit, nested=nested, unquoted=frozenset(frame.columns) - quoted)


def _find_header(lines: list[str], kind: str, expect: Sequence[str]) -> tuple[int, str]:
    """The index of the header among the file's first lines, and its delimiter."""
    delimiters = "\t,;|" if kind == "tsv" else ",;\t|"
    wanted = {column_key(name) for name in expect}
    candidates = []
    for index, line in enumerate(lines):
        if re.fullmatch(r"sep=.\n", line):  # Excel's way to name the delimiter
            delimiters = line[4]
            continue
        splits = {d: [c for c in next(csv.reader([line], delimiter=d), []) if c.strip()] for d in delimiters}
        delimiter = max(splits, key=lambda d: (len(wanted & set(map(column_key, splits[d]))), len(splits[d])))
        if wanted & set(map(column_key, splits[delimiter])):
            return index, delimiter
        if splits[delimiter]:
            candidates.append((index, delimiter))
    return candidates[0] if candidates else (len(lines), delimiters[0])


def _read_delimited(path: Path, file: IO[str], kind: str, expect: Sequence[str]) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), 2**28))  # the default refuses a long document
    lines = list(islice(file, _PREAMBLE))
    above, delimiter = _find_header(lines, kind, expect)
    # A space after each delimiter in the header is a habit of typing, and no part of the cells below.
    spaced = all(
        name.startswith(" ") for name in "".join(lines[above : above + 1]).split(delimiter)[1:] or [""]
    )
    file.seek(0)
    reader = csv.reader(islice(file, above, None), delimiter=delimiter, skipinitialspace=spaced, strict=True)

    def rows() -> Iterator[Row]:
        keys: list[str] = []
        line = above + 1
        try:
            for cells in reader:
                if not keys:
                    keys = _keys(cells, f"{path}, line {line}")
                    needed = max(i for i, key in enumerate(keys, 1) if key or i == 1)
                elif any(map(str.strip, cells)):
                    if len(cells) < needed or any(cells[len(keys) :]):
                        raise InputError(
                            f"{path}, line {line}: found {len(cells)} cells, expected {len(keys)} as in the "
                            f"header. Text that holds {delimiter!r} needs quotes around it."
                        )
                    # A column with no name is an index that a data frame wrote, or a trailing delimiter.
                    yield line, {key: cell or None for key, cell in zip(keys, cells, strict=False) if key}
                line = above + reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{path}, line {line}: {error}. A cell that starts with a quote must end with one, "
                "and quotes inside it are doubled."
            ) from None

    frame, places = _gather(rows())
    return Table(path, unguard(frame), places, delimiter=delimiter)
