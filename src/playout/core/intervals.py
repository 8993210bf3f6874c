"""95% intervals that hold for few problems, rare successes and heavy tails. docs/intervals.md explains them.

Student's interval fails when a sample has missed the rare large values. So each end is found as if
one more value had been seen, far out on that side. The end is then a quantile of the mean of all
these values under flat Dirichlet weights (Gaffke 2005; Learned-Miller and Thomas 2019, arXiv
1905.06208). For passes and failures that is Clopper and Pearson's interval.

The values of a group, such as the episodes of one problem, count as one observation. If there is
only one group, the interval is for that problem alone.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, gammaincinv, ndtri, stdtrit

Values = NDArray[np.float64]
Groups = NDArray[np.int64] | None
Interval = tuple[float, float]

_LEVEL = 0.975
_BEYOND, _FARTHEST = 60, 4
"""Of n values, the unseen one lies 60/n standard deviations past the most extreme, and at most 4."""


def mean_interval(values: Values, groups: Groups = None, within: Interval | None = None) -> Interval | None:
    """None for a single value. They can only lie `within` a range, which for 0s and 1s is 0 to 1."""
    within = within or ((0, 1) if _binary(values) else None)
    return _interval(_observations(values, groups), within) if len(values) > 1 else None


def gain_interval(
    ours: Values, theirs: Values, groups: Groups = None, within: Interval | None = None
) -> Interval | None:
    """For the mean of `ours` less `theirs`, which are paired.

    The next pair may differ, either way, by as much as any has. If none has, by the range of the values.
    """
    if len(ours) < 2:
        return None
    both, gains = np.concatenate([ours, theirs]), _observations(ours - theirs, groups)
    if within := within or ((0, 1) if _binary(both) else None):
        return _interval(gains, (within[0] - within[1], within[1] - within[0]))
    reach = np.abs(gains.seen).max() or np.ptp(both) or np.abs(both).max()
    return _interval(gains, None, (-reach, reach))


def student_interval(values: Values, groups: Groups = None) -> Interval | None:
    """The textbook interval, which is too narrow to report. Passes and failures get `mean_interval`."""
    if len(values) < 2 or _binary(values):
        return mean_interval(values, groups)
    return _student(_observations(values, groups).seen)


def with_doubt(interval: Interval | None, opinions: Values) -> Interval | None:
    """Widen an interval about the mean of the `opinions` of several models by their scatter.

    Each model was fitted to its own resample of some data, so that is how far the data leave it in doubt.
    """
    if interval is None or len(opinions) < 2:
        return interval
    centre, doubt = opinions.mean(), stdtrit(len(opinions) - 1, _LEVEL) * opinions.std(ddof=1)
    below, above = np.hypot([centre - interval[0], interval[1] - centre], doubt)
    return float(centre - below), float(centre + above)


def pearson(x: Values, y: Values) -> float:
    """Zero if either is constant."""
    return float(np.corrcoef(x, y)[0, 1]) if np.ptp(x) and np.ptp(y) else 0.0


def correlation_interval(x: Values, y: Values, groups: Groups = None) -> Interval | None:
    """By the jackknife on Fisher's z. His own formula holds only for normal, independent pairs."""
    if len(left_out := _correlations(x, y, index := _numbered(groups, len(y)))) < 5:
        return None
    low, high = _interval(_jackknife(_z(pearson(x, y)), _z(left_out), index), None)
    return float(np.tanh(low)), float(np.tanh(high))


def correlation_gain_interval(
    ours: Values, theirs: Values, y: Values, groups: Groups = None
) -> Interval | None:
    """For the correlation of `ours` with `y`, less that of `theirs`."""
    index = _numbered(groups, len(y))
    if len(left_out := _correlations(ours, y, index) - _correlations(theirs, y, index)) < 5:
        return None
    low, high = _interval(_jackknife(pearson(ours, y) - pearson(theirs, y), left_out, index), None)
    return max(low, -2.0), min(high, 2.0)


def _binary(values: Values) -> bool:
    return bool(np.isin(values, (0, 1)).all())


