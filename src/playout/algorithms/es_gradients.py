"""Estimates of a gradient from the returns of K perturbations, as pure functions.

`offsets` [K, D] are the perturbations, and `gains` [K] what each was worth: half the gap between
an antithetic pair, or the gap to the unperturbed return.
"""

import torch
from torch import Tensor

_LASSO_STEPS = 500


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
