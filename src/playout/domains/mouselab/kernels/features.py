"""The features of Callaway et al. 2018, "Learning to select computations", computed exactly.

The value of information about a set of nodes is E[T(b after showing them)] − T(b). The value of
a subtree is held as a CDF on one grid of every sum that can occur, so a maximum is a product
and no support grows. What a branch could be worth depends on that branch alone, and is cached.
"""

import math
from typing import NamedTuple

import numpy as np

from playout.domains.mouselab.env import HIDDEN, TIE, Array, Env
from playout.domains.mouselab.kernels.jit import inlined, routine, signed
from playout.domains.mouselab.kernels.state import Rules, click_cost, stop_value
from playout.errors import InputError

FEATURES = (
    *("is_term", "term_reward", "voi_myopic", "vpi_action", "vpi_full"),
    *("quality_ev", "quality_std", "depth", "cost"),
)
IS_TERM, TERM_REWARD, VOI_MYOPIC, VPI_ACTION, VPI_FULL, QUALITY_EV, QUALITY_STD, DEPTH, COST = range(9)

_CACHE_BYTES, _MOST_SUMS = 2**25, 200_000


class Sums(NamedTuple):
    """The grid, and one thread's room to work on it. An empty grid leaves both VPI features at zero."""

    grid: Array
    """[G], ascending."""
    plus: Array
    """[n, K, G], the place on the grid after adding a node's outcome."""
    held: Array
    """[L, n], the outcomes that each line of the cache is about, branch by branch."""
    cached: Array
    """[L, n, G], the CDF of a branch's value once a node, its ancestors and its descendants are shown."""
    spare: Array
    """[G]"""


def grid_of(env: Env) -> tuple[Array, Array]:
    """`grid` and `plus`."""
    below: dict[int, Array] = {}
    for node in range(env.stop - 1, 0, -1):
        best = _distinct([below[child] for child in env.tree.children[node]] or [np.zeros(1)])
        below[node] = _distinct([best + own for own in (*env.priors[node].values, env.priors[node].mean)])
        if len(below[node]) > _MOST_SUMS:
            raise InputError(
                f"the paths have over {_MOST_SUMS:,} possible sums, too many for exact VPI features; "
                "round the priors' values to a common step"
            )
    grid = _distinct([np.zeros(1), *below.values()])
    plus = np.searchsorted(grid, env.values[:, :, None] + grid - TIE).clip(max=len(grid) - 1)
    return grid, plus.astype(np.uint32)


def _distinct(arrays: list[Array]) -> Array:
    values = np.sort(np.concatenate(arrays))
    return values[np.diff(values, prepend=-np.inf) > TIE]


