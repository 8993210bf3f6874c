"""What PPO and the group learners share: the clipped objective and the KL penalty."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from playout.algorithms.adam import AdamSettings
from playout.algorithms.base import GradientLearner, Metrics, Practice, State
from playout.core.types import Episodes, Scores


@dataclass(frozen=True, kw_only=True)
class KLPenalty:
    """A cost of β for each nat by which the policy strays from a reference."""

    reference: Callable[[Episodes], Scores]
    """A frozen policy's `score`, or any function like it, such as the policy with its adapters off."""
    coefficient: float
    """β at the start."""
    target: float | None = None
    """The KL for each episode that β is steered toward. None keeps β fixed."""
    horizon: int = 10_000
    """β changes by at most a fifth in this many episodes."""

    def adapt(self, beta: float, kl: float, episodes: int) -> float:
        """The controller of Ziegler et al. 2019 (arXiv 1909.08593)."""
        if self.target is None:
            return beta
        error = min(max(kl / self.target - 1, -0.2), 0.2)
        return beta * (1 + error * min(episodes / self.horizon, 1))


class OnPolicyLearner(GradientLearner):
    def __init__(self, practice: Practice, adam: AdamSettings, kl: KLPenalty | None) -> None:
        super().__init__(practice, adam)
        self.kl = kl
        self.beta = kl.coefficient if kl else 0.0

    def state_dict(self) -> State:
        return {**super().state_dict(), "beta": self.beta}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.beta = state["beta"]

    def divergence(self, episodes: Episodes) -> Tensor:
        """log π − log ρ for each action taken, [B, T]. With no reference ρ it is zero."""
        if self.kl is None:
            return torch.zeros_like(episodes.logprobs)
        return episodes.logprobs - self.logprobs(self.kl.reference, episodes)

    def adapt_beta(self, divergence: Tensor) -> Metrics:
        if self.kl is None:
            return {}
        metrics = {"kl": divergence.sum(1).mean().item(), "kl_coef": self.beta}
        self.beta = self.kl.adapt(self.beta, metrics["kl"], len(divergence))
        return metrics


def clipped_terms(
    scores: Scores, played: Tensor, advantages: Tensor, clip: float, entropy: float
) -> dict[str, Tensor]:
    """max(−A·w, −A·clip(w, 1 ± `clip`)) for w = π / π_played, an entropy bonus, and their diagnostics."""
    log_ratio = scores.logprobs - played
    ratio = log_ratio.exp()
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + clip)
    terms = {
        "loss/policy": torch.maximum(plain, clipped),
        "entropy": scores.entropy.detach(),
        "clip_fraction": (clipped > plain).float(),
        "approx_kl": log_ratio.detach().square() / 2,
    }
    return terms | {"loss/entropy": -entropy * scores.entropy} if entropy else terms
