"""Ground truths and people's clicks, from the files that Mouselab experiments write."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from playout.domains.mouselab.beliefs import outcomes_of
from playout.domains.mouselab.env import Array, Env
from playout.domains.mouselab.env_files import name_of, number
from playout.errors import InputError, brief
from playout.io.json_text import parse_cell
from playout.io.tables import Table, read_table
from playout.io.terminal import counted, logger

log = logger(__name__)

_REWARDS, _CLICKS = ("stateRewards", "state_rewards"), ("queries", "clicks")


class Trials(NamedTuple):
    ids: list[str]
    truths: Array
    """[N, n], each node's outcome."""


class Decisions(NamedTuple):
    """Each trial's clicks and then its stop."""

    beliefs: Array
    """[D, n + 1]"""
    actions: Array
    """[D]"""
    trials: Array
    """[D], the row among the people's trials."""


@dataclass(frozen=True)
class People:
    """A row for each trial that a person played."""

    labels: pl.DataFrame
    """`trial_id`, and those of `pid`, `block`, `trial_index` and `score` that the file has."""
    truths: Array
    """[N, n]"""
    clicks: list[list[int]]

    def decisions(self, env: Env) -> Decisions:
        actions = np.array([action for clicks in self.clicks for action in (*clicks, env.stop)])
        trials = np.repeat(np.arange(len(self.clicks)), [len(clicks) + 1 for clicks in self.clicks])
        beliefs = env.blank(len(actions))
        for row, (node, trial) in enumerate(zip(actions.tolist(), trials.tolist(), strict=True), 1):
            if node != env.stop:
                beliefs[row] = beliefs[row - 1]
                beliefs[row, node] = self.truths[trial, node]
                beliefs[row, -1] = node if env.distance_cost else 0
        return Decisions(beliefs, actions, trials)


def read_trials(env: Env, path: Path) -> Trials:
    """A table of `stateRewards`, whose rows are numbered from 0 if it has no `trial_id`."""
    table = read_table(path, [*_REWARDS, "trial_id"])
    ids = _names(table, "trial_id") if "trial_id" in table else list(map(str, range(len(table))))
    truths: list[list[int]] = []
    first: dict[str, int] = {}
    for row, cell in enumerate(table.as_saved(column := table.find(*_REWARDS))):
        with _at(table, row):
            truths.append(outcomes_of(env, _sequence(cell, column)))
            if truths[first.setdefault(ids[row], row)] != truths[row]:
                raise InputError(f"trial_id {ids[row]} also names an earlier trial, with other rewards")
    return Trials(ids, np.array(truths, np.int16))


def read_people(env: Env, path: Path, trials: Path | None = None, block: str | None = None) -> People:
    table = read_table(path, [*_CLICKS, *_REWARDS, "pid", "trial_id"])
    source = table.find(*_CLICKS)
    rewarded = next((name for name in reversed(_REWARDS) if name in table), None)
    if trials is None and rewarded is None:
        raise InputError(f"{path} has no state_rewards, so it needs --trials, the file of ground truths")
    matcher = _Matcher(read_trials(env, trials), trials) if trials else None
    cells, paths, rewards = (table.as_saved(name) for name in (source, "path", rewarded or _REWARDS[0]))
    ids, rows = _names(table, "trial_id"), _rows(table, cells, block)
    truths, clicks = [], []
    for row in rows:
        with _at(table, row):
            needed = rewards[row] is not None or matcher is None
            truth = outcomes_of(env, _sequence(rewards[row], "state_rewards")) if needed else None
            if matcher:
                ids[row], truth = matcher.match(ids[row], truth)
            truths.append(truth)
            clicks.append(_clicks(env, cells[row], source))
            _check_path(env, paths[row])
    columns = {name: _names(table, name) for name in ("pid", "block", "trial_index") if name in table}
    columns["trial_id"] = ids
    labels = pl.DataFrame([id_column(name, [names[row] for row in rows]) for name, names in columns.items()])
    if "pid" in labels and labels["pid"].has_nulls():
        raise table.error(rows[labels["pid"].is_null().arg_true()[0]], "pid is missing")
    if "pid" in table and len(nameless := table.missing("pid").gather(rows).arg_true()):
        said = f"pid {brief(columns['pid'][row := rows[nameless[0]]])} counts as one person"
        log.warning("%s", table.error(row, f"{said}. If it means that the id is missing, remove those rows."))
    if "score" in table:
        labels = labels.with_columns(score=_scores(table, rows))
    return People(labels, np.array(truths, np.int16), clicks)


