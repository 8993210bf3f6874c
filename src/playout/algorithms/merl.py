"""Meta reward learning (Agarwal et al. 2019, arXiv 1902.07198): MAPO with a learned auxiliary reward.

The reward's parameters φ shape the weights c, and so the policy's step θ′ = θ + α·Σ_a c_a·∇log π(a).
They ascend an objective on dev problems at θ′. With g its gradient there, ∂O_dev/∂c_a is
α·⟨∇log π(a), g⟩: the slope of every log π(a) along one direction. Two passes without gradients
measure that, so any policy will do, and the chain rule goes on from c to φ.

The `original` form is the paper's. The `posterior` form departs from it in three ways:

- c is MAPO's with π(a)·e^s(a) in the place of π(a). The original multiplies MAPO's weights by
  softmax(s), which can only mute a problem whose favourite solution scores badly.
- O_dev is log Σ_{a∈B} π(a)/u(a), where u is uniform play. The original's, MAPO's own, is raised
  most easily through short solutions, and so teaches φ the very bias that it should remove.
- The step is differentiated as Adam takes it, scaled by its second moments, and not as plain ascent.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from playout.algorithms.mapo import MAPO, Candidates, mapo
from playout.algorithms.optimizer import Optimizer, observe
from playout.core.buffers import BufferedRollouts, Solved
from playout.core.types import Algorithm, Collector, Episodes, Metrics

_NUDGE = 1e-2
"""How far, in norm, the parameters move each way to measure a slope."""
_DAMPING = 1e-2
"""Keeps a parameter that has hardly had a gradient from making up the whole direction."""
_CLIP_DECAY, _CLIP_CAP = 0.9, 0.5


Batches = tuple[Solved, Solved | None]
"""Of training problems, and of dev problems once the warm start is over."""


@dataclass
class TrainAndDev(Collector[Batches]):
    train: BufferedRollouts
    dev: BufferedRollouts
    warm_start: int = 0
    """How many updates of plain MAPO come first."""

    stored = ("train", "dev")

    def collect(self, step: int, rng: torch.Generator) -> Batches:
        return self.train.collect(step, rng), self.dev.collect(step, rng) if step >= self.warm_start else None


@dataclass(kw_only=True)
class MeRL(Algorithm[Batches]):
    inner: MAPO
    reward: nn.Module
    """Scores episodes, [B]."""
    actions: int
    meta_learning_rate: float
    merl_form: Literal["posterior", "original"] = "posterior"

    stored = ("inner", "meta", "log_norms")

    def __post_init__(self) -> None:
        self.optimizer, self.parameters = self.inner.optimizer, [*self.inner.optimizer.parameters.values()]
        self.meta = Optimizer(
            self.reward, self.meta_learning_rate, backend=self.optimizer.backend, max_grad_norm=None
        )
        self.log_norms: list[float] = []
        """The running mean and mean square of the log of the meta-gradient's norm."""

    def update(self, batch: Batches, step: int, rng: torch.Generator) -> Metrics:
        train, dev = batch
        if dev is None or (found := self.inner.candidates(train)) is None:
            return self.inner.update(train, step, rng)
        found = found._replace(preference=self.reward(found.episodes))
        before = [parameter.detach().clone() for parameter in self.parameters]
        metrics = self.inner.ascend(found, partial(self.weigh, train, found), step, rng)

        if self.meta_learning_rate and dev.buffered is not None:
            direction = self._dev_direction(dev.buffered)
            with _at(self.parameters, before):
                logprobs, slopes = self._slopes(found.episodes, direction)
            gain = (self.weigh(train, found, logprobs) * slopes).sum() / found.problems
            (-self.optimizer.learning_rate * gain).backward()
            metrics |= {"meta_grad_norm": self._clip(), "empty_dev_buffers": dev.empty_share}
            self.meta.step(step)
        return observe(self.optimizer.module, train.sampled) | metrics | {"empty_buffers": train.empty_share}

    def weigh(self, batch: Solved, found: Candidates, logprobs: Tensor) -> Tensor:
        if self.merl_form == "posterior":
            return self.inner.weigh(batch, found, logprobs)
        plain = self.inner.weigh(
            batch, found._replace(preference=torch.zeros_like(found.preference)), logprobs
        )
        return plain * found.softmax(found.preference).where(found.buffered, 1)

    def _dev_direction(self, episodes: Episodes) -> list[Tensor]:
        """∇O_dev, scaled as the optimiser scales gradients."""
        logprobs = self.optimizer.module.score(episodes).logprobs.sum(1)
        found, fixed, original = Candidates.of(episodes), logprobs.detach(), self.merl_form == "original"
        weight = mapo(found, fixed) if original else found.softmax(fixed - self._by_chance(episodes))
        objective = (weight * logprobs).sum() / found.problems
        gradient = torch.autograd.grad(objective, self.parameters, materialize_grads=True)
        return [*gradient] if original else [g * s for g, s in zip(gradient, self.scales(), strict=True)]

    def scales(self) -> list[Tensor]:
        """By how much Adam scales each parameter's gradient, relative to the typical one."""
        state = self.optimizer.adam.state
        sizes = [
            state[p]["exp_avg_sq"].sqrt() if p in state else torch.zeros_like(p) for p in self.parameters
        ]
        typical = nn.utils.get_total_norm(sizes).clamp(min=1e-20) / sum(map(torch.numel, sizes)) ** 0.5
        return [1 / (size / typical + _DAMPING) for size in sizes]

    def _by_chance(self, episodes: Episodes) -> Tensor:
        """log u: each episode's log-probability under uniform play."""
        choices = episodes.valid * self.actions if episodes.legal is None else episodes.legal.sum(2)
        return -choices.log().where(episodes.valid, 0).sum(1)

    def _slopes(self, episodes: Episodes, direction: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Each episode's log π, and its derivative along `direction`, by central differences."""
        step = _NUDGE / nn.utils.get_total_norm(direction).clamp(min=1e-20)
        sides = []
        for nudge in (step, -step):
            moved = [p.detach() + nudge * d for p, d in zip(self.parameters, direction, strict=True)]
            with _at(self.parameters, moved):
                sides.append(self.optimizer.scores(episodes).logprobs.sum(1))
        return (sides[0] + sides[1]) / 2, (sides[0] - sides[1]) / (2 * step)

    def _clip(self) -> float:
        """Keep the meta-gradient's log norm within two deviations of its running mean. Return the norm."""
        parameters = [*self.reward.parameters()]
        norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        now = math.log(norm.item() + 1e-12)
        mean, square = self.log_norms = [
            _CLIP_DECAY * old + (1 - _CLIP_DECAY) * new
            for old, new in zip(self.log_norms or (now, now**2), (now, now**2), strict=True)
        ]
        limit = math.exp(mean + 2 * max(square - mean**2, 0) ** 0.5)
        nn.utils.clip_grads_with_norm_(parameters, min(limit, _CLIP_CAP), norm)
        return norm.item()


@contextmanager
def _at(parameters: Sequence[nn.Parameter], values: Sequence[Tensor]) -> Iterator[None]:
    """Give `parameters` these values inside the block."""

    def assign(tensors: Sequence[Tensor]) -> None:
        for parameter, tensor in zip(parameters, tensors, strict=True):
            parameter.detach().copy_(tensor)

    own = [parameter.detach().clone() for parameter in parameters]
    assign(values)
    try:
        yield
    finally:
        assign(own)
