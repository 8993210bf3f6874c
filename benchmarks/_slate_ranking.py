"""How near the served lists come to the best ones, from 50,000 random lists, beside LightGBM.

The gap runs from sorting by the true appeal, which no pointwise ranker can know, to the best of all lists.
"""

import tempfile

import lightgbm
import numpy as np
import polars as pl
from _slate import mean, on_each_seed
from _slate_lift import served, trained
from _slate_worlds import RANKING, K, World
from _timing import print_table

LISTS, REQUESTS = 50_000, 600


def pointwise_lightgbm(world: World, log: pl.DataFrame, requests: dict) -> np.ndarray:
    """Its scores at the top. A tenth of the log stops it, and says whether it gets the items' ids."""
    shown, new = log.drop_nulls("position"), world.table(requests).with_columns(position=1)
    rows = pl.concat([shown.select(new.columns), new], how="vertical_relaxed").drop("list_id")
    rows = rows.with_columns(pl.col(pl.String).rank("dense"))
    for name in [name for name, dtype in rows.schema.items() if dtype == pl.List]:
        parts = np.array(rows[name].to_list())
        rows = rows.drop(name).hstack(pl.DataFrame(parts, [f"{name}_{n}" for n in range(parts.shape[1])]))
    settings = {
        "objective": "binary",
        "num_leaves": 15,
        "min_data_in_leaf": 100,
        "num_threads": 1,
        "verbose": -1,
    }
    clicks, cut, fits = shown["click"].to_numpy(), len(shown) * 9 // 10, []
    for table in (rows, rows.drop("item_id")):
        x, kinds = (
            table.to_numpy(),
            [n for n, name in enumerate(table.columns) if name in ("item_id", "kind", "brand", "favourite")],
        )
        train, dev = (
            lightgbm.Dataset(x[a:b], clicks[a:b], categorical_feature=kinds)
            for a, b in ((0, cut), (cut, len(shown)))
        )
        model = lightgbm.train(
            settings, train, 1000, [dev], callbacks=[lightgbm.early_stopping(20, verbose=False)]
        )
        fits.append((model.best_score["valid_0"]["binary_logloss"], model.predict(x[len(shown) :])))
    return min(fits, key=lambda fit: fit[0])[1].reshape(-1, world.candidates)


def measure(name: str, seed: int) -> dict[str, float]:
    world = RANKING[name]
    log, requests = world.log(LISTS, seed)[1], world.requests(REQUESTS, np.random.default_rng(100 + seed))
    with tempfile.TemporaryDirectory() as folder:
        ours = served(world, trained(world, log, folder, seed), requests)
    keys = {"lightgbm": pointwise_lightgbm(world, log, requests), "pointwise": requests["appeal"]}
    found = {who: world.value(requests, np.argsort(-key)[None, :, :K]).mean() for who, key in keys.items()}
    return found | {"ours": ours, "best": world.best(requests).mean()}


def row(case: tuple[str], found: dict[str, list]) -> list[str]:
    world, (ours, pointwise, best) = (
        RANKING[case[0]],
        (np.array(found[x]) for x in ("ours", "pointwise", "best")),
    )
    closed = mean((ours - pointwise) / (best - pointwise), ".0%") if world.neighbours else "no gap"
    clicks = (f"{np.mean(found[who]):.3f}" for who in ("lightgbm", "pointwise", "ours", "best"))
    return [case[0] + " (held out)" * world.held_out, *clicks, closed]


def main(names: list[str]) -> None:
    results = on_each_seed(measure, [(name,) for name in names])
    header = ["World", "LightGBM", "True appeal", "Playout", "Best", "Gap closed"]
    print_table(
        f"True clicks a list, from {LISTS:,} logged lists", header, (row(*result) for result in results)
    )
