"""REINFORCE with a group baseline: several episodes of one problem are each other's critic.

RLOO (Ahmadian et al. 2024, arXiv 2402.14740) takes the KL cost from each episode's return,
subtracts the mean of the rest of its group, and averages the loss over episodes.
GRPO (Shao et al. 2024, arXiv 2402.03300) standardises returns within the group, puts the
KL cost in the loss, and averages over all steps of the batch.

Both use PPO's clipped objective. On the first optimiser step after playing, its gradient
is exactly REINFORCE's. Returns are not discounted, and with no critic nothing is bootstrapped.
"""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from playout.algorithms.optimizer import Optimizer, average, observe
from playout.algorithms.ppo import KLPenalty, Schedule, clipped_objective, deal, entropy_bonus, rescored
from playout.core.estimators import leave_one_out, standardize_groups
from playout.core.types import Algorithm, Episodes, Metrics, Scores


@dataclass(kw_only=True)
class GRPO(Algorithm[Episodes]):
    optimizer: Optimizer
    kl: KLPenalty = field(default_factory=KLPenalty)
    method: Literal["rloo", "grpo"] = "grpo"
    group_size: int = 4
    epochs: int = 1
    minibatches: int = 1
    clip: float = 0.2
    entropy: Schedule = 0.0
    rescore: bool = False
    """The episodes come from a sampler that only approximates the policy: see `clipped_objective`."""

    stored = ("optimizer", "kl")

    @property
    def one_step(self) -> bool:
        """If so, π_old is the policy of the pass that learns, and takes no pass of its own."""
        return self.epochs == self.minibatches == 1

    def update(self, batch: Episodes, step: int, rng: torch.Generator) -> Metrics:
        played = rescored(batch, self.optimizer) if self.rescore and not self.one_step else batch
        divergence = self.kl.divergence(played, self.optimizer)
        if self.method == "rloo":
            returns = played.returns - self.kl.beta * divergence.sum(1)
            advantages = leave_one_out(returns.view(-1, self.group_size))
        else:
            advantages = standardize_groups(played.returns.view(-1, self.group_size))

        columns, metrics = (advantages.view(-1, 1), played.logprobs - divergence, batch.logprobs), []
        for rows in deal(len(played), self.epochs, self.minibatches, rng):
            metrics.append(self._step(step, played.select(rows), *(column[rows] for column in columns)))
        return observe(self.optimizer.module, batch) | self.kl.adapt(divergence) | average(metrics)

    def _step(
        self, step: int, batch: Episodes, advantages: Tensor, reference: Tensor, sampled: Tensor
    ) -> Metrics:
        def terms(scores: Scores, rows: Tensor) -> dict[str, Tensor]:
            old = scores.logprobs.detach() if self.rescore and self.one_step else batch.logprobs[rows]
            drawn = sampled[rows] if self.rescore else None
            found = clipped_objective(scores.logprobs, old, drawn, advantages[rows], self.clip)
            found |= entropy_bonus(scores, self.entropy, step)
            if self.method == "grpo" and self.kl.beta:
                gap = reference[rows] - scores.logprobs
                found["loss/kl"] = self.kl.beta * (gap.exp() - gap - 1)
            return found

        return self.optimizer.descend(batch, terms, step, len(batch) if self.method == "rloo" else None)
