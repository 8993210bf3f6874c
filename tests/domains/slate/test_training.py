import json
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import playout
from examples.slate import click_chances, click_log
from playout import InputError
from playout.domains import slate
from playout.domains.slate import SlateConfig, SlateOnlineConfig
from playout.domains.slate.findings import Words, in_words
from playout.trainer import loop
from playout.trainer.results import Evaluation

TINY = {"fit_steps": 4, "judges": 2, "width": 8, "steps": 4, "eval_every": 2, "checkpoint_every": 2}
SMALL = {"fit_steps": 100, "judges": 2, "evaluators": 1, "steps": 100, "batch_size": 32, "best_of": 1}


def scalars(run):
    folders = Path(run.path).rglob("tensorboard")
    return {tag for folder in folders for tag in EventAccumulator(str(folder)).Reload().Tags()["scalars"]}


def trap(lists, items, responses):
    """`bait` has the highest chance of a click, 0.8, but nothing after it is clicked."""
    chance = np.select([items[:, -1] == "bait", items[:, -1] == "good"], [0.8, 0.7], 0.5)
    return chance * ~(items[:, :-1] == "bait").any(1)


def mood(lists, items, responses):
    """The first response is 0 or 2 at random. After a 2 only `good` earns; after a 0, only `bait`."""
    if not responses.shape[1]:
        return np.tile([0.5, 0, 0.5], (len(items), 1))
    return np.eye(3)[2 * (items[:, -1] == np.where(responses[:, 0], "good", "bait"))]


def trap_log(repeats=100):
    """Every ordered pair of three items, `repeats` times, with clicks in the exact proportions."""
    rows = []
    for order in permutations(["bait", "good", "dull"]):
        chances = [trap(None, np.array([order[:n]]), None)[0] for n in (1, 2)]
        for n in range(repeats):
            first, second = (
                int(turn % 10 < 10 * chance) for turn, chance in zip((n, n // 10), chances, strict=True)
            )
            shown = [(1, first, 1 / 3), (2, second, 1 / 2), (None, None, None)]
            rows += [(f"{order}{n}", item, *cells) for item, cells in zip(order, shown, strict=True)]
    pl.DataFrame(rows, ["list_id", "item_id", "position", "click", "propensity"], orient="row").write_csv(
        "log.csv"
    )
    return Path("log.csv")


def order_of(run, **more):
    ranked = slate.load(run.path).rerank({"item_id": ["dull", "bait", "good"], **more})
    return ranked.filter(pl.col("rank") > 0).sort("rank")["item_id"].to_list()


def test_the_default_run_lifts_the_true_clicks_and_its_interval_holds_the_truth(trained):
    lists = trained.sample(greedy=True)
    truth = (
        click_chances(lists["list_id"].cast(int).to_numpy(), np.array(lists["items"].to_list(), int))
        .sum(1)
        .mean()
    )
    result = trained.evaluate()
    assert truth > 1.15 * result.metrics["logged"]
    assert result.ci95[0] < truth < result.ci95[1]
    assert result.metrics["lift_shown"]
    assert not result.metrics["off_policy"]
    assert result.metrics["auc"] > result.metrics["position_auc"] + 0.1
    assert result.metrics["by_propensities"]
    assert trained.evaluate(best_of=2).metrics["evaluator_claim"] < result.metrics["evaluator_claim"]


@pytest.mark.parametrize(
    "settings",
    [
        {"learner": "rloo"},
        {"learner": "ppo", "evaluator": "transformer", "evaluators": 2, "pessimism": 1.0},
        {"learner": "q", "generator": "gru", "steps": 200},
        {"learner": "double-q", "from_logs": True},
        {"learner": "supervised"},
    ],
    ids=lambda settings: settings["learner"],
)
def test_a_planner_finds_the_best_list_and_a_greedy_model_takes_the_bait(settings):
    run = playout.train(SlateConfig(log=trap_log(), **SMALL | settings), "run")
    if settings["learner"] == "supervised":
        assert order_of(run)[0] == "bait"
    else:
        assert order_of(run) == ["good", "bait"]
    expected = {
        "train/rl_reward",
        "train/rl_loss",
        "train/loss",
        "test/auc",
        "test/seq_rmse",
        "test/seq_correlation",
    }
    assert expected | ({"train/rl_1st_Q"} if "q" in settings["learner"] else set()) <= scalars(run)
    assert any(tag.startswith("eps_greedy_sampling/reward-") for tag in scalars(run))


def test_the_search_does_not_take_the_bait():
    assert order_of(playout.train(SlateConfig(log=trap_log(), fit_steps=150), "run")) == ["good", "bait"]


def test_evolution_strategies_find_the_best_list():
    settings = SMALL | {"learner": "es", "steps": 40, "batch_size": 2, "eval_every": 10}
    assert order_of(playout.train(SlateConfig(log=trap_log(), **settings), "run")) == ["good", "bait"]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.003 + 0.047 * left**2 for left in (1, 0.75, 0.5, 0.25)]),
        ({"first_entropy": 1.6, "entropy": 0.0}, [1.6, 0.9, 0.4, 0.1]),
        ({"entropy": 0.01}, []),
    ],
)
def test_the_entropy_bonus_falls_unless_only_its_last_weight_is_given(settings, weights):
    playout.train(SlateConfig(log=trap_log(10), learner="rloo", **TINY | settings), "run")
    lines = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    assert [x["train/entropy_weight"] for x in lines if "train/entropy_weight" in x] == pytest.approx(weights)


