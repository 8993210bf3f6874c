"""The rules of the task. A state is an array of n + 1 cells whose `outcome` fields are a belief."""

from typing import NamedTuple

import numpy as np

from playout.domains.mouselab.env import HIDDEN, NEARLY_BEST, Array, Env
from playout.domains.mouselab.kernels.jit import inlined, routine

_COUNTS = [(name, "u4") for name in ("parent", "end", "depth", "outcomes")]
NODE = np.dtype(_COUNTS + [(name, "f8") for name in ("mean", "variance", "cost")])
OUTCOME = np.dtype([("value", "f8"), ("prob", "f8"), ("below", "f8")])
"""`below` is the chance of a lower value."""

PATHS = np.dtype(
    [(name, "f8") for name in ("own", "total", "best", "second", "above", "rival")]
    + [(name, "f8") for name in ("spread_above", "spread_below", "taken", "paid")]
    + [("open", "i8")]
)
"""What is known of the paths through a node, with hidden nodes at their means.

own: its reward. best, second: the two highest totals among its children. total: own + best.
above: the sum over its ancestors. rival: the best path that avoids it. open: no ancestor is hidden.
spread_above, spread_below: the variance of its ancestors, and of the best path from it down.
taken: 1 if it lies on a best path. paid: the true sum from the root down to it.
"""


class Rules(NamedTuple):
    nodes: Array
    """[n] of NODE"""
    priors: Array
    """[n, K] of OUTCOME"""
    travel: Array
    """[n, n]"""
    parent_surcharge: float
    child_surcharge: float
    forward_only: bool
    term_belief: bool
    one_path: bool


def rules_of(env: Env) -> Rules:
    tree = env.tree
    rows = zip(tree.parents, tree.ends, tree.depths, env.priors, env.costs, strict=True)
    nodes = [
        (max(parent, 0), end, depth, len(prior.values), prior.mean, prior.variance, cost)
        for parent, end, depth, prior, cost in rows
    ]
    priors = np.zeros(env.values.shape, OUTCOME)
    priors["value"], priors["prob"], priors["below"] = env.values, env.probs, env.probs.cumsum(1) - env.probs
    surcharges = float(env.parent_surcharge), float(env.child_surcharge)
    return Rules(
        np.array(nodes, NODE),
        priors,
        env.travel,
        *surcharges,
        env.forward_only,
        env.term_belief,
        env.one_path,
    )


@inlined
def clickable(rules: Rules, state: Array, node: int) -> bool:
    blocked = rules.forward_only and state[rules.nodes[node].parent].outcome == HIDDEN
    return state[node].outcome == HIDDEN and not blocked


@inlined
def click_cost(rules: Rules, state: Array, node: int) -> float:
    nodes = rules.nodes
    cost = nodes[node].cost + rules.travel[state[len(nodes)].outcome, node]
    if rules.parent_surcharge and state[nodes[node].parent].outcome != HIDDEN:
        cost += rules.parent_surcharge
    if rules.child_surcharge:
        for below in range(node + 1, nodes[node].end):
            if nodes[below].parent == node and state[below].outcome != HIDDEN:
                return cost + rules.child_surcharge
    return cost


@routine
def stop_value(rules: Rules, state: Array, paths: Array) -> float:
    """T(b), the best path's expected sum. This fills in `own`, `total`, `best` and `second`."""
    nodes = rules.nodes
    for node in range(len(nodes)):
        outcome, here = state[node].outcome, paths[node]
        here.own = nodes[node].mean if outcome == HIDDEN else rules.priors[node, max(outcome, 0)].value
        here.best = 0.0 if nodes[node].end == node + 1 else -np.inf
        here.second = -np.inf
    for node in range(len(nodes) - 1, 0, -1):
        here, parent = paths[node], paths[nodes[node].parent]
        here.total = here.own + here.best
        parent.second = max(parent.second, min(parent.best, here.total))
        parent.best = max(parent.best, here.total)
    return paths[0].best


@routine
def true_value(rules: Rules, truth: Array, paths: Array, luck: float) -> float:
    """After `stop_value`: the true sum along the best paths, averaged, or along the one that `luck` picks."""
    nodes = rules.nodes
    for node in range(len(nodes)):
        here, parent = paths[node], paths[nodes[node].parent]
        taken = node == 0 or (parent.taken > 0 and here.total >= parent.best - NEARLY_BEST)
        here.taken = 1.0 if taken else 0.0
        here.paid = parent.paid + rules.priors[node, truth[node]].value if node else 0.0
    ways, total = 0.0, 0.0
    for node in range(len(nodes)):
        if nodes[node].end == node + 1:
            ways += paths[node].taken
            total += paths[node].taken * paths[node].paid
    if rules.one_path:
        left = luck * ways
        for node in range(len(nodes)):
            if nodes[node].end == node + 1:
                left -= paths[node].taken
                if left < 0:
                    return paths[node].paid
    return total / ways
