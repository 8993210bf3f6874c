"""The two exact solvers.

`evaluate` is general: a policy's exact value, by memoised recursion over the beliefs that it reaches.
With the optimal policy, the recursion takes the best of every legal action, and so solves any task.
`sweep` is fast: one ascending pass over the indices, which never looks at a belief.
"""

import numpy as np

from playout.domains.mouselab.env import Array
from playout.domains.mouselab.kernels.choices import PolicyParams, Scratch, look_ahead, score
from playout.domains.mouselab.kernels.jit import inlined, kernel, signed
from playout.domains.mouselab.kernels.state import (
    Rules,
    Space,
    Values,
    clickable,
    index_of,
    locate,
    place_of,
    stop_value,
)

MOVE = np.dtype([("node", "u4"), ("outcomes", "u4"), ("cost", "f8")])
"""A click on a slot of a class. It has no outcomes if it is not allowed, or repeats another."""


@kernel
def evaluate(
    rules: Rules,
    space: Space,
    params: PolicyParams,
    scratch: Scratch,
    table: Values,
    beliefs: Array,
    q: Array,
    room: int,
) -> tuple[int, int]:
    """Fill in the legal actions' entries of `q` [B, n + 1], adding at most `room` values to `table`.

    Return how many beliefs were finished, and the room left. Calling again with the rest goes on.
    """
    states, stop = scratch.states, len(rules.nodes)
    for row in range(len(beliefs)):
        locate(space, beliefs[row], states[0])
        free = 1
        while free:
            level = free - 1
            place = place_of(table, index_of(space, states[level]))
            if not level:
                q[row, stop] = stop_value(rules, states[0], scratch.paths)
                for node in range(stop):
                    if clickable(rules, states[0], node):
                        q[row, node], free = look_ahead(rules, space, table, states, level, node, free)
            elif np.isnan(table.values[place]):
                value, free = _back_up(rules, space, params, scratch, table, level)
                if free == level + 1:
                    if not room:
                        return row, room
                    room -= 1
                    table.values[place] = value
                    if len(table.keys):
                        table.keys[place] = index_of(space, states[level])
            if free == level + 1:  # nothing new was stacked, so this state is done
                free = level
    return len(beliefs), room


@inlined
def _back_up(
    rules: Rules, space: Space, params: PolicyParams, scratch: Scratch, table: Values, level: int
) -> tuple[float, int]:
    """The value of the state on top of the stack, and the new top if it needs others first."""
    state, stop, free = scratch.states[level], len(rules.nodes), level + 1
    if params.optimal:
        best = stop_value(rules, state, scratch.paths)
        for node in range(stop):
            if clickable(rules, state, node):
                q, free = look_ahead(rules, space, table, scratch.states, level, node, free)
                best = max(best, q)
        return best, free
    least = score(rules, space, params, scratch, level)
    ties = 1.0 * (scratch.scores[stop] >= least)
    total = ties * scratch.paths[0].best
    for node in range(stop):
        if scratch.scores[node] >= least:
            q, free = look_ahead(rules, space, table, scratch.states, level, node, free)
            total, ties = total + q, ties + 1
    return total / ties, free


@kernel
def rehash(old: Values, new: Values) -> None:
    for source in range(len(old.keys)):
        if old.keys[source] >= 0:
            place = place_of(new, old.keys[source])
            new.keys[place], new.values[place] = old.keys[source], old.values[source]


@kernel
def sweep(
    rules: Rules, space: Space, moves: Array, seated: Array, values: Array, begin: int, end: int
) -> None:
    """Fill in V* from rank `begin` up to `end`. `seated` [P] holds the sorted classes of the rank in hand."""
    parts, weights, lasts = space.parts, space.weights, space.lasts
    for rank in range(begin, end):
        best = -np.inf
        for part in range(len(parts)):
            best = max(best, space.worth[seated[part]])
        for last in range(lasts):
            values[rank * lasts + last] = best
        for part in range(len(parts)):
            klass, first = seated[part], signed(parts[part].first)
            if part > first and klass == seated[part - 1]:
                continue
            others = rank - weights[klass, part - first]
            for slot in range(moves.shape[1]):
                move = moves[klass, slot]
                if not move.outcomes:
                    continue
                q, after = -move.cost, signed(move.node) if lasts > 1 else 0
                for outcome in range(move.outcomes):
                    result = _with(space, seated, first, part, others, space.becomes[klass, slot, outcome])
                    q += rules.priors[move.node, outcome].prob * values[result * lasts + after]
                for last in range(lasts):
                    place = rank * lasts + last
                    values[place] = max(values[place], q - rules.travel[last, move.node])
        _advance(parts, seated)


@inlined
def _with(space: Space, seated: Array, first: int, part: int, others: int, klass: int) -> int:
    """The rank once `part` has fallen to `klass`. The parts that it passes each move up a seat."""
    while part > first and seated[part - 1] > klass:
        part -= 1
        others += space.weights[seated[part], part - first + 1] - space.weights[seated[part], part - first]
    return others + space.weights[klass, part - first]


@inlined
def _advance(parts: Array, seated: Array) -> None:
    """Go on to the next rank, as an odometer does."""
    for part in range(len(parts)):
        ceiling = seated[part + 1] if part + 1 < parts[part].stop else parts[part].beyond - 1
        if seated[part] < ceiling:
            seated[part] += 1
            return
        seated[part] = parts[part].lowest
