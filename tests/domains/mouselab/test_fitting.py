import json
import math

import numpy as np
import polars as pl
import pytest
from scipy.optimize import minimize
from scipy.special import expit, softmax

from playout.domains import mouselab
from playout.domains.mouselab.agent import Agent
from playout.domains.mouselab.config import EnvConfig
from playout.domains.mouselab.env_files import env_of
from playout.domains.mouselab.policies import NAMED
from tests.domains.mouselab.helpers import SMALL, saved, saved_rows, trial


def noisy_person(pid, trials, cost, temperature, lapse):
    """Rows of a person who follows the model, and their decisions as (Q* of the legal actions, index)."""
    env, rng = env_of(EnvConfig(env=saved(SMALL), cost=cost)), np.random.default_rng(pid)
    agent, rows, decisions = Agent(env, NAMED["optimal"]), [], []
    for truth in env.draw(trials, rng):
        belief, clicks = env.blank(), []
        while not clicks or clicks[-1] != env.stop:
            legal = np.flatnonzero(env.legal(belief))
            q = agent.q(belief)[0, legal]
            index = rng.choice(len(q), p=(1 - lapse) * softmax(q / temperature) + lapse / len(q))
            decisions.append((q, index))
            clicks.append(int(legal[index]))
            belief[0, clicks[-1]] = truth[clicks[-1] % env.stop]
        rows.append(trial(clicks[:-1], env.rewards(truth).tolist(), pid=pid))
    return rows, decisions


@pytest.mark.parametrize(("temperature", "lapse"), [(0.3, 0.2), (2.0, 0.0), (0.05, 0.6)])
def test_the_fit_is_as_good_as_a_general_optimisers(temperature, lapse):
    rows, decisions = noisy_person(0, 60, 1, temperature, lapse)
    q = np.array([np.pad(q, (0, 7 - len(q)), constant_values=-np.inf) for q, _ in decisions])
    chosen, chance = (np.arange(len(q)), [index for _, index in decisions]), 1 / np.isfinite(q).sum(1)

    def loglik(temperature, lapse):
        return np.log((1 - lapse) * softmax(q / temperature, axis=1)[chosen] + lapse * chance).sum()

    rival = minimize(
        lambda x: -loglik(math.exp(x[0]), expit(x[1])), [math.log(temperature), -1], method="Nelder-Mead"
    )
    found = mouselab.fit(saved_rows(rows), env="env.json", models=["optimal"]).row(0, named=True)
    assert found["loglik"] >= -rival.fun - 1e-4
    assert found["loglik"] == pytest.approx(loglik(max(found["temperature"], 1e-6), found["lapse"]))
    assert found["bic"] == pytest.approx(2 * math.log(len(q)) - 2 * found["loglik"])
    assert found["r2"] == pytest.approx(1 - found["loglik"] / np.log(chance).sum())


def test_each_persons_cost_is_recovered(cli):
    rows = saved_rows(noisy_person(11, 150, 0.5, 0.1, 0.05)[0] + noisy_person(3, 150, 1.5, 0.1, 0.05)[0])
    flags = "--env", "env.json", "--per-person", "--costs", 0.25, 0.5, 1, 1.5, 2, "--workers", 2
    printed = json.loads(cli("mouselab", "fit", rows, *flags, "--out", "fits.csv", "--json").out)
    fits = pl.read_csv("fits.csv")
    assert fits.filter(model="optimal").select("pid", "cost", "parameters").rows() == [
        (3, 1.5, 3),
        (11, 0.5, 3),
    ]
    assert [(row["model"], row["best_for"]) for row in printed["models"]] == [
        ("optimal", 2),
        ("myopic", 0),
        ("random", 0),
    ]
    assert fits.group_by("model").agg(pl.sum("heldout_loglik")).sort("heldout_loglik")["model"].to_list() == [
        "random",
        "myopic",
        "optimal",
    ]


def test_a_simulated_search_is_recovered_with_its_levels(cli):
    flags = "--policy", "best_first", "--aspiration", 8, "--pruning", -2, "--repeats", 300
    cli(
        "mouselab",
        "simulate",
        "--env",
        saved(SMALL | {"levels": [{"values": [-3, -1, 4]}, {"values": [-8, 0, 8]}]}),
        *flags,
        "--record",
        "--out",
        "played.csv",
    )
    models = ["optimal", "depth_first", "breadth_first", "best_first"]
    fits = mouselab.fit(
        "played.csv", env="env.json", models=models, aspirations=[4, 8, 99], prunings=[-99, -2]
    )
    best = fits.sort("bic").row(0, named=True)
    assert [best[key] for key in ("model", "aspiration", "pruning", "temperature", "lapse")] == [
        "best_first",
        8,
        -2,
        0,
        0,
    ]


def test_held_out_trials_are_scored_by_a_fit_that_has_not_seen_them():
    # At this cost the optimal policy stops at once. Nine trials do so, and one clicks first.
    rows = saved_rows([trial([])] * 9 + [trial([1])])
    found = mouselab.fit(rows, env=saved(SMALL), cost=50, models=["optimal"], temperature=0, folds=10).row(
        0, named=True
    )

    def loglik(lapse, stops, clicks):
        return stops * math.log(1 - lapse * 6 / 7) + clicks * math.log(lapse / 7 * (1 - lapse * 5 / 6))

    lapse = max(np.linspace(0.001, 1, 20_000), key=lambda lapse: loglik(lapse, 8, 1))
    # Without the odd trial no lapse is seen in nine decisions, and Laplace's rule gives 1/11.
    assert found["heldout_loglik"] == pytest.approx(9 * loglik(lapse, 1, 0) + loglik(1 / 11, 0, 1), abs=1e-3)
