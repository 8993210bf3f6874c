"""Reading Parquet, once its footer has shown that it unpacks to a size within the limit.

Polars does not tell what the footer says of sizes. It is a struct in Thrift's compact
encoding, whose fields are numbered in parquet.thrift of the Apache Parquet format.
"""

import io
from pathlib import Path
from typing import Any, cast

import polars as pl

from playout.errors import InputError
from playout.io import limits
from playout.io.files import check_format
from playout.io.tables.table import Table
from playout.io.text import open_bytes

VERSION_KEY = "playout.table_format"
_CELL = 8  # bytes, however few a run of equal values takes in the file


def read_parquet(path: Path) -> Table:
    with open_bytes(path) as file:
        data = file.read()  # given a file, polars would start where its buffer ends
    room = limits.unpacked(path)
    room.check(_declared_size(data, path), path)
    try:
        version = pl.read_parquet_metadata(io.BytesIO(data)).get(VERSION_KEY, "1")
        check_format("table", int(version) if version.isdecimal() and len(version) < 9 else version, path)
        frame = pl.read_parquet(io.BytesIO(data))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None
    room.check(sum(map(_text_size, frame)), path)
    table = Table.from_frame(frame, path)
    for cells in table.frame:
        if cells.dtype == pl.List:
            limits.ITEMS.check(cast(int, cells.list.len().max() or 0), f"{path}: {cells.name}")
    return table


def _text_size(cells: pl.Series) -> int:
    """Equal texts are stored once, in the file and in the frame, but not by those who read the frame."""
    cells = cells.alias("cells")  # its own name could be a pattern to polars
    if cells.dtype == pl.Struct:
        return sum(map(_text_size, cells.struct.unnest()))
    if cells.dtype in (pl.List, pl.Array):
        return _text_size(cells.explode())
    if cells.dtype.is_nested():  # a map
        return _text_size(cells.to_physical())
    if cells.dtype in (pl.String, pl.Binary):
        return int(cells.estimated_size())  # which counts each use, and costs nothing
    if cells.dtype in (pl.Categorical, pl.Enum):
        return int(cells.cast(pl.String).str.len_bytes().cast(pl.Int64).sum())
    return 0


def _declared_size(data: bytes, path: Path) -> int:
    length = int.from_bytes(data[-8:-4], "little")
    if not data.endswith(b"PAR1") or length > len(data) - 12:
        raise InputError(f"{path} is not a readable Parquet file: it is cut short, or of another format")
    try:
        footer = _Thrift(data[-8 - length : -8]).struct(0)
        children = [element.get(5, 0) for element in footer[2]]
        waiting: list[int] = []  # how many children each open group of the schema still lacks
        for count in children:
            if len(waiting) > 2 * limits.NESTING:  # a list takes two levels
                raise limits.too_deep(path)
            waiting.append(count)
            while len(waiting) > 1 and waiting[-1] == 0:
                waiting.pop()
                waiting[-1] -= 1
        limits.COLUMNS.check(children[0], path)
        size = 0
        for group in footer[4]:
            for chunk in (column[3] for column in group[1]):
                rows, values, plain, packed = group[3], chunk[5], chunk[6], chunk[7]
                if min(rows, values, plain, packed) < 0 or packed > len(data):
                    raise IndexError
                size += max(plain, _CELL * max(rows, values))
        if waiting != [0] or footer[3] != sum(group[3] for group in footer[4]):
            raise IndexError
    except (LookupError, TypeError, AttributeError):
        raise InputError(f"{path} is not a readable Parquet file: its footer is damaged") from None
    return max(size, _CELL * footer[3])


class _Thrift:
    """Structs become dicts by field number. All but integers and containers is skipped."""

    def __init__(self, data: bytes) -> None:
        self.data, self.at = data, 0

    def struct(self, depth: int) -> dict[int, Any]:
        fields, number = {}, 0
        while head := self._byte():
            number = number + (head >> 4) if head >> 4 else self._value(4, depth)
            fields[number] = None if head & 15 < 3 else self._value(head & 15, depth + 1)
        return fields

    def _value(self, kind: int, depth: int) -> Any:
        if 4 <= kind <= 6:
            number = self._varint()
            return (number >> 1) ^ -(number & 1)
        if depth > 20:
            raise IndexError
        if kind == 12:
            return self.struct(depth)
        if kind in (9, 10):
            head = self._byte()
            count = self._varint() if head >> 4 == 15 else head >> 4
            if count > len(self.data) - self.at:
                raise IndexError
            return [self._value(head & 15, depth + 1) for _ in range(count)]
        size = self._varint() if kind == 8 else {1: 1, 2: 1, 3: 1, 7: 8}[kind]
        self.at += size
        return None

    def _byte(self) -> int:
        self.at += 1
        return self.data[self.at - 1]

    def _varint(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            byte = self._byte()
            number |= (byte & 127) << shift
            if byte < 128:
                return number
        raise IndexError
