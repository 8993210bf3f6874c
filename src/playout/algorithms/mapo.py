"""Learning from buffers of successes: MAPO, and its relatives IML, RAML and MML.

Each has a gradient Σ_a c_a·∇log π(a), so each is its weights c. B is a problem's buffer, π_B the
policy's total probability of it, and R an episode's return. The sum over a buffer is exact
unless the settings ask for fewer terms.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

from playout.algorithms.optimizer import Optimizer, observe
from playout.algorithms.ppo import entropy_bonus
from playout.core.buffers import Solved
from playout.core.choose import draw
from playout.core.episodes import join, sequences
from playout.core.types import Algorithm, Episodes, Metrics, Scores

_NEVER = -1e30
"""A logit whose weight is zero. Minus infinity would make NaN where a problem has nothing else."""


class Candidates(NamedTuple):
    """The episodes that an update may learn from: buffered ones, and samples from outside the buffers."""

    episodes: Episodes
    """In ascending order of their problems."""
    buffered: Tensor
    """Bool [B]"""
    preference: Tensor
    """[B], s: an auxiliary reward, by which a solution counts e^s times."""

    @classmethod
    def of(cls, episodes: Episodes) -> Self:
        """With every episode buffered, and none preferred."""
        return cls(episodes, torch.ones_like(episodes.truncated), torch.zeros_like(episodes.bootstrap))

    @property
    def problems(self) -> int:
        """How many have an episode here."""
        return len(self.episodes.problem.unique())

    def softmax(self, logits: Tensor) -> Tensor:
        """Within each buffer, and zero outside it."""
        return self.buffered * self.spread(self.table(logits.where(self.buffered, _NEVER)).softmax(1))

    def buffer_sum(self, values: Tensor) -> Tensor:
        """For each episode, the sum of `values` over its problem's buffer."""
        return self.table(values * self.buffered, fill=0).sum(1)[self.episodes.problem]

    def solved(self) -> Tensor:
        """Whether each episode's problem has anything in its buffer."""
        return self.buffer_sum(self.buffered) > 0

    def table(self, values: Tensor, fill: float = _NEVER) -> Tensor:
        """[B] to [P, N], a row for each problem."""
        rows, places = self._cells()
        return values.new_full((int(rows[-1]) + 1, int(places.max()) + 1), fill).index_put(
            (rows, places), values
        )

    def spread(self, table: Tensor) -> Tensor:
        """The inverse of `table`."""
        return table[self._cells()]

    def _cells(self) -> tuple[Tensor, Tensor]:
        problem = self.episodes.problem
        return problem, torch.arange(len(problem), device=problem.device) - torch.searchsorted(
            problem, problem
        )


def iml(found: Candidates) -> Tensor:
    """Iterative maximum likelihood (Liang et al. 2017, arXiv 1611.00020): 1/|B|. It covers every solution."""
    return found.softmax(torch.zeros_like(found.preference))


def raml(found: Candidates, temperature: float) -> Tensor:
    """Reward-augmented maximum likelihood (Norouzi et al. 2016, arXiv 1609.00150): ∝ exp(R/τ).

    Failures count too, for a problem that has a solution. As τ falls to 0 it becomes IML.
    """
    return found._replace(buffered=found.solved()).softmax(found.episodes.returns / temperature)


def mml(found: Candidates, logprobs: Tensor) -> Tensor:
    """Maximum marginal likelihood (Guu et al. 2017, arXiv 1704.07926): π(a)/π_B, which ascends log π_B.

    The policy is free to settle on whichever solutions it can explain most easily.
    """
    return found.softmax(logprobs + found.preference)


def mapo(found: Candidates, logprobs: Tensor, samples: int = 0, floor: float = 0.1) -> Tensor:
    """Memory-augmented policy optimisation (Liang et al. 2018, arXiv 1807.02322), with w = max(π_B, `floor`).

    The buffer gets w·R·π(a)/π_B. The rest of the distribution gets 1 − w, estimated from those of
    `samples` episodes that fell outside the buffer. With no floor this is the gradient of E[R].
    """
    inside = found.buffer_sum(logprobs.exp())
    short = found.solved() & (inside < floor)
    outside = torch.where(short, (1 - floor) / (1 - inside), 1) / max(samples, 1)
    return found.episodes.returns * torch.where(
        found.buffered, inside.clamp(min=floor) * mml(found, logprobs), outside
    )


def drawn(found: Candidates, weights: Tensor, count: int, rng: torch.Generator) -> Tensor:
    """An unbiased estimate of `weights` that rests on `count` draws from each buffer."""
    table = found.table(weights * found.buffered, fill=0)
    picks = draw(table.repeat_interleave(count, 0), rng).view(-1, count)
    shares = (table.sum(1, keepdim=True) / count).expand_as(picks)
    return found.spread(torch.zeros_like(table).scatter_add(1, picks, shares)).where(found.buffered, weights)


