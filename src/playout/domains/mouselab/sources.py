"""A study's rows, from files or data frames, and the filters that pick among them."""

import json
import operator
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import polars as pl

from playout.domains.mouselab.config import is_frame
from playout.domains.mouselab.env_files import name_of, number
from playout.errors import InputError, brief
from playout.io.json_text import read_json
from playout.io.tables import Table, read_table, table_format
from playout.io.terminal import counted, logger
from playout.io.text import open_text

log = logger(__name__)

REWARDS, CLICKS = ("stateRewards", "state_rewards"), ("queries", "clicks", "reveals")

_BY_PERSON = re.compile(r'\s*\{\s*"(?!(reveals|route)")[^"]*"\s*:\s*\[\s*[\]{].*"reveals"', re.DOTALL)
_FILTER = re.compile(r"\s*([^<>=!]+?)\s*([<>=!]=|[<>=])\s*(.*?)\s*")
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Selection(NamedTuple):
    table: Table
    rows: list[int]


def table_of(source: Any, expect: Sequence[str], name: str = "the data frame") -> Table:
    """From a path, or from a polars or pandas frame that errors call `name`."""
    if not is_frame(source):
        return _by_person(path) if _is_by_person(path := Path(source)) else read_table(path, expect)
    if not isinstance(source, pl.DataFrame):  # pandas lets a list mix types, as the root's '' does
        source = source.reset_index(drop=not any(source.index.names) or source.index.name in source.columns)
        cells = {
            str(key): column.astype(object).where(column.notna(), None) for key, column in source.items()
        }
        source = _as_text({key: column.tolist() for key, column in cells.items()})
    if source.is_empty():
        raise InputError(f"{name} has no rows")
    return Table.from_frame(source, Path(name))


def select(data: Any, block: str | None = None, where: Sequence[str] = ()) -> list[Selection]:
    """The Mouselab trials that pass the filters, in one source or several."""
    sources = list(data) if isinstance(data, list | tuple) else [data]
    if not sources:
        raise InputError("data should name at least one file of people's clicks")
    paths = [Path(source).resolve() for source in sources if not is_frame(source)]
    if twice := [path for path in paths if paths.count(path) > 1]:
        raise InputError(f"{twice[0].name} is given twice, so its trials would count twice")
    selections = []
    for count, source in enumerate(sources, 1):
        name = f"data frame {count}" if len(sources) > 1 else "the data frame"
        table = table_of(source, [*CLICKS, *REWARDS, "pid", "trial_id"], name)
        table = _labelled(table, "file", table.path.name)
        table = _labelled(table, "pid", str(table.path)) if len(sources) > 1 else table
        rows = _trials(table, block)
        for text in where:
            passes = _passing(table, text)
            rows = [row for row in rows if passes[row]]
        selections += [Selection(table, rows)] * bool(rows)
    if not selections:
        raise InputError(f"no trial passes --where {' '.join(where)}")
    return selections


def names_in(table: Table, column: str) -> list[str]:
    return [name_of(text or "") for text in table.texts(column, optional=True)]


def _labelled(table: Table, column: str, label: str) -> Table:
    """With `column` filled by `label`, unless it has its own."""
    if column in table:
        return table
    flags = None if table.unquoted is None else table.unquoted.with_columns(pl.lit(False).alias(column))
    return replace(table, frame=table.frame.with_columns(pl.lit(label).alias(column)), unquoted=flags)


def _trials(table: Table, block: str | None) -> list[int]:
    """The rows of the block, without the instructions and surveys that jsPsych logs among the trials."""
    clicks, kinds = table.as_saved(table.find(*CLICKS)), names_in(table, "trial_type")
    rows = [
        row for row, kind in enumerate(kinds) if clicks[row] is not None or not kind or "mouselab" in kind
    ]
    if not rows:
        raise InputError(f"{table.path} has no Mouselab trials")
    if len(rows) < len(table):
        others = counted(len(table) - len(rows), "row")
        log.info("%s: skipping %s whose trial_type is not mouselab", table.path, others)
    if block is None:
        return rows
    blocks = names_in(table, table.find("block"))
    if not (kept := [row for row in rows if blocks[row].casefold() == name_of(block).casefold()]):
        raise InputError(f"{table.path} has no block {block!r}; it has {brief(sorted(set(blocks)))}")
    return kept


def _passing(table: Table, text: str) -> list[bool]:
    if not (parts := _FILTER.fullmatch(text)):
        raise InputError(f"where should be like block=test, pid!=3,17 or 'trial_index>=5'; found {text!r}")
    column, sign, value = table.find(parts[1]), parts[2], parts[3]
    if sign in _ORDERS:
        cells, bound = table.floats(column, optional=True).fill_nan(None), number(value, f"the end of {text}")
        return _ORDERS[sign](cells, bound).fill_null(False).to_list()
    wanted = {name_of(each).casefold() for each in value.split(",")}
    return [(name.casefold() in wanted) != (sign == "!=") for name in names_in(table, column)]


def _is_by_person(path: Path) -> bool:
    if table_format(path) != "jsonl":
        return False
    with open_text(path, long_lines=True) as file:
        return bool(_BY_PERSON.match(file.read(2**16)))


def _by_person(path: Path) -> Table:
    """The layout of Callaway et al. 2022: a JSON object from each person to a list of their trials."""
    records, places = [], []
    for pid, trials in read_json(path).items():
        if not isinstance(trials, list) or not all(isinstance(trial, dict) for trial in trials):
            raise InputError(f"{path}: expected a list of trials for {brief(pid)}, found {brief(trials)}")
        records += [{"trial_index": index} | trial | {"pid": pid} for index, trial in enumerate(trials)]
        places += [f"{count} of {pid}" for count in range(1, len(trials) + 1)]
    keys = dict.fromkeys(key for record in records for key in record)
    frame = _as_text({key: [record.get(key) for record in records] for key in keys})
    return replace(table_of(frame, (), str(path)), places=cast(Any, places), unit="trial")


def _as_text(columns: dict[str, list[Any]]) -> pl.DataFrame:
    """As a CSV file would hold the cells."""

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)  # numpy's arrays and numbers

    texts = {
        key: [x if x is None or isinstance(x, str) else json.dumps(x, default=plain) for x in cells]
        for key, cells in columns.items()
    }
    return pl.DataFrame(texts, schema=dict.fromkeys(texts, pl.String))
