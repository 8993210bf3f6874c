"""The settings of the learners that estimate action values."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from playout.errors import InputError
from playout.io.settings import Count, Fraction
from playout.trainer.config import LearnConfig

if TYPE_CHECKING:
    from playout.algorithms.base import Learner
    from playout.trainer.setup import Setup

_MONTE_CARLO = {
    "learning_rate": 1e-2,
    "samples_per_problem": 1,
    "minibatches": 8,
    "gamma": 0.99,
    "epsilon": 0.2,
    "memory": 20,
    "target_every": 8,
}
Q_LEARNERS: dict[str, dict[str, Any]] = {
    **{name: _MONTE_CARLO | {"lam": 0.9} for name in ("q", "double-q", "sarsa")},
    "mc": _MONTE_CARLO,
}


@dataclass(frozen=True, kw_only=True)
class QConfig(LearnConfig):
    """Adds the learners q, double-q, sarsa and mc."""

    epsilon: Fraction | None = None
    """The chance of a random action while training (q, double-q, sarsa, mc)."""
    memory: Count | None = None
    """Batches of episodes that are kept to learn from again (q, double-q, sarsa, mc)."""
    target_every: Count | None = None
    """Optimiser steps between copies to the target network (q, double-q, sarsa, mc)."""

    def _learners(self) -> dict[str, dict[str, Any]]:
        return super()._learners() | Q_LEARNERS

    def _learner(self, setup: "Setup") -> "Learner":
        if self.learner not in Q_LEARNERS:
            return super()._learner(setup)
        from playout.algorithms.q import QLearning, QSettings
        from playout.trainer.learners import adam_of, practice_of, settings_of

        if not self.samples_per_problem:
            raise InputError(f"samples_per_problem should be 1 or more for {self.learner}, found 0")
        settings = settings_of(self, QSettings, method=self.learner)
        return QLearning(practice_of(self, setup), adam_of(self), settings)
