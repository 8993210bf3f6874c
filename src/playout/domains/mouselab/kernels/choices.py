"""A policy scores the actions, and takes one of the best with equal chances."""

from typing import NamedTuple

import numpy as np

from playout.domains.mouselab.env import TIE, Array
from playout.domains.mouselab.kernels.features import QUALITY_EV, Sums, describe
from playout.domains.mouselab.kernels.jit import inlined, kernel, routine, signed
from playout.domains.mouselab.kernels.rules import Rules, click_cost, clickable, stop_value
from playout.domains.mouselab.kernels.space import Space, Values, copy, index_of, locate, place_of, reveal


class Plan(NamedTuple):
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


class Desk(NamedTuple):
    """One thread's room to work."""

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
def judge(
    rules: Rules, space: Space, plan: Plan, desk: Desk, beliefs: Array, scores: Array, features: Array
) -> None:
    """Fill in `scores` [B, n + 1], and unless it is empty `features` [B, n + 1, F]."""
    for row in range(len(beliefs)):
        locate(space, beliefs[row], desk.states[0])
        score(rules, space, plan, desk, signed(0))
        for action in range(len(desk.scores)):
            scores[row, action] = desk.scores[action]
            for feature in range(features.shape[2]):
                features[row, action, feature] = desk.features[action, feature]


@routine
def score(rules: Rules, space: Space, plan: Plan, desk: Desk, level: int) -> float:
    """Fill in the scores at `desk.states[level]`. Return the least that ties with the best."""
    state, scores, stop = desk.states[level], desk.scores, len(rules.nodes)
    if plan.optimal:
        scores[stop] = stop_value(rules, state, desk.paths)
    else:
        describe(rules, desk.sums, state, desk.paths, desk.features)
        scores[stop] = _weigh(plan, desk, stop)
    for node in range(stop):
        if not clickable(rules, state, node):
            scores[node] = -np.inf
        elif plan.optimal:
            scores[node] = look_ahead(rules, space, plan.solved, desk.states, level, node, level + 1)[0]
        else:
            scores[node] = _weigh(plan, desk, node)
    if plan.searches:
        _restrict(rules, plan, desk)
    best = -np.inf
    for action in range(stop + 1):
        best = max(best, scores[action])
    return best - TIE


@inlined
def _weigh(plan: Plan, desk: Desk, action: int) -> float:
    total = 0.0
    for feature in range(len(plan.weights)):
        total += plan.weights[feature] * desk.features[action, feature]
    return total


@inlined
def _restrict(rules: Rules, plan: Plan, desk: Desk) -> None:
    """Leave a forward search the frontier that it would look at, or else only stopping."""
    nodes, paths, scores = rules.nodes, desk.paths, desk.scores
    value = runner_up = paths[0].best
    for node in range(1, len(nodes)):
        if nodes[node].end == node + 1:
            runner_up = min(runner_up, paths[node].rival)
    satisfied = value >= plan.aspiration - TIE or min(value - runner_up, 1e300) >= plan.gap - TIE
    scores[len(nodes)] = 0.0
    for node in range(1, len(nodes)):
        pruned = desk.features[node, QUALITY_EV] <= plan.pruning + TIE or nodes[node].depth > plan.depth_limit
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
