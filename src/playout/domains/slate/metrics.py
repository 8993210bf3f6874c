"""How well clicks are predicted, how well a list is ordered, and what a policy would have earned.

There are B lists, padded to T. Off policy, another policy has shown them with known propensities.
With μ_j the logged chance of the j-th pick, w_k = Π_{j≤k} π_j / μ_j. Here π is one list for each
request, so w_k is 0 unless its first k picks are the logged ones. The cascade estimators
(McInerney et al. 2020, arXiv 2007.12986; Kiyohara et al. 2022, arXiv 2202.01562) assume that
a response does not depend on later items. The whole-list ones assume nothing.

If μ_k is by item and position, whatever is above, then w_k = π_k / μ_k (Li et al. 2018, arXiv 1804.10488).
That assumes that a response depends on no other item, beyond what the doubly robust form's model knows.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.float64]

ENOUGH = 200  # the effective sample size that an estimate may rest on
MEAN_WEIGHT = (0.8, 1.25)  # it is 1 if the logging policy could have shown every new list


def auc(scores: Floats, clicked: NDArray[np.bool_]) -> float:
    """The chance that a click outscores a row with none, a tie counting half. NaN without both."""
    _, level = np.unique(scores, return_inverse=True)
    hits, misses = np.bincount(level, clicked), np.bincount(level, ~clicked)
    pairs = hits.sum() * misses.sum()
    return float(hits @ (misses.cumsum() - misses / 2) / pairs) if pairs else np.nan


def click_metrics(expected: Floats, clicks: Floats, owner: NDArray[np.int64], top: float) -> dict[str, float]:
    """Pooled over rows, each of which belongs to the list `owner`. Responses run from 0 to `top`."""
    chance, share = (expected / top).clip(1e-7, 1 - 1e-7), (clicks / top).clip(max=1)
    claimed, got = np.bincount(owner, expected), np.bincount(owner, clicks)
    varies = min(np.ptp(claimed), np.ptp(got)) > 1e-6
    return {
        "auc": auc(expected, clicks > 0),
        "log_loss": float(-np.mean(share * np.log(chance) + (1 - share) * np.log1p(-chance))),
        "list_correlation": float(np.corrcoef(claimed, got)[0, 1]) if varies else 0.0,
        "list_rmse": float(np.sqrt(np.mean((claimed - got) ** 2))),
    }


def mostly_between(clicks: Floats, claimed: Floats, usual: Floats) -> bool:
    """Whether clicks follow a request's `usual` claim over twice as much as its own list's lead over that.

    If the claims were right, both slopes would be 1. This is Mundlak's (1978) test, at three standard errors.
    """
    x = np.column_stack([np.ones(len(clicks)), usual, claimed - usual])
    inverse = np.linalg.pinv(x)
    _, between, within = slopes = inverse @ clicks
    error = np.linalg.norm((inverse[1] - inverse[2]) * (clicks - x @ slopes))
    return bool(within < between / 2 and between - within > 3 * error)


def ndcg(picked: Tensor, available: Tensor, valid: Tensor) -> Tensor:
    """[B], for the grades `picked` [B, T] of `available` [B, N]. The gain is 2^g − 1; with none, NaN."""
    steps = picked.shape[1]
    discount = valid / torch.arange(2, steps + 2, device=picked.device).log2()
    best = available.sort(1, descending=True).values[:, :steps]
    top = best[:, :1]  # every gain is divided by 2^top, so that none overflows
    found, ideal = ((((grades - top).exp2() - (-top).exp2()) * discount).sum(1) for grades in (picked, best))
    return found / ideal


def agreement(items: NDArray[np.int64], places: NDArray[np.int64]) -> float:
    """How often another showing of an item is at the same place: 0 if by chance alone, and 1 if always.

    NaN if no item is shown twice, or there is only one place.
    """
    _, item, showings = np.unique(items, return_inverse=True, return_counts=True)
    _, pair, alike = np.unique(item * (places.max() + 1) + places, return_inverse=True, return_counts=True)
    again, chance = showings[item] > 1, np.square(np.bincount(places) / len(places)).sum()
    if not again.any() or chance == 1:
        return np.nan
    return float((np.mean((alike[pair] - 1)[again] / (showings[item] - 1)[again]) - chance) / (1 - chance))


def importance_weights(
    actions: Tensor, logged: Tensor, propensities: Tensor, valid: Tensor, by_position: bool = False
) -> Tensor:
    """w, [B, T]. Past the end of a list, a product stays as it was."""
    ratios = torch.where(valid, (actions == logged) / propensities.double(), 1)
    return ratios if by_position else ratios.cumprod(1)


def effective_size(weights: Floats) -> float:
    return float(weights.sum() ** 2 / (weights @ weights)) if weights.any() else 0.0


def lacks_support(weights: Floats, valid: NDArray[np.bool_]) -> bool:
    """Whether the weights at some place are surely far from averaging 1."""
    places = (x[kept] for x, kept in zip(weights.T, valid.T, strict=True))
    return any(
        abs(x.mean() - 1) > max(0.2, 4 * x.std() / len(x) ** 0.5) for x in places if effective_size(x) >= 30
    )


def doubly_robust(weights: Floats, clicks: Floats, model: Floats, fitted: Floats | None = None) -> Floats:
    """Σ_k p̂_k + w_k·(r_k − p̂_k) for each list, where `model` p̂ is for π's list and has not seen `clicks`.

    If the lists that match at a place may differ above it, the second p̂ is `fitted` to the logged list.
    """
    return (model + weights * (clicks - (model if fitted is None else fitted))).sum(1)


def off_policy_estimates(
    weights: Floats,
    clicks: Floats,
    model: Floats,
    fitted: Floats,
    valid: NDArray[np.bool_],
    by_position: bool,
) -> dict[str, float]:
    """Clicks a list by each estimator. A self-normalised one is NaN if nothing matches."""
    whole, total, used = weights[:, -1], clicks.sum(1), valid.any(0)
    with np.errstate(invalid="ignore"):
        rates = (weights * clicks).sum(0) / (weights * valid).sum(0)
        by_place = {
            "ips": float((weights * clicks).sum(1).mean()),
            "snips": float(rates[used] @ valid.mean(0)[used]),
        }
        by_list = {"ips": float(np.mean(whole * total)), "snips": float(whole @ total / whole.sum())}
    figures = by_place if by_position else by_list | {f"cascade_{name}": x for name, x in by_place.items()}
    places = [
        x[kept] for x, kept in zip(weights.T, valid.T, strict=True) if 2 * kept.sum() >= valid.sum(0).max()
    ]
    return figures | {
        "doubly_robust": float(doubly_robust(weights, clicks, model, fitted).mean()),
        "effective_sample_size": min(map(effective_size, places if by_position else [whole])),
        "mean_weight": float(weights[valid].mean() if by_position else whole.mean()),
    }
