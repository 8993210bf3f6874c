"""Evolution strategies: climb an objective that has no gradient, from its values at points nearby.

`Strategy` asks and is told, and knows nothing of how a return is earned. `Evolution` makes a
learner of it. The top directions are those of Mania et al. 2018 (arXiv 1803.07055).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from playout.algorithms import es_gradients
from playout.algorithms.adam import Adam, AdamSettings
from playout.algorithms.base import Metrics, State
from playout.core.vectors import get_vector, set_vector
from playout.errors import InputError
from playout.io.terminal import logger
from playout.seeds import derive_seed

log = logger(__name__)

Objective = Callable[[Tensor, list[int]], Tensor]
"""From vectors [P, D] and a seed for each, their returns [P], with NaN for an evaluation that failed.

Vectors with the same seed are to meet the same problems.
"""

_FEWEST_SURVIVORS = 0.4
"""With a smaller share of the directions left, the step is skipped."""


@dataclass(frozen=True, kw_only=True)
class ESSettings:
    directions: int = 16
    sigma: float = 0.1
    learning_rate: float = 0.05
    differences: Literal["antithetic", "forward"] = "antithetic"
    top: int | None = None
    """Use only this many directions: those with the highest return, on their better side if they have two."""
    shaping: Literal["standardized", "ranked", "none"] = "standardized"
    gradient: Literal["monte-carlo", "ridge", "lasso", "least-squares"] = "monte-carlo"
    penalty: float = 0.01
    """Of ridge and lasso."""
    optimizer: Literal["adam", "momentum"] = "adam"
    momentum: float = 0.0
    relative_noise: bool = False
    """Scale each coordinate's noise by |its first value| + 0.01, which suits a warm start."""
    share_seed: bool = True
    """All directions get one seed. If not, each has its own, which it shares only with its partner."""
    decay_over: int | None = None
    """The number of steps over which the rate falls linearly to zero."""


class Population(NamedTuple):
    """Each direction's step forward, and then their partners: the steps back, or the centre."""

    vectors: Tensor
    """[P, D]"""
    seeds: list[int]
    offsets: Tensor
    """[K, D]"""


class Strategy:
    """Maximises. It works on the CPU, wherever the objective is computed."""

    def __init__(self, start: Tensor, settings: ESSettings) -> None:
        if not len(start):
            raise InputError("the policy has no parameter to train")
        if settings.top is not None and settings.top > settings.directions:
            raise InputError(
                f"top should be at most the {settings.directions} directions, found {settings.top}"
            )
        self.settings, self.steps = settings, 0
        self._center = nn.Parameter(start.detach().to("cpu", torch.float32, copy=True))
        self.scale = self.center.abs() + 0.01 if settings.relative_noise else torch.ones_like(self.center)
        self.velocity = torch.zeros_like(self.center)
        rate = AdamSettings(
            learning_rate=settings.learning_rate,
            decay_over=settings.decay_over,
            max_grad_norm=None,
            epsilon=1e-7,
        )
        self.adam = Adam(nn.ParameterList([self._center]), rate)

    @property
    def center(self) -> Tensor:
        """Where the search stands. It has not been evaluated."""
        return self._center.detach()

    def ask(self, seed: int) -> Population:
        settings, count = self.settings, self.settings.directions
        noise = torch.randn(
            count, len(self.center), generator=torch.Generator().manual_seed(seed), device="cpu"
        )
        offsets = settings.sigma * self.scale * noise
        seeds = [derive_seed(seed, "problems", 0 if settings.share_seed else k) for k in range(count)]
        if settings.differences == "antithetic":
            partners = self.center - offsets
        else:
            partners = self.center.expand(1 if settings.share_seed else count, -1)
        return Population(
            torch.cat([self.center + offsets, partners]), seeds + seeds[: len(partners)], offsets
        )

    def tell(self, population: Population, returns: Tensor) -> Metrics:
        """Take one step. A direction is dropped if its own return, or its partner's, is not finite."""
        if returns.shape != (len(population.vectors),):
            raise InputError(
                f"expected {len(population.vectors)} returns, found the shape {list(returns.shape)}"
            )
        count, returns = len(population.offsets), returns.detach().to("cpu", torch.float64)
        pairs = torch.stack([returns[:count], returns[count:].expand(count)], 1)
        survived = pairs.isfinite().all(1)
        metrics = {"failed": 1 - survived.double().mean().item()}
        if survived.sum() >= _FEWEST_SURVIVORS * count:
            metrics |= {"return": pairs[survived].mean().item(), "best_return": pairs[survived].max().item()}
            metrics |= self._climb(self.estimate(population.offsets[survived], pairs[survived]))
        else:
            log.warning("%d of %d directions failed, so this step is skipped", (~survived).sum(), count)
        self.steps += 1
        return metrics

    def estimate(self, offsets: Tensor, pairs: Tensor) -> Tensor:
        """The gradient [D], from each direction's return and its partner's, [K, 2]."""
        settings, antithetic = self.settings, self.settings.differences == "antithetic"
        if settings.shaping != "none":
            pairs = (
                es_gradients.ranked(pairs)
                if settings.shaping == "ranked"
                else es_gradients.standardized(pairs)
            )
        gains = ((pairs[:, 0] - pairs[:, 1]) / (2 if antithetic else 1)).float()
        if settings.top is not None:
            merit = pairs.max(1).values if antithetic else gains
            best = merit.argsort(descending=True, stable=True)[: settings.top]
            offsets, gains = offsets[best], gains[best]
        match settings.gradient:
            case "monte-carlo":
                return es_gradients.monte_carlo(offsets, gains, settings.sigma)
            case "lasso":
                return es_gradients.lasso(offsets, gains, settings.penalty)
            case "ridge" | "least-squares":
                return es_gradients.ridge(offsets, gains, settings.penalty * (settings.gradient == "ridge"))

    def _climb(self, gradient: Tensor) -> Metrics:
        if self.settings.optimizer == "adam":
            self._center.grad = -gradient
            return self.adam.step(self.steps)
        rate = self.adam.settings.rate(self.steps)
        self.velocity = torch.lerp(gradient, self.velocity, self.settings.momentum)
        self.center.add_(rate * self.velocity)
        return {"grad_norm": gradient.norm().item(), "learning_rate": rate}

    def state_dict(self) -> State:
        vectors = {"center": self.center, "scale": self.scale, "velocity": self.velocity}
        return {**vectors, "adam": self.adam.state_dict(), "steps": self.steps}

    def load_state_dict(self, state: State) -> None:
        for name in ("center", "scale", "velocity"):
            getattr(self, name).copy_(state[name])
        self.adam.load_state_dict(state["adam"])
        self.steps = state["steps"]


class Evolution:
    """Each update is one step of the strategy, and leaves its centre in `module`.

    The training loop evaluates that before it keeps it, so the policy of a run is never an untried point.
    """

    def __init__(self, module: nn.Module, objective: Objective, settings: ESSettings) -> None:
        self.module, self.objective = module, objective
        self.strategy = Strategy(get_vector(module), settings)

    def update(self, rng: torch.Generator) -> Metrics:
        population = self.strategy.ask(rng.initial_seed())
        metrics = self.strategy.tell(population, self.objective(population.vectors, population.seeds))
        set_vector(self.module, self.strategy.center)
        return metrics

    def state_dict(self) -> State:
        return {"policy": self.module.state_dict(), "strategy": self.strategy.state_dict()}

    def load_state_dict(self, state: State) -> None:
        self.module.load_state_dict(state["policy"])
        self.strategy.load_state_dict(state["strategy"])
