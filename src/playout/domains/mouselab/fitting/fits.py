"""Likelihood fits of models of planning.

A model's costs, or a forward search's two levels, are tried on a grid, since each point needs
scores of its own. Models that use the same scores share them. The other parameters are continuous.
"""

import math
from collections import defaultdict
from itertools import product
from typing import NamedTuple, cast

import numpy as np
import polars as pl

from playout.domains.mouselab.config import COSTS, FitConfig
from playout.domains.mouselab.env import TIE, Array, Env
from playout.domains.mouselab.env_files import as_meant
from playout.domains.mouselab.fitting.belief_features import BeliefFeatures
from playout.domains.mouselab.fitting.estimation import fit_softmax, fit_two_stage
from playout.domains.mouselab.fitting.models import (
    Levels,
    Model,
    TwoStage,
    agent_at,
    find_model,
    joined,
    policy_in,
)
from playout.domains.mouselab.fitting.study import Condition, GroupedDecisions, read_study
from playout.domains.mouselab.policies import NAMED, Policy
from playout.errors import InputError
from playout.io.terminal import logger, progress

log = logger(__name__)

Grid = dict[str, list[float]]
_ALWAYS = ("cost", "aspiration", "pruning", "temperature", "lapse")
_GROUPS_PER_JOB = 16


class _Job(NamedTuple):
    policy: Policy | None
    levels: Levels
    models: list[str]
    groups: range


def fit(config: FitConfig, show_progress: bool = False) -> pl.DataFrame:
    if config.folds == 1:
        raise InputError("folds should be 2 or more, or 0 for no held-out likelihood; found 1")
    if not config.models:
        raise InputError(f"models should name at least one of {', '.join(NAMED)}, a run or a file")
    models = {name: find_model(name, config) for name in config.models}
    study = read_study(config)
    grids = grids_of(models, study, config)
    table = fit_study(models, grids, study, config, show_progress)
    for name, grid in grids.items():
        _warn_of_edges(name, grid, table.filter(model=name), config)
    return table


def grids_of(models: dict[str, Model], study: list[Condition], config: FitConfig) -> dict[str, Grid]:
    """The values to try, of each level that a model's scores depend on."""
    given = {name: getattr(config, f"{name}s") for name in COSTS}
    costs = {name: sorted(set(given[name] or [getattr(config, name)])) for name in COSTS}
    usual = as_meant(config.costs, "--costs", config) or [
        config.cost if config.signed_cost else abs(config.cost)
    ]
    costs = {name: x for name, x in costs.items() if x != [0] or given[name]} | {"cost": sorted(set(usual))}
    for each, levels in product(study, _points(costs)):
        each.priced(**levels)  # a point that is refused should not come to light after an hour

    def grid(policy: Policy | None) -> Grid:
        if policy and policy.searches:
            return _search_grid([each.priced() for each in study], config)
        return costs if policy and (policy.weights is None or "cost" in policy.named) else {}

    return {name: grid(policy_in(model)) for name, model in models.items()}


def fit_study(
    models: dict[str, Model], grids: dict[str, Grid], study: list[Condition], config: FitConfig, shown: bool
) -> pl.DataFrame:
    data = GroupedDecisions(study, config)
    own = {
        name: [model.own_terms(BeliefFeatures(each._env, each._beliefs)) for each in data.features]
        for name, model in models.items()
        if isinstance(model, TwoStage)
    }

    def work(job: _Job, seed: int) -> list[Array]:
        scores = [
            agent_at(job.levels, priced, job.policy, config.max_memory).scores(each._beliefs)
            if job.policy
            else None
            for priced, each in zip(data.pricings, data.features, strict=True)
        ]
        return [
            fit_two_stage(
                joined([*map(model.design, data.features, own[name], scores)]), data, job.groups, config
            )
            if isinstance(model := models[name], TwoStage)
            else fit_softmax(cast(list[Array], scores), data, config)
            for name in job.models
        ]

    sharing: dict[object, list[str]] = defaultdict(list)
    for name, model in models.items():
        sharing[policy_in(model) or name].append(name)
    everyone, jobs = range(len(data.bounds) - 1), []
    for names in sharing.values():
        policy = policy_in(models[names[0]])
        size = len(everyone) if policy else _GROUPS_PER_JOB  # one solve should serve everyone
        for levels, first in product(_points(grids[names[0]]), everyone[::size]):
            jobs.append(_Job(policy, levels, names, everyone[first : first + size]))
    fits, results = defaultdict(list), config._pool(work).once(jobs, seed=0)
    with progress("fits", len(jobs), shown=shown and (len(jobs) > len(models) or bool(own))) as advance:
        for done, (job, result) in enumerate(zip(jobs, results, strict=True), 1):
            for name, found in zip(job.models, result, strict=True):
                fits[name].append(found)
            advance(done, "")
    tables = [_tabulate(x, models[x], grids[x], np.concatenate(fits[x]), data, config) for x in models]
    table = pl.concat(tables, how="diagonal")
    return table if data.people is None else table.sort("pid", maintain_order=True)


