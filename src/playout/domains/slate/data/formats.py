"""Telling a log's layout, and reading the public ones that are text: Yandex, MIND and LETOR."""

import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from playout.domains.slate.config import LogFormat
from playout.domains.slate.data.shards import read_shards
from playout.domains.slate.data.source import Roles, Source, table_of
from playout.errors import InputError, brief
from playout.io.tables import Table, read_pieces, table_format
from playout.io.text import open_text

_FIRST_LINES: dict[LogFormat, str] = {
    "yandex": r"([^\t]*\t\d+(\.0*)?\t[QTC]|\d+\tM)\t",
    "mind": r"[^\t]*\t[^\t]*\t\d+/\d+/\d+ [^\t]*\t[^\t]*\t[^\t]+$",
    "letor": r"[-\d.]+\s+(qid:\S+|\d+:[-+\d.])",
}
_QUOTED = re.compile(r'(?<![^\t])"([^"\t]*)"(?![^\t])')
_DIGITS = 40
_LETOR_ROWS = 10_000  # in a piece
_LETOR_FEATURES = 10_000


def open_log(path: Path, roles: Roles, layout: LogFormat = "auto", allow_pickle: bool = False) -> Source:
    layout = detect(path) if layout == "auto" else layout
    if layout == "table":
        return Source(read_pieces(path, expect=[roles.list, roles.item, roles.position, roles.click]))
    if layout == "npz":
        return read_shards(path, roles, allow_pickle)
    return {"yandex": _read_yandex, "mind": _read_mind, "letor": _read_letor}[layout](path, roles)


def detect(path: Path) -> LogFormat:
    if path.is_dir() or path.name.endswith("npz_list.txt"):
        return "npz"
    if table_format(path) in ("parquet", "jsonl"):
        return "table"
    first = next((line for _, line in _lines(path) if not line.startswith("#")), "")
    for layout, pattern in _FIRST_LINES.items():
        if re.match(pattern, first):
            return layout
    if table_format(path) is None:
        raise InputError(
            f"{path}: expected a .csv, .tsv, .jsonl or .parquet table, or a Yandex, MIND or LETOR file; "
            f"found the first line {brief(first)}"
        )
    return "table"


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """All but comments and blank lines, without the quotes that an export puts around cells."""
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if line.startswith('"'):
                line = _QUOTED.sub(r"\1", line.rstrip())
            if line.strip() and not line.startswith("# "):
                yield number, line.rstrip()


def _is_count(text: str) -> bool:
    return text.isdecimal() and len(text) <= _DIGITS


def _fault(path: Path, number: int, expected: str, line: str) -> InputError:
    return InputError(f"{path}, line {number}: expected {expected}, found {brief(line)}")


def _read_yandex(path: Path, roles: Roles) -> Source:
    """A click goes to the first matching URL of the list that it names, or else of the latest list."""
    rows: dict[str, list[Any]] = defaultdict(list)
    places: list[int] = []
    pages: dict[str | None, range] = {}  # the rows of the current session's lists
    session: str | None = None
    user: str | None = None
    day = lists = lost = repeated = 0
    for number, line in _lines(path):
        match line.split("\t"):
            case [session, "M", date, user] if _is_count(date):
                pages, day = {}, int(date)
            case [owner, _, "Q" | "T" as kind, *rest] if _is_count(owner) and len(rest) > 2 + (
                "," in line.rpartition("\t")[2]
            ):
                if owner != session:
                    session, user, pages = owner, None, {}
                lists += 1
                shared: dict[str, Any] = {
                    "list_id": str(lists),
                    "session": owner,
                    "time": day * 1e9 + int(owner),
                }
                if "," in rest[-1]:
                    page, query, terms, *results = rest
                    shared |= {"query": query, "user_id": user, "terms": terms.split(",")}
                else:
                    page, (query, region, *results) = None, rest
                    shared |= {"query": query, "region": region}
                pages[page] = range(len(places), len(places) + len(results))
                for position, result in enumerate(results, 1):
                    url, _, domain = result.partition(",")
                    # The clicks on a T list are withheld, so it counts as not shown.
                    own = {"item_id": url, "position": position if kind == "Q" else None, "click": 0}
                    for name, cell in (shared | own | ({} if page is None else {"domain": domain})).items():
                        rows[name].append(cell)
                    places.append(number)
                if any(len(cells) != len(places) for cells in rows.values()):
                    raise _fault(path, number, "the same layout as in the earlier queries", line)
            case [owner, _, "C", *named, url] if len(named) < 2:
                shown = pages.get(named[0] if named else None, ()) if owner == session else ()
                row = next((row for row in shown if rows["item_id"][row] == url), None)
                if row is None:
                    lost += 1
                else:
                    repeated += rows["click"][row]
                    rows["click"][row] = 1
            case _:
                raise _fault(path, number, "a Yandex query (Q or T), click (C) or session (M) row", line)
    note = f"left out {lost:,} clicks that match no shown URL, and {repeated:,} repeated ones"
    return Source([table_of(path, rows, places, roles)], categorical=["region", "domain"], note=note)


