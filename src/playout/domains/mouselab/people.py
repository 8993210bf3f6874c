"""Ground truths and people's clicks, from the files that Mouselab experiments write."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from playout.domains.mouselab.beliefs import outcomes_of
from playout.domains.mouselab.env import HIDDEN, Array, Env
from playout.domains.mouselab.env_files import name_of, number
from playout.domains.mouselab.sources import CLICKS, REWARDS, Selection, names_in, select
from playout.errors import InputError, brief
from playout.io.json_text import parse_cell
from playout.io.tables import Table, read_table
from playout.io.terminal import logger

log = logger(__name__)

_LABELS = ("pid", "block", "trial_index")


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
    """[N, n], HIDDEN where a file has only the values that were revealed."""
    clicks: list[list[int]]

    def actions(self, env: Env) -> Array:
        """[N, n], padded with stops."""
        return np.array([clicks + [env.stop] * (env.stop - len(clicks)) for clicks in self.clicks])

    def decisions(self, env: Env) -> Decisions:
        return decisions_of(env, self.actions(env), self.truths)


def decisions_of(env: Env, actions: Array, truths: Array) -> Decisions:
    """From actions [N, n], padded with stops."""
    trials, steps = np.nonzero(np.arange(env.stop) <= (actions != env.stop).sum(1, keepdims=True))
    clicked_at = np.full((len(actions), env.stop + 1), env.stop, np.int16)
    np.put_along_axis(clicked_at, actions, np.arange(env.stop), 1)
    beliefs = env.blank(len(trials))
    beliefs[:, 1:-1] = np.where(clicked_at[trials, 1:-1] < steps[:, None], truths[trials, 1:], HIDDEN)
    if env.distance_cost:
        beliefs[:, -1] = np.where(steps > 0, actions[trials, steps - 1], 0)
    return Decisions(beliefs, actions[trials, steps], trials)


def read_trials(env: Env, path: Path, *, shared: bool = False) -> Trials:
    """A table of `stateRewards`, whose rows are numbered from 0 if it has no `trial_id`.

    If several conditions have `shared` it, trials that cannot arise in `env` are left out.
    """
    table = read_table(path, [*REWARDS, "trial_id"])
    names = names_in(table, "trial_id") if "trial_id" in table else list(map(str, range(len(table))))
    ids, truths = [], []
    first: dict[str, list[int]] = {}
    for row, cell in enumerate(table.as_saved(column := table.find(*REWARDS))):
        with _at(table, row):
            try:
                truth = outcomes_of(env, _sequence(cell, column))
            except InputError:
                if shared:
                    continue
                raise
            if first.setdefault(names[row], truth) != truth:
                raise InputError(f"trial_id {names[row]} also names an earlier trial, with other rewards")
        ids.append(names[row])
        truths.append(truth)
    return Trials(ids, np.array(truths, np.int16))


def read_people(
    env: Env,
    data: Any,
    trials: Path | None = None,
    block: str | None = None,
    where: Sequence[str] = (),
    hover: float | None = None,
) -> People:
    return people_in(env, select(data, block, where), trials, hover)


def people_in(
    env: Env, selections: list[Selection], trials: Path | None, hover: float | None, *, shared: bool = False
) -> People:
    matcher = _Matcher(read_trials(env, trials, shared=shared), trials) if trials else None
    parts = [_read(env, selection, matcher, hover) for selection in selections]
    texts = pl.concat([part.labels for part in parts], how="diagonal")
    labels = pl.DataFrame([x if x.name == "score" else id_column(x.name, x.to_list()) for x in texts])
    if len(parts) > 1:
        pids = pl.concat([part.labels["pid"].unique().sort() for part in parts])
        if len(again := pids.filter(pids.is_duplicated())):
            log.warning("pid %s is in several of the files, and counts as one person", brief(again[0]))
    clicks = [each for part in parts for each in part.clicks]
    if hover is None and not any(clicks) and "queries" in selections[0].table:
        log.warning("no trial has a click. If people saw the nodes by hovering, add --hover MS.")
    return People(labels, np.concatenate([part.truths for part in parts]), clicks)


def _read(env: Env, selection: Selection, matcher: "_Matcher | None", hover: float | None) -> People:
    """Its labels are still text."""
    table, rows = selection
    source = table.find(*CLICKS)
    rewarded = next((name for name in reversed(REWARDS) if name in table), None)
    if matcher is None and rewarded is None and source != "reveals":
        raise InputError(
            f"{table.path} has no state_rewards, so it needs --trials, the file of ground truths"
        )
    walked = "route" if source == "reveals" and "path" not in table else "path"
    cells, paths, rewards = (table.as_saved(name) for name in (source, walked, rewarded or REWARDS[0]))
    ids, truths, clicks = names_in(table, "trial_id"), [], []
    for row in rows:
        with _at(table, row):
            needed = rewards[row] is not None or (matcher is None and source != "reveals")
            truth = outcomes_of(env, _sequence(rewards[row], "state_rewards")) if needed else None
            if matcher:
                ids[row], truth = matcher.match(ids[row], truth)
            clicks.append(_clicks(env, cells[row], source, hover))
            truths.append(_revealed(env, cells[row], truth) if source == "reveals" else truth)
            _check_path(env, paths[row])
    columns = {name: names_in(table, name) for name in _LABELS if name in table} | {"trial_id": ids}
    labels = pl.DataFrame({name: [names[row] for row in rows] for name, names in columns.items()})
    if "pid" in labels and (labels["pid"] == "").any():
        raise table.error(rows[(labels["pid"] == "").arg_true()[0]], "pid is missing")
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


def _clicks(env: Env, cell: Any, column: str, hover: float | None) -> list[int]:
    if hover and column != "queries":
        raise InputError(f"{column} does not say how long a hover lasted; give --hover 0")
    if column == "queries":
        queries = _literal(cell, column)
        cell = (
            _hovered(queries, hover) if hover else _logged(queries, "click" if hover is None else "mouseover")
        )
    elif column == "reveals":
        cell = [node for node, _ in _reveals(cell) if name_of(node) != env.tree.names[0]]
    clicks, shown, tree = _nodes(env, _sequence(cell, "clicks"), "a click is on"), {0}, env.tree
    if hover is not None:  # passing over a node again shows nothing new
        seen = [0]
        for node in clicks:
            if node not in seen and (tree.parents[node] in seen or not env.forward_only):
                seen.append(node)
        return seen[1:]
    for count, node in enumerate(clicks, 1):
        if node in shown:
            raise InputError(f"click {count} is on node {tree.names[node]}, which is already shown")
        if env.forward_only and tree.parents[node] not in shown:
            raise InputError(f"click {count} is on node {tree.names[node]}, whose parent is still hidden")
        shown.add(node)
    return clicks


def _logged(queries: Any, event: str, field: str = "target") -> list[Any]:
    try:
        return _sequence(queries[event]["state"][field], f"{event}s")
    except (KeyError, TypeError):
        raise InputError(f"queries should hold {event}, state, {field}; found {brief(queries)}") from None


def _hovered(queries: Any, least: float) -> list[str]:
    """The nodes of the hovers that last `least` ms. One that never ends in the log does."""

    def events(kind: str) -> list[tuple[str, float]]:
        nodes, times = _logged(queries, kind), _logged(queries, kind, "time")
        if len(nodes) != len(times):
            raise InputError(f"{kind} has {len(nodes)} targets but {len(times)} times")
        return [(name_of(x), number(time, f"a time of {kind}")) for x, time in zip(nodes, times, strict=True)]

    exits = events("mouseout")
    return [
        node
        for node, start in events("mouseover")
        if not any(left == node and start <= end < start + least for left, end in exits)
    ]


def _reveals(cell: Any) -> list[Any]:
    pairs = _sequence(cell, "reveals")
    if odd := [pair for pair in pairs if not isinstance(pair, list | tuple) or len(pair) != 2]:
        raise InputError(f"reveals should hold pairs of a node and its value, found {brief(odd[0])}")
    return pairs


def _revealed(env: Env, cell: Any, truth: list[int] | None) -> list[int]:
    """The ground truth if it is known, and otherwise as much of it as was revealed."""
    values = {env.tree.by_name[name_of(x)]: value for x, value in _reveals(cell)}
    shown = [
        number(values[x], f"node {env.tree.names[x]}") if x and x in values else None for x in env.tree.listed
    ]
    seen = outcomes_of(env, shown, partial=True)
    if truth and any(own not in (HIDDEN, true) for own, true in zip(seen, truth, strict=True)):
        raise InputError("reveals differ from the trial's rewards")
    return truth or seen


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
