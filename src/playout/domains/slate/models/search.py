"""Beam search for the list that the default click model likes best, for NumPy and torch alike.

Each of B requests has W beams, which lie end to end. A beam keeps, for every candidate, what its picks
would add to that candidate's logit, and to first order what the candidate would add to their clicks.
Beams compete by their clicks so far, plus a guess at the rest.
"""

from operator import getitem
from typing import Any, NamedTuple

import numpy as np

from playout.domains.slate.data.rules import Array, Limits, after, allowed
from playout.domains.slate.models.pairs import Items, Weights, by_place, pair_terms, sigmoid

TIES, KEEP = 1e-7, 1e9
"""The loyalty that only breaks ties, and the one that keeps the given order."""

_NEVER = -1e15
_PAIRS = 50_000  # compared at once, which keeps them in the processor's cache
_TABLED = 128  # the most candidates for which all pairs are compared beforehand


class Plan(NamedTuple):
    picks: Array
    """[B, T], with 0 for padding."""
    valid: Array
    spare: Array
    """[B, N], which is higher for a candidate that would do better at the end of the list."""


def search(
    xp: Any,
    w: Weights,
    items: Items,
    given: Array,
    loyalty: float,
    steps: int,
    width: int,
    limits: Limits | None = None,
) -> Plan:
    """The lists of `steps` picks with the most expected clicks, plus a bonus for following the `given` order.

    `given` [B, N] are places from 0. The bonus is `loyalty` times the product of the two orders' DCG
    discounts. With `limits` a list may end early.
    """
    batch, count = items.appeal.shape
    index, beams, places = (
        xp.arange(n, device=items.appeal.device) for n in (count, batch * width, steps + 1)
    )
    request, first = beams // width, beams[::width, None] * count
    parents, picks_of = ((beams[:, None] * a + index * b).reshape(-1) for a, b in ((1, 0), (0, 1)))
    attention, shift = by_place(w, "attention", steps + 1), by_place(w, "shift", steps)
    discounts = xp.log(2 * w["one"]) / xp.log(places * w["one"] + 2)
    bonus = loyalty * xp.log(2 * w["one"]) / xp.log(given * w["one"] + 2)
    worth = sigmoid(xp, items.appeal + shift[0])
    effects = _Effects(xp, w, items, request)
    tails, lead = _prospects(xp, w, worth if limits is None else worth * ~limits.barred, steps, effects)

    # A step earns reach · (attention · attraction + (1 − stop · attraction) · ahead), with the guess `ahead`.
    ahead = (tails.T[1:, :, None] + lead * attention[1:, None, None]) * (places[1:] < steps)[:, None, None]
    each = slice(None) if batch == 1 else request  # a lone request's figures are broadcast to its beams
    gain, ahead = (attention[:-1, None, None] - items.stop * ahead)[:, each], ahead[:, each]
    bonuses, stop = (discounts[:, None, None] * bonus + (limits is not None))[:, each], items.stop[request]
    # With limits every pick earns 1 more, so that no list is cut short by choice.
    limits = limits and Limits(*(x[request] for x in limits))
    value, reach = (beams % width > 0)[:, None] * w["one"] * _NEVER, xp.ones_like(stop[:, :1])
    logit = then = later = items.appeal[request]
    pull_now = pull = xp.zeros_like(logit)
    trail, rows = [], (lambda x, picks: x.take(picks, 0)) if xp is np else getitem  # which is quicker
    for t in range(steps):
        attraction = 1 / (1 + xp.exp(-shift[t] - logit))
        earned, guess = pull_now + bonuses[t] + value, (gain[t] * attraction + ahead[t]) * reach
        if limits is not None:  # a beam with nothing allowed picks the first candidate for nothing
            free = allowed(xp, limits, t + 1)
            earned = xp.where(free, earned, value + _NEVER * w["one"] * (free.any(1)[:, None] | (index > 0)))
            attraction, guess = attraction * free, guess * free
        best = _largest(xp, (earned + guess).reshape(batch, -1), width if t + 1 < steps else 1)
        best = (best if batch == 1 else best + first).reshape(-1)
        parent, pick, best = parents[best], picks_of[best], best[:, None]
        trail.append((parent, pick, None if limits is None else free.take(best)))
        if t + 1 == steps:
            break
        chosen, reach = attraction.take(best), rows(reach, parent)
        clicks = chosen * reach * attention[t]
        value, reach, slope = (
            earned.take(best) + clicks,
            reach * (1 - stop.take(best) * chosen),
            clicks * (1 - chosen),
        )
        added = effects.of(pick)  # it is indexed, since unpacking an array is slow
        later, pull = rows(later, parent) + added[2], rows(pull, parent) + slope * added[4] + added[5]
        logit, then, pull_now = rows(then, parent) + added[0], later + added[1], pull + slope * added[3]
        if limits is not None:
            limits = after(
                Limits(*(rows(x, parent) for x in limits)), (index == pick[:, None]) & trail[-1][2]
            )

    beam, picks, valid = beams[:batch], [], []
    for parent, pick, legal in reversed(trail):
        picks.append(pick[beam])
        valid += [] if legal is None else [legal[beam]]
        beam = parent[beam]
    lists = xp.concatenate(picks[::-1]).reshape(steps, batch).T
    spare = attention[-2] * worth + discounts[-1] * bonus
    return Plan(lists, xp.concatenate(valid[::-1], 1) if valid else lists >= 0, spare)


