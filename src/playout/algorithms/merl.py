"""Meta reward learning (Agarwal et al. 2019, arXiv 1902.07198): solutions weighed by a learned reward s.

The reward's parameters φ shape the weights c, and so the policy's step θ′ = θ + α·Σ_a c_a·∇log π(a).
They ascend an objective on dev problems at θ′. With g its gradient there, ∂O_dev/∂c_a is
α·⟨∇log π(a), g⟩: the slope of every log π(a) along one direction. Two passes without gradients
measure that, so any policy will do, and the chain rule goes on from c to φ.

`OriginalMeRL` follows the authors' code. `MeRL`, the `posterior` form, departs from it:

- c is the posterior of a solution within its buffer, ∝ π(a)·e^s(a). The original takes softmax(s)
  over draws from π, so a solution that the policy has stopped drawing is lost whatever it scores.
- O_dev is log Σ_{a∈B} π(a)/u(a), where u is uniform play. The original's, MAPO's own, is raised
  most easily through short solutions, and so teaches φ the very bias that it should remove.
- The step is differentiated as Adam takes it, scaled by its second moments, and not as plain ascent.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from playout.algorithms.mapo import MAPO, Candidates, drawn, heaviest, mapo, mml
from playout.algorithms.optimizer import Optimizer, observe
from playout.core.buffers import BufferedRollouts, Solved
from playout.core.types import Algorithm, Collector, Episodes, Metrics, Scores

_NUDGE = 1e-2
"""How far, in norm, the parameters move each way to measure a slope."""
_DAMPING = 1e-2
"""Keeps a parameter that has hardly had a gradient from making up the whole direction."""
_CLIP_DECAY, _CLIP_CAP, _CLIP_EPSILON = 0.9, 0.5, 1e-8


Batches = tuple[Solved, Solved | None]
"""Of training problems, and of dev problems if the reward is to be updated too."""
Ascent = tuple[Candidates, Callable[[Tensor], Tensor], Metrics]
"""What a step of the policy learned from, c as a function of their log π, and the step's metrics."""


@dataclass
class TrainAndDev(Collector[Batches]):
    train: BufferedRollouts
    dev: BufferedRollouts
    warm_start: int = 0
    every: int = 1
    """After the warm start, one update in so many has dev problems."""

    stored = ("train", "dev")

    def collect(self, step: int, rng: torch.Generator) -> Batches:
        turn, wait = divmod(step - self.warm_start, self.every)
        return self.train.collect(step, rng), None if turn < 0 or wait else self.dev.collect(turn, rng)


