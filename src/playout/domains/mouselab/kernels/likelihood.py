"""Maximum likelihood for P(a | b) = (1 − ε) softmax(scores / τ)[a] + ε / |legal actions|.

At any τ the log-likelihood is concave in ε, so Newton's method finds the best ε. What is left
is a search in log τ: a grid, then parabolas through the best three points. The limit τ = 0,
where the best actions share the softmax evenly, is a point of the grid.
"""

import math
from typing import NamedTuple

import numpy as np

from playout.domains.mouselab.env import Array
from playout.domains.mouselab.kernels.jit import kernel, routine

FIT = np.dtype([(name, "f8") for name in ("temperature", "lapse", "loglik", "heldout")])


class Choices(NamedTuple):
    """D distinct decisions."""

    gaps: Array
    """[D, A], each action's score less the best: 0 for a tie, and -inf for what the model rules out."""
    action: Array
    """[D]"""
    chance: Array
    """[D], 1 / |legal actions|."""
    counts: Array
    """[F + 1, D], how often each occurs outside each fold, and lastly in all."""
    held: Array
    """[F + 1, D], how often inside it."""


@kernel
def maximize(
    choices: Choices,
    bounds: Array,
    temperatures: Array,
    lapse: float,
    probs: Array,
    profile: Array,
    fits: Array,
) -> None:
    """Fill in `fits` [G, F + 1] for the decisions between consecutive `bounds` [G + 1].

    `temperatures` [T] is the grid, and `lapse` is fitted if it is NaN. `probs` [D] and `profile`
    [F + 1, T] are room to work.
    """
    for group in range(len(bounds) - 1):
        rows = bounds[group], bounds[group + 1]
        for point in range(len(temperatures)):
            _softmax(choices, rows, temperatures[point], probs)
            for fold in range(len(profile)):
                profile[fold, point] = _best_lapse(choices, rows, fold, probs, lapse)[1]
        for fold in range(len(profile)):
            fit = fits[group, fold]
            fit.temperature = _refine(choices, rows, fold, probs, lapse, temperatures, profile[fold])
            _softmax(choices, rows, fit.temperature, probs)
            fit.lapse, fit.loglik = _best_lapse(choices, rows, fold, probs, lapse)
            fit.heldout = _loglik(choices, rows, choices.held[fold], probs, fit.lapse)


@routine
def _softmax(choices: Choices, rows: tuple[int, int], temperature: float, probs: Array) -> None:
    for row in range(rows[0], rows[1]):
        total, own = 0.0, choices.gaps[row, choices.action[row]]
        for gap in choices.gaps[row]:
            if gap > -40 * temperature or not gap:
                total += math.exp(gap / temperature) if gap else 1.0
        probs[row] = (math.exp(own / temperature) if own else 1.0) / total


@routine
def _best_lapse(
    choices: Choices, rows: tuple[int, int], fold: int, probs: Array, lapse: float
) -> tuple[float, float]:
    """The best ε, or the given one, and its log-likelihood."""
    counts, total = choices.counts[fold], 0.0
    if math.isnan(lapse):
        for row in range(rows[0], rows[1]):
            total += counts[row]
        # A fit that must predict other trials allows for a lapse that it has not seen, by Laplace's rule.
        least = 0.0 if fold == len(choices.counts) - 1 else 1 / (total + 2)
        lapse = _newton(choices, rows, counts, probs, least)
    return lapse, _loglik(choices, rows, counts, probs, lapse)


@routine
def _loglik(choices: Choices, rows: tuple[int, int], counts: Array, probs: Array, lapse: float) -> float:
    total = 0.0
    for row in range(rows[0], rows[1]):
        if counts[row]:
            total += counts[row] * math.log((1 - lapse) * probs[row] + lapse * choices.chance[row])
    return total


@routine
def _newton(choices: Choices, rows: tuple[int, int], counts: Array, probs: Array, least: float) -> float:
    low, high, lapse = -1.0, 2.0, 0.5  # an end of the range is tried before it becomes an end of the bracket
    for _ in range(60):
        slope = bend = 0.0
        for row in range(rows[0], rows[1]):
            pull = choices.chance[row] - probs[row]
            pull /= max(probs[row] + lapse * pull, 1e-100)
            slope, bend = slope + counts[row] * pull, bend + counts[row] * pull * pull
        low, high = (lapse, high) if slope >= 0 else (low, lapse)
        if low == 1 or high == least or (lapse > least and abs(slope) < 1e-6 * math.sqrt(bend)):
            break
        step = min(max(lapse + slope / bend, least), 1.0) if bend else 1.0
        # From the lower end Newton's steps only double, so halving the bracket is faster.
        lapse = step if low < step < high and lapse > least else (max(low, least) + min(high, 1.0)) / 2
    return lapse


@routine
def _refine(
    choices: Choices,
    rows: tuple[int, int],
    fold: int,
    probs: Array,
    lapse: float,
    grid: Array,
    profile: Array,
) -> float:
    """The best temperature near the grid's best, which among equals is the lowest."""
    best = 0
    for point in range(len(grid)):
        best = point if profile[point] > profile[best] + 1e-9 else best
    if best < 2 or best == len(grid) - 1:
        return grid[best]
    left, middle, right = math.log(grid[best - 1]), math.log(grid[best]), math.log(grid[best + 1])
    at_left, at_middle, at_right = profile[best - 1], profile[best], profile[best + 1]
    for _ in range(30):
        fall_left = (at_middle - at_left) / (middle - left)
        fall_right = (at_middle - at_right) / (right - middle)
        trial = (fall_left * (middle + right) + fall_right * (middle + left)) / (2 * (fall_left + fall_right))
        if not left < trial < right:
            trial = (middle + left) / 2
        if abs(trial - middle) < 1e-4:
            break
        _softmax(choices, rows, math.exp(trial), probs)
        found = _best_lapse(choices, rows, fold, probs, lapse)[1]
        if found > at_middle:
            middle, at_middle, trial, found = trial, found, middle, at_middle
        if trial < middle:
            left, at_left = trial, found
        else:
            right, at_right = trial, found
    return math.exp(middle)
