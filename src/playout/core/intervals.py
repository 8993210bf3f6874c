"""Confidence intervals."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit


def mean_interval(
    values: NDArray[np.float64], groups: NDArray[np.int64] | None = None
) -> tuple[float, float] | None:
    """A 95% interval for the mean of `values`, or None if there is only one.

    Values of one group (episodes of one problem) are not independent, so the standard error
    is clustered by group: repeating a problem does not narrow the interval. If there is just
    one group, the interval is for that problem alone. Values that are all 0 or 1 get Wilson's
    interval at their effective sample size, which stays honest at 0% and 100%; others get Student's.
    """
    if len(values) < 2:
        return None
    if groups is None or (groups == groups[0]).all():
        groups = np.arange(len(values))
    index = np.unique(groups, return_inverse=True)[1]
    count, mean = int(index.max()) + 1, float(values.mean())
    variance = float(np.square(np.bincount(index, values - mean)).sum()) / len(values) ** 2

    if np.isin(values, (0, 1)).all():
        n = min(mean * (1 - mean) / variance, len(values)) if variance else count
        z2 = float(ndtri(0.975)) ** 2
        centre = (n * mean + z2 / 2) / (n + z2)
        half = (z2 * (n * mean * (1 - mean) + z2 / 4)) ** 0.5 / (n + z2)
        return (centre - half if mean > 0 else 0.0), (centre + half if mean < 1 else 1.0)
    half = float(stdtrit(count - 1, 0.975)) * (variance * count / (count - 1)) ** 0.5
    return mean - half, mean + half


def bootstrap_means(
    values: NDArray[np.float64], groups: NDArray[np.int64], seed: int, draws: int = 1000
) -> NDArray[np.float64]:
    """The column means of `values` [N, C] in each of `draws` resamples of whole groups, [draws, C]."""
    index = np.unique(groups, return_inverse=True)[1]
    sizes = np.bincount(index)
    sums = np.stack([np.bincount(index, column) for column in values.T], 1)
    rng, count = np.random.default_rng(seed), len(sizes)
    resamples = (np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(draws))
    return np.array([times @ sums / (times @ sizes) for times in resamples])


def bootstrap_interval(
    values: NDArray[np.float64], groups: NDArray[np.int64], seed: int
) -> tuple[float, float] | None:
    """A 95% interval for the mean of `values` [N, M], or None if there is only one group.

    The rows are resampled by group. Several columns are the opinions of M models, each fitted
    to its own resample of some other data. Their scatter is then how far that data leaves the
    mean in doubt, and it is added, with Student's tails because M is small.
    """
    if len(np.unique(groups)) < 2:
        return None
    means = bootstrap_means(values.mean(1, keepdims=True), groups, seed)[:, 0]
    low, high = np.quantile(means, [0.025, 0.975])
    centre, models = values.mean(), values.shape[1]
    doubt = stdtrit(models - 1, 0.975) * values.mean(0).std(ddof=1) if models > 1 else 0.0
    return float(centre - np.hypot(centre - low, doubt)), float(centre + np.hypot(high - centre, doubt))
