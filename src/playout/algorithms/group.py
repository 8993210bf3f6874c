"""REINFORCE with a group baseline: several episodes of one problem are each other's critic.

RLOO (Ahmadian et al. 2024, arXiv 2402.14740) takes the KL cost from each episode's return,
subtracts the mean of the rest of its group, and averages the loss over episodes.
GRPO (Shao et al. 2024, arXiv 2402.03300) standardises returns within the group, puts the
KL cost in the loss, and averages over all steps of the batch.

Both use PPO's clipped objective. On the first optimiser step after playing, its gradient
is exactly REINFORCE's. Returns are not discounted, and with no critic nothing is bootstrapped.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from playout.algorithms.adam import AdamSettings
from playout.algorithms.base import Metrics, Practice, average, minibatches
from playout.algorithms.on_policy import KLPenalty, OnPolicyLearner, clipped_terms
from playout.core.estimators import leave_one_out, standardize_groups
from playout.core.types import Episodes, Scores
from playout.errors import InputError


@dataclass(frozen=True, kw_only=True)
class GroupSettings:
    method: Literal["rloo", "grpo"]
    samples: int = 4
    """Episodes for each problem: the size of a group."""
    epochs: int = 1
    minibatches: int = 1
    clip: float = 0.2
    entropy: float = 0.0


class GroupReinforce(OnPolicyLearner):
    def __init__(
        self, practice: Practice, adam: AdamSettings, settings: GroupSettings, kl: KLPenalty | None = None
    ) -> None:
        if settings.samples < 2:
            raise InputError(
                f"{settings.method} compares episodes of one problem, so samples_per_problem should be "
                f"2 or more; found {settings.samples}"
            )
        super().__init__(practice, adam, kl)
        self.settings = settings

    def update(self, rng: torch.Generator) -> Metrics:
        settings = self.settings
        played = self.practice.play(self.practice.rows(self.updates), settings.samples, rng)
        divergence = self.divergence(played)
        if settings.method == "rloo":
            returns = played.returns - self.beta * divergence.sum(1)
            advantages = leave_one_out(returns.view(-1, settings.samples))
        else:
            advantages = standardize_groups(played.returns.view(-1, settings.samples))

        advantages, reference = advantages.view(-1, 1), played.logprobs - divergence
        deal = minibatches(played, settings.epochs, settings.minibatches, rng)
        metrics = average(self._learn(played.select(r), advantages[r], reference[r]) for r in deal)
        return self.finish(played) | self.adapt_beta(divergence) | metrics

    def _learn(self, batch: Episodes, advantages: Tensor, reference: Tensor) -> Metrics:
        settings = self.settings

        def terms(scores: Scores, rows: Tensor) -> dict[str, Tensor]:
            found = clipped_terms(
                scores, batch.logprobs[rows], advantages[rows], settings.clip, settings.entropy
            )
            if settings.method == "grpo" and self.beta:
                gap = reference[rows] - scores.logprobs
                found["loss/kl"] = self.beta * (gap.exp() - gap - 1)
            return found

        return self.descend(batch, terms, len(batch) if settings.method == "rloo" else None)
