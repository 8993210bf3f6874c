"""A policy scores the actions, and takes one of the best with equal chances."""

from typing import NamedTuple

import numpy as np

from playout.domains.mouselab.env import TIE, Array
from playout.domains.mouselab.kernels.features import QUALITY_EV, Sums, describe
from playout.domains.mouselab.kernels.jit import inlined, kernel, routine, signed
from playout.domains.mouselab.kernels.state import (
    Rules,
    Space,
    Values,
    click_cost,
    clickable,
    copy,
    index_of,
    locate,
    place_of,
    reveal,
    stop_value,
)


class PolicyParams(NamedTuple):
    """A policy, as numbers."""

    optimal: bool
    """Whether the scores are Q*, from the values in `solved`. If not, they are `weights` · features."""
    solved: Values
    weights: Array
    searches: bool
    """Whether it is a forward search, which the four levels below stop and prune."""
    aspiration: float
    pruning: float
    depth_limit: float
    gap: float


class Scratch(NamedTuple):
    """One thread's working arrays."""

    states: Array
    """[S, n + 1] of CELL"""
    paths: Array
    """[n] of PATHS"""
    features: Array
    """[n + 1, F]"""
    scores: Array
    """[n + 1], with -inf for an action that the policy would never take."""
    spare: Array
    """[n + 1] of uint16"""
    sums: Sums


@kernel
def score_beliefs(
    rules: Rules,
    space: Space,
    params: PolicyParams,
    scratch: Scratch,
    beliefs: Array,
    scores: Array,
    features: Array,
) -> None:
    """Fill in `scores` [B, n + 1], and unless it is empty `features` [B, n + 1, F]."""
    for row in range(len(beliefs)):
        locate(space, beliefs[row], scratch.states[0])
        score(rules, space, params, scratch, signed(0))
        for action in range(len(scratch.scores)):
            scores[row, action] = scratch.scores[action]
            for feature in range(features.shape[2]):
                features[row, action, feature] = scratch.features[action, feature]


@routine
def score(rules: Rules, space: Space, params: PolicyParams, scratch: Scratch, level: int) -> float:
    """Fill in the scores at `scratch.states[level]`. Return the least that ties with the best."""
    state, scores, stop = scratch.states[level], scratch.scores, len(rules.nodes)
    if params.optimal:
        scores[stop] = stop_value(rules, state, scratch.paths)
    else:
        describe(rules, scratch.sums, state, scratch.paths, scratch.features)
        scores[stop] = _weighted_sum(params, scratch, stop)
    for node in range(stop):
        if not clickable(rules, state, node):
            scores[node] = -np.inf
        elif params.optimal:
            scores[node] = look_ahead(rules, space, params.solved, scratch.states, level, node, level + 1)[0]
        else:
            scores[node] = _weighted_sum(params, scratch, node)
    if params.searches:
        _restrict(rules, params, scratch)
    best = -np.inf
    for action in range(stop + 1):
        best = max(best, scores[action])
    return best - TIE


@inlined
def _weighted_sum(params: PolicyParams, scratch: Scratch, action: int) -> float:
    total = 0.0
    for feature in range(len(params.weights)):
        total += params.weights[feature] * scratch.features[action, feature]
    return total


@inlined
def _restrict(rules: Rules, params: PolicyParams, scratch: Scratch) -> None:
    """Leave a forward search the frontier that it would look at, or else only stopping."""
    nodes, paths, scores = rules.nodes, scratch.paths, scratch.scores
    value = runner_up = paths[0].best
    for node in range(1, len(nodes)):
        if nodes[node].end == node + 1:
            runner_up = min(runner_up, paths[node].rival)
    satisfied = value >= params.aspiration - TIE or min(value - runner_up, 1e300) >= params.gap - TIE
    scores[len(nodes)] = 0.0
    for node in range(1, len(nodes)):
        pruned = (
            scratch.features[node, QUALITY_EV] <= params.pruning + TIE
            or nodes[node].depth > params.depth_limit
        )
        if satisfied or pruned or not paths[node].open:
            scores[node] = -np.inf
        if scores[node] > -np.inf:
            scores[len(nodes)] = -np.inf


@routine
def look_ahead(
    rules: Rules, space: Space, table: Values, states: Array, level: int, node: int, free: int
) -> tuple[float, int]:
    """Q of a click at `states[level]`, from the values in `table`.

    If some are not known yet, Q is NaN and their states are stacked from `free` up. This returns Q
    and the new `free`.
    """
    q = -click_cost(rules, states[level], node)
    for outcome in range(rules.nodes[node].outcomes):
        copy(states[level], states[free])
        reveal(space, states[free], node, outcome)
        value = table.values[place_of(table, index_of(space, states[free]))]
        q += rules.priors[node, outcome].prob * value
        free += np.isnan(value)
    return q, free
