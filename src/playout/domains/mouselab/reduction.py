"""Which beliefs are the same problem, and a number for each that differs, so values fit in a flat array.

All that the rest of a tree sees of a subtree is the value of its best path. That is an
expression in sums and maxima of the hidden rewards, and it has a normal form:

    form = (chain, floor, forms), which stands for  Σ chain + max(floor, *forms)

The chain holds the kinds of hidden nodes, where nodes of one kind have the same prior and
cost. A shown reward is pushed down into the floors, since x + max(a, b) = max(x + a, x + b);
floors under one maximum merge; a maximum of one thing joins the chain above it; and whatever
commutes is sorted. Beliefs with one form offer the same clicks, at the same costs, with the
same odds of leading to the same forms. So they have the same value, for any tree.

The tree is cut into parts. A part is a whole subtree, whose beliefs fall into classes by
their form, or, where a subtree has too many forms to list, its top node alone.
Like parts under one parent are a group, in which order does not matter. So a group's state is
a multiset of classes, which the combinatorial number system ranks; the groups' ranks are the
digits of a belief's index. Classes are numbered so that a click lowers the index.
"""

import math
from bisect import bisect
from collections.abc import Hashable, Iterable, Iterator, Sequence
from enum import IntEnum
from functools import cache, cached_property, lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from playout.domains.mouselab.env import HIDDEN, Array, Env
from playout.domains.mouselab.kernels.solvers import MOVE
from playout.domains.mouselab.kernels.state import CELL, PART, Space

SCALE = 10**12
"""Rewards are counted in whole units of 1/SCALE, so that the order of a sum cannot change it."""

_NO_FLOOR = -math.inf
_MOST_FORMS, _MOST_TRIES = 12_000, 60_000  # beyond these, listing a subtree's forms takes many seconds

Form = tuple[tuple[int, ...], float, tuple["Form", ...]]
Outcomes = tuple[int, ...]
"""A belief about one subtree: the outcome of each of its nodes, or HIDDEN."""


class Detail(IntEnum):
    """How much of a belief matters. Each level tells apart all that the one before it does."""

    VALUE = 0
    """Only its optimal value: a subtree that cannot beat its siblings counts as settled."""
    CHOICES = 1
    """Also the clicks that are of no use, since a policy may make them."""
    DEPTHS = 2
    """Also how deep each hidden node lies."""
    EVERYTHING = 3


class Summary(NamedTuple):
    """max(floor, *forms), with the hidden nodes of each form in the order that the form lists them."""

    floor: float
    forms: tuple[Form, ...] = ()
    members: tuple[tuple[int, ...], ...] = ()

    @property
    def key(self) -> tuple[float, tuple[Form, ...]]:
        return self.floor, self.forms

    @property
    def slots(self) -> list[int]:
        """The hidden nodes that matter. In summaries with one key, those at one index play the same part."""
        return [node for nodes in self.members for node in nodes]


