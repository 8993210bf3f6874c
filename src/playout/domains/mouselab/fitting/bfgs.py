"""BFGS within bounds, for thousands of small problems at once.

A study has a problem for each person, fold and start. On each, scipy's L-BFGS-B would spend longer
in Python than in the likelihood, and hold the GIL. Steps are damped as Levenberg's are, so there
is no line search, and the update is Powell's, which keeps the curvature positive.
"""

from collections.abc import Callable

import numpy as np

from playout.domains.mouselab.env import Array

Objective = Callable[[Array, Array], tuple[Array, Array]]
"""From the numbers [P] of some problems and a point [P, K] for each, to their values and gradients."""

_MOST_STEPS, _LEAST_GAIN = 300, 1e-5
_HEATS = {16: 2, 32: 4, 64: 8}
"""After so many steps, only one in so many rivals goes on."""


def maximize(
    objective: Objective, starts: Array, low: Array, high: Array, rivals: int
) -> tuple[Array, Array]:
    """A local maximum [P, K] of each problem, and its value. All three arrays are [P, K].

    Each `rivals` in a row are one problem from different starts. Those that fall behind are given up,
    except the first.
    """
    points, rows, identity = starts.clip(low, high), np.arange(len(starts)), np.eye(starts.shape[1])
    values, slopes = objective(rows, points)
    curvatures, damping = np.tile(identity, (len(rows), 1, 1)), np.linalg.norm(slopes, axis=1) + 1
    for step in range(_MOST_STEPS):
        if step in _HEATS:
            places = (-values.reshape(-1, rivals)).argsort(stable=True).argsort().ravel()
            rows = rows[(places[rows] < max(rivals // _HEATS[step], 2)) | (rows % rivals == 0)]
        free = np.where(slopes[rows] > 0, points[rows] < high[rows], points[rows] > low[rows])
        system = curvatures[rows] * free[:, None] * free[..., None] + damping[rows, None, None] * identity
        steps = np.linalg.solve(system, (slopes[rows] * free)[..., None])[..., 0]
        going = (steps * slopes[rows]).sum(1) > _LEAST_GAIN
        if not len(rows := rows[going]):
            break
        steps, system = steps[going], system[going]
        trials = (points[rows] + steps).clip(low[rows], high[rows])
        found, found_slopes = objective(rows, trials)
        better = found > values[rows]
        stiffness = np.einsum("pi,pij,pj->p", steps, system, steps) / (steps**2).sum(1)
        damping[rows] = np.where(better, damping[rows] / 3 + 1e-8, damping[rows] + 2 * stiffness)
        moved = rows[better]
        curvatures[moved] = _updated(
            curvatures[moved], trials[better] - points[moved], slopes[moved] - found_slopes[better]
        )
        points[moved], values[moved], slopes[moved] = trials[better], found[better], found_slopes[better]
    return points, values


def _updated(curvatures: Array, steps: Array, falls: Array) -> Array:
    """After `steps` [P, K], over which the gradients fell by `falls`."""
    rounding = 1e-14 * np.trace(curvatures, axis1=1, axis2=2) + 1e-9  # or it could turn a curvature negative
    curvatures = curvatures + rounding[:, None, None] * np.eye(steps.shape[1])
    expected = np.einsum("pij,pj->pi", curvatures, steps)
    bend, seen = (steps * expected).sum(1, keepdims=True), (steps * falls).sum(1, keepdims=True)
    trust = 0.8 * bend / np.maximum(bend - seen, 0.8 * bend)
    falls = trust * falls + (1 - trust) * expected
    gained, lost = falls / np.sqrt(trust * seen + (1 - trust) * bend), expected / np.sqrt(bend)
    return curvatures + gained[:, None] * gained[..., None] - lost[:, None] * lost[..., None]
