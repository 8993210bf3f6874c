"""Proximal policy optimisation (Schulman et al. 2017, arXiv 1707.06347).

Minibatches hold whole episodes rather than single steps, so one implementation serves
feed-forward, recurrent and autoregressive policies. Advantages are estimated and whitened
within each minibatch, from the values recorded while playing.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from playout.algorithms.adam import AdamSettings
from playout.algorithms.base import Metrics, Practice, State, average, minibatches
from playout.algorithms.on_policy import KLPenalty, OnPolicyLearner, clipped_terms
from playout.core.estimators import RunningMoments, discounted_returns, gae, whiten
from playout.core.types import Episodes, Scores
from playout.errors import InputError


@dataclass(frozen=True, kw_only=True)
class PPOSettings:
    samples: int = 1
    """Episodes for each problem."""
    epochs: int = 4
    minibatches: int = 1
    gamma: float = 1.0
    lam: float = 0.95
    clip: float = 0.2
    entropy: float = 0.0
    value_weight: float = 0.5
    """Multiplies half the squared error of the values."""
    value_clip: float | None = None
    """How far a value may move from the one recorded before the move stops paying."""
    scale_rewards: bool = False
    """Divide rewards by the running deviation of the discounted returns, so that their unit is irrelevant."""
    whiten_rewards: bool = False
    """Give each minibatch's rewards unit variance and keep their mean, as Ziegler et al. 2019 do."""


class PPO(OnPolicyLearner):
    def __init__(
        self, practice: Practice, adam: AdamSettings, settings: PPOSettings, kl: KLPenalty | None = None
    ) -> None:
        super().__init__(practice, adam, kl)
        self.settings = settings
        self.returns = RunningMoments()

    def update(self, rng: torch.Generator) -> Metrics:
        settings = self.settings
        played = self.practice.play(self.practice.rows(self.updates), settings.samples, rng)
        divergence = self.divergence(played)
        rewards = played.rewards - self.beta * divergence
        if settings.scale_rewards:
            rewards = rewards / self._reward_scale(rewards, played.valid)

        batch = replace(played, rewards=rewards)
        deal = minibatches(batch, settings.epochs, settings.minibatches, rng)
        metrics = average(self._learn(batch.select(rows)) for rows in deal)
        return self.finish(played) | self.adapt_beta(divergence) | metrics

    def _learn(self, batch: Episodes) -> Metrics:
        settings, valid, values = self.settings, batch.valid, batch.values
        if values is None:
            raise InputError("PPO needs a policy that estimates values; rloo and grpo do not")
        rewards = whiten(batch.rewards, valid, keep_mean=True) if settings.whiten_rewards else batch.rewards
        raw = gae(rewards, values, valid, gamma=settings.gamma, lam=settings.lam, bootstrap=batch.bootstrap)
        targets, advantages = raw + values, whiten(raw, valid)

        def terms(scores: Scores, rows: Tensor) -> dict[str, Tensor]:
            assert scores.values is not None
            found = clipped_terms(
                scores, batch.logprobs[rows], advantages[rows], settings.clip, settings.entropy
            )
            error = (scores.values - targets[rows]).square()
            if (limit := settings.value_clip) is not None:
                held = scores.values.clamp(values[rows] - limit, values[rows] + limit)
                held_error = (held - targets[rows]).square()
                found["value_clip_fraction"] = (held_error > error).float()
                error = torch.maximum(error, held_error)
            return found | {"loss/value": settings.value_weight * error / 2}

        unexplained, total = (x[valid].var(correction=0).item() for x in (raw, targets))
        return self.descend(batch, terms) | {"explained_variance": 1 - unexplained / total if total else 0.0}

    def _reward_scale(self, rewards: Tensor, valid: Tensor) -> float:
        returns = discounted_returns(rewards, valid, gamma=self.settings.gamma)
        self.returns.to(rewards.device).update(returns[valid])
        # A tenth of the mean is a floor for returns that hardly vary.
        return (self.returns.variance + (self.returns.mean / 10).square()).sqrt().item() or 1.0

    def state_dict(self) -> State:
        return {**super().state_dict(), "returns": self.returns.state_dict()}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.returns.load_state_dict(state["returns"])
