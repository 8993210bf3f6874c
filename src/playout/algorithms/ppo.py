"""Proximal policy optimisation (Schulman et al. 2017, arXiv 1707.06347).

Minibatches hold whole episodes rather than single steps, so one implementation serves
feed-forward, recurrent and autoregressive policies. Advantages are estimated and whitened
within each minibatch. The KL penalty, the whitening of rewards and the clipping of values
are those of Ziegler et al. 2019 (arXiv 1909.08593).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from playout.algorithms.optimizer import Optimizer, average, observe
from playout.core.estimators import RunningMoments, discounted_returns, gae, whiten
from playout.core.types import Algorithm, Episodes, Metrics, Scores, Stateful
from playout.errors import InputError

Schedule = float | Callable[[int], float]
"""A constant, or a function of the update's number."""
_LARGEST_WEIGHT = 2.0


@dataclass
class KLPenalty(Stateful):
    """A cost of β for each nat by which the policy strays from a reference model ρ, if there is one."""

    reference: Callable[[Episodes], Scores] | None = None
    """A frozen policy's `score`."""
    beta: float = 0.0
    target: float | None = None
    """The KL for each episode that β is steered toward. None keeps β fixed."""
    horizon: int = 10_000
    """β changes by at most a fifth in this many episodes."""

    stored = ("beta",)

    def divergence(self, episodes: Episodes, optimizer: Optimizer) -> Tensor:
        """log π − log ρ for each action taken, [B, T]."""
        if self.reference is None:
            return torch.zeros_like(episodes.logprobs)
        return episodes.logprobs - optimizer.scores(episodes, self.reference).logprobs.to(episodes.logprobs)

    def adapt(self, divergence: Tensor) -> Metrics:
        if self.reference is None:
            return {}
        metrics = {"kl": divergence.sum(1).mean().item(), "kl_coef": self.beta}
        if self.target is not None:
            error = min(max(metrics["kl"] / self.target - 1, -0.2), 0.2)
            self.beta *= 1 + error * min(len(divergence) / self.horizon, 1)
        return metrics


@dataclass(kw_only=True)
class PPO(Algorithm[Episodes]):
    optimizer: Optimizer
    kl: KLPenalty = field(default_factory=KLPenalty)
    epochs: int = 4
    minibatches: int = 1
    gamma: float = 1.0
    lam: float = 0.95
    clip: float = 0.2
    entropy: Schedule = 0.0
    value_weight: float = 0.5
    """Multiplies half the squared error of the values."""
    value_clip: float | None = None
    """How far a value may move from the one recorded before the move stops paying."""
    scale_rewards: bool = False
    """Divide rewards by the running deviation of the discounted returns, so that their unit is irrelevant."""
    whiten_rewards: bool = False
    """Give each minibatch's rewards unit variance, and keep their mean."""
    rescore: bool = False
    """The episodes come from a sampler that only approximates the policy: see `clipped_objective`."""
    returns: RunningMoments = field(default_factory=RunningMoments)

    stored = ("optimizer", "kl", "returns")

    def update(self, batch: Episodes, step: int, rng: torch.Generator) -> Metrics:
        played = rescored(batch, self.optimizer) if self.rescore else batch
        divergence = self.kl.divergence(played, self.optimizer)
        rewards = played.rewards - self.kl.beta * divergence
        if self.scale_rewards:
            rewards = rewards / self._reward_scale(rewards, played.valid)

        played, metrics = replace(played, rewards=rewards), []
        for rows in deal(len(played), self.epochs, self.minibatches, rng):
            metrics.append(self._step(played.select(rows), batch.logprobs[rows], step))
        return observe(self.optimizer.module, batch) | self.kl.adapt(divergence) | average(metrics)

    def _step(self, batch: Episodes, sampled: Tensor, step: int) -> Metrics:
        valid, values = batch.valid, batch.values
        if values is None:
            raise InputError("PPO needs a policy that estimates values; rloo and grpo do not")
        rewards = whiten(batch.rewards, valid, keep_mean=True) if self.whiten_rewards else batch.rewards
        raw = gae(rewards, values, valid, gamma=self.gamma, lam=self.lam, bootstrap=batch.bootstrap)
        targets, advantages = raw + values, whiten(raw, valid)

        def terms(scores: Scores, rows: Tensor) -> dict[str, Tensor]:
            assert scores.values is not None
            drawn = sampled[rows] if self.rescore else None
            found = clipped_objective(
                scores.logprobs, batch.logprobs[rows], drawn, advantages[rows], self.clip
            )
            found |= entropy_bonus(scores, self.entropy, step)
            error = (scores.values - targets[rows]).square()
            if (limit := self.value_clip) is not None:
                held = scores.values.clamp(values[rows] - limit, values[rows] + limit)
                held_error = (held - targets[rows]).square()
                found["value_clip_fraction"] = (held_error > error).float()
                error = torch.maximum(error, held_error)
            return found | {"loss/value": self.value_weight * error / 2}

        unexplained, total = (x[valid].var(correction=0).item() for x in (raw, targets))
        explained = 1 - unexplained / total if total else 0.0
        return self.optimizer.descend(batch, terms, step) | {"explained_variance": explained}

    def _reward_scale(self, rewards: Tensor, valid: Tensor) -> float:
        returns = discounted_returns(rewards, valid, gamma=self.gamma)
        self.returns.to(rewards.device).update(returns[valid])
        # A tenth of the mean is a floor for returns that hardly vary.
        return (self.returns.variance + (self.returns.mean / 10).square()).sqrt().item() or 1.0


def clipped_objective(
    new: Tensor,
    old: Tensor,
    sampled: Tensor | None,
    advantages: Tensor,
    clip: float,
    high: float | None = None,
) -> dict[str, Tensor]:
    """max(−A·w, −A·clip(w, 1 ± `clip`)) for w = π_new / π_old, and its diagnostics. All take log π, [B, T].

    `high` replaces `clip` on the upper side.

    A sampler in half precision, on a server or an update behind draws from another distribution
    than π_old. Each step then counts min(π_old / π_sampled, 2) times: truncated importance sampling.
    """
    terms = {}
    if sampled is not None:
        advantages = advantages * (old - sampled).exp().clamp(max=_LARGEST_WEIGHT)
        terms["sampler_gap"] = (old - sampled).abs()
    ratio = (new - old).exp()
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + (high or clip))
    return terms | {
        "loss/policy": torch.maximum(plain, clipped),
        "clip_fraction": (clipped > plain).float(),
        "approx_kl": (new - old).detach().square() / 2,
    }


def entropy_bonus(scores: Scores, weight: Schedule, step: int) -> dict[str, Tensor]:
    weight = weight(step) if callable(weight) else weight
    return {"entropy": scores.entropy.detach()} | (
        {"loss/entropy": -weight * scores.entropy} if weight else {}
    )


def rescored(episodes: Episodes, optimizer: Optimizer) -> Episodes:
    """With the policy's own log-probabilities and values in place of the sampler's."""
    logprobs, _, values = optimizer.scores(episodes)
    return replace(episodes, logprobs=logprobs, values=values)


def deal(count: int, epochs: int, minibatches: int, rng: torch.Generator) -> Iterator[Tensor]:
    """The rows of each minibatch, shuffled anew for each epoch."""
    for _ in range(epochs):
        yield from torch.randperm(count, generator=rng, device=rng.device).tensor_split(
            min(minibatches, count)
        )