def _numbered(groups: Groups, count: int) -> NDArray[np.intp]:
    if groups is None or (groups == groups[0]).all():
        return np.arange(count)
    return np.unique(groups, return_inverse=True)[1]


class _Sample(NamedTuple):
    """One observation for each group, with the mean of all the values."""

    seen: Values
    weight: float
    """The size of the group that a typical value is in, over the mean size: 1 if all are of one size."""


def _observations(values: Values, groups: Groups) -> _Sample:
    """The groups' means or, if their sizes differ, the jackknife's pseudo-values."""
    index = _numbered(groups, len(values))
    sizes, sums = np.bincount(index), np.bincount(index, values)
    if not np.ptp(sizes):
        return _Sample(sums / sizes, 1)
    return _jackknife(values.mean(), (values.sum() - sums) / (len(values) - sizes), index)


def _jackknife(whole: Values | float, left_out: Values, index: NDArray[np.intp]) -> _Sample:
    """From a statistic of the `whole`, and its value with each group left out."""
    sizes = np.bincount(index)
    seen = whole + (len(left_out) - 1) * (left_out.mean() - left_out)
    return _Sample(seen, float(sizes[index].mean() / sizes.mean()))


def _interval(sample: _Sample, within: Interval | None, at_least: Interval | None = None) -> Interval:
    """The unseen values are the ends of `within`. Otherwise they lie as far out as `at_least`, or further."""
    seen, weight = sample
    margin = 0 if within else min(_BEYOND * weight / len(seen), _FARTHEST) * seen.std(ddof=1)
    if not at_least and np.ptp(seen) <= 1e-9 * abs(seen[0]):
        at_least = (0, 0)  # values that are all alike say nothing of any other, which is taken to be 0
    unseen = np.array([seen.min() - margin, seen.max() + margin, *(within or at_least or ())])
    unseen += (weight**0.5 - 1) * (unseen - seen.mean())  # the unseen group may be a large one
    low, high = 0 - _upper_end(np.append(-seen, -unseen.min())), _upper_end(np.append(seen, unseen.max()))
    if within:
        return max(low, float(within[0])), min(high, float(within[1]))
    return min(low, _student(seen)[0]), max(high, _student(seen)[1])


def _upper_end(values: Values) -> float:
    """A mean of two distinct values has a beta distribution. Others get a gamma with three moments right."""
    count, low, high = len(values), values.min(), values.max()
    highs = np.count_nonzero(values == high)
    if highs == count:
        return float(high)
    if highs + np.count_nonzero(values == low) == count:
        return float(low + (high - low) * betaincinv(highs, count - highs, _LEVEL))
    standard = (values - values.mean()) / values.std()
    skew = 2 * np.mean(standard**3) * (count + 1) ** 0.5 / (count + 2)
    quantile = ndtri(_LEVEL)
    if abs(skew) > 1e-3:
        shape = 4 / skew**2
        quantile = (gammaincinv(shape, _LEVEL if skew > 0 else 1 - _LEVEL) - shape) * skew / 2
    return float(values.mean() + quantile * values.std() / (count + 1) ** 0.5)


def _student(seen: Values) -> Interval:
    half = stdtrit(len(seen) - 1, _LEVEL) * seen.std(ddof=1) / len(seen) ** 0.5
    return float(seen.mean() - half), float(seen.mean() + half)


def _correlations(x: Values, y: Values, index: NDArray[np.intp]) -> Values:
    """With each group left out in turn."""
    x, y = x - x.mean(), y - y.mean()
    terms = np.ones_like(x), x, y, x * x, y * y, x * y
    n, sx, sy, xx, yy, xy = (term.sum() - np.bincount(index, term) for term in terms)
    spread = np.sqrt(((n * xx - sx**2) * (n * yy - sy**2)).clip(min=0))
    return np.divide(n * xy - sx * sy, spread, out=np.zeros_like(n), where=spread > 0).clip(-1, 1)


def _z(r: Values | float) -> Values:
    return np.arctanh(np.clip(r, -1 + 1e-9, 1 - 1e-9))
