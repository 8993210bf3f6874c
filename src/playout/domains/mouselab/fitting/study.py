"""A study as the fits see it: conditions, each with its own environment, and the decisions made in them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from playout.domains.mouselab.config import FitConfig
from playout.domains.mouselab.env import Array
from playout.domains.mouselab.env_files import Pricing, name_of, pricing
from playout.domains.mouselab.fitting.belief_features import BeliefFeatures
from playout.domains.mouselab.people import People, id_column, people_in
from playout.domains.mouselab.sources import Selection, names_in, select
from playout.errors import InputError, brief
from playout.parallel.ranks import derive_seed


class Condition(NamedTuple):
    name: str
    priced: Pricing
    people: People


def read_study(config: FitConfig) -> list[Condition]:
    if (config.condition is None) != (not config.envs):
        raise InputError("condition and envs go together: give --condition COLUMN --envs VALUE=ENV ...")
    if config.condition is None:
        priced, selections = pricing(config), select(config.data, config.block, config.where)
        return [Condition("", priced, people_in(priced(), selections, config.trials, config.hover))]
    envs: dict[str, Pricing] = {}
    for text in config.envs:
        name, _, env = text.partition("=")
        if not env or name_of(name) in envs:
            raise InputError(f"envs should give each condition once, as in a=high_increasing; found {text!r}")
        envs[name_of(name)] = pricing(replace(config, env=env))
    found: dict[str, list[Selection]] = {}
    for table, rows in select(config.data, config.block, config.where):
        names = names_in(table, table.find(config.condition))
        if strays := [row for row in rows if names[row] not in envs]:
            said = f"{config.condition} is {brief(names[strays[0]])}, which has no environment in --envs"
            raise table.error(strays[0], f"{said}. Add one, or leave it out with --where.")
        for name in dict.fromkeys(names[row] for row in rows):
            found.setdefault(name, []).append(Selection(table, [row for row in rows if names[row] == name]))
    return [
        Condition(name, envs[name], people_in(envs[name](), own, config.trials, config.hover, shared=True))
        for name, own in found.items()
    ]


class GroupedDecisions:
    """People's decisions, sorted by group, with those that repeat counted.

    The distinct beliefs of each condition are numbered after those of the one before.
    In all of them, stopping is the action `stop`.
    """

    def __init__(self, study: list[Condition], config: FitConfig) -> None:
        labels = [each.people.labels for each in study]
        if config.per_person and "pid" not in labels[0]:
            raise InputError("a fit for each person needs a column named 'pid'")
        names = [
            str(x) for each in labels for x in each.get_column("pid", default=pl.zeros(len(each), eager=True))
        ]
        pids = id_column("pid", names)
        person = (pids.rank("dense") - 1).to_numpy()
        self.people = _people(pids, study, config) if config.per_person else None
        self.pricings, self.stop = [each.priced for each in study], max(x.priced().stop for x in study)
        self.features: list[BeliefFeatures] = []
        parts, beliefs_before, trials_before = [], 0, 0
        for _, priced, people in study:
            env = priced(distance_cost=max([config.distance_cost, *config.distance_costs]))
            beliefs, actions, trials = people.decisions(env)  # with the last click, if any cost needs it
            distinct, belief = np.unique(beliefs, axis=0, return_inverse=True)
            self.features.append(BeliefFeatures(priced(), distinct))
            actions = np.where(actions == env.stop, self.stop, actions)
            parts.append(
                [trials + trials_before, belief + beliefs_before, actions, env.legal(beliefs).sum(1)]
            )
            beliefs_before, trials_before = beliefs_before + len(distinct), trials_before + len(people.clicks)
        trials, *decisions = np.concatenate(parts, axis=1)
        keys = np.column_stack([person[trials] * config.per_person, *decisions]).astype(np.int64)
        keys, row = np.unique(keys, axis=0, return_inverse=True)
        group, self.belief, self.action, legal = np.ascontiguousarray(keys.T)
        self.bounds, self.chance = group.searchsorted(np.arange(group[-1] + 2)), 1 / legal
        fold = _folds(person, config.folds, config.seed)[trials] if config.folds else np.full(len(row), -1)
        self.counts = np.stack([np.bincount(row, fold != held) for held in range(config.folds + 1)])

    def total(self, values: Array | float) -> Array:
        """[G], the sum over each group's decisions."""
        return np.add.reduceat(self.counts[-1] * values, self.bounds[:-1])


def _people(pids: pl.Series, study: list[Condition], config: FitConfig) -> pl.DataFrame:
    """A row for each person, with the conditions that they were in."""
    names = [each.name for each in study for _ in each.people.clicks]
    people = pl.DataFrame({"pid": pids, "condition": names}).group_by("pid")
    table = people.agg(pl.col("condition").unique().sort().str.join(", ")).sort("pid")
    return table if config.condition else table.drop("condition")


def _folds(person: Array, folds: int, seed: int) -> Array:
    """A fold for each trial, with each person's trials spread evenly."""
    luck = np.random.default_rng(derive_seed(seed, "folds")).random(len(person))
    return np.argsort(np.lexsort((luck, person))) % folds
