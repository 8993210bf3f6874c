"""The evaluator on real clicks, beside LightGBM. CLARA2's sessions from 19721 on are held out.

The evaluator has its defaults. The generator and the judge, which come after it, are cut short.
"""

import json
import tempfile

import lightgbm
import numpy as np
import polars as pl
from _slate import data_folder, each, mean, on_each_seed
from _timing import print_table

import playout
from playout.domains.slate import SlateConfig
from playout.domains.slate.data.formats import Roles, open_log
from playout.domains.slate.metrics import click_metrics

LOG, FIRST_TEST_SESSION, TEST_LISTS, LISTS = "clara2_log.tsv.gz", 19721, 6314, 31_564
FIGURES = ("auc", "log_loss", "list_correlation", "list_rmse")


def measure(seed: int) -> dict[str, float]:
    config = SlateConfig(
        log=data_folder() / LOG,
        learner="rloo",
        split="time",
        test_share=TEST_LISTS / LISTS,
        steps=50,
        judges=3,
        seed=seed,
        device="cpu",
    )
    with tempfile.TemporaryDirectory() as folder:
        result = json.loads((playout.train(config, folder).path / "run.json").read_text())["result"]
    assert result["episodes"] == TEST_LISTS
    return result


def with_history(rows: pl.DataFrame, past: pl.DataFrame) -> pl.DataFrame:
    """Clicks over expected clicks in the `past`, for the result and for its query."""
    clicks, expected = pl.col("click").sum(), pl.col("rate").sum()
    results = past.group_by("query", "item_id").agg(coec=(clicks + 1) / (expected + 1), seen=expected)
    queries = past.group_by("query").agg(query_coec=(clicks + 1) / (expected + 1))
    rows = rows.join(results, ["query", "item_id"], "left").join(queries, "query", "left")
    return rows.with_columns(pl.col("coec", "query_coec").fill_null(1), pl.col("seen").fill_null(0))


def peer() -> dict[str, float]:
    [table] = open_log(data_folder() / LOG, Roles()).pieces
    rows, session = table.frame, pl.col("session").cast(int)
    rates = rows.filter(session < FIRST_TEST_SESSION).group_by("position").agg(rate=pl.col("click").mean())
    rows = rows.join(rates, "position")
    past, inputs = rows.filter(session < FIRST_TEST_SESSION), ["position", "coec", "seen", "query_coec"]
    train = pl.concat(
        with_history(past.filter(session % 5 == n), past.filter(session % 5 != n)) for n in range(5)
    )
    test = with_history(rows.filter(session >= FIRST_TEST_SESSION), past)
    settings = {
        "objective": "binary",
        "learning_rate": 0.05,
        "num_leaves": 15,
        "min_data_in_leaf": 100,
        "verbose": -1,
    }
    model = lightgbm.train(
        settings, lightgbm.Dataset(train[inputs].to_numpy(), train["click"].to_numpy()), 200
    )
    owner = np.unique(test["list_id"].cast(int), return_inverse=True)[1]
    return click_metrics(
        model.predict(test[inputs].to_numpy()), test["click"].cast(float).to_numpy(), owner, 1
    )


if __name__ == "__main__":
    [(_, found)], theirs = on_each_seed(measure, [()]), peer()
    rows = [
        ["Position alone", *(f"{found[f'position_{name}'][0]:.4f}" for name in FIGURES)],
        ["LightGBM", *(f"{theirs[name]:.4f}" for name in FIGURES)],
        ["Playout", *(mean(found[name], ".4f") for name in FIGURES)],
    ]
    print_table("CLARA2", ["Model", "AUC", "Log loss", "List correlation", "List RMSE"], rows)
    print(f"\nThe judge's lift: {each(found['lift'], '+.3f')}. Shown: {each(found['lift_shown'], '')}.")
    print(f"Items keep their positions {found['fixed_positions'][0]:.0%} of the time.")
