"""Evolution strategies: climb an objective that has no gradient, from its values at points nearby.

The top directions are those of Mania et al. 2018 (arXiv 1803.07055). In the estimators, `offsets`
[K, D] are the perturbations, and `gains` [K] what each was worth: half the gap between an
antithetic pair, or the gap to the unperturbed return.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from playout.algorithms.optimizer import Optimizer
from playout.core.types import Algorithm, Collector, Metrics
from playout.core.vectors import get_vector, set_vector
from playout.errors import InputError
from playout.io.terminal import logger
from playout.parallel.pool import Pool
from playout.parallel.ranks import derive_seed

log = logger(__name__)

Objective = Callable[[Tensor, list[int]], Tensor]
"""From vectors [P, D] and a seed for each, their returns [P], with NaN for an evaluation that failed.

Vectors with the same seed are to meet the same problems.
"""

_FEWEST_SURVIVORS = 0.4
"""With a smaller share of the directions left, the step is skipped."""
_LASSO_STEPS = 500


class Population(NamedTuple):
    """Each direction's step forward, and then their partners: the steps back, or the centre."""

    vectors: Tensor
    """[P, D]"""
    seeds: list[int]
    offsets: Tensor
    """[K, D]"""


@dataclass
class ES(Algorithm[tuple[Population, Tensor]]):
    """Maximises, on the CPU. An update leaves the centre of the search in `module`.

    The trainer validates that before it keeps it, so the policy of a run is never an untried point.
    """

    module: nn.Module
    _: KW_ONLY
    directions: int = 16
    sigma: float = 0.1
    learning_rate: float = 0.05
    differences: Literal["antithetic", "forward"] = "antithetic"
    top_directions: int | None = None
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

    stored = ("module", "adam", "scale", "velocity")

    def __post_init__(self) -> None:
        if not len(start := get_vector(self.module)):
            raise InputError("the policy has no parameter to train")
        self.center = nn.Parameter(start)
        self.scale = start.abs() + 0.01 if self.relative_noise else torch.ones_like(start)
        self.velocity = torch.zeros_like(start)
        vector = nn.ParameterList([self.center])
        self.adam = Optimizer(
            vector, self.learning_rate, decay_over=self.decay_over, max_grad_norm=None, epsilon=1e-7
        )

    def ask(self, seed: int) -> Population:
        center, count = self.center.detach(), self.directions
        noise = torch.randn(count, len(center), generator=torch.Generator().manual_seed(seed), device="cpu")
        offsets = self.sigma * self.scale * noise
        seeds = [derive_seed(seed, "problems", 0 if self.share_seed else k) for k in range(count)]
        if self.differences == "antithetic":
            partners = center - offsets
        else:
            partners = center.expand(1 if self.share_seed else count, -1)
        return Population(torch.cat([center + offsets, partners]), seeds + seeds[: len(partners)], offsets)

    def update(self, batch: tuple[Population, Tensor], step: int, rng: torch.Generator) -> Metrics:
        """A direction is dropped if its own return, or its partner's, is not finite."""
        offsets, returns = batch[0].offsets, batch[1].detach().to("cpu", torch.float64)
        count = len(offsets)
        pairs = torch.stack([returns[:count], returns[count:].expand(count)], 1)
        survived = pairs.isfinite().all(1)
        metrics = {"failed": 1 - survived.double().mean().item()}
        if survived.sum() < _FEWEST_SURVIVORS * count:
            log.warning("%d of %d directions failed, so this step is skipped", (~survived).sum(), count)
            return metrics
        metrics |= {"return": pairs[survived].mean().item(), "best_return": pairs[survived].max().item()}
        metrics |= self._climb(self.estimate(offsets[survived], pairs[survived]), step)
        set_vector(self.module, self.center)
        return metrics

    def estimate(self, offsets: Tensor, pairs: Tensor) -> Tensor:
        """The gradient [D], from each direction's return and its partner's, [K, 2]."""
        antithetic = self.differences == "antithetic"
        if self.shaping != "none":
            pairs = ranked(pairs) if self.shaping == "ranked" else standardized(pairs)
        gains = ((pairs[:, 0] - pairs[:, 1]) / (2 if antithetic else 1)).float()
        if self.top_directions is not None:
            merit = pairs.max(1).values if antithetic else gains
            best = merit.argsort(descending=True, stable=True)[: self.top_directions]
            offsets, gains = offsets[best], gains[best]
        match self.gradient:
            case "monte-carlo":
                return monte_carlo(offsets, gains, self.sigma)
            case "lasso":
                return lasso(offsets, gains, self.penalty)
            case "ridge" | "least-squares":
                return ridge(offsets, gains, self.penalty * (self.gradient == "ridge"))

    def _climb(self, gradient: Tensor, step: int) -> Metrics:
        if self.optimizer == "adam":
            self.center.grad = -gradient
            return self.adam.step(step)
        self.velocity = torch.lerp(gradient, self.velocity, self.momentum)
        self.center.detach().add_(self.adam.rate(step) * self.velocity)
        return {"grad_norm": gradient.norm().item(), "learning_rate": self.adam.rate(step)}


