"""A lift is shown only where the log tells position from merit, for a run's own lists or for anyone's."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

import playout
from benchmarks._slate_worlds import LIFT, RANKING, K, Ranker, World, appeal, ranked
from playout import InputError
from playout.domains import slate
from playout.domains.slate.estimates import doubt
from playout.domains.slate.ordering import Ordering

WORLDS = LIFT | {
    "shuffled": RANKING["variety"],
    "few queries": World(ranker=Ranker(swapped=0.5), candidates=K, hidden=0.7, queries=40),
    "few queries, drift": World(ranker=Ranker(), candidates=K, hidden=1, queries=40, drift=True),
    "all hidden, few queries": World(ranker=Ranker(lambda r: r["hidden"]), hidden=1, queries=40),
    "mostly shuffled": ranked(Ranker(shuffled=0.7, propensities=True)),
    "a rank for a score": ranked(Ranker(score=lambda r: (-r["appeal"]).argsort().argsort())),
}


@pytest.mark.parametrize(
    ("world", "basis", "why"),
    [
        ("shuffled", "shuffling", ""),
        ("score", "ranker", ""),
        ("sorted by rating", "ranker", ""),
        ("softmax", "propensities", ""),
        ("few queries", "queries", ""),
        ("mostly shuffled", "weights", ""),
        ("hidden signal", None, "A ranker ordered these lists by more than the columns"),
        ("strong hidden signal", None, "may well lose to the logged order"),
        ("noisy score", None, "Log the final score"),
        ("a rank for a score", None, "Log the score itself"),
        ("few queries, drift", None, "changes over time"),
        ("all hidden, few queries", None, "keeps its items in place"),
    ],
)
def test_the_basis_of_a_lift_is_found_or_its_lack_explained(world, basis, why, read):
    score = "ranker_score" if WORLDS[world].ranker.score else None
    data = read(WORLDS[world].log(1500, 0)[1], score_column=score, test_share=0.5)
    ordering = Ordering(data, lambda lists: torch.zeros(lists.rows.shape), data.part("test"))
    assert ordering.basis == basis
    assert why in doubt(ordering.figures)
    assert bool(doubt(ordering.figures)) == (basis is None)


def test_a_hidden_signal_shows_no_lift_and_with_the_score_the_best_order_is_kept(cli):
    (log := ranked(Ranker(score=appeal)).log(2000, 0)[1]).write_csv("log.csv")
    said = cli("slate", "train", "log.csv", "--ignore-columns", "ranker_score", "--fit-steps", 40).out
    assert "No lift can be shown" in said
    assert "--score-column" in said
    assert "by the judge" not in said
    found, page = (Path("runs/slate-1", name).read_text() for name in ("run.json", "report.html"))
    result = json.loads(found)["result"]
    assert f"No gain can be shown: clicks a list, as logged {result['logged']:.4g}." in said
    assert ("<dt>logged</dt>" in page, "<dt>lift</dt>" in page) == (True, False)
    run = playout.train(
        slate.SlateConfig(log=Path("log.csv"), score_column="ranker_score", fit_steps=40), "run"
    )
    assert run.evaluate().metrics["keeps_order"]
    served = slate.load("run").rerank(log.head(500).sample(fraction=1, shuffle=True, seed=0))
    assert served["rank"].equals(served["position"], check_dtypes=False)


@pytest.mark.parametrize("learner", ["search", "supervised"])
def test_no_lift_is_shown_where_only_the_request_matters(learner):
    LIFT["shuffled, only the request matters"].log(12_000, 0)[1].write_parquet(log := Path("log.parquet"))
    small = {"evaluators": 1, "judges": 2} if learner == "supervised" else {}
    config = slate.SlateConfig(log=log, learner=learner, fit_steps=200, steps=20, test_share=0.5, **small)
    found = playout.train(config, "run").evaluate().metrics
    assert found["by_shuffling"]
    assert not found["lift_shown"]
    if learner == "search":
        assert found["evaluator_claim"] > 1.1 * found["logged"]
        assert found["lift_low"] < 0 < found["lift_high"]
    else:
        assert "Some requests get more clicks whatever is shown" in doubt(found)


def test_nor_by_the_judges_of_a_fitted_simulator():
    LIFT["shuffled, only the request matters"].log(12_000, 0)[1].write_parquet(log := Path("log.parquet"))
    config = slate.SlateOnlineConfig(log=log, fit_steps=200, steps=1, judges=2, test_share=0.5)
    found = playout.train(config, "run").evaluate().metrics
    assert (found["request_effect"], found["lift_shown"]) == (True, False)


def test_nor_for_a_ranking_that_makes_its_lists_look_like_those_of_good_requests():
    requests, log = LIFT["shuffled, only the request matters"].log(6000, 0)
    kind = requests["kind"]
    commonest_first = np.lexsort([kind, -(kind[:, :, None] == kind[:, None]).sum(2)])
    log.with_columns(new=commonest_first.argsort().ravel() + 1).write_parquet(path := Path("log.parquet"))
    found = slate.evaluate(slate.EvaluateConfig(log=path, rank_column="new")).metrics
    assert found["lift_low"] < 0 < found["lift_high"]


def test_a_ranking_that_knows_more_than_the_columns_is_judged_against_a_baseline(cli, monkeypatch):
    monkeypatch.setattr("playout.domains.slate.evaluation._UPDATES", 30)
    world = World(hidden=1, candidates=6)
    requests, log = world.log(2000, 0)
    orders = {"new": np.argsort(-requests["appeal"]), "old": np.argsort(-requests["rating"])}
    log.with_columns(**{name: x.argsort().ravel() + 1 for name, x in orders.items()}).write_csv("log.csv")
    new, old = (world.value(requests, x[None, :, :K]).mean() for x in orders.values())
    found = json.loads(
        cli("slate", "evaluate", "log.csv", "--rank-column", "new", "--baseline-column", "old", "--json").out
    )
    assert found["ci95"][0] < new < found["ci95"][1]
    assert 0 < found["lift_low"] < new - old < found["lift_high"]
    assert found["lift_shown"]


def open_bandit(rows=6000):
    """One row for each impression. The ranking to judge puts items 0, 1 and 2 first, and 3 nowhere."""
    rng, chances = np.random.default_rng(0), np.array([0.1, 0.2, 0.3, 0.4])
    item, position = rng.choice(4, rows, p=chances), rng.integers(1, 4, rows)
    columns = {
        "item_id": item,
        "position": position,
        "click": (rng.random(rows) < 0.6 / position / (1 + item)) * 1,
    }
    rank = pl.when(pl.col("item_id") < 3).then(pl.col("item_id") + 1)
    return pl.DataFrame(columns | {"propensity_score": chances[item]}).with_columns(rank=rank)


def test_propensities_by_item_and_position_give_the_textbook_estimates():
    (log := open_bandit()).write_csv("log.csv")
    result = slate.evaluate(slate.EvaluateConfig(log=Path("log.csv"), rank_column="rank"))
    weights = ((log["rank"] == log["position"]).fill_null(False) / log["propensity_score"]).to_numpy()
    clicks = log["click"].to_numpy()
    assert result.metrics["ips"] == pytest.approx(np.mean(weights * clicks))
    assert (
        result.mean_return
        == pytest.approx(result.metrics["snips"])
        == pytest.approx(weights @ clicks / weights.sum())
    )
    assert result.ci95[0] < np.mean([0.6, 0.6 / 4, 0.6 / 9]) < result.ci95[1]
    assert result.metrics["lift_shown"]


def test_a_ranking_that_the_logging_policy_never_shows_gets_no_number():
    open_bandit().with_columns(rank=pl.when(pl.col("rank") < 3).then("rank")).write_csv("log.csv")
    with pytest.raises(InputError, match="the propensities do not cover the new lists"):
        slate.evaluate(slate.EvaluateConfig(log=Path("log.csv"), rank_column="rank"))


@pytest.mark.parametrize("kind", ["sequential", "item-position"])
def test_shown_items_alone_give_no_off_policy_number(kind, cli):
    log = World(ranker=Ranker(shuffled=1, propensities=True)).log(1500, 0)[1].drop_nulls()
    (log if kind == "sequential" else log.with_columns(propensity=1 / 8)).write_csv("log.csv")
    flags = ["--propensity-kind", kind, "--headline", "off-policy", "--fit-steps", 4, "--json"]
    found = json.loads(cli("slate", "train", "log.csv", *flags).out)
    assert found["missing_support"]
    assert not found["off_policy"]
    assert not found.keys() & {"ips", "snips", "cascade_ips", "cascade_snips", "doubly_robust"}


@pytest.mark.parametrize(
    ("ranks", "message"),
    [("0.7", "should be a rank"), ("1", "more than one row with new 1"), (None, "empty throughout")],
)
def test_bad_ranks_are_refused(ranks, message, shop, cli):
    shop.with_columns(new=pl.lit(ranks, pl.String)).write_csv("log.csv")
    assert message in cli("slate", "evaluate", "log.csv", "--rank-column", "new", status=2).err
