"""Made-up shops whose true clicks are known: who looks at a list, and who ordered the logged ones.

A request is a dict of arrays [B, N], one for each thing that is true of its N candidates. `hidden` is a
part of the appeal that is in no column. Worlds marked `held_out` took no part in choosing the defaults.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import permutations

import numpy as np
import polars as pl
from scipy.special import expit

ITEMS, KINDS, K = 400, 6, 5
Request = dict[str, np.ndarray]

_rng = np.random.default_rng(0)
CATALOGUE = {
    "item_id": np.arange(ITEMS),
    "kind": _rng.integers(KINDS, size=ITEMS),
    "brand": _rng.integers(25, size=ITEMS),
    "price": _rng.normal(0, 0.7, ITEMS),  # its logarithm, about the typical one
    "rating": _rng.normal(0, 1, ITEMS),
    "weight": _rng.normal(0, 1, ITEMS),
    "charm": _rng.normal(0, 0.25, ITEMS),  # only clicks reveal it
    "style": _rng.normal(0, 1, (ITEMS, 16)),
}


def above(x: np.ndarray, effect: Callable, lag: int = 1) -> np.ndarray:
    """`effect(own, other)` of the item `lag` places up, or down if it is negative, for lists [L, B, T]."""
    place = np.arange(x.shape[2]) - lag
    return effect(x, np.roll(x, lag, 2)) * ((place >= 0) & (place < x.shape[2]))


def repeats(x: np.ndarray) -> np.ndarray:
    return sum(above(x, np.equal, lag) for lag in range(1, K))


def plain(r: Request) -> np.ndarray:
    return -1.3 + 0.6 * r["rating"] - 0.5 * r["price"] + r["charm"]


def personal(r: Request) -> np.ndarray:
    return plain(r) + 0.8 * (r["kind"] == r["favourite"])


def tastes(size: int) -> Callable[[Request], np.ndarray]:
    return lambda r: -2 + r["charm"] + (r["style"] * r["taste"])[..., :size].sum(-1) / size**0.5


def thresholds(r: Request) -> np.ndarray:
    bargain, heavy = (r["rating"] > 0.3) & (r["price"] < 0), (r["weight"] > 0.5) ^ (r["age"] > 0)
    return -2.2 + 1.4 * bargain + 0.8 * heavy + 0.6 * (np.abs(r["price"]) < 0.3) + r["charm"]


def focus(r: Request) -> np.ndarray:
    """A user who knows what to look for gets candidates of few kinds, and clicks more on any of them."""
    alike = (r["kind"][:, :, None] == r["kind"][:, None]).mean((1, 2))
    return np.broadcast_to(-3.5 + 8 * alike[:, None], r["kind"].shape)


def variety(r: Request) -> np.ndarray:
    return -1.2 * above(r["kind"], np.equal) - 0.6 * above(r["kind"], np.equal, 2)


def anchoring(r: Request) -> np.ndarray:
    return 0.7 * above(r["price"], lambda own, other: other - own)


def cheaper(r: Request) -> np.ndarray:
    """Only whether it is cheaper than the last counts, and every earlier item of its kind tires."""
    return 0.9 * above(r["price"], np.less) - 0.7 * repeats(r["kind"])


def outfits(r: Request) -> np.ndarray:
    """One kind goes with the next, a brand tires, and a jump in weight puts off."""
    follows = above(r["kind"], lambda own, other: own == (other + 1) % KINDS)
    jump = above(r["weight"], lambda own, other: np.abs(own - other))
    return 0.9 * follows - 0.8 * repeats(r["brand"]) - 0.4 * jump


def contrast(r: Request) -> np.ndarray:
    """The items on both sides count."""
    better = sum(above(r["rating"], lambda own, other: np.tanh(own - other), lag) for lag in (1, -1))
    return 0.5 * better - 0.7 * sum(above(r["kind"], np.equal, lag) for lag in (1, -1))


@dataclass(frozen=True)
class Ranker:
    """It sorts by `knows`, and then may explore."""

    knows: Callable[[Request], np.ndarray] = lambda r: r["appeal"]
    score: Callable[[Request], np.ndarray] | None = None
    """What the log has as its score, if anything."""
    temperature: float = 0
    """Of a softmax that it draws from, with logged propensities."""
    swapped: float = 0
    """The share of lists in which two neighbours change places."""
    shuffled: float = 0
    """The share of lists in a random order."""
    propensities: bool = False

    def show(self, r: Request, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The order [B, N], and the chance of each pick given the earlier ones."""
        key = self.knows(r)
        rows, count = np.arange(len(key)), key.shape[1]
        order = usual = np.argsort(-key - self.temperature * rng.gumbel(size=key.shape))
        if self.temperature:
            weights = np.exp(np.take_along_axis(key, order, 1) / self.temperature)
            return order, weights / weights[:, ::-1].cumsum(1)[:, ::-1]
        order = np.where(rng.random((len(key), 1)) < self.shuffled, rng.permuted(usual, axis=1), usual)
        at = rng.integers(K - 1, size=len(rows := rows[rng.random(len(key)) < self.swapped]))
        order[rows, at], order[rows, at + 1] = order[rows, at + 1], order[rows, at]
        prefix = (1 - self.shuffled) * (order == usual).cumprod(1)
        prefix = prefix + self.shuffled / np.arange(count, 0, -1).cumprod()
        return order, np.minimum(prefix / np.c_[np.ones(len(key)), prefix[:, :-1]].clip(1e-300), 1)


