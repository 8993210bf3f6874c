"""Numbering the beliefs that differ, so that values fit in a flat array.

The tree is cut into parts. A part is a whole subtree, whose beliefs fall into classes by
their form (see `forms`), or, where a subtree has too many forms to list, its top node alone.
Like parts under one parent are a group, in which order does not matter. So a group's state is
a multiset of classes, which the combinatorial number system ranks; the groups' ranks are the
digits of a belief's index. Classes are numbered so that a click lowers the index.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from playout.domains.mouselab.env import HIDDEN, Array, Env
from playout.domains.mouselab.forms import Algebra, Detail, Outcomes
from playout.domains.mouselab.kernels.space import CELL, PART, Space
from playout.domains.mouselab.kernels.sweep import MOVE


class Group(NamedTuple):
    tops: list[int]
    beliefs: list[Outcomes]
    """One for each class. They cover the top's subtree, or if `lone` just the top."""
    lone: bool

    @property
    def states(self) -> int:
        return math.comb(len(self.beliefs) + len(self.tops) - 1, len(self.tops))


class Tables(NamedTuple):
    space: Space
    moves: Array
    """[class, slot] of MOVE, for the sweep."""


class Reduction:
    """The beliefs that can follow `start`. Its `size` is known before any large table is made."""

    def __init__(self, env: Env, start: Sequence[int], detail: Detail) -> None:
        self.env, self.start, self.detail = env, start, detail
        self.algebra = Algebra(env, start, detail)
        self.groups = list(self._groups(0))
        self.lasts = env.stop if env.distance_cost else 1
        self.size = math.prod(group.states for group in self.groups) * self.lasts

    @cached_property
    def by_branch(self) -> bool:
        """Whether each part is a whole branch from the root, which lets one sweep solve the task."""
        return not any(group.lone for group in self.groups)

    def _groups(self, parent: int) -> Iterator[Group]:
        algebra = self.algebra
        alike: dict[Hashable, list[int]] = {}
        for child in self.env.tree.children[parent]:
            alike.setdefault(algebra.shape(child), []).append(child)
        for tops in alike.values():
            beliefs = None if self.detail == Detail.EVERYTHING else algebra.beliefs(tops[0])
            if beliefs is not None:
                hidden = {belief: len(algebra.summarize(tops[0], belief).slots) for belief in beliefs}
                yield Group(tops, sorted(beliefs, key=hidden.__getitem__), lone=False)
                continue
            for top in tops:
                now = algebra.start[top]
                outcomes = range(len(self.env.priors[top].values)) if now == HIDDEN else ()
                yield Group([top], [(outcome,) for outcome in (*outcomes, now)], lone=True)
                yield from self._groups(top)

    def _classify(self, group: Group, belief: Outcomes) -> tuple[Hashable, list[int]]:
        """The key of the class of a belief about a group's first part, and its slots, from the top."""
        if group.lone:
            return belief, [0] * (belief[0] == HIDDEN)
        summary = self.algebra.summarize(group.tops[0], belief)
        return summary.key, [node - group.tops[0] for node in summary.slots]

    @cached_property
    def tables(self) -> Tables:
        env, groups = self.env, self.groups
        classes = sum(len(group.beliefs) for group in groups)
        shape = (classes, max(len(group.beliefs[0]) for group in groups), env.values.shape[1])
        space = Space(
            start=_cells(self.start),
            parts=np.zeros(sum(len(group.tops) for group in groups), PART),
            owner=np.zeros(env.stop, np.uint32),
            becomes=np.zeros(shape, np.uint32),
            moves_to=np.full((*shape, shape[1]), -1, np.int16),
            weights=np.zeros((classes, max(len(group.tops) for group in groups)), np.int64),
            worth=np.zeros(classes * self.by_branch),
            lasts=self.lasts,
        )
        moves = np.zeros(shape[:2], MOVE)
        part, lowest, stride = 0, 0, 1
        for group in groups:
            count, seats = len(group.beliefs), len(group.tops)
            numbers = {self._classify(group, b)[0]: number for number, b in enumerate(group.beliefs, lowest)}
            self._seat(space, group, numbers, part, lowest)
            for number, belief in enumerate(group.beliefs, lowest):
                ranks = [math.comb(number - lowest + seat, seat + 1) for seat in range(seats)]
                space.weights[number, :seats] = [stride * rank for rank in ranks]
                self._link(space, moves, group, numbers, belief)
                if self.by_branch:
                    summary = self.algebra.summarize(group.tops[0], belief)
                    space.worth[number] = self.algebra.expected(*summary.key)
            part, lowest, stride = part + seats, lowest + count, stride * group.states
        return Tables(space, moves)

    def _seat(
        self, space: Space, group: Group, numbers: dict[Hashable, int], first: int, lowest: int
    ) -> None:
        """Describe a group's parts, and put each in the class that it starts in."""
        size = len(group.beliefs[0])
        for part, top in enumerate(group.tops, first):
            key, slots = self._classify(group, self.algebra.start[top : top + size])
            space.parts[part] = top, top + size, first, first + len(group.tops), lowest, lowest + len(numbers)
            space.owner[top : top + size] = part
            space.start["klass"][part], space.start["seat"][part] = numbers[key], part - first
            space.start["sitter"][part] = part
            space.start["slot"][top : top + size][slots] = range(len(slots))

    def _link(
        self, space: Space, moves: Array, group: Group, numbers: dict[Hashable, int], belief: Outcomes
    ) -> None:
        """Fill in what each click makes of one class."""
        env, top = self.env, group.tops[0]
        key, slots = self._classify(group, belief)
        number, seen = numbers[key], set()
        for slot, offset in enumerate(slots):
            node = top + offset
            parent_shown = not offset or belief[env.tree.parents[node] - top] != HIDDEN
            if env.forward_only and not parent_shown:
                continue
            results, places = [], []
            for outcome in range(len(env.priors[node].values)):
                key, left = self._classify(group, (*belief[:offset], outcome, *belief[offset + 1 :]))
                results.append(numbers[key])
                places.append([left.index(other) if other in left else -1 for other in slots])
            space.becomes[number, slot, : len(results)] = results
            space.moves_to[number, slot, : len(results), : len(slots)] = places
            if not group.lone and (effect := (self.algebra.kinds[node], *results)) not in seen:
                seen.add(effect)
                child_shown = any(belief[child - top] != HIDDEN for child in env.tree.children[node])
                extra = env.parent_surcharge * parent_shown + env.child_surcharge * child_shown
                moves[number, slot] = node, len(results), env.costs[node] + extra


