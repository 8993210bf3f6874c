"""CSV and TSV, as spreadsheets save and open them. They are read a block of lines at a time.

The standard library's parser defines the result, because it reports the line of a fault and
does not pad a short row in silence. A block that holds nothing but plain, full rows goes to
polars instead, which is many times faster.
"""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain, compress, islice
from operator import and_
from pathlib import Path
from typing import IO, Literal

import polars as pl

from playout.errors import InputError, brief
from playout.io import limits
from playout.io.tables.table import Table, column_key, column_keys
from playout.io.terminal import logger

log = logger(__name__)

_BLOCK = 2**23  # characters
_PREAMBLE = 20  # how many lines may stand above the header
_AHEAD = 8  # lines
_NO_DELIMITER = "\x1f"
_HEADER = 2**20  # how many characters of each are looked at

_Rows = tuple[pl.DataFrame, Sequence[int]]
"""Cells, and the line on which each row starts."""

_MOST_TOTALS = 4
_LABEL = re.compile(
    r"((grand |sub)?totals?|sum|average|avg|mean|count|totale?|totaal|summe|somme|suma"
    r"|gesamt(ergebnis|summe)?|ergebnis|mittelwert|moyenne|promedio)\s*:?",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[-+−]?[\d.,]+([eE][-+]?\d+)?")

_FORMULA = r"('*[=+\-@\t\r])"
_INNER = r"[,;\t][=+\-@]"
_NEGATIVE = r"^-[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?$"


def read_delimited(path: Path, file: IO[str], kind: str, expect: Sequence[str]) -> Iterator[Table]:
    def earlier() -> Iterator[Table]:
        file.seek(0)
        return (piece for piece, last in _blocks(path, file, kind, expect) if not last)

    for piece, last in _blocks(path, file, kind, expect):
        yield _without_totals(piece, earlier) if last else piece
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
    names = list(map(_unguard_name, names))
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
        return _unguard(frame.with_columns(pl.all().replace("", None))), places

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
        return _unguard(frame) if "'" in text else frame, range(self.line - len(block), self.line)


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


def _without_totals(last: Table, earlier: Callable[[], Iterable[Table]]) -> Table:
    """`last`, the end of a file, less the totals and averages that people add below their data.

    Such a row has a word like `Total` and numbers, of which one at least is its column's sum,
    mean or count. Only if there is such a word is `earlier` called, for the rest of the file.
    """
    end = len(last)
    while end > max(len(last) - _MOST_TOTALS, 0) and _label(last, end - 1):
        end -= 1
    for first in range(end, len(last)):
        kept = replace(last, frame=last.frame[:first], places=last.places[:first])
        figures = _figures(earlier(), kept)
        if all(_sums_up(last, row, figures) for row in range(first, len(last))):
            for row in range(first, len(last)):
                log.warning("%s", last.error(row, f"left out the summary row {brief(_label(last, row))}"))
            return kept
    if end < len(last) and any(map(_is_number, last.frame.row(-1))):
        label = brief(_label(last, -1))
        log.warning(
            "%s", last.error(-1, f"{label} is no sum or mean of the rows above, so it counts as a row")
        )
    return last


def _is_number(cell: str | None) -> bool:
    return bool(_NUMBER.fullmatch((cell or "").strip()))


def _label(table: Table, row: int) -> str | None:
    words = [cell.strip() for cell in table.frame.row(row) if cell and cell.strip() and not _is_number(cell)]
    return words[0] if len(words) == 1 and _LABEL.fullmatch(words[0]) else None


def _floats(table: Table, name: str) -> pl.Series:
    try:
        return table.floats(name, optional=True)
    except InputError:  # which whoever uses the column will hear of
        return pl.Series([None] * len(table), dtype=pl.Float64)


def _figures(earlier: Iterable[Table], kept: Table) -> dict[str, tuple[float, int]]:
    """Each column's sum, and its count of numbers."""
    figures = dict.fromkeys(kept.frame.columns, (0.0, 0))
    for pieces in (earlier, [kept]):
        for piece in filter(len, pieces):
            for name, (total, count) in figures.items():
                values = _floats(piece, name)
                figures[name] = total + float(values.sum()), count + values.count()
    return figures


def _sums_up(table: Table, row: int, figures: dict[str, tuple[float, int]]) -> bool:
    label = (_label(table, row) or "").lower()
    for name, cell in table.frame.row(row, named=True).items():
        total, count = figures[name]
        if count and _is_number(cell) and (value := _floats(table, name)[row]) is not None:
            averages = label.startswith(("av", "m", "p"))
            expected = count if label.startswith("count") else total / count if averages else total
            decimals = len(re.split(r"[.,]", cell.strip() + ".")[1])
            # It may be shown rounded, unless it is a whole number beside a label that could be a response.
            if abs(value - expected) <= (0.51 * 10.0**-decimals if decimals else 0) + 1e-9 * abs(expected):
                return True
    return False


def guard(frame: pl.DataFrame) -> pl.DataFrame:
    """Keep text, the columns' names included, from becoming a formula when a spreadsheet opens it.

    A cell that starts like a formula is written behind an apostrophe. So is one that already has apostrophes
    there, which lets the reader undo the change exactly. A negative number is no formula, and stays a number.
    """
    return pl.DataFrame(
        [_guarded(cells).alias(re.sub(f"^{_FORMULA}", r"'\1", cells.name)) for cells in frame]
    )


def _guarded(cells: pl.Series) -> pl.Series:
    if cells.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return cells
    text = cells.alias("text").cast(pl.String)  # its own name could be a pattern to polars
    return text.zip_with(
        text.str.contains(_NEGATIVE).fill_null(True), text.str.replace(f"^{_FORMULA}", "'$1")
    )


def quoting(frame: pl.DataFrame) -> Literal["necessary", "non_numeric"]:
    """Quotes for all text, if a spreadsheet that splits at any usual delimiter would find a formula."""
    risky = any(re.search(_INNER, name) for name in frame.columns) or any(
        cells.alias("text").str.contains(_INNER).any() for cells in frame if cells.dtype == pl.String
    )
    return "non_numeric" if risky else "necessary"


def _unguard(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(pl.col(pl.String).str.replace(f"^'{_FORMULA}", "$1"))


def _unguard_name(name: str) -> str:
    return re.sub(f"^'{_FORMULA}", r"\1", name)
