"""Reading CSV and TSV, a block of lines at a time.

The standard library's parser defines the result, because it reports the line of a fault and
does not pad a short row in silence. A block that holds nothing but plain, full rows goes to
polars instead, which is many times faster.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain, compress, islice
from operator import and_
from pathlib import Path
from typing import IO

import polars as pl

from playout.errors import InputError
from playout.io import limits
from playout.io.tables.formulas import unguard, unguard_name
from playout.io.tables.table import Table, column_key, column_keys
from playout.io.tables.totals import without_totals

_BLOCK = 2**23  # characters
_PREAMBLE = 20  # how many lines may stand above the header
_AHEAD = 8  # lines
_NO_DELIMITER = "\x1f"
_HEADER = 2**20  # how many characters of each are looked at

_Rows = tuple[pl.DataFrame, Sequence[int]]
"""Cells, and the line on which each row starts."""


def read_delimited(path: Path, file: IO[str], kind: str, expect: Sequence[str]) -> Iterator[Table]:
    def earlier() -> Iterator[Table]:
        file.seek(0)
        return (piece for piece, last in _blocks(path, file, kind, expect) if not last)

    for piece, last in _blocks(path, file, kind, expect):
        yield without_totals(piece, earlier) if last else piece
        if last:
            return


def _blocks(path: Path, file: IO[str], kind: str, expect: Sequence[str]) -> Iterator[tuple[Table, bool]]:
    """Each block's rows, and whether it is the last."""
    csv.field_size_limit(max(csv.field_size_limit(), min(limits.LINE.most(), 2**31 - 1)))
    lines = [line[:_HEADER] for line in islice(file, _PREAMBLE)]
    above, delimiter = _find_header(lines, kind, expect)
    if above == len(lines):
        return
    # A space after each delimiter in the header is a habit of typing, and no part of the cells below.
    spaced = all(name.startswith(" ") for name in lines[above].split(delimiter)[1:] or [""])
    file.seek(0)
    # With one column there is nothing to delimit, so a spreadsheet quotes no text for a comma in it.
    alone = column_key(lines[above].strip().strip('"')) in map(column_key, expect)
    cursor = _Cursor(path, _NO_DELIMITER if alone else delimiter, spaced, line=above + 1)
    [(line, names)] = cursor.split(list(islice(file, above, above + 1)), file)
    limits.COLUMNS.check(len(names), f"{path}, line {line}")
    names = list(map(unguard_name, names))
    keys = column_keys(names, f"{path}, line {line}")
    # A column with no name is an index that a data frame wrote, or a trailing delimiter.
    kept = {index: key for index, key in enumerate(keys) if key}
    headers = {key: names[index] for index, key in kept.items()}
    ahead: list[str] = []
    while kept and (block := ahead + file.readlines(_BLOCK)):
        # Enough lines are seen ahead for the rows of totals never to straddle two blocks.
        ahead = list(islice(file, _AHEAD))
        if len(ahead) < _AHEAD:
            block, ahead = block + ahead, []
        rest = iter(ahead)
        frame, places = cursor.plain_rows(block, len(keys), kept) or cursor.rows(
            block, chain(rest, file), len(keys), kept
        )
        ahead = list(rest)
        ahead += islice(file, not ahead)
        yield _once_headed(Table(path, frame, places, delimiter=delimiter, headers=headers)), not ahead


def _once_headed(table: Table) -> Table:
    """Less the rows that repeat the header, as in files that were joined end to end."""
    names = list(table.headers.values())
    if len(names) < 2 or not len(table) or not (table.frame.to_series(-1) == names[-1]).any():
        return table
    cells = (column.str.strip_prefix("\ufeff") for column in table.frame)
    same = reduce(and_, (column.eq_missing(name) for column, name in zip(cells, names, strict=True)))
    return replace(table, frame=table.frame.filter(~same), places=list(compress(table.places, ~same)))


