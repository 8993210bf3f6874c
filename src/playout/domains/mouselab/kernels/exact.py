"""The general solver: a policy's exact value, by memoised recursion over the beliefs that it reaches.

With the optimal policy, the recursion takes the best of every legal action, and so solves any task.
"""

import numpy as np

from playout.domains.mouselab.env import Array
from playout.domains.mouselab.kernels.choices import Desk, Plan, look_ahead, score
from playout.domains.mouselab.kernels.jit import inlined, kernel
from playout.domains.mouselab.kernels.rules import Rules, clickable, stop_value
from playout.domains.mouselab.kernels.space import Space, Values, index_of, locate, place_of


@kernel
def evaluate(
    rules: Rules, space: Space, plan: Plan, desk: Desk, table: Values, beliefs: Array, q: Array, room: int
) -> tuple[int, int]:
    """Fill in the legal actions' entries of `q` [B, n + 1], adding at most `room` values to `table`.

    Return how many beliefs were finished, and the room left. Calling again with the rest goes on.
    """
    states, stop = desk.states, len(rules.nodes)
    for row in range(len(beliefs)):
        locate(space, beliefs[row], states[0])
        free = 1
        while free:
            level = free - 1
            place = place_of(table, index_of(space, states[level]))
            if not level:
                q[row, stop] = stop_value(rules, states[0], desk.paths)
                for node in range(stop):
                    if clickable(rules, states[0], node):
                        q[row, node], free = look_ahead(rules, space, table, states, level, node, free)
            elif np.isnan(table.values[place]):
                value, free = _back_up(rules, space, plan, desk, table, level)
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
    rules: Rules, space: Space, plan: Plan, desk: Desk, table: Values, level: int
) -> tuple[float, int]:
    """The value of the state on top of the stack, and the new top if it needs others first."""
    state, stop, free = desk.states[level], len(rules.nodes), level + 1
    if plan.optimal:
        best = stop_value(rules, state, desk.paths)
        for node in range(stop):
            if clickable(rules, state, node):
                q, free = look_ahead(rules, space, table, desk.states, level, node, free)
                best = max(best, q)
        return best, free
    least = score(rules, space, plan, desk, level)
    ties = 1.0 * (desk.scores[stop] >= least)
    total = ties * desk.paths[0].best
    for node in range(stop):
        if desk.scores[node] >= least:
            q, free = look_ahead(rules, space, table, desk.states, level, node, free)
            total, ties = total + q, ties + 1
    return total / ties, free


@kernel
def rehash(old: Values, new: Values) -> None:
    for source in range(len(old.keys)):
        if old.keys[source] >= 0:
            place = place_of(new, old.keys[source])
            new.keys[place], new.values[place] = old.keys[source], old.values[source]