class Algebra:
    """Summarises and lists the beliefs that can follow the belief `start`."""

    def __init__(self, env: Env, start: Sequence[int], detail: Detail) -> None:
        self.env, self.tree, self.start = env, env.tree, tuple(start[: env.stop])
        # Where one click changes the cost of another, or costs nothing, no click is certain to be useless.
        independent = not (env.surcharged or env.distance_cost)
        self.prunes = detail == Detail.VALUE and independent and min(env.costs[1:]) > 1e-6
        self.units = [[round(value * SCALE) for value in prior.values] for prior in env.priors]
        first: dict[Hashable, int] = {}
        self.kinds = [first.setdefault(self._kind(node, detail), node) for node in range(env.stop)]
        """A kind is named by its first node."""
        self.summarize = cache(self._summarize)
        self._shift, self._range = cache(self._shifted), cache(self._extremes)
        self._listed: dict[Hashable, list[Outcomes] | None] = {}

    def _kind(self, node: int, detail: Detail) -> Hashable:
        env, lineage = self.env, self.tree.lineages[node]
        if env.distance_cost or not node:
            return node
        if env.surcharged:
            place = node - lineage[1]
        else:
            place = len(lineage) if env.forward_only or detail >= Detail.DEPTHS else 0
        return env.priors[node], env.costs[node], place

    def shape(self, top: int) -> Hashable:
        """Equal for subtrees that can stand in for each other, node for node."""
        return tuple(
            (self.kinds[node], self.start[node], self.tree.ends[node] - top)
            for node in range(top, self.tree.ends[top])
        )

    def beliefs(self, top: int) -> list[Outcomes] | None:
        """One belief for each form that the subtree of `top` can take, or None if there are too many."""
        shape = self.shape(top)
        if shape not in self._listed:
            self._listed[shape] = self._list(top)
        return self._listed[shape]

    def _list(self, top: int) -> list[Outcomes] | None:
        below: list[Outcomes] = [()]
        for child in self.tree.children[top]:
            own = self.beliefs(child)
            if own is None or len(below) * len(own) > _MOST_TRIES:
                return None
            joined = (a + b for a, b in product(below, own))
            below = list({self._best_below(top, outcomes).key: outcomes for outcomes in joined}.values())
        hidden = self.start[top] == HIDDEN
        outcomes = range(len(self.units[top])) if hidden else [self.start[top]]
        if len(below) * len(outcomes) > _MOST_TRIES:
            return None
        beliefs = [(outcome, *rest) for outcome, rest in product(outcomes, below)]
        if hidden and self.env.forward_only:
            beliefs.append(self.start[top : self.tree.ends[top]])
        elif hidden:
            beliefs += [(HIDDEN, *rest) for rest in below]
        distinct = {self.summarize(top, belief).key: belief for belief in beliefs}
        return list(distinct.values()) if len(distinct) <= _MOST_FORMS else None

    def _summarize(self, top: int, belief: Outcomes) -> Summary:
        below = self._best_below(top, belief[1:])
        if belief[0] != HIDDEN:
            units = self.units[top][belief[0]]
            forms = tuple(self._shift(form, units) for form in below.forms)
            return Summary(below.floor + units, forms, below.members)
        alone = below.floor == _NO_FLOOR and len(below.forms) == 1
        chain, floor, forms = below.forms[0] if alone else ((), *below.key)
        nodes, at = below.slots, bisect(chain, self.kinds[top])
        nodes.insert(at, top)
        return Summary(
            _NO_FLOOR, (((*chain[:at], self.kinds[top], *chain[at:]), floor, forms),), (tuple(nodes),)
        )

    def _best_below(self, top: int, outcomes: Outcomes) -> Summary:
        """The maximum over as many of the children of `top` as `outcomes` covers."""
        children = (child for child in self.tree.children[top] if child - top <= len(outcomes))
        parts = [self.summarize(c, outcomes[c - top - 1 : self.tree.ends[c] - top - 1]) for c in children]
        return self._maximum(parts) if parts else Summary(0)

    def _maximum(self, parts: Sequence[Summary]) -> Summary:
        pairs = sorted(pair for part in parts for pair in zip(part.forms, part.members, strict=True))
        certain = max(*(part.floor for part in parts), self._assured(form for form, _ in pairs))
        if self.prunes:
            pairs = [pair for pair in pairs if self._range(pair[0])[1] > certain]
        forms = tuple(form for form, _ in pairs)
        floor = certain if certain > self._assured(forms) else _NO_FLOOR
        return Summary(floor, forms, tuple(nodes for _, nodes in pairs))

    def _assured(self, forms: Iterable[Form]) -> float:
        return max((self._range(form)[0] for form in forms), default=_NO_FLOOR)

    def _extremes(self, form: Form) -> tuple[float, float]:
        """The least and the most that a form can turn out to be worth."""
        chain, floor, forms = form
        least, most = (
            sum(self.units[kind][end] for kind in chain) + max([floor, *(self._range(f)[end] for f in forms)])
            for end in (0, -1)
        )
        return least, most

    def _shifted(self, form: Form, units: int) -> Form:
        chain, floor, forms = form
        return chain, floor + units, tuple(self._shift(inner, units) for inner in forms)

    def expected(self, floor: float, forms: Iterable[Form]) -> float:
        """The value of the best path, with hidden nodes at their means."""
        priors = self.env.priors
        below = (
            sum(priors[kind].mean for kind in chain) + self.expected(own, inner)
            for chain, own, inner in forms
        )
        return max([floor / SCALE, *below])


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
