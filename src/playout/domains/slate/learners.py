"""How a generator learns. Its own algorithm models the response, and acts greedily or with MBCAL's credit."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from playout.algorithms.optimizer import Optimizer, average, statistics, total_loss
from playout.algorithms.ppo import KLPenalty
from playout.algorithms.q import QLearning
from playout.core.collectors import Replay, Replayed
from playout.core.estimators import masked_mean
from playout.core.types import Algorithm, Episodes, Metrics, Setup
from playout.domains.slate.config import LogConfig, SlateConfig
from playout.domains.slate.data.requests import Requests
from playout.domains.slate.models.generator import Generator, MBCALPolicy
from playout.domains.slate.task import logged_episodes
from playout.trainer.defaults import Q_LEARNERS
from playout.trainer.recipe import (
    Learner,
    Workspace,
    configured,
    learner_of,
    optimizer_of,
    policy_gradient,
    rollouts_of,
)

_HIDDEN = 0.2  # the share of the picks that MBCAL's response model learns to do without

_PAIRS = 1_000_000  # of a step and a candidate, scored at once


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

    A `MBCALPolicy` policy makes this MBCAL (Wang et al. 2019, arXiv 1911.02248): its second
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
        if isinstance(policy, MBCALPolicy):
            hidden = torch.rand(batch.valid.shape, generator=rng, device=rng.device) < _HIDDEN
            error = taken(policy.credit, batch) - future_advantages(policy.response, batch, self.gamma)
            terms = {
                "loss/response": _cross_entropy(policy.response, batch, hidden),
                "loss/credit": error.square(),
            }
        else:
            assert isinstance(policy, Generator)
            terms = {"loss/response": _cross_entropy(policy, batch, None)}
        means = {name: masked_mean(term, batch.valid) for name, term in terms.items()}
        total_loss(means).backward()
        return {name: mean.item() for name, mean in means.items()} | self.optimizer.step(step)


def _cross_entropy(network: Generator, batch: Episodes, hidden: Tensor | None) -> Tensor:
    wanted = (batch.rewards / network.top).clamp(max=1)
    return binary_cross_entropy_with_logits(taken(network, batch, hidden), wanted, reduction="none")


def optimizer_for(config: LogConfig, workspace: Workspace, setup: Setup) -> Optimizer:
    requests: Requests = setup.train
    at_once = max(_PAIRS // int(requests.length.max() * requests.count.max()), 1)
    return optimizer_of(config, workspace, setup.policy, decay_over=config.steps, micro_batch=at_once)


def rl_scalars(metrics: Metrics) -> Metrics:
    """The learner's figures under the names that Baidu's code gives them."""
    losses = [value for name, value in metrics.items() if name.partition("/")[0] == "loss"]
    theirs = {"first_q": "rl_1st_Q", "loss/response": "env_loss", "loss/credit": "credit_loss"}
    renamed = {name: metrics[ours] for ours, name in theirs.items() if ours in metrics}
    if not losses:  # evolution strategies have none
        return {}
    return {"rl_reward": metrics["return"] / metrics["length"], "rl_loss": sum(losses), **renamed}


def learner_for(
    config: SlateConfig, workspace: Workspace, setup: Setup, logging_policy: Generator | None
) -> Learner:
    if config.learner == "es":
        return learner_of(config, workspace, setup)
    rollouts, optimizer = rollouts_of(config, workspace, setup), optimizer_for(config, workspace, setup)
    logged = partial(logged_episodes, feedback=False) if config.from_logs else None
    if config.learner == "supervised":
        return Replay(rollouts, memory=1, logged=logged), ResponseFit(optimizer)
    if config.learner in Q_LEARNERS:
        algorithm = configured(QLearning, config, optimizer=optimizer, method=config.learner)
        return configured(Replay, config, rollouts, logged=logged), algorithm
    kl = KLPenalty(logging_policy.score if logging_policy else None, config.kl_coef or 0.0, config.kl_target)
    return rollouts, policy_gradient(config, optimizer, kl, entropy=partial(entropy_weight, config))


def entropy_weight(config: SlateConfig, step: int) -> float:
    """The weight of the bonus, which falls quadratically from `first_entropy` to `entropy`.

    A large bonus keeps the policy trying close alternatives while it learns, and a small one lets it settle.
    """
    first, last = config.first_entropy, config.entropy or 0.0
    return last if first is None else last + (first - last) * (1 - step / (config.steps or 1)) ** 2
