"""Modelling the user's response and acting on it: greedily, or with MBCAL's credit for the future."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from playout.algorithms.optimizer import Optimizer, average, statistics, total_loss
from playout.core.collectors import Replayed
from playout.core.estimators import masked_mean
from playout.core.types import Algorithm, Episodes, Metrics
from playout.domains.slate.models.generator import Credited, Generator

_HIDDEN = 0.2  # the share of the picks that MBCAL's response model learns to do without


def taken(network: Generator, episodes: Episodes, hidden: Tensor | None = None) -> Tensor:
    """The network's scores for the picks that were made, [B, T]."""
    return network.along(episodes, hidden)[0].gather(2, episodes.actions[..., None])[..., 0]


@torch.no_grad()
def future_advantages(response: Generator, episodes: Episodes, gamma: float) -> Tensor:
    """A_k = Σ_{j>k} γ^(j−k)·(r̂_j − r̂_j with pick k hidden), [B, T], as a share of the largest response."""
    steps = torch.arange(episodes.valid.shape[1], device=episodes.valid.device)
    plain, advantages = taken(response, episodes).sigmoid(), torch.zeros_like(episodes.rewards)
    for k in range(len(steps) - 1):
        without = taken(response, episodes, (steps == k).expand_as(episodes.valid)).sigmoid()
        change = ((plain - without) * episodes.valid)[:, k + 1 :]
        advantages[:, k] = (change * gamma ** steps[1 : len(steps) - k]).sum(1)
    return advantages


@dataclass
class ResponseFit(Algorithm[Replayed]):
    """Fits the policy's scores to the responses that its picks got, by cross-entropy.

    A `Credited` policy makes this MBCAL (Wang et al. 2019, arXiv 1911.02248): its second
    network is regressed on the first one's `future_advantages`.
    """

    optimizer: Optimizer
    gamma: float = 1.0

    stored = ("optimizer",)

    def update(self, batch: Replayed, step: int, rng: torch.Generator) -> Metrics:
        return statistics(batch.fresh) | average(
            [self._step(episodes, step, rng) for episodes in batch.drawn]
        )

    def _step(self, batch: Episodes, step: int, rng: torch.Generator) -> Metrics:
        policy = self.optimizer.module
        if isinstance(policy, Credited):
            hidden = torch.rand(batch.valid.shape, generator=rng, device=rng.device) < _HIDDEN
            error = taken(policy.credit, batch) - future_advantages(policy.response, batch, self.gamma)
            terms = {
                "loss/response": _surprise(policy.response, batch, hidden),
                "loss/credit": error.square(),
            }
        else:
            assert isinstance(policy, Generator)
            terms = {"loss/response": _surprise(policy, batch, None)}
        means = {name: masked_mean(term, batch.valid) for name, term in terms.items()}
        total_loss(means).backward()
        return {name: mean.item() for name, mean in means.items()} | self.optimizer.step(step)


def _surprise(network: Generator, batch: Episodes, hidden: Tensor | None) -> Tensor:
    wanted = (batch.rewards / network.top).clamp(max=1)
    return binary_cross_entropy_with_logits(taken(network, batch, hidden), wanted, reduction="none")