def _points(grid: Grid) -> list[Levels]:
    return [dict(zip(grid, point, strict=True)) for point in product(*grid.values())]


def _search_grid(envs: list[Env], config: FitConfig) -> Grid:
    sums = [
        np.sum([(prior.values[0], prior.mean, prior.values[-1]) for prior in priors], 0)
        for priors in ([env.priors[node] for node in path] for env in envs for path in env.tree.paths)
    ]
    worst, usual, best = np.max(sums, 0).tolist()
    aspirations = config.aspirations or (math.inf, *(usual + (best - usual) * k / 10 for k in range(1, 9)))
    prunings = config.prunings or (-math.inf, *(usual + (worst - usual) * k for k in (0.1, 0.25, 0.5)))
    return {"aspiration": list(dict.fromkeys(aspirations)), "pruning": list(dict.fromkeys(prunings))}


def _tabulate(
    name: str, model: Model, grid: Grid, fits: Array, data: GroupedDecisions, config: FitConfig
) -> pl.DataFrame:
    """A row for each group, from the fits [C × G, F + 1] at the C points of a model's grid."""
    fits = fits.reshape(-1, len(data.bounds) - 1, len(data.counts))
    winner = (fits["loglik"] >= fits["loglik"].max(0) - TIE).argmax(0)  # each fold picks its own
    best = np.take_along_axis(fits, winner[None], 0)[0]
    whole, points, noisy = best[:, -1], _points(grid), model != NAMED["random"]
    fitted = {key: whole[key].copy() for key in (fits.dtype.names or ())[:-2] if noisy}
    parameters = sum(len(values) > 1 for values in grid.values())
    parameters += sum(getattr(config, key, None) is None for key in fitted)
    levels = {key: np.array([point[key] for point in points], float)[winner[:, -1]] for key in grid}
    fitted = {key: np.where(np.isfinite(x), x, np.nan) for key, x in levels.items()} | fitted
    decisions, nothing = data.total(1.0), np.full(len(whole), np.nan)
    columns = {
        **({} if data.people is None else data.people.to_dict()),
        "model": [name] * len(whole),
        **{key: fitted.pop(key, nothing) for key in _ALWAYS},
        "decisions": decisions.astype(np.int64),
        "parameters": np.full(len(whole), parameters),
        "loglik": whole["loglik"].copy(),
        "bic": parameters * np.log(decisions) - 2 * whole["loglik"],
        "heldout_loglik": best["heldout"].sum(1) if config.folds else nothing,
        "r2": (1 - whole["loglik"] / data.total(np.log(data.chance))) if noisy else np.zeros(len(whole)),
    }
    return pl.DataFrame(columns | fitted).fill_nan(None)


def _warn_of_edges(model: str, grid: Grid, fits: pl.DataFrame, config: FitConfig) -> None:
    for name, values in grid.items():
        floor = name == "distance_cost"  # which cannot go below zero
        edges = [x for x in (min(values), max(values)) if math.isfinite(x) and (x or not floor)]
        if len(values) > 1 and (found := [x for x in fits[name] if x in edges]):
            ends = " or ".join(f"{x:g}" for x in sorted(set(found)))
            who = f" for {len(found)} of {len(fits)} people" * config.per_person
            below = name == "cost" and 0 in found and not config.signed_cost
            advice = f"Widen --{name.replace('_', '-')}s" + ", below 0 with --signed-cost" * below
            log.warning(
                "%s: the best %s is at an edge of its grid (%s)%s. %s.", model, name, ends, who, advice
            )
