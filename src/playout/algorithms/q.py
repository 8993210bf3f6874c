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
from typing import Literal, cast

import torch
from torch import Tensor

from playout.algorithms.adam import AdamSettings
from playout.algorithms.base import Metrics, Practice, State
from playout.algorithms.replay import Logged, ReplayLearner, ReplaySettings
from playout.core.choose import legal_logits
from playout.core.distributed import summed
from playout.core.estimators import gae
from playout.core.types import Episodes, Policy, Scores
from playout.errors import InputError
from playout.parallel.ranks import ranks


@dataclass(frozen=True, kw_only=True)
class QSettings(ReplaySettings):
    method: Literal["q", "double-q", "sarsa", "mc"] = "q"
    gamma: float = 1.0
    lam: float = 0.0
    target_every: int = 100
    """Optimiser steps between copies to the target network."""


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


def q_targets(q: Tensor, lagged: Tensor, episodes: Episodes, settings: QSettings) -> tuple[Tensor, Tensor]:
    """The targets [B, T], from the learning and the target network's values, and the steps that have one.

    Where a truncated episode's last action led is not recorded. That step therefore has no
    target, and the steps before it bootstrap from it.
    """
    best = {"q": lagged, "double-q": q}.get(settings.method)
    values = at(lagged, episodes.flatten(episodes.actions) if best is None else best.argmax(1), episodes)
    steps = episodes.lengths - episodes.truncated.long()
    known = torch.arange(values.shape[1], device=values.device) < steps[:, None]
    last = values.gather(1, episodes.lengths[:, None] - 1)[:, 0].where(episodes.truncated, 0)
    lam = 1.0 if settings.method == "mc" else settings.lam
    return values + gae(episodes.rewards, values, known, gamma=settings.gamma, lam=lam, bootstrap=last), known


class QLearning(ReplayLearner):
    def __init__(
        self, practice: Practice, adam: AdamSettings, settings: QSettings, logged: Logged | None = None
    ) -> None:
        super().__init__(practice, adam, settings, logged)
        self.settings = settings
        self.target = copy.deepcopy(self.module).requires_grad_(False)

    def learn(self, batch: Episodes, rng: torch.Generator) -> Metrics:
        if self.adam.steps % self.settings.target_every == 0:
            self.target.load_state_dict(self.module.state_dict())
        first = {"first_q": 0.0}

        def terms(scores: Scores, rows: Tensor) -> dict[str, Tensor]:
            part = batch if len(rows) == len(batch) and ranks().count == 1 else batch.select(rows)
            q = q_values(scores, part)
            with torch.no_grad():
                lagged = q_values(cast(Policy, self.target).score(part), part)
                targets, known = q_targets(q, lagged, part, self.settings)
            taken = at(q, part.flatten(part.actions), part)
            first["first_q"] += taken[:, 0].sum().item() / len(batch)
            return {"loss": (taken - targets).square().where(known, 0)}

        return self.descend(batch, terms) | summed(first)

    def state_dict(self) -> State:
        return {**super().state_dict(), "target": self.target.state_dict()}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.target.load_state_dict(state["target"])
