"""Estimators of returns, advantages and moments. Steps are [B, T], and results are zero where not `valid`."""

import torch
from torch import Tensor, nn


def masked_mean(x: Tensor, valid: Tensor) -> Tensor:
    return x.where(valid, 0).sum() / valid.sum()


def whiten(x: Tensor, valid: Tensor, *, keep_mean: bool = False) -> Tensor:
    """(x − μ) / √(σ² + 1e-8), by the mean and population variance of the valid steps; plus μ if asked."""
    mean = masked_mean(x, valid)
    white = (x - mean) * torch.rsqrt(masked_mean((x - mean).square(), valid) + 1e-8)
    return (white + mean if keep_mean else white).where(valid, 0)


def discounted_returns(
    rewards: Tensor, valid: Tensor, *, gamma: float = 1.0, bootstrap: Tensor | None = None
) -> Tensor:
    """G_t = r_t + γ·G_{t+1}, where G after an episode's last step is `bootstrap` [B], or zero."""
    sums = rewards.where(valid, 0)
    if bootstrap is not None:
        sums = sums + gamma * _at_last_step(bootstrap, valid)
    # Each pass doubles the number of steps that a sum covers, so log₂ T passes do for T.
    span = 1
    while span < sums.shape[1]:
        sums = sums + gamma**span * _ahead(sums, span)
        span *= 2
    return sums


def gae(
    rewards: Tensor,
    values: Tensor,
    valid: Tensor,
    *,
    gamma: float,
    lam: float,
    bootstrap: Tensor | None = None,
) -> Tensor:
    """Generalised advantage estimates (Schulman et al. 2016, arXiv 1506.02438).

    δ_t = r_t + γ·V_{t+1} − V_t and A_t = δ_t + γλ·A_{t+1}, where V after an episode's last
    step is `bootstrap` [B], or zero.
    """
    following = _ahead(values.where(valid, 0), 1)
    if bootstrap is not None:
        following = following + _at_last_step(bootstrap, valid)
    return discounted_returns(rewards + gamma * following - values, valid, gamma=gamma * lam)


def leave_one_out(scores: Tensor) -> Tensor:
    """Each of `scores` [P, K] less the mean of the other K − 1 in its group."""
    k = scores.shape[1]
    return (scores - scores.mean(1, keepdim=True)) * (k / (k - 1))


def standardize_groups(scores: Tensor) -> Tensor:
    """Each of `scores` [P, K] less its group's mean, over the group's sample deviation plus 1e-4."""
    return (scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-4)


def _ahead(x: Tensor, steps: int) -> Tensor:
    return torch.nn.functional.pad(x[:, steps:], (0, steps))


def _at_last_step(x: Tensor, valid: Tensor) -> Tensor:
    return x[:, None].where(valid & ~_ahead(valid, 1), 0)


class RunningMoments(nn.Module):
    """The mean and variance of every row seen so far. Until one is seen they are 0 and 1."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))

    def update(self, rows: Tensor) -> None:
        self.count += len(rows)
        share = len(rows) / self.count
        variance, mean = torch.var_mean(rows, 0, correction=0)
        shift = mean - self.mean
        self.variance = (1 - share) * self.variance + share * variance + share * (1 - share) * shift.square()
        self.mean = self.mean + share * shift
