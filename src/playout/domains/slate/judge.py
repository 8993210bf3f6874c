"""The judge of the default re-ranker and of `slate evaluate`: a regression on clicks that no model has seen.

It takes a click model's terms for each item, and finds anew what each term and each position is worth,
beside controls for what the logging ranker knew (see `ordering.py`). With so few weights, their covariance is
known, so the interval widens by itself where position and merit are hard to tell apart.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit
from torch import Tensor
from torch.nn.functional import pad

from playout.domains.slate.data.requests import Lists, Requests
from playout.domains.slate.metrics import Floats
from playout.domains.slate.models.pairs import Terms
from playout.domains.slate.ordering import Ordering
from playout.domains.slate.stages import some

_ROWS = 250_000  # the most shown items to learn from
_BLOCK = 10_000
_TERMS = len(Terms._fields)


def _stacked(terms: Callable[[Lists], Terms], lists: Lists) -> Tensor:
    """[B, T, terms], on the CPU."""
    pool, rows, valid = lists
    size = max(_BLOCK // rows.shape[1], 1)
    blocks = (Lists(pool, *block) for block in zip(rows.split(size), valid.split(size), strict=True))
    return torch.cat([torch.stack(terms(block), -1).cpu() for block in blocks])


def controls_for(
    ordering: Ordering, terms: Callable[[Lists], Terms], requests: Requests, whole: Requests
) -> Floats:
    """What a judge allows for, [R, C], in the rows of `requests`, which are some of a `whole` log."""
    return np.c_[ordering.controls(requests, whole), _list_means(terms, requests)]


def _list_means(terms: Callable[[Lists], Terms], requests: Requests) -> Floats:
    """Each term's mean in the list that was logged.

    Neighbours also tell what sort of request it is, and some sorts get more clicks whatever is shown. Beside
    these means, a term's weight comes only from how the items of one list differ (Mundlak 1978).
    """
    logged, (pool, rows, present) = requests.logged(requests.length), requests.candidates()
    valid = logged.valid.cpu()[..., None]
    means = _stacked(terms, logged).where(valid, 0).sum(1) / valid.sum(1)
    table = np.zeros((len(pool.order), _TERMS))
    table[rows[present].cpu().numpy()] = means.repeat_interleave(requests.count.cpu(), 0).numpy()
    return table


class Judge:
    """log p = attention[t] + c·log reach + log σ(shift[t] + b·(appeal, above, below, controls))

    The prior is wide. Its centre is the click model, whose log attention and shift are `start` [2, T].
    `controls` [R, C] are for the rows of the pool, and `weights` [B, T] for the logged rows of `requests`.
    Rows that the click model was `trained_on`, bool [R], tell only of positions and controls: for them, its
    terms have weights of their own.
    """

    def __init__(
        self,
        terms: Callable[[Lists], Terms],
        start: Floats,
        top: float,
        requests: Requests,
        controls: Floats,
        weights: Callable[[Requests], Floats | None] = lambda requests: None,
        trained_on: Tensor | None = None,
    ) -> None:
        requests = some(requests, max(int(_ROWS / requests.length.float().mean()), 1))
        lists = requests.logged(requests.length)
        seen, valid = controls[lists.rows[lists.valid]], lists.valid.numpy()
        self.terms, self.top, self.places = terms, top, start.shape[1]
        self.centre, self.scale = seen.mean(0), np.where(seen.std(0) > 1e-9, seen.std(0), np.inf)
        self.order, self.trained_on = lists.pool.order, trained_on
        others = controls.shape[1] + _TERMS * (trained_on is not None)
        self.prior = np.r_[start.ravel(), np.ones(_TERMS), np.zeros(others)]
        self.precision = np.r_[np.repeat([1.0, 4.0], self.places), np.ones(_TERMS + others)]
        inputs, clicks = (
            self._inputs(lists, controls),
            (lists.clicks.double().numpy()[valid] / top).clip(max=1),
        )
        weight = np.ones(len(clicks)) if (given := weights(requests)) is None else given[valid]
        weight = weight * weight.sum() / (weight @ weight)  # so that they add up to the effective size

        def loss(theta: Floats) -> float:
            p, away = self._chances(theta, *inputs)[0], theta - self.prior
            return away**2 @ self.precision / 2 - weight @ (clicks * np.log(p) + (1 - clicks) * np.log1p(-p))

        self.theta = self.prior
        for _ in range(30):  # Fisher scoring
            p, slopes = self._chances(self.theta, *inputs)
            pull = weight * (clicks - p) / (1 - p)
            information = slopes.T @ (slopes * (weight * p / (1 - p))[:, None]) + np.diag(self.precision)
            step = np.linalg.solve(information, pull @ slopes - self.precision * (self.theta - self.prior))
            now = loss(self.theta)
            size = next((x for x in 0.5 ** np.arange(12) if loss(self.theta + x * step) < now), 0)
            self.theta = self.theta + size * step
            if size * (step @ information @ step) < 1e-2:
                break

        # The sandwich, with a query as one observation, but never less than if the model were right.
        query = np.unique(requests.query.numpy()[valid.nonzero()[0]], return_inverse=True)[1]
        sums = np.stack([np.bincount(query, pull * column) for column in slopes.T], 1)
        root = np.linalg.inv(np.linalg.cholesky(information))
        excess, axes = np.linalg.eigh(root @ (sums.T @ sums + np.diag(self.precision)) @ root.T)
        self.spread = root.T @ axes * np.sqrt(excess.clip(1 if top == 1 else 0))

    def _inputs(self, lists: Lists, controls: Floats) -> tuple[Floats, Floats]:
        """For each item of the lists: its place, and its terms and controls."""
        pool, rows, valid = lists
        terms = _stacked(self.terms, lists)[valid.cpu()]
        known = (controls[rows[valid].cpu().numpy()] - self.centre) / self.scale
        if self.trained_on is not None:
            seen = self.trained_on[rows[valid].cpu(), None] if pool.order is self.order else False
            known = np.c_[known, (pad(terms[:, :-1], (0, 1), value=1) * seen).numpy()]
        return valid.cpu().numpy().nonzero()[1].clip(max=self.places - 1), np.c_[
            terms.double().numpy(), known
        ]

    def _chances(self, theta: Floats, place: NDArray[Any], x: Floats) -> tuple[Floats, Floats]:
        """And the slopes of their logarithms."""
        attention, shift, weights = np.split(theta, [self.places, 2 * self.places])
        outside = np.arange(len(weights)) == Terms._fields.index("log_reach")
        attraction = expit(shift[place] + x @ (weights * ~outside))
        p = np.exp((attention[place] + x @ (weights * outside)).clip(max=20)) * attraction
        hot, rest = np.eye(self.places)[place], 1 - attraction[:, None]
        return p.clip(1e-9, 0.999), np.c_[hot, hot * rest, x * np.where(outside, 1, rest)]

    def evidence(self) -> float:
        """The weight of the first control, in standard errors."""
        first = 2 * self.places + _TERMS
        return float(self.theta[first] / np.linalg.norm(self.spread[first]))

    def __call__(self, lists: Lists, controls: Floats) -> Tensor:
        """Opinions of each list, [B, M], whose scatter is the delta method's standard error."""
        p, slopes = self._chances(self.theta, *self._inputs(lists, controls))
        sums = np.zeros((len(lists.rows), 1 + len(self.theta)))
        np.add.at(sums, lists.valid.cpu().numpy().nonzero()[0], p[:, None] * np.c_[np.ones(len(p)), slopes])
        moves = sums[:, 1:] @ self.spread * np.sqrt(len(self.theta) - 0.5)
        return torch.from_numpy((sums[:, :1] + np.c_[moves, -moves]) * self.top)