def test_with_enough_matching_lists_the_off_policy_estimate_leads():
    run = playout.train(SlateConfig(log=trap_log(500), test_share=0.5, **SMALL), "run")
    result, truth = run.evaluate(), 0.7 + 0.8
    assert order_of(run) == ["good", "bait"]
    assert result.metrics["off_policy"]
    assert result.metrics["effective_sample_size"] == pytest.approx(250, abs=30)
    assert result.mean_return == result.metrics["doubly_robust"] == pytest.approx(truth, abs=0.08)
    assert result.ci95[0] < truth < result.ci95[1]


def test_a_log_that_never_moves_its_items_shows_no_lift(cli):
    rows = [(n, place, f"{n % 5}-{place}", int(n % 7 < 2 * place)) for n in range(300) for place in (1, 2, 3)]
    pl.DataFrame(rows, ["list_id", "position", "item_id", "click"], orient="row").write_csv("log.csv")
    printed = cli("slate", "train", "log.csv", "--steps", 4, "--fit-steps", 10, "--judges", 2).out
    assert "No lift can be shown" in printed
    assert "keeps its items in place (100% of the time)" in printed


@pytest.mark.parametrize(("lists", "words"), [(slice(None), "trained on"), (slice(600), "partly repeats")])
def test_lists_that_training_has_seen_are_not_called_held_out_and_show_no_lift(lists, words, cli):
    pl.read_csv(log := trap_log())[lists].write_csv("train.csv")
    brief = ["--steps", 2, "--fit-steps", 2, "--judges", 2, "--width", 8]
    printed = cli("slate", "train", "train.csv", "--test-log", log, *brief, "--out", "run").out
    assert words in printed
    for text in (printed, Path("run/report.html").read_text(), cli("eval", "run", "--problems", log).out):
        assert "Training has seen" in text
        assert not any(claim in text for claim in ("Held out", "Difference", "Evaluator's", "Off policy"))


def test_another_log_that_numbers_its_lists_alike_is_held_out():
    for seed in (0, 1):
        click_log(200, seed=seed).write_csv(f"{seed}.csv")
    run = playout.train(SlateConfig(log=Path("0.csv"), test_log=Path("1.csv"), **TINY), "run")
    assert run._recipe.split() == "held out"
    assert "auc" in run.evaluate().metrics


