"""What two-stage models know of beliefs. None of it depends on a parameter, so each is computed once."""

from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from playout.domains.mouselab.agent import features_of
from playout.domains.mouselab.env import HIDDEN, TIE, Array, Env
from playout.domains.mouselab.kernels.features import FEATURES, grid_of

_MOST_SUMS, _CELLS = 200, 2**19


class BeliefFeatures:
    """For B beliefs, each feature is [B], or [B, n] with the nodes in depth-first order.

    Users' own models are given one of these, so its public names are kept for good.
    """

    def __init__(self, env: Env, beliefs: Array) -> None:
        self._env, self._beliefs = env, beliefs

    @cached_property
    def shown(self) -> Array:
        return self._beliefs[:, :-1] != HIDDEN

    @cached_property
    def parent_shown(self) -> Array:
        return self.shown[:, np.maximum(self._env.tree.parents, 0)]

    @cached_property
    def reward(self) -> Array:
        """A hidden node's is its prior's mean."""
        return self._env.rewards(self._beliefs[:, :-1])

    @cached_property
    def depth(self) -> Array:
        return np.tile(self._env.tree.depths, (len(self._beliefs), 1))

    @cached_property
    def quality_ev(self) -> Array:
        best = np.full(self.shown.shape, -np.inf)
        for path, expected in zip(self._env.tree.paths, self._expected.T, strict=True):
            best[:, path] = np.maximum(best[:, path], expected[:, None])
        return best

    @property
    def quality_std(self) -> Array:
        return self._bmps[..., FEATURES.index("quality_std")]

    @property
    def voi_myopic(self) -> Array:
        return self._bmps[..., FEATURES.index("voi_myopic")]

    @property
    def vpi_action(self) -> Array:
        return self._bmps[..., FEATURES.index("vpi_action")]

    @property
    def vpi_full(self) -> Array:
        return self._bmps[..., FEATURES.index("vpi_full")].max(1)

    @cached_property
    def term_reward(self) -> Array:
        return self._expected.max(1)

    @cached_property
    def gap(self) -> Array:
        """Of paths that tie, one with a hidden node leads. With no rival there is no gap."""
        unsettled = np.stack([~self.shown[:, path].all(1) for path in self._env.tree.paths], 1)
        second = np.sort(self._expected, 1)[:, -2:][:, 0]
        rival = np.where(unsettled, self._expected, -np.inf).max(1)
        rival = np.where((self._leading & unsettled).any(1), second, rival)
        return np.where(np.isfinite(rival), self.term_reward - rival, 0)

    @cached_property
    def prob_best(self) -> Array:
        """The chance that no path is worth more than the leading one. Of tied leaders, the largest."""
        sums, best = PathSums(self._env), np.zeros(len(self._beliefs))
        for rows in sums.chunks(len(best)):
            outcomes = self._beliefs[rows]
            below = sums.subtrees(outcomes)
            for path, leads in zip(self._env.tree.paths, self._leading[rows].T, strict=True):
                chance = sums.along(path, outcomes[leads], {node: cdf[leads] for node, cdf in below.items()})
                best[rows[leads]] = np.maximum(best[rows[leads]], chance.sum(1))
        return best

    @cached_property
    def _reaching(self) -> tuple[Array, Array]:
        """[B, G] each: the sums that a path can have, and the chance that the leading one reaches them."""
        sums, paths = PathSums(self._env), self._env.tree.paths
        points = sums.grid[sum(sums.along(path, self._env.blank()) for path in paths)[0] > 0]  # type: ignore[index]
        if len(points) > _MOST_SUMS:
            points = np.linspace(points[0], points[-1], _MOST_SUMS)
        places, best = sums.grid.searchsorted(points - TIE), np.zeros((len(self._beliefs), len(points)))
        for rows in sums.chunks(len(best)):
            for path, leads in zip(paths, self._leading[rows].T, strict=True):
                masses = sums.along(path, self._beliefs[led := rows[leads]])
                best[led] = np.maximum(best[led], masses[:, ::-1].cumsum(1)[:, ::-1][:, places])
        return np.tile(points, (len(best), 1)), best

    @cached_property
    def _expected(self) -> Array:
        """[B, paths]"""
        return np.stack([self.reward[:, path].sum(1) for path in self._env.tree.paths], 1)

    @cached_property
    def _leading(self) -> Array:
        return self._expected >= self.term_reward[:, None] - TIE

    @cached_property
    def _bmps(self) -> Array:
        return features_of(self._env, self._beliefs)[:, :-1] * ~self.shown[..., None]


class PathSums:
    """Distributions of sums of rewards, as masses [B, G] on one grid of every sum that can occur."""

    def __init__(self, env: Env) -> None:
        self.env, (self.grid, plus) = env, grid_of(env)
        size = len(self.grid)
        self._shifts = [
            [
                csr_array((np.ones(size), (np.arange(size), to)), (size, size))
                for to in own[: len(prior.probs)]
            ]
            for own, prior in zip(plus.astype(np.int64), env.priors, strict=True)
        ]

    def chunks(self, beliefs: int) -> list[Array]:
        return np.array_split(np.arange(beliefs), 1 + beliefs * len(self.grid) // _CELLS)

    def along(self, path: list[int], outcomes: Array, rivals: dict[int, Array] | None = None) -> Array:
        """Of a path's sum. With the `subtrees` as rivals, only the mass where none of them beats it."""
        tree, masses = self.env.tree, self._zero(len(outcomes))
        for node in path[:0:-1]:
            masses = self._plus(masses, node, outcomes)
            for sibling in tree.children[tree.parents[node]]:
                if rivals and sibling != node:
                    masses *= rivals[sibling]
        return masses

    def subtrees(self, outcomes: Array) -> dict[int, Array]:
        """For each node but the root, the CDF of the best sum from it down."""
        cdfs: dict[int, Array] = {}
        for node in range(self.env.stop - 1, 0, -1):
            below = [cdfs[child] for child in self.env.tree.children[node]]
            masses = np.diff(np.prod(below, 0), prepend=0) if below else self._zero(len(outcomes))
            cdfs[node] = self._plus(masses, node, outcomes).cumsum(1)
        return cdfs

    def _zero(self, count: int) -> Array:
        return np.tile(np.arange(len(self.grid)) == self.grid.searchsorted(-TIE), (count, 1)).astype(float)

    def _plus(self, masses: Array, node: int, outcomes: Array) -> Array:
        shown, total = outcomes[:, [node]], np.zeros_like(masses)
        for outcome, prob in enumerate(self.env.priors[node].probs):
            total += masses @ self._shifts[node][outcome] * np.where(shown == HIDDEN, prob, shown == outcome)
        return total