def at_once(count: int, width: int) -> int:
    """How many requests of `count` candidates to search together."""
    return max(_PAIRS // (count * max(min(count, _TABLED), 3 * width)), 1)


class _Effects:
    """The terms between a request's candidates: from a table, unless there are too many pairs for one."""

    def __init__(self, xp: Any, w: Weights, items: Items, request: Array) -> None:
        self.xp, self.w, self.items, self.request = xp, w, items, request
        self.batch, self.count = items.appeal.shape
        self.index, self.terms = xp.arange(self.count, device=request.device), None
        if xp is not np or self.count <= _TABLED:
            self.terms, self.start = pair_terms(xp, w, items, items), request * self.count
            self.table = self._rows(self.terms, self.terms, self.index + 0 * self.start[: self.batch, None])

    def _rows(self, down: Array, up: Array, picks: Array) -> Array:
        taken = (picks[:, None, :, None] == self.index) * (self.w["one"] * _NEVER)
        parts = [down[:, :1] + down[:, 2:3], down[:, 1:3], up[:, 3:].mT, taken]
        return self.xp.concatenate(parts, 1).swapaxes(0, 1).reshape(6, -1, self.count)

    def of(self, pick: Array) -> Array:
        """[6, B·W, N], for each beam's `pick` and every candidate.

        First what the pick adds to the candidate's logit, if that comes next, and the terms for two above and
        anywhere above. Then the candidate's two terms for the pick. Last, what bars picking it again.
        """
        if self.terms is not None:
            return (
                self.table.take(self.start + pick, 1) if self.xp is np else self.table[:, self.start + pick]
            )
        picks = pick.reshape(self.batch, -1)
        picked = Items(*(x[self.request.reshape(picks.shape), picks] for x in self.items))
        return self._rows(
            pair_terms(np, self.w, picked, self.items), pair_terms(np, self.w, self.items, picked), picks
        )

    def on(self, others: Array, weights: Array) -> Array:
        """[B, N]: what each candidate adds to `others` [B, M] just below it, summed by their `weights`."""
        terms = self.terms
        if terms is None:
            terms = pair_terms(
                np,
                self.w,
                self.items,
                Items(*(x[np.arange(self.batch)[:, None], others] for x in self.items)),
            )
        else:
            weights = ((others[..., None] == self.index) * weights[..., None]).sum(1)
        return ((terms[:, 0] + terms[:, 2]) @ weights[..., None])[..., 0]


def _prospects(xp: Any, w: Weights, worth: Array, steps: int, effects: _Effects) -> tuple[Array, Array]:
    """What a beam may still hope for, if the candidates of the most `worth` [B, N] were to follow it.

    That is their clicks from each place on, [B, T + 1], and what a candidate adds to the next one's, [B, N].
    """
    batch, count = worth.shape
    places = xp.arange(steps + 1, device=worth.device)
    padded = xp.concatenate([worth - TIES * effects.index, 0 * worth[:, :1] * places - 1], 1)  # if N < T
    best = (-padded).argsort(1)[:, :steps] if xp is np else padded.topk(steps).indices
    known = best * (best < count)
    top = worth[xp.arange(batch, device=worth.device)[:, None], known] * (best < count)
    tails = (top * by_place(w, "attention", steps)) @ ((places[:-1, None] >= places) * w["one"])
    return tails, effects.on(known, top**3 * (1 - top) / ((top**2).sum(1)[:, None] + 1e-30))


def _largest(xp: Any, values: Array, count: int) -> Array:
    """The places of the `count` largest in each row, in any order."""
    return values.argpartition(-count)[:, -count:] if xp is np else values.topk(count).indices