@dataclass(frozen=True)
class World:
    appeal: Callable[[Request], np.ndarray] = plain
    neighbours: Callable[[Request], np.ndarray] | None = None
    attention: str = "position"
    """How it fades down a list: by `position`, in the `logit`, or in a `cascade` that a click may end."""
    ranker: Ranker = Ranker(shuffled=1)
    hidden: float = 0
    candidates: int = 8
    queries: int = 0
    """If any, each has its own candidates, and they their own hidden appeal."""
    drift: bool = False
    """The hidden appeal turns into another in the course of the log."""
    vectors: tuple[str, int] | None = None
    """How the log has the items' style and the users' taste, as `lists` or as `columns`, and their size."""
    identified: bool = True
    """Whether the log tells position from merit."""
    held_out: bool = False

    def requests(self, count: int, rng: np.random.Generator) -> Request:
        shape, fixed = (self.queries or count, self.candidates), np.random.default_rng(1)
        source = fixed if self.queries else rng
        items = source.random((shape[0], ITEMS), np.float32).argpartition(shape[1])[:, : shape[1]]
        query = rng.integers(self.queries, size=count) if self.queries else np.arange(count)
        first, last = source.normal(size=(2, *shape))[:, query]
        turn = np.linspace(0, np.pi / 2 * self.drift, count)[:, None]
        r = {name: column[items[query]] for name, column in CATALOGUE.items()}
        users = {"query_id": query, "favourite": rng.integers(KINDS, size=count)}
        users |= {"age": rng.normal(size=count), "taste": rng.normal(size=(count, 16))}
        r |= {name: column[:, None].repeat(shape[1], 1) for name, column in users.items()}
        r["hidden"] = self.hidden * (np.cos(turn) * first + np.sin(turn) * last)
        return r | {"appeal": self.appeal(r) + r["hidden"], "noise": rng.normal(size=first.shape)}

    def chances(self, r: Request, lists: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For `lists` [L, B, K]: the chance of a click, if a user gets there, and of then leaving."""
        rows, place = np.arange(lists.shape[1])[:, None], np.arange(K)
        shown = {
            name: r[name][rows, lists] for name in ("appeal", "kind", "brand", "price", "rating", "weight")
        }
        logit = shown["appeal"] + (self.neighbours(shown) if self.neighbours else 0)
        if self.attention == "cascade":
            return expit(logit) * 0.93**place, np.where(shown["kind"] < 2, 0.8, 0.4)
        fading = (
            expit(logit - 0.3 * place) if self.attention == "logit" else expit(logit) / (1 + place) ** 0.7
        )
        return fading, np.zeros_like(logit)

    def value(self, r: Request, lists: np.ndarray) -> np.ndarray:
        """Expected clicks, [L, B]."""
        click, leave = self.chances(r, lists)
        return click[..., 0] + (np.cumprod(1 - click * leave, -1)[..., :-1] * click[..., 1:]).sum(-1)

    def best(self, r: Request) -> np.ndarray:
        """The value of the best of all lists, [B]."""
        every = np.array([*permutations(range(self.candidates), K)])[:, None]
        parts = ({name: x[row : row + 1] for name, x in r.items()} for row in range(len(r["appeal"])))
        return np.array([self.value(part, every).max() for part in parts])

    def log(self, count: int, seed: int) -> tuple[Request, pl.DataFrame]:
        """Requests with their candidates in the logged order, and the log of them."""
        rng = np.random.default_rng(seed)
        order, propensities = self.ranker.show(r := self.requests(count, rng), rng)
        r = {name: x[np.arange(count)[:, None], order] for name, x in r.items()}
        click, leave = (x[0] for x in self.chances(r, np.tile(np.arange(K), (1, count, 1))))
        clicked = rng.random(click.shape) < click
        clicked[:, 1:] &= (clicked & (rng.random(click.shape) < leave)).cumsum(1)[:, :-1] == 0
        place = np.tile(np.arange(self.candidates), count)
        events = {
            "position": place + 1,
            "click": np.pad(clicked, ((0, 0), (0, self.candidates - K))).ravel() * 1,
        }
        events |= {"propensity": propensities.ravel()} if self.ranker.propensities else {}
        shown = (pl.when(pl.lit(place < K)).then(pl.lit(x)).alias(name) for name, x in events.items())
        return r, self.table(r).with_columns(shown)

    def table(self, r: Request) -> pl.DataFrame:
        names = ["item_id", "rating", "weight", "age", *["query_id"] * bool(self.queries)]
        columns = {name: r[name] for name in names} | {"price": 30 * np.exp(r["price"])}
        columns |= {
            name: np.char.add(name[0], r[name].astype(str)) for name in ("kind", "brand", "favourite")
        }
        columns |= {"ranker_score": self.ranker.score(r)} if self.ranker.score else {}
        frame = pl.DataFrame({name: x.ravel() for name, x in columns.items()})
        form, size = self.vectors or ("", 0)
        for name in ("style", "taste") * bool(size):
            parts = r[name][..., :size].reshape(-1, size)
            if form == "lists":
                frame = frame.with_columns(pl.Series(name, parts).arr.to_list())
            else:
                frame = frame.hstack(pl.DataFrame(parts, [f"{name}_{n}" for n in range(size)]))
        return frame.with_columns(list_id=pl.int_range(pl.len()) // self.candidates)


def appeal(r: Request) -> np.ndarray:
    return r["appeal"]


def blind(r: Request) -> np.ndarray:
    """All of the appeal but the price's part, which it has the wrong way round."""
    return r["appeal"] + 1.0 * r["price"]


def unranked(**settings) -> World:
    return World(**{"ranker": Ranker(), "candidates": K, "hidden": 0.7, "identified": False} | settings)


def ranked(ranker: Ranker, **settings) -> World:
    return World(**{"ranker": ranker, "candidates": K, "hidden": 0.7} | settings)


LIFT = {
    "weak hidden signal": unranked(hidden=0.2),
    "hidden signal": unranked(),
    "strong hidden signal": unranked(hidden=2),
    "fixed queries": unranked(queries=1000),
    "drift": unranked(queries=500, drift=True),
    "cascade, hidden signal": unranked(attention="cascade", candidates=8, held_out=True),
    "score": ranked(Ranker(score=appeal)),
    "noisy score": unranked(ranker=Ranker(score=lambda r: r["appeal"] + 0.5 * r["noise"])),
    "partial score": unranked(ranker=Ranker(score=lambda r: r["appeal"] - 0.4 * r["hidden"])),
    "score on each list's own scale": ranked(
        Ranker(score=lambda r: np.exp(r["appeal"] + r["noise"][:, :1])), candidates=8
    ),
    "slightly noisy score, cascade": ranked(
        Ranker(score=lambda r: 3 * r["appeal"] + 0.6 * r["noise"] + r["age"]),
        attention="cascade",
        held_out=True,
    ),
    "shuffled, only the request matters": World(focus),
    "softmax": ranked(Ranker(temperature=0.5, propensities=True)),
    "fixed queries, swaps": ranked(Ranker(swapped=0.1), queries=1000),
    "a tenth shuffled": ranked(Ranker(shuffled=0.1, propensities=True), held_out=True),
    "score, price misjudged": ranked(Ranker(blind, score=blind)),
    "score, variety": ranked(Ranker(score=appeal), neighbours=variety, candidates=8),
    "score, cascade, anchoring": ranked(
        Ranker(score=appeal, swapped=0.05), neighbours=anchoring, attention="cascade", held_out=True
    ),
    "sorted by rating": ranked(Ranker(lambda r: r["rating"] + 0.3 * r["price"])),
    "softmax, price misjudged": ranked(Ranker(blind, temperature=1, propensities=True), hidden=0.4),
    "fixed queries, swaps, price misjudged": ranked(
        Ranker(blind, swapped=0.2), queries=1000, hidden=0.3, held_out=True
    ),
}
RANKING = {
    "variety": World(personal, variety),
    "anchoring": World(personal, anchoring),
    "variety, anchoring, cascade": World(personal, lambda r: variety(r) + anchoring(r), "cascade"),
    "embeddings": World(tastes(8), vectors=("lists", 8)),
    "thresholds": World(thresholds),
    "cheaper than the last": World(personal, cheaper, "logit", held_out=True),
    "outfits": World(plain, outfits, held_out=True),
    "contrast": World(personal, contrast, "cascade", held_out=True),
    "embeddings as columns, variety": World(
        tastes(16), variety, "logit", vectors=("columns", 16), held_out=True
    ),
    "no neighbours": World(personal, attention="logit", held_out=True),
}