def sums_for(env: Env, grid: Array, plus: Array) -> Sums:
    branches = (env.priors[top : env.tree.ends[top]] for top in env.tree.children[0])
    beliefs = max(math.prod(len(prior.values) + 1 for prior in branch) for branch in branches)
    lines = max(min(beliefs, _CACHE_BYTES // (8 * env.stop * len(grid))), 1) if len(grid) else 0
    held = np.full((lines, env.stop), HIDDEN - 1, np.int16)
    return Sums(grid, plus, held, np.empty((lines, env.stop, len(grid))), np.empty(len(grid)))


@routine
def describe(rules: Rules, sums: Sums, state: Array, paths: Array, features: Array) -> None:
    """Fill in `paths`, and in `features` [n + 1, F] the rows of stopping and of each hidden node."""
    nodes = rules.nodes
    value = stop_value(rules, state, paths)
    _path_statistics(rules, state, paths)
    features[len(nodes), IS_TERM], features[len(nodes), TERM_REWARD] = 1.0, value
    for node in range(1, len(nodes)):
        if state[node].outcome == HIDDEN:
            here, informed = paths[node], 0.0
            for outcome in range(nodes[node].outcomes):
                reward = rules.priors[node, outcome]
                informed += reward.prob * max(here.above + reward.value + here.best, here.rival)
            features[node, VOI_MYOPIC] = _gain(informed, value)
            features[node, QUALITY_EV] = here.above + here.total
            features[node, QUALITY_STD] = np.sqrt(here.spread_above + here.spread_below)
            features[node, DEPTH] = nodes[node].depth
            features[node, COST] = click_cost(rules, state, node)
    if len(sums.grid):
        _perfect_information(rules, sums, state, paths, features)


@inlined
def _gain(informed: float, value: float) -> float:
    return informed - value if informed - value > 1e-12 else 0.0


@inlined
def _best_sibling(rules: Rules, paths: Array, node: int) -> float:
    parent = paths[rules.nodes[node].parent]
    return parent.second if paths[node].total == parent.best else parent.best


@inlined
def _path_statistics(rules: Rules, state: Array, paths: Array) -> None:
    """After `stop_value`: fill in `above`, `rival`, `open` and the spreads."""
    nodes, root = rules.nodes, paths[0]
    root.above, root.spread_above, root.rival, root.open = 0.0, 0.0, -np.inf, 1
    for node in range(1, len(nodes)):
        up = nodes[node].parent
        here, parent, hidden = paths[node], paths[up], state[up].outcome == HIDDEN
        here.above = parent.above + parent.own
        here.rival = max(parent.rival, here.above + _best_sibling(rules, paths, node))
        here.open = parent.open * (not hidden)
        here.spread_above, here.spread_below = parent.spread_above + nodes[up].variance * hidden, 0.0
    for node in range(len(nodes) - 1, 0, -1):  # so that of tied children, the first has the last word
        here, parent = paths[node], paths[nodes[node].parent]
        here.spread_below += nodes[node].variance * (state[node].outcome == HIDDEN)
        parent.spread_below = here.spread_below if here.total >= parent.best - TIE else parent.spread_below


@inlined
def _perfect_information(rules: Rules, sums: Sums, state: Array, paths: Array, features: Array) -> None:
    nodes, grid, value = rules.nodes, sums.grid, paths[0].best
    top = 1
    while top < len(nodes):
        cdfs = sums.cached[_line(rules, sums, state, paths, top)]
        for node in range(top, nodes[top].end):
            if state[node].outcome == HIDDEN:
                features[node, VPI_ACTION] = _gain(_mean(grid, cdfs[node], paths[top].rival), value)
        top = signed(nodes[top].end)
    _fill(sums.spare, 1.0)
    top = 1
    while top < len(nodes):
        _multiply(sums.spare, sums.cached[_line(rules, sums, state, paths, top), top])
        top = signed(nodes[top].end)
    gain = _gain(_mean(grid, sums.spare, -np.inf), value)
    for node in range(1, len(nodes)):
        features[node, VPI_FULL] = gain


@inlined
def _line(rules: Rules, sums: Sums, state: Array, paths: Array, top: int) -> int:
    """The line of the cache that holds the branch of `top`, filled in if need be."""
    digits, end = 0, rules.nodes[top].end
    for node in range(top, end):
        digits = digits * (rules.nodes[node].outcomes + 1) + state[node].outcome + 1
    line, stale = digits % len(sums.held), False
    for node in range(top, end):
        stale |= sums.held[line, node] != state[node].outcome
        sums.held[line, node] = state[node].outcome
    if stale:
        _branch_cdfs(rules, sums, state, paths, top, sums.cached[line])
    return line


@routine
def _branch_cdfs(rules: Rules, sums: Sums, state: Array, paths: Array, top: int, cdfs: Array) -> None:
    """Fill in the rows of `cdfs` [n, G] for the top of a branch and for its hidden nodes."""
    nodes, grid = rules.nodes, sums.grid
    for node in range(top, nodes[top].end):
        _fill(cdfs[node], 1.0)
        if nodes[node].end == node + 1:
            _raise_to(grid, cdfs[node], 0.0)
    for node in range(nodes[top].end - 1, top - 1, -1):
        _add(rules, sums, state, node, cdfs[node])
        if node > top:
            _multiply(cdfs[nodes[node].parent], cdfs[node])
    # Each row now holds its own subtree with all shown. Carry it up, past siblings that stay unseen.
    for node in range(top + 1, nodes[top].end):
        step = node
        while step > top and state[node].outcome == HIDDEN:
            _raise_to(grid, cdfs[node], _best_sibling(rules, paths, step))
            step = signed(nodes[step].parent)
            _add(rules, sums, state, step, cdfs[node])


@routine
def _add(rules: Rules, sums: Sums, state: Array, node: int, cdf: Array) -> None:
    """Add a node's reward to the value whose CDF is given."""
    mass, shown, below = sums.spare, state[node].outcome, 0.0
    _fill(mass, 0.0)
    for point in range(len(cdf)):
        if cdf[point] > below:
            for outcome in range(rules.nodes[node].outcomes):
                prob = rules.priors[node, outcome].prob if shown == HIDDEN else 1.0 * (outcome == shown)
                mass[sums.plus[node, outcome, point]] += prob * (cdf[point] - below)
            below = cdf[point]
    below = 0.0
    for point in range(len(cdf)):
        below += mass[point]
        cdf[point] = below
    for point in range(len(cdf)):
        cdf[point] /= below  # so that it ends at 1 exactly


@inlined
def _mean(grid: Array, cdf: Array, floor: float) -> float:
    """E[max(X, floor)], as the floor plus the area between the CDF and 1 above it."""
    floor = max(floor, grid[0])
    total = floor
    for point in range(len(grid) - 2, -1, -1):
        if grid[point + 1] <= floor:
            break
        total += (1.0 - cdf[point]) * (grid[point + 1] - max(grid[point], floor))
    return total


@inlined
def _raise_to(grid: Array, cdf: Array, floor: float) -> None:
    for point in range(len(cdf)):
        cdf[point] *= grid[point] >= floor - TIE


@inlined
def _multiply(cdf: Array, other: Array) -> None:
    for point in range(len(cdf)):
        cdf[point] *= other[point]


@inlined
def _fill(array: Array, value: float) -> None:
    for point in range(len(array)):
        array[point] = value
