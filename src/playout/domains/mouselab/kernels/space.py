"""Following a belief's classes click by click, and from them its index. `reduction` makes the tables."""

from typing import NamedTuple

import numpy as np

from playout.domains.mouselab.env import HIDDEN, Array
from playout.domains.mouselab.kernels.jit import inlined, routine, signed

CELL = np.dtype([("outcome", "i2"), ("slot", "i2"), ("klass", "u2"), ("seat", "u2"), ("sitter", "u2")])
"""Cell i holds node i's outcome and its slot in its part's class (-1 if it has none).

It also holds part i's class and its seat, which is its rank by class in its group. The sitters are the
inverse: all the parts, group by group and in order of seat.
"""

PART = np.dtype([(name, "u4") for name in ("top", "end", "first", "stop", "lowest", "beyond")])
"""Three ranges: a part's nodes, the parts of its group, and their classes."""

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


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
