"""The fast exact solver: one ascending pass over the indices, which never looks at a belief."""

import numpy as np

from playout.domains.mouselab.env import Array
from playout.domains.mouselab.kernels.jit import inlined, kernel, signed
from playout.domains.mouselab.kernels.rules import Rules
from playout.domains.mouselab.kernels.space import Space

MOVE = np.dtype([("node", "u4"), ("outcomes", "u4"), ("cost", "f8")])
"""A click on a slot of a class. It has no outcomes if it is not allowed, or repeats another."""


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