def heaviest(found: Candidates, weights: Tensor, count: int) -> Tensor:
    """`weights`, with each buffer's total shared among its `count` heaviest solutions."""
    table = found.table(weights * found.buffered, fill=0)
    kept = table.scatter(1, table.argsort(dim=1, descending=True, stable=True)[:, count:], 0)
    scale = (table.sum(1, keepdim=True) / kept.sum(1, keepdim=True)).nan_to_num()
    return found.spread(kept * scale).where(found.buffered, weights)


@dataclass(kw_only=True)
class MAPO(Algorithm[Solved]):
    optimizer: Optimizer
    objective: Literal["iml", "raml", "mml", "mapo"] = "mapo"
    entropy: float = 0.0
    raml_temperature: float = 0.2
    buffer_draws: int | None = None
    """Learn from this many draws from each buffer, in place of all of it."""
    buffer_top: int | None = None
    """Learn from only this many of each buffer's heaviest solutions."""
    prefer: Callable[[Tensor, Episodes], Tensor] | None = None
    """An auxiliary reward, [B], from the rows of an update's problems and its episodes."""

    stored = ("optimizer",)

    def update(self, batch: Solved, step: int, rng: torch.Generator) -> Metrics:
        metrics = {}
        if (found := self.candidates(batch)) is not None:
            metrics = self.ascend(found, partial(self.weigh, batch, found), step, rng)
        return observe(self.optimizer.module, batch.sampled) | metrics | {"empty_buffers": batch.empty_share}

    def weigh(self, batch: Solved, found: Candidates, logprobs: Tensor) -> Tensor:
        """c, from log π of each whole episode."""
        match self.objective:
            case "iml":
                return iml(found)
            case "raml":
                return raml(found, self.raml_temperature)
            case "mml":
                return mml(found, logprobs)
            case "mapo":
                return mapo(found, logprobs, len(batch.sampled or ()) // len(batch.rows))

    def candidates(self, batch: Solved) -> Candidates | None:
        if (episodes := batch.buffered) is None:
            return None
        found = Candidates.of(episodes)
        if batch.sampled is not None and len(outside := self._outside(batch, batch.sampled)):
            problem, order = torch.cat([episodes.problem, outside.problem]).sort(stable=True)
            both = replace(join([episodes, outside], episodes.problems).select(order), problem=problem)
            found = Candidates.of(both)._replace(buffered=order < len(episodes))
        return found._replace(preference=self.prefer(batch.rows, found.episodes)) if self.prefer else found

    def _outside(self, batch: Solved, sampled: Episodes) -> Episodes:
        """The samples outside the buffers that the objective gives weight: for RAML, each distinct one."""
        paid = (sampled.returns != 0) & (self.objective == "mapo")
        sampled = sampled.select((paid | (self.objective == "raml")).nonzero()[:, 0])
        samples = enumerate(zip(sampled.problem.tolist(), sequences(sampled), strict=True))
        kept = {
            (problem, actions) if self.objective == "raml" else index: index
            for index, (problem, actions) in samples
            if actions not in batch.solutions[problem]
        }
        return sampled.select(sampled.problem.new_tensor([*kept.values()]))

    def ascend(
        self, found: Candidates, weigh: Callable[[Tensor], Tensor], step: int, rng: torch.Generator
    ) -> Metrics:
        """The pass that learns also gives the weights, unless it is to see only a part of the episodes."""
        optimizer, episodes, logprobs, weight = self.optimizer, found.episodes, None, None
        top, draws = self.buffer_top, self.buffer_draws
        if top or draws or optimizer.micro_batch or optimizer.backend.ranks.count > 1:
            weight = weigh(logprobs := optimizer.scores(episodes).logprobs.sum(1)).detach()
            weight = heaviest(found, weight, top) if top else weight
            weight = drawn(found, weight, draws, rng) if draws else weight
            if top or draws:
                episodes, weight = episodes.select(weight.nonzero()[:, 0]), weight[weight != 0]

        def terms(scores: Scores, rows: Tensor) -> dict[str, Tensor]:
            nonlocal logprobs, weight
            if weight is None:
                weight = weigh(logprobs := scores.logprobs.detach().sum(1)).detach()
            bonus = entropy_bonus(scores, self.entropy, step)
            return {"loss/policy": -weight[rows, None] * scores.logprobs} | bonus

        metrics = optimizer.descend(episodes, terms, step, found.problems)
        assert logprobs is not None
        return {"buffer_probability": logprobs[found.buffered].exp().sum().item() / found.problems} | metrics
