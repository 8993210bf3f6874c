"""Q-learning (Mnih et al. 2015), double Q (van Hasselt et al. 2016), SARSA and Monte Carlo: one learner.

They differ only in the target that Q(s_t, a_t) is regressed on. It is the λ-return

    G_t = r_t + γ·[(1 − λ)·V_{t+1} + λ·G_{t+1}]

where V is the target network's value of one action: its own best (q), the learning network's
best (double-q), or the one that was taken (sarsa). λ = 0 is the one-step form of each, and
λ = 1 the Monte Carlo return (mc). An action that is not legal has the value minus infinity.

Any policy will do. Its logits are the Q values or, if it also estimates a value, the advantages
of a duelling network (Wang et al. 2016, arXiv 1511.06581).
"""

import copy
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from playout.algorithms.optimizer import Optimizer, average, observe, statistics
from playout.core.choose import legal_logits
from playout.core.collectors import Replayed
from playout.core.estimators import gae
from playout.core.types import Algorithm, Episodes, Metrics, Scores
from playout.errors import InputError


def q_values(scores: Scores, episodes: Episodes) -> Tensor:
    """[N, A], for the valid steps."""
    if (q := scores._logits) is None:
        raise InputError("Q-learning needs the logits, so policy.score should return Scores.from_logits(...)")
    legal = (
        torch.ones_like(q, dtype=torch.bool) if episodes.legal is None else episodes.flatten(episodes.legal)
    )
    if scores.values is not None:
        q = q + (episodes.flatten(scores.values) - q.where(legal, 0).sum(1) / legal.sum(1))[:, None]
    return legal_logits(q, legal)


def at(table: Tensor, actions: Tensor, episodes: Episodes) -> Tensor:
    """Of `table` [N, A], the entries for `actions` [N], as [B, T]."""
    return episodes.pad(table.gather(1, actions[:, None])[:, 0])


@dataclass(kw_only=True)
class QLearning(Algorithm[Replayed]):
    optimizer: Optimizer
    method: Literal["q", "double-q", "sarsa", "mc"] = "q"
    gamma: float = 1.0
    lam: float = 0.0
    target_every: int = 100
    """Optimiser steps between copies to the target network."""

    stored = ("optimizer", "target")

    def __post_init__(self) -> None:
        self.target = copy.deepcopy(self.optimizer.module).requires_grad_(False)

    def update(self, batch: Replayed, step: int, rng: torch.Generator) -> Metrics:
        metrics = [self._step(episodes, step) for episodes in batch.drawn]
        return observe(self.optimizer.module, batch.fresh[-1]) | statistics(batch.fresh) | average(metrics)

    def _step(self, batch: Episodes, step: int) -> Metrics:
        if self.optimizer.steps % self.target_every == 0:
            self.target.load_state_dict(self.optimizer.module.state_dict())
        first, ranks = {"first_q": 0.0}, self.optimizer.backend.ranks

        def terms(scores: Scores, rows: Tensor) -> dict[str, Tensor]:
            part = batch if len(rows) == len(batch) and ranks.count == 1 else batch.select(rows)
            q = q_values(scores, part)
            with torch.no_grad():
                targets, known = self.targets(q, q_values(self.target.score(part), part), part)
            taken = at(q, part.flatten(part.actions), part)
            first["first_q"] += taken[:, 0].sum().item() / len(batch)
            return {"loss": (taken - targets).square().where(known, 0)}

        return self.optimizer.descend(batch, terms, step) | ranks.summed(first)

    def targets(self, q: Tensor, lagged: Tensor, episodes: Episodes) -> tuple[Tensor, Tensor]:
        """The targets [B, T], from the learning and target networks' values, and the steps with one.

        Where a truncated episode's last action led is not recorded. That step therefore has no
        target, and the steps before it bootstrap from it.
        """
        best = {"q": lagged, "double-q": q}.get(self.method)
        values = at(lagged, episodes.flatten(episodes.actions) if best is None else best.argmax(1), episodes)
        steps = episodes.lengths - episodes.truncated.long()
        known = torch.arange(values.shape[1], device=values.device) < steps[:, None]
        last = values.gather(1, episodes.lengths[:, None] - 1)[:, 0].where(episodes.truncated, 0)
        lam = 1.0 if self.method == "mc" else self.lam
        return values + gae(episodes.rewards, values, known, gamma=self.gamma, lam=lam, bootstrap=last), known