def _scores(table: Table, rows: list[int]) -> pl.Series:
    """Nothing is fitted to them, so one that is no number is only left out."""
    scores = table.floats("score", optional=True).gather(rows)
    cells = table.texts("score", optional=True).gather(rows)
    if len(lost := (scores.is_null() & cells.is_not_null()).arg_true()):
        said = f"score {brief(cells[lost[0]])} is no number; it and {len(lost) - 1} more count as missing"
        log.warning("%s", table.error(rows[lost[0]], said))
    return scores.fill_nan(None)


def id_column(name: str, ids: list[str]) -> pl.Series:
    """Integers if that loses nothing, and otherwise text."""
    texts = pl.Series(name, [text or None for text in ids], pl.String)
    numbers = texts.cast(pl.Int64, strict=False)
    return numbers if numbers.cast(pl.String).equals(texts) else texts


def _names(table: Table, column: str) -> list[str]:
    return [name_of(text or "") for text in table.texts(column, optional=True)]


def _rows(table: Table, clicks: list[Any], block: str | None) -> list[int]:
    """Those of the block, without the instructions and surveys that jsPsych logs among the trials."""
    kinds = _names(table, "trial_type")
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
    blocks = _names(table, table.find("block"))
    if not (kept := [row for row in rows if blocks[row].casefold() == name_of(block).casefold()]):
        raise InputError(f"{table.path} has no block {block!r}; it has {brief(sorted(set(blocks)))}")
    return kept


@contextmanager
def _at(table: Table, row: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise table.error(row, str(error)) from None


def _literal(cell: Any, column: str) -> Any:
    if cell is None:
        raise InputError(f"{column} is missing")
    return parse_cell(cell, column) if isinstance(cell, str) else cell


def _sequence(cell: Any, column: str) -> list[Any]:
    if not isinstance(found := _literal(cell, column), list | tuple):
        raise InputError(f"{column} should be a list, found {brief(found)}")
    return list(found)


def _nodes(env: Env, names: list[Any], what: str) -> list[int]:
    if unknown := [name for name in names if name_of(name) not in env.tree.by_name]:
        raise InputError(f"{what} node {brief(unknown[0])}, which is not in the tree")
    return [env.tree.by_name[name_of(name)] for name in names]


def _clicks(env: Env, cell: Any, column: str) -> list[int]:
    if column == "queries":
        queries = _literal(cell, column)
        try:
            cell = queries["click"]["state"]["target"]
        except (KeyError, TypeError):
            raise InputError(f"queries should hold click, state, target; found {brief(queries)}") from None
    clicks, shown, tree = _nodes(env, _sequence(cell, "clicks"), "a click is on"), {0}, env.tree
    for count, node in enumerate(clicks, 1):
        if node in shown:
            raise InputError(f"click {count} is on node {tree.names[node]}, which is already shown")
        if env.forward_only and tree.parents[node] not in shown:
            raise InputError(f"click {count} is on node {tree.names[node]}, whose parent is still hidden")
        shown.add(node)
    return clicks


def _check_path(env: Env, cell: Any) -> None:
    """A path that the tree does not have is the sign that the file numbers its nodes in another way."""
    if cell is not None:
        walked = _sequence(cell, "path")
        path = [node for node, _ in groupby([0, *_nodes(env, walked, "the path visits")])]
        if path != env.tree.lineages[path[-1]]:
            raise InputError(
                f"the path {brief(walked)} does not follow the tree; give its structure file as --env"
            )


class _Matcher:
    """Finds the trial that a row names, though its id may have been through a float."""

    def __init__(self, trials: Trials, path: Path) -> None:
        self.path = path
        self.truths: dict[str, list[int]] = dict(zip(trials.ids, trials.truths.tolist(), strict=True))
        self.by_float: dict[float, list[str]] = {}
        for name in self.truths:
            self.by_float.setdefault(_float(name), []).append(name)

    def match(self, name: str, truth: list[int] | None) -> tuple[str, list[int]]:
        value = _float(name)
        found = [name] if name in self.truths else [] if math.isnan(value) else self.by_float.get(value, [])
        if not found and truth is not None:  # a spreadsheet keeps as few as six digits
            near = (n for n in self.truths if not name or math.isclose(_float(n), value, rel_tol=1e-5))
            found = [n for n in near if self.truths[n] == truth][:1]
        if not found:
            raise InputError(f"trial_id {brief(name)} matches no trial in {self.path}")
        agreeing = [n for n in found if truth in (None, self.truths[n])]
        if not agreeing:
            raise InputError(f"state_rewards differ from those of trial {found[0]} in {self.path}")
        if len(agreeing) > 1 and truth is None:
            raise InputError(f"trial_id {name} could be {found[0]} or {found[1]} in {self.path}")
        return agreeing[0], self.truths[agreeing[0]]


def _float(name: str) -> float:
    try:
        return number(name.replace(",", "."), "")
    except InputError:
        return math.nan
