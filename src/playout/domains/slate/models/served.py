"""Serving the default model: requests as arrays, and the search for their lists. It needs no torch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from playout.domains.slate.data.rules import Array, Limits, reserved
from playout.domains.slate.data.schema import Encoded, Schema
from playout.domains.slate.models import pairs
from playout.domains.slate.models.search import TIES, at_once, search


class Batch(NamedTuple):
    """P requests, whose R candidates lie end to end."""

    count: Array
    """[P]"""
    items: Encoded
    users: Encoded
    limits: Limits | None
    extra: Array | None
    """[R], the column that the engine `reads`, with NaN for an empty cell."""


class Picked(NamedTuple):
    """Rows of a batch with their places from 0, and the `others` that may be shown with their `turns`."""

    rows: Array
    places: Array
    scores: Array
    others: Array
    turns: Array


def picked(start: Array, picks: Array, valid: Array, scores: Array, spare: Array | None) -> Picked:
    """From lists [B, T]. The others go by `spare` [B, N], highest first, unless that is −∞."""
    request, places = valid.nonzero()
    others = turns = places[:0]
    if spare is not None:
        spare[request, picks[valid]] = -np.inf
        order = np.argsort(-spare, 1, stable=True)
        owner, turns = np.isfinite(np.take_along_axis(spare, order, 1)).nonzero()
        others = start[owner] + order[owner, turns]
    return Picked(start[request] + picks[valid], places, scores[valid], others, turns)


@dataclass
class Searcher:
    schema: Schema
    weights: pairs.Weights
    loyalty: float = TIES
    follows: str | None = None
    """The column that gives the order to start from: `score` or `position`. With none, that of the rows."""

    @property
    def reads(self) -> str | None:
        return self.follows

    def __call__(self, batch: Batch, k: int, best_of: int, backfill: bool) -> Iterator[Picked]:
        """Requests of one size go together, so that none is padded."""
        starts, w = batch.count.cumsum() - batch.count, self.weights
        for count in {*batch.count.tolist()}:
            alike, size, steps = starts[batch.count == count], at_once(count, best_of), min(k, count)
            for start in (alike[first : first + size] for first in range(0, len(alike), size)):
                rows = start[:, None] + np.arange(count)
                sides = ((x[rows].astype(np.float64), y[rows]) for x, y in (batch.items, batch.users))
                items, given, limits = pairs.read_items(np, w, *sides), rows - start[:, None], None
                if batch.extra is not None:
                    keys = batch.extra[rows] * (-self.schema.score_sign if self.follows == "score" else 1)
                    given = keys.argsort(1, stable=True).argsort(1)
                if batch.limits is not None:
                    limits = Limits(*(x[rows] for x in batch.limits))
                    limits = reserved(limits, rows >= 0, k, {*limits.pin.ravel().tolist()} - {0})
                plan = search(np, w, items, given, self.loyalty, steps, best_of, limits)
                chosen = pairs.Items(*(x[np.arange(len(start))[:, None], plan.picks] for x in items))
                scores = pairs.chances(np, w, pairs.list_terms(np, w, chosen, plan.valid)) * self.schema.top
                spare = plan.spare if limits is None else np.where(limits.barred, -np.inf, plan.spare)
                yield picked(start, plan.picks, plan.valid, scores, spare if backfill else None)
