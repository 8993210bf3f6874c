"""A made-up shop, whose true click chances are known.

`python examples/slate.py` writes a click log, `clicks.csv`, and new requests, `candidates.csv`.
It also writes `production.csv`, from a ranker with a score, and `proposed.csv`, with a ranking to judge.
`shopper` is its user as a simulator, for `playout slate online --simulator examples/slate.py:shopper`.

A shopper likes well-rated items and one kind in particular, tires of a kind that was just
shown, and finds an item cheap or dear by the price of the one above it.
"""

import numpy as np
import polars as pl

ITEMS, KINDS = 400, np.array(["bags", "coats", "hats", "shirts", "shoes"])
_catalogue = np.random.default_rng(0)
KIND = _catalogue.integers(len(KINDS), size=ITEMS)
PRICE = _catalogue.lognormal(3.5, 0.7, ITEMS).round(2)
RATING = _catalogue.uniform(1, 5, ITEMS).round(1)
CHARM = _catalogue.normal(0, 0.3, ITEMS)  # in no column: only clicks reveal it


def click_chances(lists: np.ndarray, items: np.ndarray) -> np.ndarray:
    """For list numbers [B] and the items that they show, [B, T]."""
    kind, price = KIND[items], np.log(PRICE[items])
    logit = -1.6 + 0.5 * (RATING[items] - 3) + CHARM[items] + (kind == lists[:, None] % len(KINDS))
    logit[:, 1:] += 0.6 * (price[:, :-1] - price[:, 1:]) - 1.2 * (kind[:, 1:] == kind[:, :-1])
    return 0.85 ** np.arange(items.shape[1]) / (1 + np.exp(-logit))


def shopper(list_ids: np.ndarray, items: np.ndarray, responses: np.ndarray) -> np.ndarray:
    """The chance of a click on the last of `items`. It is halved just after a click."""
    sated = responses[:, -1] if responses.shape[1] else 0
    return click_chances(list_ids.astype(int), items.astype(int))[:, -1] * 0.5**sated


def click_log(lists: int, seed: int = 0) -> pl.DataFrame:
    """Each request has 5 to 8 candidates. The shop shows 4, at random but favouring the well rated."""
    rng, rows = np.random.default_rng(seed), []
    for number in range(lists):
        items = rng.choice(ITEMS, rng.integers(5, 9), replace=False)
        items = items[np.argsort(-0.3 * RATING[items] - rng.gumbel(size=len(items)))]
        weights = np.exp(0.3 * RATING[items])
        propensities = weights / weights[::-1].cumsum()[::-1]
        clicks = rng.random(4) < click_chances(np.array([number]), items[None, :4])[0]
        for place, item in enumerate(items):
            shown = (place + 1, int(clicks[place]), propensities[place]) if place < 4 else (None, None, None)
            rows.append(
                (
                    number,
                    item,
                    *shown,
                    KINDS[KIND[item]],
                    PRICE[item],
                    RATING[item],
                    KINDS[number % len(KINDS)],
                )
            )
    names = ["list_id", "item_id", "position", "click", "propensity", "kind", "price", "rating", "favourite"]
    return pl.DataFrame(rows, schema=names, orient="row")


def production_log(lists: int) -> pl.DataFrame:
    """The ranker knows each item's charm, which is in no column, and overlooks the shopper's favourite."""
    rng = np.random.default_rng(2)
    items = np.array([rng.choice(ITEMS, 6, replace=False) for _ in range(lists)])
    scores = 0.5 * RATING[items] + CHARM[items] + rng.normal(0, 0.2, items.shape)
    items, scores = (np.take_along_axis(x, np.argsort(-scores), 1) for x in (items, scores))
    clicks = rng.random(items.shape) < click_chances(np.arange(lists), items)
    (number, place), items = np.indices(items.shape).reshape(2, -1), items.ravel()
    shown = {"list_id": number, "item_id": items, "position": place + 1, "click": clicks.ravel().astype(int)}
    features = {"kind": KINDS[KIND[items]], "price": PRICE[items], "rating": RATING[items]}
    known = {"favourite": KINDS[number % len(KINDS)], "ranker_score": scores.ravel().round(3)}
    return pl.DataFrame(shown | features | known)


if __name__ == "__main__":
    (log := click_log(10_000)).write_csv("clicks.csv")
    click_log(100, seed=1).drop("position", "click", "propensity").write_csv("candidates.csv")
    production_log(10_000).write_csv("production.csv")
    appeal = pl.col("rating") + 2 * (pl.col("kind") == pl.col("favourite"))
    rank = appeal.rank("ordinal", descending=True).over("list_id")
    log.with_columns(new_rank=pl.when(rank <= 4).then(rank)).write_csv("proposed.csv")
