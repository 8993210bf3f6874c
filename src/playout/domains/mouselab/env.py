"""The task: a tree of hidden rewards, and what it costs to look at them.

Inside the package, nodes are numbered in depth-first pre-order, so that a subtree is a
range. Users see the numbers of their own structure file, and `Tree.numbers` translates.
With n nodes, action i clicks node i and action n stops.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import NormalDist
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

HIDDEN = -1
"""A belief is int16 [n + 1]: each node's index into its prior's values or HIDDEN, then the last click."""

TIE = 1e-9
"""Numbers that differ by no more than this are equal."""

NEARLY_BEST = 0.01
"""How far from the best a path may be and still be taken, or an action and still be shown as right."""


@dataclass(frozen=True)
class Prior:
    values: tuple[float, ...]
    """Ascending and distinct."""
    probs: tuple[float, ...]
    continuous: bool = False
    """Whether the values are the centres of bins, so that any number counts as the nearest of them."""

    @classmethod
    def normal(cls, mean: float, sd: float, bins: int, *, continuous: bool = True) -> Self:
        """Evenly spaced values, each with the mass that is nearest to it.

        Six span ±2 sd. The span grows with the root of their number, so that both the step
        and the mass beyond the ends shrink.
        """
        span = 2 * math.sqrt((bins - 1) / 5)
        points = np.linspace(-span, span, bins).tolist()
        below = [0.0, *(NormalDist().cdf((a + b) / 2) for a, b in pairwise(points)), 1.0]
        values = tuple(round(mean + sd * point, 12) + 0.0 for point in points)
        return cls(values, tuple(b - a for a, b in pairwise(below)), continuous)

    @cached_property
    def mean(self) -> float:
        return round(math.fsum(v * p for v, p in zip(self.values, self.probs, strict=True)), 13) + 0.0

    @cached_property
    def variance(self) -> float:
        return math.fsum((v - self.mean) ** 2 * p for v, p in zip(self.values, self.probs, strict=True))

    def outcome(self, value: float) -> int | None:
        """The index of `value` among the values, or None if it cannot occur."""
        gaps = [abs(value - own) for own in self.values]
        nearest = gaps.index(min(gaps))
        close = self.continuous or gaps[nearest] <= 1e-6 * max(abs(value), 1)
        return nearest if close and math.isfinite(value) else None


ROOT_PRIOR = Prior((0.0,), (1.0,))


@dataclass(frozen=True)
class Tree:
    parents: tuple[int, ...]
    """The root's is -1."""
    names: tuple[str, ...]
    """What the user's files call each node."""
    layout: tuple[tuple[float, float], ...] | None = None
    """Places on the screen, with y growing downward."""

    @classmethod
    def from_branching(cls, branching: Sequence[int]) -> Self:
        parents: list[int] = []

        def grow(parent: int, depth: int) -> None:
            node = len(parents)
            parents.append(parent)
            for _ in range(branching[depth] if depth < len(branching) else 0):
                grow(node, depth + 1)

        grow(-1, 0)
        return cls(tuple(parents), tuple(map(str, range(len(parents)))))

    def __len__(self) -> int:
        return len(self.parents)

    @cached_property
    def children(self) -> list[list[int]]:
        children: list[list[int]] = [[] for _ in self.parents]
        for node, parent in enumerate(self.parents[1:], 1):
            children[parent].append(node)
        return children

    @cached_property
    def lineages(self) -> list[list[int]]:
        """For each node, the nodes from the root down to it."""
        lineages = [[0]]
        for node, parent in enumerate(self.parents[1:], 1):
            lineages.append([*lineages[parent], node])
        return lineages

    @cached_property
    def depths(self) -> list[int]:
        return [len(lineage) - 1 for lineage in self.lineages]

    @cached_property
    def ends(self) -> list[int]:
        """The subtree of node i is range(i, ends[i])."""
        ends = list(range(1, len(self) + 1))
        for node in range(len(self) - 1, 0, -1):
            ends[self.parents[node]] = max(ends[self.parents[node]], ends[node])
        return ends

    @cached_property
    def paths(self) -> list[list[int]]:
        return [lineage for lineage, below in zip(self.lineages, self.children, strict=True) if not below]

    @cached_property
    def listed(self) -> list[int]:
        """The nodes in the user's order: by name if all the names are numbers, and otherwise as they are."""
        if all(name.isdecimal() and len(name) < 100 for name in self.names):
            return sorted(range(len(self)), key=lambda node: int(self.names[node]))
        return list(range(len(self)))

    @cached_property
    def numbers(self) -> Array:
        """[n + 1], the user's number for each action: a node's place in `listed`, and n to stop."""
        return np.argsort([*self.listed, len(self)])

    @cached_property
    def by_name(self) -> dict[str, int]:
        return {name: node for node, name in enumerate(self.names)}


@dataclass(frozen=True, kw_only=True)
class Env:
    tree: Tree
    priors: tuple[Prior, ...]
    """One for each node."""
    costs: tuple[float, ...]
    """What each node costs to click, before surcharges and distance."""
    parent_surcharge: float = 0.0
    child_surcharge: float = 0.0
    distance_cost: float = 0.0
    forward_only: bool = False
    term_belief: bool = True
    one_path: bool = False

    @property
    def stop(self) -> int:
        """The action that stops, which is also the number of nodes."""
        return len(self.tree)

    @property
    def surcharged(self) -> bool:
        return bool(self.parent_surcharge or self.child_surcharge)

    def blank(self, count: int = 1) -> Array:
        """[count, n + 1], the belief before any click. The root is shown, and stands for the last click."""
        beliefs = np.full((count, self.stop + 1), HIDDEN, np.int16)
        beliefs[:, [0, self.stop]] = 0
        return beliefs

    @cached_property
    def values(self) -> Array:
        """[n, K], each node's possible rewards, padded with zeros."""
        return _padded([prior.values for prior in self.priors])

    @cached_property
    def probs(self) -> Array:
        """[n, K]"""
        return _padded([prior.probs for prior in self.priors])

    @cached_property
    def travel(self) -> Array:
        """[n, n], what the distance from one click to the next adds to its cost."""
        places = np.array(self.tree.layout or [(0.0, 0.0)] * self.stop)
        return self.distance_cost * np.linalg.norm(places[:, None] - places, axis=2)

    def legal(self, beliefs: Array) -> Array:
        """Bool [B, n + 1], the actions that beliefs [B, n + 1] allow."""
        legal = beliefs == HIDDEN
        if self.forward_only:
            legal[:, 1:-1] &= beliefs[:, self.tree.parents[1:]] != HIDDEN
        legal[:, -1] = True
        return legal

    def rewards(self, outcomes: Array) -> Array:
        """[..., n], the values of outcomes [..., n], with the prior's mean for a hidden one."""
        shown = self.values[np.arange(self.stop), outcomes]
        return np.where(outcomes == HIDDEN, [prior.mean for prior in self.priors], shown)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """[count, n], ground truths from the priors."""
        columns = [np.cumsum(prior.probs)[:-1].searchsorted(rng.random(count)) for prior in self.priors]
        return np.stack(columns, axis=1).astype(np.int16)

    def completed(self, truths: Array, rng: np.random.Generator) -> Array:
        """Ground truths [N, n], with draws from the priors where they are HIDDEN."""
        return np.where(truths == HIDDEN, self.draw(len(truths), rng), truths).astype(np.int16)


def _padded(rows: list[tuple[float, ...]]) -> Array:
    width = max(map(len, rows))
    return np.array([row + (0.0,) * (width - len(row)) for row in rows])
