"""The layouts of a log: tables, Yandex, MIND, LETOR and npz. Each reader gives a row for each candidate."""

import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from playout.domains.slate.config import LogFormat
from playout.domains.slate.data.cells import narrowed
from playout.errors import InputError, brief, describe
from playout.io import limits
from playout.io.json_text import read_json
from playout.io.pickles import load_pickle
from playout.io.tables import Table, read_pieces, table_format
from playout.io.text import open_bytes, open_text, read_text

_FIRST_LINES: dict[LogFormat, str] = {
    "yandex": r"([^\t]*\t\d+(\.0*)?\t[QTC]|\d+\tM)\t",
    "mind": r"[^\t]*\t[^\t]*\t\d+/\d+/\d+ [^\t]*\t[^\t]*\t[^\t]+$",
    "letor": r"[-\d.]+\s+(qid:\S+|\d+:[-+\d.])",
}
_QUOTED = re.compile(r'(?<![^\t])"([^"\t]*)"(?![^\t])')
_DIGITS = 40
_LETOR_ROWS = 10_000  # in a piece
_LETOR_FEATURES = 10_000

TEST_LIST = "test_npz_list.txt"
_LABEL = "click_id"
_DERIVED = "last_click_id"  # the label of the item before, which no evaluator may see


@dataclass(frozen=True)
class Roles:
    """The columns that say what happened. Of these, only `item`, `query` and `score` are also features."""

    list: str = "list_id"
    position: str = "position"
    item: str = "item_id"
    click: str = "click"
    propensity: str | None = None
    time: str | None = None
    session: str | None = None
    query: str | None = None
    score: str | None = None
    baseline: str | None = None
    rank: str | None = None


@dataclass(frozen=True)
class Source:
    pieces: Iterable[Table]
    ordered: bool = True
    """Whether the positions are those at which the user saw the items."""
    categorical: Sequence[str] = ()
    sparse: bool = False
    """Whether a column that is absent is zero."""
    note: str | None = None
    """What the user should know about how the file was read."""


def _table_of(path: Path, columns: Mapping[str, Any], places: Sequence[int], roles: Roles) -> Table:
    """The rows that a file of another layout stands for. `columns` has the default names of `roles`."""
    if not len(places):
        raise InputError(f"{path} has no lists")
    usual = Roles()
    names = {getattr(usual, role): getattr(roles, role) for role in ("list", "position", "item", "click")}
    frame = pl.DataFrame({names.get(name, name): cells for name, cells in columns.items()})
    return replace(Table.from_frame(frame, path), places=places, unit="line")


def open_log(path: Path, roles: Roles, layout: LogFormat = "auto", allow_pickle: bool = False) -> Source:
    layout = detect(path) if layout == "auto" else layout
    if layout == "table":
        return Source(read_pieces(path, expect=[roles.list, roles.item, roles.position, roles.click]))
    if layout == "npz":
        return _read_shards(path, roles, allow_pickle)
    return {"yandex": _read_yandex, "mind": _read_mind, "letor": _read_letor}[layout](path, roles)


