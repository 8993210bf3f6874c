"""The rules of the task, and the state that they act on.

A state is an array of n + 1 cells whose `outcome` fields are a belief. The other fields follow the belief's
classes click by click, and from them its index. `reduction` makes the tables for that.
"""

from typing import NamedTuple

import numpy as np

from playout.domains.mouselab.env import HIDDEN, NEARLY_BEST, Array, Env
from playout.domains.mouselab.kernels.jit import inlined, routine, signed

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

CELL = np.dtype([("outcome", "i2"), ("slot", "i2"), ("klass", "u2"), ("seat", "u2"), ("sitter", "u2")])
"""Cell i holds node i's outcome and its slot in its part's class (-1 if it has none).

It also holds part i's class and its seat, which is its rank by class in its group. The sitters are the
inverse: all the parts, group by group and in order of seat.
"""

PART = np.dtype([(name, "u4") for name in ("top", "end", "first", "stop", "lowest", "beyond")])
"""Three ranges: a part's nodes, the parts of its group, and their classes."""

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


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
    switches = env.forward_only, env.term_belief, env.one_path
    return Rules(np.array(nodes, NODE), priors, env.travel, *surcharges, *switches)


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


class Space(NamedTuple):
    start: Array
    """[n + 1] of CELL, the state that all others follow."""
    parts: Array
    """[P] of PART. With none, no classes are followed and beliefs have no index."""
    owner: Array
    """[n], the part of each node."""
    becomes: Array
    """[class, slot, outcome], the class after a click."""
    moves_to: Array
    """[class, slot, outcome, slot], where the click leaves each slot."""
    weights: Array
    """[class, seat], what a part adds to the index."""
    worth: Array
    """[class], the expected value of a part's best path. Empty unless every part is a whole branch."""
    lasts: int
    """n if the last click matters, and otherwise 1."""


class Values(NamedTuple):
    """A value for each index, or NaN. With no keys it is a plain array, and with them a hash table."""

    keys: Array
    values: Array


@inlined
def copy(source: Array, state: Array) -> None:
    for cell in range(len(source)):
        state[cell] = source[cell]


@inlined
def reveal(space: Space, state: Array, node: int, outcome: int) -> None:
    state[node].outcome = outcome
    state[len(state) - 1].outcome = node
    slot = state[node].slot
    if slot >= 0:
        part = space.owner[node]
        klass = state[part].klass
        _reseat(space, state, part, space.becomes[klass, slot, outcome])
        for member in range(space.parts[part].top, space.parts[part].end):
            old = state[member].slot
            new = space.moves_to[klass, slot, outcome, max(old, 0)]
            state[member].slot = old if old < 0 else new


@inlined
def _reseat(space: Space, state: Array, part: int, klass: int) -> None:
    """Move a part down to `klass`. Those that it passes move up a seat."""
    first, seat = signed(space.parts[part].first), signed(state[part].seat)
    while seat and state[state[first + seat - 1].sitter].klass > klass:
        passed = state[first + seat - 1].sitter
        state[passed].seat, state[first + seat].sitter = seat, passed
        seat -= 1
    state[part].klass, state[part].seat, state[first + seat].sitter = klass, seat, part


@routine
def locate(space: Space, belief: Array, state: Array) -> None:
    """Make `state` hold `belief`."""
    copy(space.start, state)
    for node in range(len(state) - 1):
        if state[node].outcome == HIDDEN and belief[node] != HIDDEN:
            reveal(space, state, node, belief[node])
    state[len(state) - 1].outcome = belief[len(state) - 1]


@inlined
def index_of(space: Space, state: Array) -> int:
    index = 0
    for part in range(len(space.parts)):
        index += space.weights[state[part].klass, state[part].seat]
    return index * space.lasts + state[len(state) - 1].outcome if space.lasts > 1 else index


@inlined
def scatter(index: int, size: int) -> int:
    """A place among `size`, a power of two, by Fibonacci hashing."""
    return signed((np.uint64(index) * _GOLDEN) >> np.uint64(32)) & (size - 1)


@inlined
def place_of(table: Values, index: int) -> int:
    """Where the value of `index` is, or would go. A hash table is never full."""
    size = len(table.keys)
    if not size:
        return index
    place = scatter(index, size)
    while table.keys[place] != index and table.keys[place] >= 0:
        place = (place + 1) & (size - 1)
    return place
