"""Likelihood fits of models of planning, and their comparison.

A model is a policy, whose scores go through a softmax with a lapse. Its candidates are the
points of a grid: click costs if its scores depend on them, or a forward search's two levels.
"""

import math
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
import polars as pl

from playout.domains.mouselab.agent import Agent
from playout.domains.mouselab.config import FitConfig
from playout.domains.mouselab.env import TIE, Array, Env
from playout.domains.mouselab.env_files import env_of
from playout.domains.mouselab.kernels.likelihood import FIT, Choices, maximize
from playout.domains.mouselab.people import People, read_people
from playout.domains.mouselab.policies import NAMED, Policy, find_policy
from playout.errors import InputError
from playout.io.terminal import progress
from playout.parallel.ranks import derive_seed

_LEVELS = ("cost", "aspiration", "pruning")


class Candidate(NamedTuple):
    env: Env
    policy: Policy
    levels: tuple[float, float, float]
    """Its cost, aspiration and pruning. Those that do not apply are not finite."""


class GroupedDecisions:
    """People's decisions, sorted by group, with those that repeat counted."""

    def __init__(self, env: Env, people: People, config: FitConfig) -> None:
        labels = people.labels
        if config.per_person and "pid" not in labels:
            raise InputError(f"{config.data}: a fit for each person needs a column named 'pid'")
        person = np.zeros(len(labels), int)
        if "pid" in labels:
            person = (labels["pid"].rank("dense") - 1).to_numpy()
        self.pids = labels["pid"].unique().sort() if config.per_person else None
        beliefs, actions, trials = people.decisions(env)
        self.beliefs, belief = np.unique(beliefs, axis=0, return_inverse=True)
        keys = np.column_stack([person[trials] * config.per_person, belief, actions]).astype(np.int64)
        keys, row = np.unique(keys, axis=0, return_inverse=True)
        group, self.belief, self.action = np.ascontiguousarray(keys.T)
        self.bounds = group.searchsorted(np.arange(group[-1] + 2))
        self.chance = 1 / env.legal(self.beliefs).sum(1)[self.belief]
        fold = _folds(person, config.folds, config.seed)[trials] if config.folds else np.full(len(row), -1)
        self.counts = np.stack([np.bincount(row, fold != held) for held in range(config.folds + 1)])

    def total(self, values: Array | float) -> Array:
        """[G], the sum over each group's decisions."""
        return np.add.reduceat(self.counts[-1] * values, self.bounds[:-1])


def _folds(person: Array, folds: int, seed: int) -> Array:
    """A fold for each trial, with each person's trials spread evenly."""
    luck = np.random.default_rng(derive_seed(seed, "folds")).random(len(person))
    return np.argsort(np.lexsort((luck, person))) % folds


def fit(config: FitConfig, show_progress: bool = False) -> pl.DataFrame:
    if config.folds == 1:
        raise InputError("folds should be 2 or more, or 0 for no held-out likelihood; found 1")
    if not config.models:
        raise InputError(f"models should name at least one of {', '.join(NAMED)}, a run or a file")
    env = env_of(config)
    models = {name: _candidates(env, find_policy(name, config), config) for name in config.models}
    data = GroupedDecisions(env, read_people(env, config.data, config.trials, config.block), config)
    every = [candidate for candidates in models.values() for candidate in candidates]
    results = config._pool(lambda candidate, seed: _maximize(candidate, data, config)).once(every, seed=0)
    fits = []
    with progress("fits", len(every), shown=show_progress and len(every) > len(models)) as advance:
        for result in results:
            fits.append(result)
            advance(len(fits), "")
    found = iter(fits)
    tables = [
        _tabulate(name, candidates, np.stack([next(found) for _ in candidates]), data, config)
        for name, candidates in models.items()
    ]
    return pl.concat(tables) if data.pids is None else pl.concat(tables).sort("pid", maintain_order=True)


def _candidates(env: Env, policy: Policy, config: FitConfig) -> list[Candidate]:
    if policy.searches:
        ends = np.array([(prior.values[0], prior.mean, prior.values[-1]) for prior in env.priors])
        worst, usual, best = np.max([sum(ends[path]) for path in env.tree.paths], 0).tolist()
        spanning = (usual + (best - usual) * k / 10 for k in range(1, 9))
        aspirations = config.aspirations or (math.inf, *spanning)
        prunings = config.prunings or (-math.inf, *(usual + (worst - usual) * k for k in (0.1, 0.25, 0.5)))
        return [
            Candidate(env, replace(policy, aspiration=high, pruning=low), (math.nan, high, low))
            for high, low in product(dict.fromkeys(aspirations), dict.fromkeys(prunings))
        ]
    if policy.weights is not None and "cost" not in policy.named:
        return [Candidate(env, policy, (math.nan,) * 3)]
    costs = sorted({abs(cost) for cost in config.costs or [config.cost]})
    return [Candidate(env_of(config, cost), policy, (cost, math.nan, math.nan)) for cost in costs]


def _maximize(candidate: Candidate, data: GroupedDecisions, config: FitConfig) -> Array:
    """[G, F + 1] of FIT"""
    scores = Agent(candidate.env, candidate.policy, memory=config.max_memory).scores(data.beliefs)
    gaps = scores - scores.max(1, keepdims=True)
    gaps[gaps >= -TIE] = 0
    widest = -gaps[np.isfinite(gaps)].min() or 1.0
    grid = [0, *widest * np.logspace(-5, 1, 19)] if config.temperature is None else [config.temperature]
    choices = Choices(gaps[data.belief], data.action, data.chance, data.counts, data.counts[-1] - data.counts)
    lapse = math.nan if config.lapse is None else config.lapse
    fits = np.zeros((len(data.bounds) - 1, len(data.counts)), FIT)
    room = np.empty(len(data.action)), np.empty((len(data.counts), len(grid)))
    maximize(choices, data.bounds, np.array(grid, float), lapse, *room, fits)
    return fits


def _tabulate(
    model: str, candidates: list[Candidate], fits: Array, data: GroupedDecisions, config: FitConfig
) -> pl.DataFrame:
    """A row for each group, from the fits [C, G, F + 1] of a model's candidates."""
    winner = (fits["loglik"] >= fits["loglik"].max(0) - TIE).argmax(0)  # each fold picks its own
    best = np.take_along_axis(fits, winner[None], 0)[0]
    whole, levels = best[:, -1], np.array([candidate.levels for candidate in candidates])
    levels[~np.isfinite(levels)] = np.nan
    noisy = candidates[0].policy != NAMED["random"]
    parameters = sum(len(np.unique(column)) > 1 for column in levels.T)
    parameters += noisy * ((config.temperature is None) + (config.lapse is None))
    decisions = data.total(1.0)
    columns = {
        **({} if data.pids is None else {"pid": data.pids}),
        "model": [model] * len(whole),
        **dict(zip(_LEVELS, levels[winner[:, -1]].T, strict=True)),
        **{name: np.where(noisy, whole[name], np.nan) for name in ("temperature", "lapse")},
        "decisions": decisions.astype(np.int64),
        "parameters": np.full(len(whole), parameters),
        "loglik": whole["loglik"].copy(),
        "bic": parameters * np.log(decisions) - 2 * whole["loglik"],
        "heldout_loglik": best["heldout"].sum(1) if config.folds else np.full(len(whole), np.nan),
        "r2": (1 - whole["loglik"] / data.total(np.log(data.chance))) if noisy else np.zeros(len(whole)),
    }
    return pl.DataFrame(columns).fill_nan(None)
