"""The default click model, for NumPy and torch alike: these functions train, serve and export it.

    chance of a click at place t = attention[t] · reach[t] · σ(appeal + shift[t] + what the other items add)

Each other item adds a term that is linear in how the two compare, with weights for each of the `LAGS`.
The reach is the chance that no click on an item above has ended the visit.
There are B lists of T items, or B requests of N candidates.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from playout.domains.slate.data.rules import Array

Weights = Mapping[str, Any]

LAGS = ("just above", "two above", "anywhere above", "just below", "anywhere below")
_CLOSE = 0.25  # standard deviations, within which a number is hardly more or less than another


class Items(NamedTuple):
    """What the model makes of each candidate. The second axis of each is N."""

    appeal: Array
    stop: Array
    """The chance that a click on it ends the visit."""
    traits: Array
    """[B, N, F], the appeal and the numbers that are compared."""
    kinds: Array
    """[B, N, C], the categories that are compared."""
    hot: Array
    """[B, N, H], one-hot, for the categories with few values."""
    directions: Array
    """[B, N, G, D], a unit vector for each family of numbers."""


class Terms(NamedTuple):
    """The parts of the chance of a click, each [B, T]."""

    appeal: Array
    above: Array
    below: Array
    log_reach: Array


def sigmoid(xp: Any, x: Array) -> Array:
    return 1 / (1 + xp.exp(-x)) if xp is np else x.sigmoid()


def read_side(xp: Any, w: Weights, numbers: Array, values: Array) -> Array:
    """[..., 1 + W]: an effect on the appeal, and a vector. From standardised numbers and from categories.

    A number also counts by how far it has climbed each ramp, which rises from one quantile to the next.
    """
    if w["slope"].shape[0]:
        ramps = (numbers[..., w["ramped"]] * w["slope"] + w["offset"]).clip(0.0, 1.0) - w["average"]
        numbers = xp.concatenate([numbers, ramps], -1)
    found = numbers @ w["numbers"] if w["numbers"].shape[0] else 0
    if w["share"].shape[0]:
        values = xp.where(values >= 0, values, w["unknown"])
        effect, vector = w["effects"][values] @ w["share"], w["share"] @ w["vectors"][w["vector_of"][values]]
        found = found + xp.concatenate([effect[..., None], vector], -1)
    return found + w["bias"]


def read_items(xp: Any, w: Weights, items: tuple[Array, Array], users: tuple[Array, Array]) -> Items:
    """From each side's numbers and categories, [B, N, ...]."""
    read = read_side(xp, w["items"], *items), read_side(xp, w["users"], *users)
    return described(xp, w, *read, items, users)


def described(
    xp: Any, w: Weights, item: Array, user: Array, items: tuple[Array, Array], users: tuple[Array, Array]
) -> Items:
    """From what `read_side` gives for the `item` and the `user`, and from what it was given."""
    (numbers, values), (user_numbers, user_values) = items, users
    hot = (values[..., w["hot_columns"]] == w["hot_values"]) * w["one"]
    both = item + user
    bent = (both * both + w["blur"]) ** 0.5 if "blur" in w else abs(both)
    appeal = both[..., 0] + bent @ w["bends"] + (item * user) @ w["products"]
    if "crosses" in w:
        appeal = appeal + ((user_numbers @ w["crosses"]) * numbers).sum(-1)
    if "tastes" in w:
        user_hot = (user_values[..., w["user_hot_columns"]] == w["user_hot_values"]) * w["one"]
        appeal = appeal + ((user_hot @ w["tastes"]) * hot).sum(-1)
    traits = xp.concatenate([appeal[..., None], numbers[..., w["compared"]]], -1)
    parts = numbers[..., None, :] * w["families"]
    return Items(
        appeal,
        sigmoid(xp, xp.concatenate([traits, hot], -1) @ w["stops"] + w["stop"]),
        traits,
        values[..., w["comparable"]],
        hot,
        parts / ((parts * parts).sum(-1)[..., None] + 1e-3) ** 0.5,
    )


def pair_terms(xp: Any, w: Weights, others: Items, own: Items) -> Array:
    """What each of J `others` adds to the logit of each of I `own` items, for each lag: [B, 5, J, I]."""
    theirs = others.traits.mT
    more = own.traits.mT[:, 1:, None] - theirs[:, 1:, :, None]
    apart = abs(more)
    features = [more, apart, more / (apart + _CLOSE)]
    if w["comparable"].shape[0]:
        features.append((own.kinds.mT[:, :, None] == others.kinds.mT[..., None]) * w["one"])
    if w["families"].shape[0]:
        cosine = others.directions.swapaxes(1, 2) @ own.directions.swapaxes(1, 2).mT
        features += [cosine, cosine * abs(cosine)]
    if w["hot_values"].shape[0]:
        features.append((others.hot @ w["follows"] @ own.hot.mT)[:, None])
    batch, _, rows, columns = more.shape
    terms = w["pairs"] @ xp.concatenate(features, 1).reshape(batch, w["pairs"].shape[1], rows * columns)
    return terms.reshape(batch, len(LAGS), rows, columns) + (w["sources"] @ theirs)[..., None]


@lru_cache(maxsize=64)
def _lags(length: int) -> Array:
    """[5, T, T]: whether the item in the row's place stands so to the item in the column's."""
    ahead = np.arange(length) - np.arange(length)[:, None]
    return np.stack([ahead == 1, ahead == 2, ahead > 0, ahead == -1, ahead < 0])


def by_place(w: Weights, name: str, length: int) -> Array:
    """Places beyond those of the log count as its last."""
    known = w[name].shape[0]
    return w[name][:length] if length <= known else w[name][[*range(known), *[known - 1] * (length - known)]]


def list_terms(xp: Any, w: Weights, items: Items, valid: Array) -> Terms:
    length = valid.shape[1]
    lags = xp.asarray(_lags(length), device=valid.device)
    added = (pair_terms(xp, w, items, items) * (lags & valid[:, None, :, None])).sum(2)
    above = added[:, :3].sum(1)
    stays = xp.log(1 - items.stop * sigmoid(xp, items.appeal + above + by_place(w, "shift", length)) * 0.999)
    return Terms(items.appeal, above, added[:, 3:].sum(1), stays.cumsum(1) - stays)


def chances(xp: Any, w: Weights, terms: Terms) -> Array:
    """[B, T]"""
    length = terms.above.shape[1]
    logit = terms.appeal + terms.above + terms.below + by_place(w, "shift", length)
    return by_place(w, "attention", length) * xp.exp(terms.log_reach) * sigmoid(xp, logit)
