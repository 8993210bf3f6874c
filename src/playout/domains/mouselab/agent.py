"""A policy in an environment: where the kernels meet the rest of the package."""

import os
import threading
from contextlib import AbstractContextManager
from decimal import Decimal
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from playout.domains.mouselab.env import HIDDEN, TIE, Array, Env
from playout.domains.mouselab.kernels.choices import PolicyParams, Scratch, score_beliefs
from playout.domains.mouselab.kernels.features import FEATURES, grid_of, sums_for
from playout.domains.mouselab.kernels.play import POLICY, play
from playout.domains.mouselab.kernels.solvers import evaluate, rehash, sweep
from playout.domains.mouselab.kernels.state import CELL, PATHS, Space, Values, rules_of
from playout.domains.mouselab.policies import NAMED, Policy
from playout.domains.mouselab.reduction import Reduction, smallest, unreduced
from playout.errors import InputError
from playout.io.terminal import Advance, progress

_STRIDE = 2**20
"""How many values a kernel computes before Python can show progress or hear Ctrl-C."""
_MEMO_LINES, _PLAIN_TABLE = 2**22, 2**25
_NO_KEYS = np.zeros(0, np.int64)


class TooLargeError(InputError):
    """Exact values would not fit in memory."""


class Rollouts(NamedTuple):
    returns: Array
    """[B, R]"""
    clicks: Array
    """[B, R], how many."""
    actions: Array
    """[B, R, A], the first A, padded with stops."""


