"""What a policy would have earned, from lists that another policy showed with known propensities.

With μ_j the logged chance of the j-th pick, w_k = Π_{j≤k} π_j / μ_j. Here π is one list for each
request, so w_k is 0 unless its first k picks are the logged ones. The cascade estimators
(McInerney et al. 2020, arXiv 2007.12986; Kiyohara et al. 2022, arXiv 2202.01562) assume that
a response does not depend on later items. The whole-list ones assume nothing.
"""

import numpy as np
import torch
from torch import Tensor

from playout.domains.slate.metrics import Floats


def importance_weights(actions: Tensor, logged: Tensor, propensities: Tensor, valid: Tensor) -> Tensor:
    """w, [B, T]. Past the end of a list it stays as it was."""
    return torch.where(valid, (actions == logged) / propensities.double(), 1).cumprod(1)


def doubly_robust(weights: Floats, clicks: Floats, model: Floats) -> Floats:
    """Σ_k p̂_k + w_k·(r_k − p̂_k) for each list, where `model` p̂ is for π's list and has not seen `clicks`."""
    return (model + weights * (clicks - model)).sum(1)


def estimates(weights: Floats, clicks: Floats, model: Floats) -> dict[str, float]:
    """Clicks a list by each estimator. A self-normalised one is NaN unless some list matches in full."""
    whole, total = weights[:, -1], clicks.sum(1)
    with np.errstate(invalid="ignore"):
        return {
            "ips": float(np.mean(whole * total)),
            "snips": float(whole @ total / whole.sum()),
            "cascade_ips": float((weights * clicks).sum(1).mean()),
            "cascade_snips": float(((weights * clicks).sum(0) / weights.sum(0)).sum()),
            "doubly_robust": float(doubly_robust(weights, clicks, model).mean()),
            "effective_sample_size": float(np.nan_to_num(whole.sum() ** 2 / (whole @ whole))),
            "mean_weight": float(whole.mean()),
        }
