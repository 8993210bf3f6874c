"""REINFORCE with a group baseline: several episodes of one problem are each other's critic.

RLOO (Ahmadian et al. 2024, arXiv 2402.14740) takes the KL cost from each episode's return,
subtracts the mean of the rest of its group, and averages the loss over episodes.
GRPO (Shao et al. 2024, arXiv 2402.03300) standardises returns within the group, and averages over all
steps of the batch. Three later methods change it a little:

- Dr. GRPO (arXiv 2503.20783) only centres the returns, and divides the summed loss by a constant.
- DAPO (arXiv 2503.14476) leaves truncated episodes out of the loss, and clips less above than below.
- GSPO (arXiv 2507.18071) has one ratio for an episode, its steps' geometric mean, and averages by episode.

All use PPO's clipped objective, and all but RLOO put any KL cost in the loss. On the first optimiser step
after playing, the gradient is exactly REINFORCE's. Returns are not discounted, and nothing is bootstrapped.
DAPO's replacing of groups whose returns are all equal is a collector's work: see `Informative`.
"""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from playout.algorithms.optimizer import Optimizer, average, evenly, observe
from playout.algorithms.ppo import KLPenalty, Schedule, clipped_objective, deal, entropy_bonus, rescored
from playout.core.estimators import leave_one_out, standardize_groups
from playout.core.types import Algorithm, Episodes, Metrics, Scores


@dataclass(kw_only=True)
class GRPO(Algorithm[Episodes]):
    optimizer: Optimizer
    kl: KLPenalty = field(default_factory=KLPenalty)
    method: Literal["rloo", "grpo", "dr-grpo", "dapo", "gspo"] = "grpo"
    group_size: int = 4
    epochs: int = 1
    minibatches: int = 1
    clip: float = 0.2
    clip_high: float | None = None
    horizon: int = 1
    """The most steps that an episode can have, for Dr. GRPO."""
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
        elif self.method == "dr-grpo":
            advantages = (groups := played.returns.view(-1, self.group_size)) - groups.mean(1, keepdim=True)
        else:
            advantages = standardize_groups(played.returns.view(-1, self.group_size))

        columns, metrics = (advantages.view(-1, 1), played.logprobs - divergence, batch.logprobs), []
        for rows in deal(len(played), self.epochs, self.minibatches, rng):
            metrics.append(self._step(step, played.select(rows), *(column[rows] for column in columns)))
        return observe(self.optimizer.module, batch) | self.kl.adapt(divergence) | average(metrics)

    def _step(
        self, step: int, batch: Episodes, advantages: Tensor, reference: Tensor, sampled: Tensor
    ) -> Metrics:
        weights = self._weights(batch)

        def terms(scores: Scores, rows: Tensor) -> dict[str, Tensor]:
            new, drawn = scores.logprobs, sampled[rows] if self.rescore else None
            old = new.detach() if self.rescore and self.one_step else batch.logprobs[rows]
            if self.method == "gspo":
                new = old + (new - old).sum(1, keepdim=True) / batch.lengths[rows, None]
            found = clipped_objective(new, old, drawn, advantages[rows], self.clip, self.clip_high)
            found |= entropy_bonus(scores, self.entropy, step)
            if self.method != "rloo" and self.kl.beta:
                gap = reference[rows] - scores.logprobs
                found["loss/kl"] = self.kl.beta * (gap.exp() - gap - 1)
            if weights is not None:
                found |= {name: x * weights[rows] for name, x in found.items() if name.startswith("loss")}
            return found

        divisor = {"rloo": len(batch), "dr-grpo": len(batch) * self.horizon}.get(self.method)
        return self.optimizer.descend(batch, terms, step, divisor, self._with_gradient(advantages))

    def _with_gradient(self, advantages: Tensor) -> Tensor | None:
        """The rows that need a pass, or None for all. A group whose returns are equal needs none."""
        if self.entropy or self.kl.reference or advantages.all():
            return None
        # With none, one row still gives the zeros by which Adam's moments decay.
        return advantages.nonzero()[:, 0] if advantages.any() else advantages.new_zeros(1, dtype=torch.long)

    def _weights(self, batch: Episodes) -> Tensor | None:
        """[B, 1]: how much each episode's steps count in the mean over all steps."""
        if self.method == "dapo":
            whole = ~batch.truncated[:, None]
            return whole * batch.valid.sum() / (batch.valid & whole).sum().clamp(min=1)
        return evenly(batch) if self.method == "gspo" else None
