"""The best parameters of one model at one point of its grid, for each group and fold.

Each function returns records [G, F + 1] of the parameters, `loglik` and `heldout`. The last fold is all.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.recfunctions import unstructured_to_structured

from playout.domains.mouselab.config import FitConfig
from playout.domains.mouselab.env import TIE, Array
from playout.domains.mouselab.fitting import bfgs
from playout.domains.mouselab.fitting.models import Design
from playout.domains.mouselab.fitting.study import GroupedDecisions
from playout.domains.mouselab.kernels.likelihood import FIT, Choices, maximize
from playout.domains.mouselab.kernels.two_stage import (
    BETTER,
    BETTER_AT,
    Q_STOP,
    WEIGHTS,
    log_likelihoods,
    room_for,
)
from playout.parallel.ranks import derive_seed

_LEAST_LAPSE, _FARTHEST, _AS_GOOD, _SHARP = 1e-6, 1000.0, 1e-4, 8
_STARTS = {"beta_prune": 12, "beta_limit": 12, "beta_prob_better": 32, "theta_stop": 16, "beta_q": 4}
"""By the first of these that a model has. Dropping nodes is slow to compute, and Q leaves few peaks."""
_CAUCHY = 2.5
"""The scale of the weak prior on a weight, for a term whose standard deviation is 1."""


def fit_softmax(scores: list[Array], data: GroupedDecisions, config: FitConfig) -> Array:
    """From a policy's scores [B, n + 1] in each condition."""
    padded = [np.insert(x, [x.shape[1] - 1] * (data.stop + 1 - x.shape[1]), -np.inf, 1) for x in scores]
    gaps = np.concatenate(padded)
    gaps -= gaps.max(1, keepdims=True)
    gaps[gaps >= -TIE] = 0
    widest = -gaps[np.isfinite(gaps)].min() or 1.0
    grid = [0, *widest * np.logspace(-5, 1, 19)] if config.temperature is None else [config.temperature]
    choices = Choices(gaps[data.belief], data.action, data.chance, data.counts, data.counts[-1] - data.counts)
    lapse = math.nan if config.lapse is None else config.lapse
    fits = np.zeros((len(data.bounds) - 1, len(data.counts)), FIT)
    room = np.empty(len(data.action)), np.empty((len(data.counts), len(grid)))
    maximize(choices, data.bounds, np.array(grid, float), lapse, *room, fits)
    return fits


class _Range(NamedTuple):
    """The search sees a parameter in multiples of its `unit`, as do the other fields."""

    unit: float
    low: float
    high: float
    first: float
    """The first start. It is what the table shows where the data say nothing of the parameter."""
    last: float
    """The other starts lie between the two."""


def fit_two_stage(design: Design, data: GroupedDecisions, groups: range, config: FitConfig) -> Array:
    """Each fold has a search of its own, so it learns nothing from the trials that it leaves out."""
    ranges = _Range(*np.array([_range(name, design) for name in design.places]).T)
    count = config.starts or next(count for name, count in _STARTS.items() if name in design.places)
    shape = len(groups), len(data.counts), count
    group, fold, start = np.indices(shape).reshape(3, -1)
    group += groups.start
    problems = np.column_stack([fold, data.bounds[group], data.bounds[group + 1]])

    def parameters(points: Array) -> Array:
        """The first is the lapse rate. Near zero its root is far easier to search."""
        return np.column_stack([points[:, 0] ** 2, points[:, 1:]]) * ranges.unit

    def logliks(rows: Array, points: Array, counts: Array = data.counts) -> tuple[Array, Array]:
        x = design.vectors(parameters(points))
        found, slopes, room = np.zeros(len(x)), np.zeros_like(x), room_for(design.terms, x)
        log_likelihoods(
            design.terms, room, data.belief, data.action, counts, problems[rows], x, found, slopes
        )
        slopes = slopes[:, list(design.places.values())] * ranges.unit
        slopes[:, 0] *= 2 * points[:, 0]
        return found, slopes

    shrunk = np.array([config.shrink and name.startswith("beta_") for name in design.places]) / _CAUCHY

    def objective(rows: Array, points: Array) -> tuple[Array, Array]:
        (found, slopes), z = logliks(rows, points), points * shrunk
        return found - np.log1p(z**2).sum(1), slopes - 2 * shrunk * z / (1 + z**2)

    low, high = (np.tile(bound, (len(problems), 1)) for bound in (ranges.low, ranges.high))
    # A fit that must predict other trials allows for a lapse that it has not seen, by Laplace's rule.
    unseen = 1 / (np.add.reduceat(data.counts, data.bounds[:-1], 1)[fold, group] + 2)
    low[:, 0] = np.sqrt(np.where(fold < config.folds, unseen, _LEAST_LAPSE))
    if config.lapse is not None:
        low[:, 0] = high[:, 0] = math.sqrt(config.lapse)

    def climb(starts: Array) -> tuple[Array, Array]:
        """Where each start ends, and the best for each group and fold. Of equals, that is the first."""
        points, found = bfgs.maximize(objective, starts, low, high, count)
        each = found.reshape(-1, count)
        return points, np.arange(len(each)) * count + (each >= each.max(1, keepdims=True) - _AS_GOOD).argmax(
            1
        )

    rng = np.random.default_rng(derive_seed(config.seed, "starts"))
    points, best = climb(_starts(design, ranges, count, rng)[start])
    kept, factors, fresh = (x[start] for x in _changes(design, ranges, count, rng))
    points, best = climb(np.where(kept, points[best].repeat(count, 0) * factors, fresh))
    heldout = logliks(best, points[best], data.counts[-1] - data.counts)[0]
    columns = np.column_stack([parameters(points[best]), logliks(best, points[best])[0], heldout])
    if config.lapse is not None:
        columns[:, 0] = config.lapse  # and not the square of its root
    return unstructured_to_structured(columns, names=[*design.places, "loglik", "heldout"]).reshape(shape[:2])


