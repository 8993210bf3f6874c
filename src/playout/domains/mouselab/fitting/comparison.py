"""What people do, beside what a policy or a fitted model does on the same trials."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from playout.core.intervals import mean_interval
from playout.domains.mouselab import pictures
from playout.domains.mouselab.agent import Agent
from playout.domains.mouselab.config import CompareConfig
from playout.domains.mouselab.env import Array, Env
from playout.domains.mouselab.env_files import pricing
from playout.domains.mouselab.fitting.belief_features import BeliefFeatures
from playout.domains.mouselab.fitting.fitted import FittedModel, fitted_model, returns_of
from playout.domains.mouselab.people import People, decisions_of, id_column, read_people
from playout.domains.mouselab.policies import policy_of
from playout.errors import InputError
from playout.parallel.ranks import derive_seed

_EPISODES_PER_SHARD, _MOST_VALUES = 100_000, 9
_COLUMNS = ("people", "people_low", "people_high", "policy")


class Comparison(NamedTuple):
    rows: pl.DataFrame
    scores: dict[str, float | None]
    """The mean true path sum less the cost of clicks. People's is known only from a `score` column."""

    def table(self) -> pl.DataFrame:
        return self.rows


def compare(config: CompareConfig, show_progress: bool = False) -> Comparison:
    priced = pricing(config)
    env = replace(priced(), term_belief=False)  # people are paid what their path is really worth
    pictures.check_destination(config.picture)
    people = read_people(env, config.data, config.trials, config.block, config.where, config.hover)
    model = fitted_model(config, priced, config.max_memory)
    player = model or Agent(env, policy_of(config), memory=config.max_memory, show_progress=show_progress)
    rows = _rows_of(people, model)
    truths = env.completed(people.truths, np.random.default_rng(derive_seed(config.seed, "unseen")))
    values = np.unique(_stops(env, people.actions(env), truths)[0].round(9))
    values = values if len(values) <= _MOST_VALUES else np.linspace(values[0], values[-1], _MOST_VALUES)

    def work(shard: slice, seed: int) -> dict[str, Array]:
        each = truths[shard].repeat(config.repeats, 0)
        if isinstance(player, Agent):
            blank = env.blank(len(truths[shard]))
            returns, _, actions = player.play(
                blank, config.repeats, seed, truths=truths[shard], keep=env.stop
            )
        else:
            actions = player.play(rows[shard].repeat(config.repeats), each, np.random.default_rng(seed))
            returns = returns_of(env, actions, each, seed)
        tallies = _tallies(env, actions.reshape(each.shape), each, values)
        return {name: tally.sum(0) for name, tally in tallies.items()} | {"score": returns.sum()}

    trials, size = len(truths), max(_EPISODES_PER_SHARD // config.repeats, 1)
    shards = [slice(start, start + size) for start in range(0, trials, size)]
    results = list(config._pool(work).once(shards, seed=config.seed))
    ours: dict[str, Any] = {
        name: sum(x[name] for x in results) / (trials * config.repeats) for name in results[0]
    }
    tables = _tables(env, people, _tallies(env, people.actions(env), truths, values), ours, values)
    if config.picture:
        title = f"Model: {config.policy}" if model else f"Policy: {Path(config.policy).name}"
        pictures.draw_comparison(config.picture, env, title, tables)
    theirs = people.labels.select(pl.mean("score")).item() if "score" in people.labels else None
    return Comparison(tables[config.by], {"people": theirs, "policy": float(ours["score"])})


def _rows_of(people: People, model: FittedModel | None) -> Array:
    """For each trial, the row of the fits that plays it: its person's, or the only one."""
    if model is None or ("pid" not in model.fits and len(model.fits) == 1):
        return np.zeros(len(people.clicks), int)
    if "pid" not in model.fits or "pid" not in people.labels:
        raise InputError("to match people to their own fits, the data and the fits need a column named 'pid'")
    rows = {str(pid): row for row, pid in enumerate(model.fits["pid"])}
    if strangers := [pid for pid in people.labels["pid"] if str(pid) not in rows]:
        raise InputError(f"the fits have no row of {model.name} for pid {strangers[0]}")
    return np.array([rows[str(pid)] for pid in people.labels["pid"]])


def _stops(env: Env, actions: Array, truths: Array) -> tuple[Array, Array, Array]:
    """T(b), whether it was a stop, and the trial, for each decision at which a click was possible."""
    beliefs, taken, trials = decisions_of(env, actions, truths)
    free = env.legal(beliefs)[:, :-1].any(1)
    return BeliefFeatures(env, beliefs[free]).term_reward, taken[free] == env.stop, trials[free]


def _tallies(env: Env, actions: Array, truths: Array, values: Array) -> dict[str, Array]:
    """Counts [N, ...] for each trial. A decision counts for the nearest of `values`."""
    clicked, nodes = np.zeros((len(actions), env.stop + 1), bool), np.arange(env.stop)
    np.put_along_axis(clicked, actions, True, 1)
    clicked, depths = clicked[:, :-1], np.array(env.tree.depths)
    value, stopped, trials = _stops(env, actions, truths)
    cell = trials * len(values) + ((values[1:] + values[:-1]) / 2).searchsorted(value)
    return {
        "node": clicked,
        "first": actions[:, :1] == nodes,
        "depth": np.stack([clicked[:, depths == d].sum(1) for d in range(1, depths.max() + 1)], 1),
        "clicks": clicked.sum(1, keepdims=True) == nodes,
        "decisions": np.bincount(cell, None, len(actions) * len(values)).reshape(len(actions), -1),
        "value": np.bincount(cell, stopped, len(actions) * len(values)).reshape(len(actions), -1),
    }


def _tables(
    env: Env, people: People, theirs: dict[str, Array], ours: dict[str, Array], values: Array
) -> dict[str, pl.DataFrame]:
    """One for each choice of `by`, from people's tallies and the means of the policy's."""
    nodes, trials = [node for node in env.tree.listed if node], np.arange(len(people.clicks))
    person = people.labels["pid"].rank("dense").to_numpy() if "pid" in people.labels else trials
    by_node = {"node": id_column("node", [env.tree.names[node] for node in nodes])}
    shares = {
        who + ending: share[nodes]
        for ending, name in (("", "node"), ("_first", "first"))
        for who, share in (("people", theirs[name].mean(0)), ("policy", ours[name]))
    }
    tables = {"node": pl.DataFrame({**by_node, "depth": [env.tree.depths[x] for x in nodes], **shares})}
    widths = np.bincount(env.tree.depths)[1:]
    for name, keys in {
        "depth": np.arange(len(widths)) + 1,
        "clicks": np.arange(env.stop),
        "value": values,
    }.items():
        rows = []
        for column, key in enumerate(keys.tolist()):
            tries = theirs["decisions"][:, column] if name == "value" else np.ones(len(trials), int)
            played = ours["decisions"][column] if name == "value" else 1
            each = np.repeat(theirs[name][:, column] / np.maximum(tries, 1), tries)
            within = 0, widths[column] if name == "depth" else 1
            interval = mean_interval(each, person.repeat(tries), within) or (None, None)
            means = each.mean() if len(each) else None, ours[name][column] / played if played else None
            rows.append((key, means[0], *interval, means[1]))
        schema = {name: pl.Series(keys).dtype} | dict.fromkeys(_COLUMNS, pl.Float64())
        tables[name] = pl.DataFrame(rows, schema, orient="row")
    return tables