@dataclass
class _Cursor:
    path: Path
    delimiter: str
    spaced: bool
    line: int
    """The number of the next line to be read."""

    def split(self, block: list[str], rest: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
        """The place and the cells of each row that starts in `block`. The last may run on into `rest`."""
        first = self.line
        if max(map(len, block)) > limits.ITEMS.usual:  # before millions of cells are made of one line
            for number, line in enumerate(block, first):
                cells = re.sub('"[^"]*+"', "", line).count(self.delimiter)
                limits.COLUMNS.check(cells, f"{self.path}, line {number}")
        reader = csv.reader(
            chain(block, rest), delimiter=self.delimiter, skipinitialspace=self.spaced, strict=True
        )
        while reader.line_num < len(block):
            try:
                yield self.line, next(reader)
            except csv.Error as error:
                if "field limit" in str(error):
                    limits.LINE.check(csv.field_size_limit() + 1, f"{self.path}, line {self.line}: a cell")
                cause = str(error).replace(f"'{_NO_DELIMITER}'", "the end of the line")
                raise InputError(
                    f"{self.path}, line {self.line}: {cause}. A cell that starts with a quote must end with "
                    "one, and quotes inside it are doubled."
                ) from None
            self.line = first + reader.line_num

    def rows(self, block: list[str], rest: Iterable[str], width: int, kept: dict[int, str]) -> _Rows:
        rows, places, needed = [], [], max(kept) + 1
        for line, cells in self.split(block, rest):
            if any(map(str.strip, cells)):
                if len(cells) < needed or any(cells[width:]):
                    raise InputError(
                        f"{self.path}, line {line}: found {len(cells)} cells, expected {width} as in the "
                        f"header. Text that holds {self.delimiter!r} needs quotes around it."
                    )
                rows.append(cells)
                places.append(line)
        columns = {kept[i]: column for i, column in enumerate(zip(*rows, strict=False)) if i in kept}
        frame = pl.DataFrame(columns, schema=dict.fromkeys(columns, pl.String))
        return unguard(frame.with_columns(pl.all().replace("", None))), places

    def plain_rows(self, block: list[str], width: int, kept: dict[int, str]) -> _Rows | None:
        """What `rows` would give, or None unless each line is a full row with nothing to unquote."""
        text, filled = "".join(block), re.compile(rf"[^\s{re.escape(self.delimiter)}]").search
        if self.spaced or not self.delimiter.isascii() or any(mark in text for mark in '"\0\ufeff'):
            return None
        if not all(line.count(self.delimiter) == width - 1 and filled(line) for line in block):
            return None
        names = [str(index) for index in range(width)]
        # With a header in front, the first cell cannot be mistaken for the mark of a compressed file.
        source = f"{self.delimiter.join(names)}\n{text}".encode()
        whole = pl.read_csv(source, separator=self.delimiter, quote_char=None, infer_schema=False)
        frame = pl.DataFrame({key: whole.to_series(index) for index, key in kept.items()})
        self.line += len(block)
        return unguard(frame) if "'" in text else frame, range(self.line - len(block), self.line)


def _find_header(lines: list[str], kind: str, expect: Sequence[str]) -> tuple[int, str]:
    """The index of the header among the file's first lines, and its delimiter."""
    delimiters = "\t,;|" if kind == "tsv" else ",;\t|"
    wanted = {column_key(name) for name in expect}
    candidates = []
    for index, line in enumerate(lines):
        if re.fullmatch(r'sep=[^"\n]\n', line):  # Excel's way to name the delimiter
            delimiters = line[4]
            continue
        splits = {d: [c for c in next(csv.reader([line], delimiter=d), []) if c.strip()] for d in delimiters}
        delimiter = max(splits, key=lambda d: (len(wanted & set(map(column_key, splits[d]))), len(splits[d])))
        if cells := splits[delimiter]:
            candidates.append((index, delimiter, len(cells), wanted & set(map(column_key, cells))))
    for place, (index, delimiter, width, names) in enumerate(candidates):
        # A lone word that the header of a wider table repeats is a title, as `Score` is above `text,score`.
        wider = [own for _, _, cells, own in candidates[place + 1 :] if cells > 1]
        titled = width == 1 and len(wider) > 1 and names <= wider[0]
        if names and not titled:
            return index, delimiter
    return candidates[0][:2] if candidates else (len(lines), delimiters[0])