def _starts(design: Design, ranges: _Range, count: int, rng: np.random.Generator) -> Array:
    """[count, K]: the first, and then a Latin hypercube.

    Sharp rules with many lapses are often a peak apart from soft ones, so every other start is sharp.
    """
    shares = np.column_stack([rng.permutation(count - 1) + rng.random(count - 1) for _ in design.places])
    starts = np.vstack(
        [ranges.first, ranges.first + shares / max(count - 1, 1) * (ranges.last - ranges.first)]
    )
    starts[2::2, 1:] *= np.where(_are_thresholds(design)[1:], 1, _SHARP)
    return starts


def _changes(
    design: Design, ranges: _Range, count: int, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """[count, K] each, to leave the best peak so far: which parameters stay, their factors, and the others.

    The two stages have their peaks almost independently, so one begins afresh while the other stays.
    Or a threshold moves, or all weights grow sharper or softer. The first way changes nothing.
    """
    places, thresholds = np.array([*design.places.values()]), _are_thresholds(design)
    stopping = np.isin(places, [Q_STOP, BETTER, BETTER_AT]) | (
        places >= WEIGHTS + design.terms.select.shape[2]
    )
    moved = np.isin(places, [BETTER, BETTER_AT]) | thresholds
    ways = [np.ones_like(moved), ~stopping, stopping, ~moved if moved.any() else ~stopping]
    kept, factors = np.resize(ways, (count, len(places))), np.ones((count, len(places)))
    kept[1:, 0] = False  # the lapse rate
    sharper = np.resize([4, 1 / 4], (len(factors[4::4]), 1))
    factors[4::4] = np.where(thresholds, 1, sharper * rng.lognormal(0, 0.2, factors[4::4].shape))
    fresh = _starts(design, ranges, count, rng)
    fresh[1:] = rng.permutation(fresh[1:])
    return kept, factors, fresh


def _are_thresholds(design: Design) -> Array:
    return np.array([name.startswith("theta_") and name != "theta_stop" for name in design.places])


def _range(name: str, design: Design) -> _Range:
    terms, place = design.terms, design.places[name] - WEIGHTS
    legal, anywhere = terms.legal, (-_FARTHEST, _FARTHEST)
    match name:
        case "lapse":
            return _Range(1, 0, 1, 0.2, 0.7)
        case "theta_stop":
            return _Range(1, *anywhere, 0, -6)
        case "beta_q_stop":
            return _Range(1 / _spread(terms.q[legal]), 0, _FARTHEST, 0, 20)
        case "beta_prob_better":
            return _Range(3, 0, _FARTHEST, 0, 2)
        case "theta_prob_better":
            low, high, unit = terms.sums.min(), terms.sums.max(), _spread(terms.sums)
            return _Range(unit, low / unit, high / unit, (2 * low + high) / 3 / unit, high / unit)
        case "beta_prune":
            return _Range(3 / _spread(terms.values[legal]), 0, _FARTHEST, 1, 5)
        case "theta_prune":
            unit = _spread(values := terms.values[legal])
            return _Range(unit, -np.inf, np.inf, values.min() / unit, values.mean() / unit + 0.5)
        case "beta_limit":
            return _Range(3, 0, _FARTHEST, 1, 2)
        case "theta_limit":
            return _Range(1, *anywhere, terms.depths.max() + 1, 0.5)
    selects = terms.select.shape[2]
    term = terms.select[legal][:, place] if place < selects else terms.stop[legal.any(1), place - selects]
    signed = name in design.signed
    return _Range(1 / _spread(term), -_FARTHEST if signed else 0, _FARTHEST, 0, 1 if signed else 4)


def _spread(values: Array) -> float:
    return float(values.std()) if np.ptp(values) > TIE else 1.0