@dataclass(kw_only=True)
class MeRL(Algorithm[Batches]):
    inner: MAPO
    reward: nn.Module
    """Scores episodes, [B]."""
    actions: int
    meta_learning_rate: float
    warm_start: int = 0
    """How many updates come first that are `inner`'s alone. Adam starts afresh after them."""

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
        if step == self.warm_start:
            self.optimizer.adam.state.clear()
        if step < self.warm_start or train.buffered is None:
            return self.inner.update(train, step, rng)
        before = [parameter.detach().clone() for parameter in self.parameters]
        found, weigh, metrics = self._ascend(train, step, rng)

        if self.meta_learning_rate and dev is not None and dev.buffered is not None:
            direction = self._dev_direction(dev.buffered, rng)
            with _at(self.parameters, before):
                logprobs, slopes = self._slopes(found.episodes, direction)
            gain = (weigh(logprobs) * slopes).sum() / found.problems
            (-self.optimizer.learning_rate * gain).backward()
            metrics |= {"meta_grad_norm": self._clip(), "empty_dev_buffers": dev.empty_share}
            self.meta.step(step)
        return observe(self.optimizer.module, train.sampled) | metrics | {"empty_buffers": train.empty_share}

    def _ascend(self, train: Solved, step: int, rng: torch.Generator) -> Ascent:
        found = self.inner.candidates(train)
        assert found is not None
        found = found._replace(preference=self.reward(found.episodes))
        weigh = partial(self.inner.weigh, train, found)
        return found, weigh, self.inner.ascend(found, weigh, step, rng)

    def _dev_direction(self, episodes: Episodes, rng: torch.Generator) -> list[Tensor]:
        """∇O_dev, scaled as the optimiser scales gradients."""
        chance = self._by_chance(episodes)
        gradient = self._gradient(episodes, lambda found, logprobs: mml(found, logprobs - chance))
        return [g * s for g, s in zip(gradient, self.scales(), strict=True)]

    def _gradient(self, episodes: Episodes, weigh: Callable[[Candidates, Tensor], Tensor]) -> list[Tensor]:
        found, logprobs = Candidates.of(episodes), self.optimizer.module.score(episodes).logprobs.sum(1)
        objective = (weigh(found, logprobs.detach()) * logprobs).sum() / found.problems
        return [*torch.autograd.grad(objective, self.parameters, materialize_grads=True)]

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
        """Clip as the authors do, by TensorFlow's adaptive rule, and return the meta-gradient's norm.

        A log norm more than two deviations above its running mean is brought down to that mean.
        """
        parameters = [*self.reward.parameters()]
        norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        now, steps = math.log(norm.item() + _CLIP_EPSILON), self.meta.steps
        decay = min(_CLIP_DECAY, steps / (steps + 1))
        mean, square = self.log_norms = [
            decay * old + (1 - decay) * new
            for old, new in zip(self.log_norms or (0, 0), (now, now**2), strict=True)
        ]
        outlier = now > mean + 2 * max(square - mean**2, _CLIP_EPSILON) ** 0.5
        limit = min(math.exp(mean), _CLIP_CAP) if outlier else _CLIP_CAP
        for parameter in parameters:
            if parameter.grad is not None and norm > limit:
                parameter.grad *= limit / norm
        return norm.item()


@dataclass(kw_only=True)
class OriginalMeRL(MeRL):
    """Each of K draws from a buffer weighs max(π_B, 0.1)/K, times the softmax of s over those draws.

    The loss is the mean over all draws, and a draw's entropy has neither weight. That makes the policy's
    term 1/K² of MAPO's, so `inner.entropy` is divided by K² to mean the same during the warm start and
    after it. The meta-gradient ignores the clipping of the policy's gradient, which so small a loss escapes.
    """

    buffer_draws: int = 10
    """K, unless `inner.buffer_top` asks for the likeliest solutions in place of draws."""

    def _ascend(self, train: Solved, step: int, rng: torch.Generator) -> Ascent:
        assert train.buffered is not None
        found, logprobs = Candidates.of(train.buffered), self.optimizer.scores(train.buffered).logprobs.sum(1)
        plain, top = mapo(found, logprobs), self.inner.buffer_top
        if top:
            plain = heaviest(found, plain, top)
            times = (plain > 0).to(plain)
        else:
            plain = drawn(found, plain, self.buffer_draws, rng)
            times = (self.buffer_draws * plain / found.buffer_sum(plain)).round()
        metrics = {"buffer_probability": logprobs.exp().sum().item() / found.problems}

        kept = times.nonzero()[:, 0]
        found, plain, times = Candidates.of(found.episodes.select(kept)), plain[kept], times[kept]
        share = times / found.buffer_sum(times)
        softmax = found.softmax(self.reward(found.episodes) + times.log()) / times
        weight = plain * softmax / found.buffer_sum(times)
        bonus = self.inner.entropy * share / (top or self.buffer_draws) ** 2

        def terms(scores: Scores, rows: Tensor) -> dict[str, Tensor]:
            return {
                "loss/policy": -weight.detach()[rows, None] * scores.logprobs,
                "loss/entropy": -bonus[rows, None] * scores.entropy,
                "entropy": scores.entropy.detach(),
            }

        metrics |= self.optimizer.descend(found.episodes, terms, step, found.problems)
        return found, lambda logprobs: weight, metrics

    def _dev_direction(self, episodes: Episodes, rng: torch.Generator) -> list[Tensor]:
        """MAPO's gradient, from one draw for each dev problem."""
        return self._gradient(episodes, lambda found, logprobs: drawn(found, mapo(found, logprobs), 1, rng))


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