def detect(path: Path) -> LogFormat:
    if path.is_dir() or path.name.endswith("npz_list.txt"):
        return "npz"
    if table_format(path) in ("parquet", "jsonl"):
        return "table"
    first = next((line for _, line in _lines(path) if not line.startswith("#")), "")
    if first.startswith(("{", "[")):  # JSON under another name
        return "table"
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
    pages: dict[tuple[str, str | None], range] = {}  # the rows of each session's lists
    sessions: dict[str, tuple[int, str]] = {}  # the day and the user of each
    day = lists = lost = repeated = 0
    for number, line in _lines(path):
        match line.split("\t"):
            case [session, "M", date, user] if _is_count(date):
                sessions[session] = (day := int(date)), user
            case [owner, _, "Q" | "T" as kind, *rest] if _is_count(owner) and len(rest) > 2 + (
                "," in line.rpartition("\t")[2]
            ):
                lists += 1
                own_day, user_id = sessions.get(owner, (day, None))
                time = own_day * 1e9 + int(owner)
                shared: dict[str, Any] = {"list_id": str(lists), "session": owner, "time": time}
                if "," in rest[-1]:
                    page, query, terms, *results = rest
                    shared |= {"query": query, "user_id": user_id, "terms": terms.split(",")}
                else:
                    page, (query, region, *results) = None, rest
                    shared |= {"query": query, "region": region}
                pages[owner, page] = range(len(places), len(places) + len(results))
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
                shown = pages.get((owner, named[0] if named else None), ())
                row = next((row for row in shown if rows["item_id"][row] == url), None)
                if row is None:
                    lost += 1
                else:
                    repeated += rows["click"][row]
                    rows["click"][row] = 1
            case _:
                raise _fault(path, number, "a Yandex query (Q or T), click (C) or session (M) row", line)
    note = f"left out {lost:,} clicks that match no shown URL, and {repeated:,} repeated ones"
    return Source([_table_of(path, rows, places, roles)], categorical=["region", "domain"], note=note)


def _read_mind(path: Path, roles: Roles) -> Source:
    """If `news.tsv` lies beside the behaviours, its categories become features."""
    rows: dict[str, list[Any]] = defaultdict(list)
    for number, line in _lines(path):
        try:
            name, user, time, history, shown = line.split("\t")
            when = datetime.strptime(time, "%m/%d/%Y %I:%M:%S %p")
        except ValueError:
            expected = "id, user, time, history and impressions, between tabs"
            raise _fault(path, number, expected, line) from None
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
    table = _table_of(path, frame.drop("line").to_dict(), frame["line"].to_list(), roles)
    return Source([table], ordered=False, note=note)


def _read_letor(path: Path, roles: Roles) -> Source:
    def pieces() -> Iterator[Table]:
        documents, counts = _documents(path), Counter[str]()
        while piece := list(islice(documents, _LETOR_ROWS)):
            places, queries, grades, features = zip(*piece, strict=True)
            matrix = np.zeros((max(max(row, default=0) for row in features) + 1, len(piece)))
            positions = []
            for row, (query, values) in enumerate(zip(queries, features, strict=True)):
                matrix[[*values], row] = [*values.values()]
                counts[query] += 1
                positions.append(counts[query])
            items = [f"{path.name}:{place}" for place in places]
            columns = {"list_id": queries, "position": positions, "item_id": items, "click": grades}
            yield _table_of(
                path, columns | {f"f{i}": narrowed(pl.Series(x)) for i, x in enumerate(matrix)}, places, roles
            )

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
            expected = "a grade, then qid:QUERY if any, then INDEX:VALUE pairs"
            raise _fault(path, number, expected, line) from None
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


def _read_shards(path: Path, roles: Roles, allow_pickle: bool) -> Source:
    """The npz shards of Baidu's Evaluator-Generator and MBCAL code.

    A list file names the shards, and `conf/npz_config.json` their slots. For each slot, a shard
    has the flat values of all its lists, and how many belong to each.
    """
    listing = path / "train_npz_list.txt" if path.is_dir() else path
    shards = [listing.parent / line.strip() for line in read_text(listing).splitlines() if line.strip()]
    if not shards:
        raise InputError(f"{listing} names no shards")
    source = listing.parent / "conf" / "npz_config.json"
    config = read_json(source)
    try:
        names, embedded = [str(name) for name in config["names"]], list(config["embedding_size"])
        widths = {name: int(width) for name, width in dict(config.get("VarFeatureSize", {})).items()}
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise InputError(f"{source}: expected JSON with names and embedding_size ({error!r})") from None
    if wrong := {name: width for name, width in widths.items() if not 1 <= width <= limits.COLUMNS.most()}:
        raise InputError(
            f"{source}: a VarFeatureSize should be 1 to {limits.COLUMNS.most():,}, found {brief(wrong)}"
        )
    if _LABEL not in names:
        raise InputError(f"{source}: expected a slot named {_LABEL!r} among the names, found {names}")

    def pieces() -> Iterator[Table]:
        for number, shard in enumerate(shards, 1):
            slots = _slots(shard, names, allow_pickle)
            yield _shard_table(shard, f"{listing.stem.partition('_')[0]}-{number}", slots, widths, roles)

    return Source(pieces(), categorical=embedded)


