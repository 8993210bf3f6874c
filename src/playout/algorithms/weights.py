"""The objectives over success buffers. Each has a gradient Σ_a c_a·∇log π(a), so each is its weights c.

B is a problem's buffer, π_B the policy's total probability of it, and R an episode's return.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from playout.core.choose import draw

_NEVER = -1e30
"""A logit whose weight is zero. Minus infinity would make NaN where a problem has nothing else."""


class Candidates(NamedTuple):
    """The episodes that an update may learn from: buffered ones, and samples from outside the buffers."""

    problem: Tensor
    """[B], ascending."""
    logprobs: Tensor
    """[B], log π of the whole episode."""
    returns: Tensor
    """[B]"""
    buffered: Tensor
    """Bool [B]"""
    preference: Tensor
    """[B], s: an auxiliary reward, by which a solution counts e^s times."""

    def softmax(self, logits: Tensor) -> Tensor:
        """Within each buffer, and zero outside it."""
        return self.buffered * self.spread(self.table(logits.where(self.buffered, _NEVER)).softmax(1))

    def buffer_probability(self) -> Tensor:
        """π_B of each episode's problem."""
        return self.table(self.logprobs.exp() * self.buffered, fill=0).sum(1)[self.problem]

    def solved(self) -> Tensor:
        """Whether each episode's problem has anything in its buffer."""
        return self.table(self.buffered, fill=False).any(1)[self.problem]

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
        first = torch.searchsorted(self.problem, self.problem)
        return self.problem, torch.arange(len(first), device=first.device) - first


def iml(found: Candidates) -> Tensor:
    """Iterative maximum likelihood (Liang et al. 2017, arXiv 1611.00020): 1/|B|. It covers every solution."""
    return found.softmax(torch.zeros_like(found.logprobs))


def raml(found: Candidates, temperature: float) -> Tensor:
    """Reward-augmented maximum likelihood (Norouzi et al. 2016, arXiv 1609.00150): ∝ exp(R/τ).

    Failures count too, for a problem that has a solution. As τ falls to 0 it becomes IML.
    """
    return found._replace(buffered=found.solved()).softmax(found.returns / temperature)


def mml(found: Candidates) -> Tensor:
    """Maximum marginal likelihood (Guu et al. 2017, arXiv 1704.07926): π(a)/π_B, which ascends log π_B.

    The policy is free to settle on whichever solutions it can explain most easily.
    """
    return found.softmax(found.logprobs + found.preference)


def mapo(found: Candidates, samples: int = 0, floor: float = 0.1) -> Tensor:
    """Memory-augmented policy optimisation (Liang et al. 2018, arXiv 1807.02322), with w = max(π_B, `floor`).

    The buffer gets w·R·π(a)/π_B. The rest of the distribution gets 1 − w, estimated from those of
    `samples` episodes that fell outside the buffer. With no floor this is the gradient of E[R].
    """
    inside = found.buffer_probability()
    short = found.solved() & (inside < floor)
    outside = torch.where(short, (1 - floor) / (1 - inside), 1) / max(samples, 1)
    return found.returns * torch.where(found.buffered, inside.clamp(min=floor) * mml(found), outside)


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
