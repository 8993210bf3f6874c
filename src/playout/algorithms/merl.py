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
from typing import Literal

import torch
from torch import Tensor, nn

from playout.algorithms.adam import Adam, AdamSettings
from playout.algorithms.base import Metrics, Practice, State
from playout.algorithms.buffered import BufferLearner, BufferSettings, Lesson, collect
from playout.algorithms.buffers import Replays, SuccessBuffers
from playout.algorithms.weights import Candidates, mapo
from playout.core.types import Episodes

_NUDGE = 1e-2
"""How far, in norm, the parameters move each way to measure a slope."""
_DAMPING = 1e-2
"""Keeps a parameter that has hardly had a gradient from making up the whole direction."""
_CLIP_DECAY, _CLIP_CAP = 0.9, 0.5


@dataclass(frozen=True, kw_only=True)
class MetaSettings:
    meta_learning_rate: float
    merl_form: Literal["posterior", "original"] = "posterior"
    warm_start: int = 0
    """How many updates of plain MAPO come first."""


class MeRL(BufferLearner):
    """`reward` scores episodes. `dev` buffers that start empty gather the policy's greedy successes."""

    def __init__(
        self,
        practice: Practice,
        adam: AdamSettings,
        settings: BufferSettings,
        buffers: SuccessBuffers,
        *,
        meta: MetaSettings,
        reward: nn.Module,
        dev: Replays,
        actions: int,
    ) -> None:
        super().__init__(practice, adam, settings, buffers)
        self.meta, self.reward, self.dev, self.actions = meta, reward, dev, actions
        self.meta_adam = Adam(reward, AdamSettings(learning_rate=meta.meta_learning_rate, max_grad_norm=None))
        self.dev_greedy = settings.add_greedy or dev.buffers.empty_share == 1
        self.log_norms: list[float] = []
        """The running mean and mean square of the log of the meta-gradient's norm."""

    @property
    def warm(self) -> bool:
        return self.updates >= self.meta.warm_start

    def weigh(self, found: Candidates) -> Tensor:
        if self.meta.merl_form == "posterior" or not self.warm:
            return super().weigh(found)
        plain = super().weigh(found._replace(preference=torch.zeros_like(found.preference)))
        return plain * found.softmax(found.preference).where(found.buffered, 1)

    def _learn(self, lesson: Lesson, rng: torch.Generator) -> Metrics:
        if not self.warm:
            return super()._learn(lesson, rng)
        parameters = [*self.adam.parameters.values()]
        before = [parameter.detach().clone() for parameter in parameters]
        lesson = lesson._replace(preference=self.reward(lesson.episodes))
        metrics = super()._learn(lesson, rng)
        if not self.meta.meta_learning_rate or (direction := self._dev_direction(rng)) is None:
            return metrics
        with _at(parameters, before):
            logprobs, slopes = self._slopes(lesson.episodes, direction)
        gain = (self.weigh(lesson.candidates(logprobs)) * slopes).sum() / lesson.problems
        (-self.adam.settings.learning_rate * gain).backward()
        norm = self._clip()
        self.meta_adam.step(self.updates)
        return metrics | {"meta_grad_norm": norm, "empty_dev_buffers": self.dev.buffers.empty_share}

    def _dev_direction(self, rng: torch.Generator) -> list[Tensor] | None:
        """∇O_dev, scaled as the optimiser scales gradients. None if no dev solution is at hand."""
        rows = self.dev.practice.rows(self.updates)
        collect(self.dev, rows, self.settings.samples, self.dev_greedy, rng)
        if (episodes := self.dev(rows, rng)) is None:
            return None
        logprobs = self.practice.policy.score(episodes).logprobs.sum(1)
        lesson = Lesson.of(episodes)
        found, original = lesson.candidates(logprobs.detach()), self.meta.merl_form == "original"
        weight = mapo(found) if original else found.softmax(found.logprobs - self._by_chance(episodes))
        objective = (weight * logprobs).sum() / lesson.problems
        gradient = torch.autograd.grad(objective, [*self.adam.parameters.values()], materialize_grads=True)
        return [*gradient] if original else [g * s for g, s in zip(gradient, self.scales(), strict=True)]

    def scales(self) -> list[Tensor]:
        """By how much Adam scales each parameter's gradient, relative to the typical one."""
        sizes = [second.sqrt() for _, second, _ in self.adam.moments.values()]
        typical = nn.utils.get_total_norm(sizes).clamp(min=1e-20) / sum(map(torch.numel, sizes)) ** 0.5
        return [1 / (size / typical + _DAMPING) for size in sizes]

    def _by_chance(self, episodes: Episodes) -> Tensor:
        """log u: each episode's log-probability under uniform play."""
        choices = episodes.valid * self.actions if episodes.legal is None else episodes.legal.sum(2)
        return -choices.log().where(episodes.valid, 0).sum(1)

    def _slopes(self, episodes: Episodes, direction: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Each episode's log π, and its derivative along `direction`, by central differences."""
        parameters = [*self.adam.parameters.values()]
        step = _NUDGE / nn.utils.get_total_norm(direction).clamp(min=1e-20)
        sides = []
        for nudge in (step, -step):
            moved = [p.detach() + nudge * d for p, d in zip(parameters, direction, strict=True)]
            with _at(parameters, moved):
                sides.append(self.likelihoods(episodes))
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

    def state_dict(self) -> State:
        meta: State = {"reward": self.reward.state_dict(), "adam": self.meta_adam.state_dict()}
        meta |= {"log_norms": self.log_norms, "dev_buffers": self.dev.buffers.state_dict()}
        return {**super().state_dict(), "meta": meta}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        meta = state["meta"]
        self.reward.load_state_dict(meta["reward"])
        self.meta_adam.load_state_dict(meta["adam"])
        self.log_norms = meta["log_norms"]
        self.dev.buffers.load_state_dict(meta["dev_buffers"])
        self.dev.forget()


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