def test_small_rates_keep_their_digits():
    figures = {"baseline": 0.000412, "lift": 0.000031, "lift_low": 0.00001, "lift_high": 0.00005}
    result = Evaluation(9, 0.000443, (0.0004, 0.0005), 3, figures | {"lift_shown": True})
    words = in_words(result, Words())
    assert words.startswith("0.000443 clicks a list (95% interval 0.000400 to 0.000500)")
    assert "a lift of 0.0000310 (+7.5%)" in words
    assert str(Evaluation(9, 0.0004, None, 1, {"success": 0.0004})).startswith("success 0.040%")


def test_a_large_kl_cost_keeps_the_logging_policys_order():
    log = pl.read_csv(trap_log())
    usual = log.filter(pl.col("list_id").str.starts_with("('dull', 'good'"))
    copies = (usual.with_columns(pl.col("list_id") + f"-{n}") for n in range(10))
    pl.concat([log, *copies]).drop("propensity").write_csv("log.csv")
    run = playout.train(SlateConfig(log=Path("log.csv"), kl_coef=5, **SMALL | {"steps": 60}), "run")
    divergences = pl.read_ndjson("run/metrics.jsonl")["train/kl"].drop_nulls()
    assert divergences[-5:].mean() < divergences[:5].mean() / 10
    assert order_of(run) == ["dull", "good"]


def test_grades_with_no_order_are_ranked_by_relevance(cli):
    rng = np.random.default_rng(0)
    lines = (
        f"{g} qid:{q} 1:{g + rng.normal(0, 0.1):.2f} 2:{rng.random():.2f}\n"
        for q in range(60)
        for g in (0, 0, 1, 3, 2)
    )
    Path("a.txt").write_text("".join(lines))
    result = json.loads(
        cli(
            "slate",
            "train",
            "a.txt",
            "--steps",
            30,
            "--fit-steps",
            40,
            "--judges",
            2,
            "--out",
            "run",
            "--json",
        ).out
    )
    assert result["ndcg"] > 0.98 > result["given_ndcg"]
    Path("b.txt").write_text("0 qid:1 1:1\n0 qid:1 1:3\n0 qid:1 1:2\n")
    assert [
        row["rank"] for row in json.loads(cli("slate", "rerank", "run", "b.txt", "--json").out)["candidates"]
    ] == [3, 1, 2]


ONLINE = {"steps": 6, "round_batches": 10, "batch_size": 64, "learning_rate": 0.02}


@pytest.mark.parametrize("from_logs", [False, True], ids=["online", "batch"])
@pytest.mark.parametrize("learner", ["mbcal", "q", "double-q", "sarsa", "mc", "supervised"])
def test_each_online_learner_but_the_greedy_one_avoids_the_trap(learner, from_logs):
    more = {"epsilon": 0.5} | ({} if learner == "supervised" else {"gamma": 1.0})
    more |= {} if learner in ("supervised", "mbcal") else {"target_every": 5}
    config = SlateOnlineConfig(
        log=trap_log(),
        simulator=f"{__file__}:trap",
        learner=learner,
        from_logs=from_logs,
        **ONLINE,
        **more,
    )
    run = playout.train(config, "run")
    rounds = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert rounds[-1]["inference/test_sim_responses"] == pytest.approx(
        0.8 if learner == "supervised" else 1.5
    )
    own = {"train/env_loss", "train/credit_loss"} if learner == "mbcal" else set()
    assert {"inference/sim_responses", "inference/test_sim_responses"} | own <= scalars(run)


def test_an_online_policy_reacts_to_responses_of_several_levels():
    run = playout.train(
        SlateOnlineConfig(log=trap_log(10), simulator=f"{__file__}:mood", learner="q", **ONLINE), "run"
    )
    assert order_of(run, click=[2, None, None]) == ["dull", "good"]
    assert order_of(run) == ["dull", "bait"]
    with pytest.raises(InputError, match="--trust-code"):
        playout.load("run")


