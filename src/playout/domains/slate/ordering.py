"""How the logged lists came to be in their order, and so whether position can be told from merit.

A ranker puts first what it expects to be clicked. If it knows more than the log's columns do, a click model
credits that knowledge to the position, and expects any other item to do as well there. So a lift needs a
basis, and the judge needs controls: figures that stay with an item and stand for what the ranker knew of it.

| Basis | What the log shows | Controls |
|---|---|---|
| shuffling | Nothing predicts the order | |
| ranker | The score or the columns explain nearly all of it | Those, and the rest as Heckman (1979) has it |
| propensities | It was drawn from a softmax | The scores that they imply |
| queries | A query keeps its order, but for swaps | An item's mean place there (Mundlak 1978) |
| weights | Enough lists were random | None, but the lists are weighted to look shuffled |
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from scipy import optimize, sparse
from scipy.special import expit, ndtri

from playout.core.batch import take
from playout.domains.slate.data.dataset import Dataset
from playout.domains.slate.data.requests import Lists, Pool, Requests, lookup
from playout.domains.slate.metrics import ENOUGH, MEAN_WEIGHT, Floats, agreement, effective_size
from playout.domains.slate.stages import some

BASES = ("shuffling", "ranker", "propensities", "queries", "weights")

EXACT = 0.999  # the share of the pairs that a score explains, if it is the ranker's own

_ROWS, _PAIRS = 100_000, 40_000  # that a model of the order learns from
_BLOCK = 5000  # rows whose columns are laid out at once
_LAGS = 20  # the farthest apart that two places are compared
_CHANCE = 3.0  # standard errors, within which a pattern may be chance
_NEARLY, _MOSTLY, _WHOLLY = 0.9, 0.75, 0.97  # shares of the pairs that are in the expected order
_FIXED, _DRIFT = 0.5, 0.15


class _Logged(NamedTuple):
    """Some requests' candidates in the logged order, [B, N]. Those that were not shown come last."""

    pool: Pool
    rows: NDArray[np.int64]
    present: NDArray[np.bool_]
    shown: NDArray[np.bool_]

    def column(self, values: torch.Tensor) -> Floats:
        return values.double().numpy()[self.rows]

    def pairs(self) -> tuple[NDArray[np.intp], ...]:
        """For each item that was put above another: its list, its place, and the other's."""
        lags = range(1, min(self.rows.shape[1], _LAGS + 1))
        found = [np.argwhere(self.shown[:, :-lag] & self.present[:, lag:]) for lag in lags]
        triples = (np.c_[x, x[:, 1] + lag] for x, lag in zip(found, lags, strict=True))
        return tuple(np.concatenate([np.zeros((0, 3), np.intp), *triples]).T)

    def mean(self, values: Floats) -> Floats:
        return np.broadcast_to(np.average(values, 1, self.present, keepdims=True), values.shape)


def _logged(requests: Requests) -> _Logged:
    """A table with no positions counts as shown in the order of its rows."""
    pool, rows, present = requests.logged(requests.count)
    shown = torch.arange(rows.shape[1]) < requests.shown.where(requests.shown > 0, requests.length)[:, None]
    return _Logged(pool, rows.numpy(), present.numpy(), shown.numpy())


class _Fit(NamedTuple):
    """How well a key, higher first, explains the logged order."""

    pairs: float
    lists: float
    """The share of the lists with no pair the wrong way round."""
    evidence: float
    """In standard errors, that it has to do with the order at all."""

    @property
    def explains(self) -> bool:
        return self.pairs >= _NEARLY or (self.pairs >= _MOSTLY and self.lists >= 0.5)


def _fit(logged: _Logged, key: Floats) -> _Fit:
    owner, upper, lower = logged.pairs()
    if not len(owner):
        return _Fit(0.5, 0, 0)
    signs = np.nan_to_num(np.sign(key[owner, upper] - key[owner, lower]))
    totals, counts = np.bincount(owner, signs), np.bincount(owner)
    evidence = totals.sum() / np.sqrt(np.square(totals).sum() + 1)
    return _Fit(float(signs.mean() + 1) / 2, float(np.mean((totals == counts)[counts > 0])), float(evidence))


