"""Which beliefs about a subtree are the same problem: the algebra behind the exact solver.

All that the rest of a tree sees of a subtree is the value of its best path. That is an
expression in sums and maxima of the hidden rewards, and it has a normal form:

    form = (chain, floor, forms), which stands for  Σ chain + max(floor, *forms)

The chain holds the kinds of hidden nodes, where nodes of one kind have the same prior and
cost. A shown reward is pushed down into the floors, since x + max(a, b) = max(x + a, x + b);
floors under one maximum merge; a maximum of one thing joins the chain above it; and whatever
commutes is sorted. Beliefs with one form offer the same clicks, at the same costs, with the
same odds of leading to the same forms. So they have the same value, for any tree.
"""

import math
from bisect import bisect
from collections.abc import Hashable, Iterable, Sequence
from enum import IntEnum
from functools import cache
from itertools import product
from typing import NamedTuple

from playout.domains.mouselab.env import HIDDEN, Env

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