def test_a_fitted_simulator_teaches_the_best_order_and_has_its_own_judges():
    settings = ONLINE | {"steps": 10, "batch_size": 256, "epsilon": 0.5, "fit_steps": 100, "judges": 2}
    run = playout.train(SlateOnlineConfig(log=trap_log(500), learner="q", test_share=0.5, **settings), "run")
    result = run.evaluate()
    assert order_of(run) == ["good", "bait"]
    assert [result.mean_return, result.metrics["simulator_claim"]] == pytest.approx([1.5, 1.5], abs=0.1)
    assert result.mean_return != result.metrics["simulator_claim"]


@pytest.mark.parametrize(
    ("config", "stop"),
    [
        (SlateConfig(log=Path("log.csv"), score_column="rating", **TINY), "run"),
        (SlateConfig(log=Path("log.csv"), learner="q", batch_size=1, **TINY), "evaluator"),
        (
            SlateConfig(log=Path("log.csv"), learner="q", batch_size=7, expand=1, select_by="judge", **TINY),
            "run",
        ),
        (
            SlateConfig(log=Path("log.csv"), kl_coef=0.1, evaluator="transformer", batch_size=7, **TINY),
            "logger",
        ),
        (
            SlateOnlineConfig(log=Path("log.csv"), simulator="lstm", round_batches=2, batch_size=1, **TINY),
            "run",
        ),
    ],
    ids=["search", "evaluator", "generator", "logger", "online"],
)
def test_a_run_that_dies_in_any_phase_resumes_without_its_log_to_the_same_reranker(
    config, stop, shop, monkeypatch
):
    shop.write_csv("log.csv")
    playout.train(config, "unbroken")
    save = loop.save_checkpoint

    def dying(folder, step, *rest):
        if (folder.parent.name, step) == (stop, 4):
            raise KeyboardInterrupt
        save(folder, step, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(loop, "save_checkpoint", dying)
        playout.train(config, "run")
    with pytest.raises(InputError, match="has not finished"):
        slate.load("run")
    Path("log.csv").unlink()
    playout.resume("run")
    served = "policy/reranker.safetensors"
    assert Path("run", served).read_bytes() == Path("unbroken", served).read_bytes()
    ends = [
        json.loads(Path(run, "metrics.jsonl").read_text().splitlines()[-1]) | {"seconds": 0}
        for run in ("run", "unbroken")
    ]
    assert ends[0] == ends[1]
    if (
        vars(config).get("select_by") == "judge"
    ):  # it selects on lists with borrowed items, and draws real ones
        assert ends[0]["dev/return"] != ends[0]["dev/judge"]


def faulty(lists, items, responses):
    return np.full(len(items), 1.5)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (SlateConfig(log=Path(), headline="off-policy"), "has no propensity column"),
        (SlateConfig(log=Path(), learner="ppo", from_logs=True), "ppo learns from its own lists"),
        (SlateConfig(log=Path(), learner="q", kl_coef=1), "means nothing to q"),
        (SlateConfig(log=Path(), learner="search", expand=1), "expand is a setting of generators"),
        (SlateConfig(log=Path(), evaluators=1, pessimism=1), "so that they can disagree"),
        (SlateOnlineConfig(log=Path(), simulator="rnn"), "should be gru, lstm or MODULE:NAME"),
        (SlateOnlineConfig(log=Path(), click_column="rating"), "whole responses"),
        (
            SlateOnlineConfig(log=Path(), simulator=f"{__file__}:faulty"),
            "should return the chance of a click",
        ),
    ],
)
def test_settings_that_cannot_work_leave_no_run(config, message, shop):
    shop.drop_nulls().drop("propensity").write_csv("log.csv")
    with pytest.raises(InputError, match=message):
        playout.train(replace(config, log=Path("log.csv")), "run")
    assert [path.name for path in Path().iterdir()] == ["log.csv"]