class Ordering:
    """`appeal` is a click model's, for rows of a pool. It stands for whatever the columns say together."""

    def __init__(self, stored: Dataset, appeal: Callable[[Lists], torch.Tensor], judged: Requests) -> None:
        self.stored, self.appeal, self.schema = stored, appeal, stored.schema
        self.expected = self._model(stored.part("train"))
        scores = stored.requests.pool.columns.get("score", torch.zeros(0)).numpy()
        self.scores = np.sort(scores[~np.isnan(scores)])
        self.ranks_only = 0 < len(np.unique(self.scores)) <= int(stored.requests.count.max())
        self.figures = self.examine(judged, stored.requests)
        self.basis = next((name for name in BASES if self.figures.get(f"by_{name}")), None)

    def _design(self, pool: Pool, rows: NDArray[np.int64]) -> Any:
        flat = torch.from_numpy(rows.ravel())
        numbers, codes = pool.items.at(flat)
        appeal = self.appeal(Lists(pool, flat[:, None], torch.ones(len(flat), 1) > 0)).cpu()
        dense = torch.cat([numbers.float(), appeal], 1).numpy()
        row, slot = (codes.numpy() > 0).nonzero()
        size = 1 + sum(1 + len(column.values) for column in self.schema.items.categories)
        hot = sparse.csr_array((np.full(len(row), 0.3), (row, codes.numpy()[row, slot])), (len(flat), size))
        return sparse.hstack([sparse.csr_array(dense), hot], "csr")

    def _model(self, requests: Requests) -> Callable[[_Logged], Floats]:
        """Bradley and Terry's model of which of two items was put higher, linear in their columns."""
        logged = _logged(some(requests, max(int(_ROWS / requests.count.max()), 1)))
        owner, upper, lower = (x[:: len(x) // _PAIRS + 1] for x in logged.pairs())
        if not len(owner):
            return lambda other: np.zeros(other.rows.shape)
        design, (above, below) = partial(self._design, logged.pool), logged.rows[owner, [upper, lower]]
        x = sparse.vstack([design(above[block]) - design(below[block]) for block in _blocks(len(owner))])
        scale = 1 / np.sqrt(1 + np.asarray(x.power(2).sum(0)).ravel() / 10)  # so that all converge alike

        def loss(scaled: Floats) -> tuple[float, Floats]:
            margin = x @ (weights := scaled * scale)
            value = np.logaddexp(0, -margin).sum() + weights @ weights / 20
            return value, (weights / 10 - expit(-margin) @ x) * scale

        found = optimize.minimize(
            loss, np.zeros(len(scale)), jac=True, method="L-BFGS-B", options={"maxiter": 60}
        )

        def expected(other: _Logged) -> Floats:
            key, rows = np.zeros(other.rows.shape), other.rows[other.present]
            key[other.present] = np.concatenate(
                [self._design(other.pool, rows[block]) @ (found.x * scale) for block in _blocks(len(rows))]
            )
            return key

        return expected

    def examine(self, judged: Requests, whole: Requests) -> dict[str, float]:
        """The figures that say how the `judged` lists, which are some of a `whole` log, were ordered."""
        if not self.schema.ordered:
            return {"identified": True, "plain": True}
        judged = some(judged, max(int(4 * _ROWS / judged.count.max()), 1))
        logged = _logged(judged)
        places = logged.shown.nonzero()[1]
        fit = _fit(logged, key := self.expected(logged))
        predicted = fit.evidence > _CHANCE
        figures: dict[str, float] = {"fixed_positions": _agreement(logged, _items(logged.pool)[logged.rows])}
        varies = not figures["fixed_positions"] > _FIXED
        if "score" in logged.pool.columns:
            score = logged.column(logged.pool.columns["score"])
            figures["score_explains"] = (by_score := _fit(logged, score)).pairs
            fit, key = (by_score, score) if by_score.pairs >= fit.pairs else (fit, key)
            varies, predicted = True, predicted or by_score.evidence > _CHANCE
        bins = np.unique(np.nan_to_num(key[logged.shown]), return_inverse=True)[1]
        varies = varies and _moved(bins * min(bins.max() + 1, 50) // (bins.max() + 1), places) >= ENOUGH
        bases = {"ranker": fit.explains and varies, "queries": False}
        figures["order_explained"] = fit.pairs

        if self.schema.roles.query and len(whole.query.unique()) < len(whole):
            usual, others, drift = _within_queries(whole)
            kept = _fit(logged, others[logged.rows])
            moved = (abs(usual[logged.rows] - _standing(logged)) > 1e-9)[logged.shown].sum()
            bases["queries"] = kept.explains and moved >= ENOUGH and drift < _DRIFT
            bases["ranker"] &= not bases["queries"] or "score" in logged.pool.columns
            predicted = predicted or kept.evidence > _CHANCE
            figures |= {"query_explains": kept.pairs, "drift": drift}
        if (
            not predicted and len(judged) > 1
        ):  # these lists may have had another ranker than the training lists
            first, second = (take(judged, torch.arange(start, len(judged), 2)) for start in (0, 1))
            predicted = _fit(half := _logged(second), self._model(first)(half)).evidence > _CHANCE

        plain = bases["ranker"] and fit.pairs >= _WHOLLY
        if logged.pool.propensities is not None:
            chances = np.unique(logged.column(logged.pool.propensities).round(2), return_inverse=True)[1]
            cases = logged.present.sum(1, keepdims=True) * logged.rows.shape[1] + np.arange(
                logged.rows.shape[1]
            )
            uneven = _moved(cases[logged.shown], chances.reshape(cases.shape)[logged.shown]) > 0.2 * len(
                places
            )
            predicted = predicted or uneven
            bases["propensities"] = not self.schema.by_position and _is_softmax(logged)
            bases["weights"] = self._reweighable(judged)
            if bases["propensities"] and not bases["ranker"]:
                ours, theirs = (
                    np.diff(x)[logged.shown[:, 1:]] for x in (self.expected(logged), _implied(logged))
                )
                plain = ours @ theirs > 0.9 * np.linalg.norm(ours) * np.linalg.norm(theirs)
        bases["shuffling"] = not predicted and not figures["fixed_positions"] > _FIXED
        basis = next((name for name in BASES if bases.get(name)), None)
        figures |= {f"by_{basis}": True} if basis else {}
        return figures | {"identified": bool(basis), "plain": bool(plain) or basis == "shuffling"}

    def _to_shuffled(self, requests: Requests) -> tuple[Floats, NDArray[np.bool_]]:
        lists = requests.logged(requests.length)
        assert lists.pool.propensities is not None
        left = requests.count[:, None] - torch.arange(lists.rows.shape[1]) * (not self.schema.by_position)
        ratios = (1 / (left * lookup(lists.pool.propensities, lists.rows))).where(lists.valid, 1).double()
        return (ratios if self.schema.by_position else ratios.cumprod(1)).numpy(), lists.valid.numpy()

    def _reweighable(self, requests: Requests) -> bool:
        weights, valid = self._to_shuffled(requests)
        often = [x[kept] for x, kept in zip(weights.T, valid.T, strict=True) if kept.mean() > 0.5]
        return all(effective_size(x) >= ENOUGH and MEAN_WEIGHT[0] < x.mean() < MEAN_WEIGHT[1] for x in often)

    def weights(self, requests: Requests) -> Floats | None:
        """[B, T], for the logged lists, if the basis is that."""
        return self._to_shuffled(requests)[0] if self.basis == "weights" else None

    def controls(self, requests: Requests, whole: Requests) -> Floats:
        """[R, C], for the rows of `requests`. The first is what the ranker knew beyond the columns."""
        table, usual = np.zeros((len(requests.pool.order), 9)), None
        if self.basis in ("shuffling", "weights") or not self.schema.ordered:
            return table
        if self.basis == "queries" or (not self.basis and self.figures.get("query_explains", 0) >= _MOSTLY):
            usual = _within_queries(whole)[0]
        for rows in torch.arange(len(requests)).split(max(int(_ROWS / requests.count.max()), 1)):
            logged = _logged(take(requests, rows))
            key = self.expected(logged)
            beyond = score = np.zeros(key.shape)
            if len(self.scores):
                given = logged.column(logged.pool.columns["score"])
                share = sum(np.searchsorted(self.scores, given, side) for side in ("left", "right")) / 2
                score = np.where(np.isnan(given), 0, ndtri((share + 0.5) / (len(self.scores) + 1)))
            if usual is not None:
                beyond = usual[logged.rows]
            elif self.basis == "propensities" and logged.pool.propensities is not None:
                beyond = _implied(logged)
                beyond = beyond - logged.mean(beyond)
            elif not self.ranks_only and self.figures.get("score_explains", 0) < EXACT:
                beyond = _residuals(logged, key)
            if self.figures.get("score_explains", 0) >= EXACT:
                key = key * 0
            curved = [(beyond + 1) ** power * (usual is not None) for power in (2, 3, 4)]
            appeal = self.appeal(Lists(logged.pool, *map(torch.from_numpy, logged[1:3]))).cpu().numpy()
            # With each list's means, what makes a whole list good cannot pass for a reason to reorder it.
            found = np.stack([beyond, *curved, key, score, *map(logged.mean, (key, score, appeal))], -1)
            table[logged.rows[logged.present]] = found[logged.present]
        return table


def _blocks(count: int) -> list[slice]:
    return [slice(start, start + _BLOCK) for start in range(0, count, _BLOCK)]


def _residuals(logged: _Logged, key: Floats) -> Floats:
    """How much more than its `key` each candidate must have had going for it, if the rest is Gumbel noise.

    Candidates then race with the rates exp(key), and the logarithm of the expected time tells their utility.
    """
    key = np.where(logged.present, key, -1e9)
    left = np.logaddexp.accumulate(key[:, ::-1], 1)[:, ::-1]
    time = np.logaddexp.accumulate(np.where(logged.shown, -left, -np.inf), 1)
    return (-np.where(logged.shown, time, np.logaddexp(time, -key)) - key).clip(-5, 5) * logged.present


def _implied(logged: _Logged) -> Floats:
    """The logits of the softmax that would give the propensities. Candidates not shown share what is left."""
    assert logged.pool.propensities is not None
    chance = logged.column(logged.pool.propensities)
    passed = np.log((1 - chance).clip(1e-7)) * logged.shown
    unshown = (logged.present & ~logged.shown).sum(1, keepdims=True).clip(1)
    return passed.cumsum(1) - passed + np.log(np.where(logged.shown, chance, 1 / unshown))


def _is_softmax(logged: _Logged) -> bool:
    """Whether the propensities vary as a softmax's do, and the order is as random as they say."""
    assert logged.pool.propensities is not None
    owner, upper, lower = logged._replace(present=logged.shown).pairs()
    first, implied = logged.column(logged.pool.propensities)[:, 0], _implied(logged)
    if not len(owner) or len(np.unique(first.round(3))) < min(50, len(first) / 4):
        return False
    margin = implied[owner, upper] - implied[owner, lower]
    seen, expected = np.mean(margin > 0) - 0.5, expit(abs(margin)).mean() - 0.5
    # Two items that were both shown are closer rivals than their logits say.
    return bool(0.3 * expected - 0.03 < seen < min(expected + 0.03, _WHOLLY - 0.5))


def _standing(logged: _Logged) -> Floats:
    """Higher for a higher place, and the same for all that were not shown."""
    return -np.log1p(np.minimum(np.arange(logged.rows.shape[1]), logged.shown.sum(1, keepdims=True)))


def _items(pool: Pool) -> NDArray[np.int64]:
    assert pool.names is not None
    return pool.names["item"].rank("dense").to_numpy().astype(np.int64)


def _agreement(logged: _Logged, items: NDArray[np.int64]) -> float:
    return agreement(items[logged.shown], logged.shown.nonzero()[1])


def _moved(groups: NDArray[np.int64], values: NDArray[np.int64]) -> int:
    """How many rows do not have the commonest value of their group."""
    counts = pl.DataFrame({"group": groups, "value": values}).group_by("group", "value").len()
    return len(groups) - int(counts.group_by("group").agg(pl.col("len").max())["len"].sum())


def _within_queries(requests: Requests) -> tuple[Floats, Floats, float]:
    """For each row of the pool, its item's mean standing in its query, and the same in the other lists alone.

    Then the drift: the correlation of one showing's departure from that mean with the next one's.
    """
    logged, pool = _logged(requests), requests.pool
    rows = logged.rows[logged.present]
    frame = pl.DataFrame({"row": rows, "item": _items(pool)[rows], "x": _standing(logged)[logged.present]})
    time = pool.columns["time"].numpy()[rows] if "time" in pool.columns else rows
    x, group = pl.col("x"), ("query", "item")
    frame = frame.with_columns(query=requests.query.numpy()[logged.present.nonzero()[0]], time=time).sort(
        "time", "row"
    )
    frame = frame.with_columns(
        usual=x.mean().over(group), others=((x.sum() - x) / (pl.len() - 1)).over(group)
    )
    frame = frame.with_columns(off=x - pl.col("usual")).with_columns(before=pl.col("off").shift().over(group))
    off, before = frame.drop_nulls("before").select("off", "before").to_numpy().T
    table = np.full((2, len(pool.order)), np.nan)
    table[:, frame["row"].to_numpy()] = frame.select("usual", "others").to_numpy().T
    return table[0], table[1].round(9), float(off @ before / (off @ off + 1e-6))