class Agent:
    """It may be asked about any belief that can follow one of `beliefs`, by several threads at once.

    `memory` limits its table of values, in GB.
    """

    def __init__(
        self,
        env: Env,
        policy: Policy,
        beliefs: Array | None = None,
        *,
        memory: float | None = None,
        show_progress: bool = False,
    ) -> None:
        self.env, self.policy, self.show_progress = env, policy, show_progress
        self.beliefs = env.blank() if beliefs is None else beliefs
        self.memory = memory * 1e9 if memory else _memory_bytes() / 2
        self.rules = rules_of(env)
        informed = {"vpi_action", "vpi_full"} & policy.named.keys()
        self._grid = grid_of(env) if informed else (np.zeros(0), np.zeros((0, 0, 0), np.uint32))
        self._local, self._lock = threading.local(), threading.Lock()
        levels = map(float, (policy.aspiration, policy.pruning, policy.depth_limit, policy.gap))
        weights, unsolved = np.array(policy.weights or (), float), Values(_NO_KEYS, np.zeros(0))
        self.params = PolicyParams(policy.weights is None, unsolved, weights, policy.searches, *levels)
        if self.params.optimal:
            self._solve()

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker of a cluster solves for itself, which is quicker than being sent the table."""
        return partial(Agent, memory=self.memory / 1e9), (self.env, self.policy, self.beliefs)

    def scores(self, beliefs: Array) -> Array:
        """[B, n + 1], what the policy maximises: -inf for an action that is illegal or that it rules out."""
        return self._score(beliefs, 0)[0]

    def choices(self, beliefs: Array) -> Array:
        """Bool [B, n + 1], the actions that the policy picks among."""
        scores = self.scores(beliefs)
        return scores >= scores.max(1, keepdims=True) - TIE

    def q(self, beliefs: Array) -> Array:
        """[B, n + 1], the exact return of each action when the policy goes on from it. NaN if illegal."""
        if self.params.optimal:
            return np.where(self.env.legal(beliefs), self.scores(beliefs), np.nan)
        size = self._reduction.size
        # What a policy will reach is not known beforehand, except that the random one reaches everything.
        if size > (1 if self.policy == NAMED["random"] else 1000) * self.memory / 8:
            raise self._too_large()
        plain = size <= min(_PLAIN_TABLE, self.memory / 8) or self.policy == NAMED["random"]
        return self._evaluate(Values(_NO_KEYS, np.full(size, np.nan)) if plain else _hashed(2**10), beliefs)

    def value(self) -> float:
        """The exact return of an episode."""
        blank = self.env.blank()
        return float(self.q(blank)[self.choices(blank)].mean())

    def play(
        self,
        beliefs: Array,
        repeats: int,
        seed: int,
        *,
        firsts: Array | None = None,
        truths: Array | None = None,
        keep: int = 0,
    ) -> Rollouts:
        """Play from each belief, and keep `keep` actions. `firsts` and `truths` are as for the kernel."""
        count, stop = len(beliefs), self.env.stop
        firsts = np.full(count, POLICY) if firsts is None else firsts
        truths = np.full((count, stop), HIDDEN) if truths is None else truths
        shape = (count, repeats)
        found = Rollouts(np.empty(shape), np.empty(shape, np.int64), np.full((*shape, keep), stop, np.int16))
        with self._lock:
            space, memo = self._space, self._memo
        given = _int16(beliefs), _int16(firsts), _int16(truths)
        play(self.rules, space, self.params, self._scratch(), memo, *given, seed, *found)
        return found

    @cached_property
    def _reduction(self) -> Reduction:
        return smallest(self.env, self.beliefs, self.policy.detail)

    @cached_property
    def _space(self) -> Space:
        """Classes are followed only if a memo or a table of values can use them."""
        if self.params.optimal or self._memoized:
            return self._reduction.tables.space
        return unreduced(self.env)

    @property
    def _memoized(self) -> bool:
        return self.env.stop < 63 and self._reduction.size < 2 ** (63 - self.env.stop)

    @cached_property
    def _memo(self) -> Array:
        lines = min(_MEMO_LINES, 4 << self._reduction.size.bit_length()) if self._memoized else 0
        return np.full(lines, -1, np.int64)

    def _scratch(self, states: int = 3) -> Scratch:
        env = self.env
        if not hasattr(self._local, "sums"):
            self._local.sums = sums_for(env, *self._grid)
        features, scores = np.zeros((env.stop + 1, len(FEATURES))), np.zeros(env.stop + 1)
        paths, spare = np.zeros(env.stop, PATHS), np.zeros(env.stop + 1, np.uint16)
        return Scratch(
            np.zeros((states, env.stop + 1), CELL), paths, features, scores, spare, self._local.sums
        )

    def _score(self, beliefs: Array, features: int) -> tuple[Array, Array]:
        found = np.empty(beliefs.shape), np.empty((*beliefs.shape, features))
        space = self._space if self.params.optimal else unreduced(self.env)
        if not self.env.distance_cost:  # the last click may have been kept for another point of a grid
            beliefs = np.where(np.arange(self.env.stop + 1) < self.env.stop, beliefs, 0)
        score_beliefs(self.rules, space, self.params, self._scratch(), _int16(beliefs), *found)
        return found

    def _solve(self) -> None:
        reduction = self._reduction
        if 8 * reduction.size > self.memory:
            raise self._too_large()
        table = Values(_NO_KEYS, np.full(reduction.size, np.nan))
        self.params = self.params._replace(solved=table)
        if not reduction.by_branch:
            self._evaluate(table, self.beliefs)
            return
        space, moves = reduction.tables
        seated, ranks = space.parts["lowest"].copy(), reduction.size // reduction.lasts
        with self._progress(reduction.size) as advance:
            for begin in range(0, ranks, _STRIDE):
                end = min(begin + _STRIDE, ranks)
                sweep(self.rules, space, moves, seated, table.values, begin, end)
                advance(end * reduction.lasts, "")

    def _evaluate(self, table: Values, beliefs: Array) -> Array:
        space, beliefs = self._reduction.tables.space, _int16(beliefs)
        hidden = int((beliefs == HIDDEN).sum(1).max())
        scratch = self._scratch(2 + hidden * (hidden + 1) // 2 * self.env.values.shape[1])
        q, done, stored = np.full(beliefs.shape, np.nan), 0, 0
        with self._progress(self._reduction.size) as advance:
            while done < len(beliefs):
                if len(table.keys) and stored >= len(table.keys) // 2:
                    table = self._doubled(table)
                room = min(len(table.keys) // 2 - stored, _STRIDE) if len(table.keys) else _STRIDE
                rest = beliefs[done:], q[done:]
                finished, left = evaluate(self.rules, space, self.params, scratch, table, *rest, room)
                done, stored = done + finished, stored + room - left
                advance(stored, "at most")
        return q

    def _doubled(self, table: Values) -> Values:
        if 3 * (table.keys.nbytes + table.values.nbytes) > self.memory:
            raise self._too_large()
        rehash(table, larger := _hashed(2 * len(table.keys)))
        return larger

    def _progress(self, beliefs: int) -> AbstractContextManager[Advance]:
        return progress("beliefs", beliefs, shown=self.show_progress and beliefs > 16 * _STRIDE)

    def _too_large(self) -> TooLargeError:
        size = Decimal(self._reduction.size)  # it may be beyond a float
        need = f"{size:.3g} beliefs ({size * 8 / 10**9:.3g} GB), and the limit is {self.memory / 1e9:.3g} GB"
        if self.params.optimal:
            return TooLargeError(
                f"an exact solution needs a table of {need}. Use a policy from playout mouselab train "
                "(with --samples for its Q values), priors with fewer values, --forward-only, "
                "a belief that shows more, or a larger --max-memory."
            )
        return TooLargeError(
            f"this policy's exact values need up to {need}. Use --samples 1000 to estimate them, "
            "or a larger --max-memory."
        )


def features_of(env: Env, beliefs: Array) -> Array:
    """[B, n + 1, F]. The rows of nodes that are shown mean nothing."""
    return Agent(env, Policy.weighing(vpi_full=1))._score(beliefs, len(FEATURES))[1]


def _hashed(size: int) -> Values:
    return Values(np.full(size, -1, np.int64), np.full(size, np.nan))


def _int16(array: Array) -> Array:
    """The one layout that the kernels are compiled for."""
    return np.require(array, np.int16, ["C", "W"])


def _memory_bytes() -> int:
    """This machine's physical memory, or 16 GB where the system does not say."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 16 * 10**9