@dataclass
class Perturbations(Collector[tuple[Population, Tensor]]):
    """The points that `strategy` asks about, and their returns."""

    strategy: ES
    objective: Objective
    workers: Pool[Any, Any]

    def collect(self, step: int, rng: torch.Generator) -> tuple[Population, Tensor]:
        population = self.strategy.ask(rng.initial_seed())
        return population, self.objective(population.vectors, population.seeds)

    def close(self) -> None:
        self.workers.close()


def standardized(returns: Tensor) -> Tensor:
    """Less their mean, over their deviation, which counts as at least 1e-5."""
    return (returns - returns.mean()) / returns.std(correction=0).clamp(min=1e-5)


def ranked(returns: Tensor) -> Tensor:
    """Ranks spread over [−½, ½] (Salimans et al. 2017, arXiv 1703.03864). Ties share their mean rank."""
    ordered, values = returns.flatten().sort().values, returns.contiguous()
    rank = (torch.searchsorted(ordered, values) + torch.searchsorted(ordered, values, right=True) - 1) / 2
    return (rank / max(len(ordered) - 1, 1) - 0.5).to(returns.dtype)


def monte_carlo(offsets: Tensor, gains: Tensor, sigma: float) -> Tensor:
    """The mean of gain·offset/σ²: unbiased for the objective smoothed by Gaussian noise of deviation σ."""
    return gains @ offsets / (len(gains) * sigma**2)


def ridge(offsets: Tensor, gains: Tensor, penalty: float) -> Tensor:
    """The g that minimises ‖gains − offsets·g‖² + penalty·‖g‖² (Choromanski et al. 2019, arXiv 1903.02993).

    It is solved in K dimensions, not D. With no penalty it is the shortest least-squares solution.
    """
    offsets = offsets.double()
    gram = offsets @ offsets.T + penalty * torch.eye(len(gains), device=gains.device)
    return (torch.linalg.pinv(gram, hermitian=True) @ gains.double() @ offsets).to(gains.dtype)


def lasso(offsets: Tensor, gains: Tensor, penalty: float) -> Tensor:
    """The g that minimises ‖gains − offsets·g‖²/2K + penalty·‖g‖₁, by FISTA (Beck and Teboulle 2009)."""
    step = 1 / float(torch.linalg.eigvalsh(offsets @ offsets.T)[-1])
    found = ahead = torch.zeros_like(offsets[0])
    for n in range(_LASSO_STEPS):
        moved = ahead + step * (gains - offsets @ ahead) @ offsets
        found, earlier = torch.nn.functional.softshrink(moved, step * len(gains) * penalty), found
        ahead = found + n / (n + 3) * (found - earlier)
    return found