_Slot = tuple[NDArray[Any], NDArray[np.int64]]
"""Flat values, and each list's length."""


def _shard_table(
    shard: Path, prefix: str, slots: dict[str, _Slot], widths: dict[str, int], roles: Roles
) -> Table:
    """A slot with as many entries as each list has items describes the items; any other, the user."""
    sizes = slots[_LABEL][1]
    owner, starts = np.repeat(np.arange(len(sizes)), sizes), np.cumsum(sizes) - sizes
    columns: dict[str, Any] = {}
    for name, (values, lengths) in slots.items():
        width = widths.get(name, 1)
        if len(lengths) != len(sizes) or len(values) not in (lengths.sum(), lengths.sum() * width):
            raise InputError(
                f"{shard}: {name} has {len(values)} values for {len(lengths)} lengths that add up to "
                f"{lengths.sum()}; expected {width} for each entry of {len(sizes)} lists"
            )
        counts = lengths if len(values) == lengths.sum() else lengths * width
        if (counts == sizes * width).all():
            columns[name] = (
                pl.Series(values) if width == 1 else pl.Series(values.reshape(-1, width)).arr.to_list()
            )
        elif (counts == 1).all():
            columns[name] = values[owner]
        else:
            parts = [part.tolist() for part in np.split(values, np.cumsum(counts)[:-1])]
            columns[name] = pl.Series(parts, dtype=pl.List(pl.Series(values).dtype)).gather(owner)
    columns.pop(_DERIVED, None)
    lists = [f"{prefix}-{number + 1}" for number in owner]
    positions = np.arange(len(owner)) - starts[owner] + 1
    items = columns.pop(roles.item, [f"{name}-{place}" for name, place in zip(lists, positions, strict=True)])
    keys = {"list_id": lists, "position": positions, "item_id": items, "click": columns.pop(_LABEL)}
    return replace(_table_of(shard, columns | keys, (owner + 1).tolist(), roles), unit="list")


def _slots(shard: Path, names: list[str], allow_pickle: bool) -> dict[str, _Slot]:
    with open_bytes(shard) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                limits.unpacked(shard).check(sum(part.file_size for part in archive.infolist()), shard)
                values = "data" if "data.npy" in archive.namelist() else "values"
                arrays = [_array(archive, name, shard, allow_pickle) for name in (values, "seq_len")]
            data, lengths = (
                [array[name] for name in names] if isinstance(array, dict) else array for array in arrays
            )
            return {
                name: (_numbers(flat), _numbers(counts).astype(np.int64))
                for name, flat, counts in zip(names, data, lengths, strict=True)
            }
        except InputError:
            raise
        except Exception as error:  # whatever a damaged archive or pickle raises
            raise InputError(
                f"{shard}: expected data (or values) and seq_len, with numbers for each of the {len(names)} "
                f"slots; found {describe(error)}"
            ) from None


def _numbers(values: Any) -> NDArray[Any]:
    flat = np.asarray(values).reshape(-1)
    flat = np.array(flat.tolist()) if flat.dtype.hasobject else flat
    return flat.astype(np.int64 if flat.dtype.kind in "biu" else np.float64)


def _array(archive: zipfile.ZipFile, name: str, shard: Path, allow_pickle: bool) -> Any:
    with archive.open(f"{name}.npy") as file:
        old = np.lib.format.read_magic(file) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        if not header(file)[2].hasobject:
            file.seek(0)
            return np.lib.format.read_array(file)
        if not allow_pickle:
            raise InputError(f"{shard} holds pickled arrays. If you trust it, add --allow-pickle.")
        array = load_pickle(file, shard, limits.unpacked(shard))
        return array.item() if array.ndim == 0 else array