def _read_mind(path: Path, roles: Roles) -> Source:
    """If `news.tsv` lies beside the behaviours, its categories become features."""
    rows: dict[str, list[Any]] = defaultdict(list)
    for number, line in _lines(path):
        try:
            name, user, time, history, shown = line.split("\t")
            when = datetime.strptime(time, "%m/%d/%Y %I:%M:%S %p")
        except ValueError:
            raise _fault(
                path, number, "id, user, time, history and impressions, between tabs", line
            ) from None
        cells = {"list_id": name, "user_id": user, "time": when, "history": history.split()[-20:]}
        for column, cell in (cells | {"shown": shown.split(), "line": number}).items():
            rows[column].append(cell)
    if not rows:
        raise InputError(f"{path} has no lists")
    parts = pl.col("shown").str.extract_groups(r"^(?<item_id>.*?)(?:-(?<click>[^-]*))?$")
    frame = pl.DataFrame(rows, schema_overrides={"history": pl.List(pl.String)}).explode("shown")
    frame = frame.with_columns(parts).unnest("shown")
    place = pl.int_range(1, pl.len() + 1).over("line")
    frame = frame.with_columns(position=pl.when(pl.col("click").is_not_null()).then(place))
    note = (
        "MIND shuffles each list, so its order carries no signal: a run can learn relevance, but not position"
    )
    if (news := path.with_name("news.tsv")).is_file():
        articles = (line.split("\t", 3) for _, line in _lines(news))
        known = {article[0]: article for article in articles if len(article) > 2}
        for index, column in enumerate(["category", "subcategory"], 1):
            found = [known[item][index] if item in known else None for item in frame["item_id"]]
            frame = frame.with_columns(pl.Series(column, found, dtype=pl.String))
        if unknown := set(frame["item_id"]) - known.keys():
            expected = "id, category and subcategory, between tabs"
            note += f". {news} has no line for {len(unknown):,} of the items; expected {expected}"
    table = table_of(path, frame.drop("line").to_dict(), frame["line"].to_list(), roles)
    return Source([table], ordered=False, note=note)


def _read_letor(path: Path, roles: Roles) -> Source:
    def pieces() -> Iterator[Table]:
        documents, position, latest = _documents(path), 0, None
        while piece := list(islice(documents, _LETOR_ROWS)):
            places, queries, grades, features = zip(*piece, strict=True)
            matrix = np.zeros((max(max(row, default=0) for row in features) + 1, len(piece)), np.float32)
            positions = []
            for row, (query, values) in enumerate(zip(queries, features, strict=True)):
                matrix[[*values], row] = [*values.values()]
                position, latest = position + 1 if query == latest else 1, query
                positions.append(position)
            items = [f"{path.name}:{place}" for place in places]
            columns = {"list_id": queries, "position": positions, "item_id": items, "click": grades}
            yield table_of(path, columns | {f"f{i}": x for i, x in enumerate(matrix)}, places, roles)

    note = "LETOR holds grades, not clicks, and its order carries no signal: a run can learn relevance only"
    return Source(pieces(), ordered=False, sparse=True, note=note)


def _documents(path: Path) -> Iterator[tuple[int, str, float, dict[int, float]]]:
    """Each row's line, query, grade and features."""
    groups = None
    for number, line in _lines(path):
        if not (words := line.partition("#")[0].split()):
            continue
        try:
            pairs = dict(word.split(":") for word in words[1:])
            query, grade = pairs.pop("qid", None), float(words[0])
            features = {int(index): float(value) for index, value in pairs.items()}
        except ValueError:
            raise _fault(
                path, number, "a grade, then qid:QUERY if any, then INDEX:VALUE pairs", line
            ) from None
        if not all(0 <= index <= _LETOR_FEATURES for index in features):
            raise _fault(path, number, f"feature numbers from 0 to {_LETOR_FEATURES:,}", line)
        if query is None:
            groups = groups or _groups(path)
            if (query := next(groups, None)) is None:
                raise InputError(f"{path}, line {number}: the sizes in the .query file end before this row")
        yield number, query, grade, features
    if groups is not None and next(groups, None) is not None:
        raise InputError(f"{path} has fewer rows than the sizes in its .query file add up to")


def _groups(path: Path) -> Iterator[str]:
    sizes = path.with_name(f"{path.name.removesuffix('.gz')}.query")
    if not sizes.is_file():
        raise InputError(f"{path} has rows with no qid, so {sizes} should give each query's number of rows")
    for number, line in _lines(sizes):
        if not _is_count(line.strip()):
            raise _fault(sizes, number, "a number of rows", line)
        yield from (str(number) for _ in range(int(line)))