def unreduced(env: Env) -> Space:
    """A space that follows no classes."""
    return Space(
        start=_cells(env.blank()[0]),
        parts=np.zeros(0, PART),
        owner=np.zeros(0, np.uint32),
        becomes=np.zeros((0, 0, 0), np.uint32),
        moves_to=np.zeros((0, 0, 0, 0), np.int16),
        weights=np.zeros((0, 0), np.int64),
        worth=np.zeros(0),
        lasts=1,
    )


def _cells(belief: Sequence[int]) -> Array:
    """A belief as a state that is in no class."""
    state = np.zeros(len(belief), CELL)
    state["outcome"], state["slot"] = belief, -1
    return state


def smallest(env: Env, beliefs: Array, detail: Detail) -> Reduction:
    """A reduction that covers all of `beliefs`.

    Starting from what they all show rules many beliefs out, but also tells like branches apart.
    """
    blank = env.blank()[0]
    shared = np.where((beliefs == beliefs[0]).all(0), beliefs[0], blank)
    shared[-1] = 0
    if env.forward_only:
        for node, parent in enumerate(env.tree.parents[1:], 1):
            shared[node] = HIDDEN if shared[parent] == HIDDEN else shared[node]
    reductions = (_reduction(env, tuple(start.tolist()), detail) for start in (shared, blank))
    return min(reductions, key=lambda reduction: reduction.size)


_reduction = lru_cache(maxsize=4)(Reduction)
