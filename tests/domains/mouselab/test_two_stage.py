import json
import math
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize

from playout import InputError
from playout.domains import mouselab
from playout.domains.mouselab.agent import Agent
from playout.domains.mouselab.config import EnvConfig
from playout.domains.mouselab.env_files import env_of
from playout.domains.mouselab.fitting.belief_features import BeliefFeatures
from playout.domains.mouselab.fitting.models import find_model
from playout.domains.mouselab.kernels.two_stage import log_likelihoods, probabilities, room_for
from tests.domains.mouselab.helpers import SMALL, as_values, envs, saved, saved_rows, trial, walk
from tests.domains.mouselab.twins import TwoStageTwin

SATISFICER = {"lapse": 0.1, "beta_best": 0.5, "theta_stop": -2.5, "beta_satisfice": 0.3}
NAMES = [
    "stop",
    "best+satisfice+gap",
    "depth+expand+prob_best+prob_better",
    "best+breadth+prune",
    "limit",
    "best+expand+gap+prune+limit",
    "optimal+stop",
    "myopic+stop+expand+satisfice",
]


def played(name, x, repeats, seed=0):
    fits = pl.DataFrame({"model": name} | x)
    return mouselab.simulate(
        env=saved(SMALL), policy=name, fits=fits, repeats=repeats, record=True, seed=seed
    )


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=12)
@given(envs(), st.integers(0, 99))
def test_probabilities_equal_the_twins_and_gradients_their_differences(name, env, seed):
    model, beliefs = find_model(name, EnvConfig()), walk(env, seed)
    scores = Agent(env, model.policy).scores(beliefs) if model.policy else None
    design = model.design(BeliefFeatures(env, beliefs), {}, scores)
    values = np.random.default_rng(seed).uniform(0.1, 2, len(design.places)) * (-1) ** seed
    x = {key: v if "theta" in key else abs(v) for key, v in zip(design.places, values, strict=True)}
    x["lapse"] /= 5
    vectors, rows = design.vectors(np.tile([*x.values()], (len(beliefs), 1))), np.arange(len(beliefs))
    probabilities(
        design.terms, room := room_for(design.terms, vectors), rows, vectors, found := 0.0 * beliefs
    )
    twin = TwoStageTwin(env, x, model.policy and name.partition("+")[0])
    for belief, probs in zip(beliefs, found, strict=True):
        expected = twin.probabilities(*as_values(env, belief))
        assert probs == pytest.approx([expected.get(action, 0) for action in range(env.stop + 1)], abs=1e-7)

    rows, actions = np.ascontiguousarray(np.nonzero(env.legal(beliefs)))
    nudges = 1e-5 * np.eye(len(x))
    points = design.vectors(np.array([*x.values()]) + np.vstack([0 * nudges[0], nudges, -nudges]))
    problems, logliks, slopes = (
        np.tile([0, 0, len(rows)], (len(points), 1)),
        np.zeros(len(points)),
        0 * points,
    )
    counts = np.ones((1, len(rows)))
    log_likelihoods(design.terms, room, rows, actions, counts, problems, points, logliks, slopes)
    assert logliks[0] == pytest.approx(np.log(found[rows, actions]).sum())
    differences = np.subtract(*logliks[1:].reshape(2, -1)) / 2e-5
    assert slopes[0, [*design.places.values()]] == pytest.approx(differences, rel=1e-4, abs=1e-4)


def test_the_fit_is_the_twins_maximum_and_near_the_truth():
    people, env = played("best+satisfice", SATISFICER, 400), env_of(EnvConfig(env="env.json"))
    found = mouselab.fit(people, env="env.json", models=["best+satisfice"]).row(0, named=True)
    assert {key: found[key] for key in SATISFICER} == pytest.approx(SATISFICER, rel=0.3)
    assert found["bic"] == pytest.approx(4 * math.log(found["decisions"]) - 2 * found["loglik"])

    found = mouselab.fit(few := people.head(25), env="env.json", models=["best+satisfice"]).row(0, named=True)

    def loss(values):
        return -TwoStageTwin(env, dict(zip(SATISFICER, values, strict=True))).loglik(few)

    rival = minimize(loss, [*SATISFICER.values()], bounds=[(1e-6, 1), (0, 9), (None, None), (0, 9)])
    assert found["loglik"] == pytest.approx(-loss([found[key] for key in SATISFICER]))
    assert found["loglik"] >= -rival.fun - 1e-3


def test_a_weak_prior_keeps_a_weight_finite_where_the_rule_is_never_broken():
    given = {"data": saved_rows([trial([2, 5])] * 5), "env": saved(SMALL), "models": ["depth"], "folds": 0}
    free, shrunk = (mouselab.fit(**given, shrink=x).row(0, named=True) for x in (False, True))
    assert 2 < shrunk["beta_depth"] < free["beta_depth"] / 2
    trials = pl.DataFrame({"clicks": [[2, 5]] * 5, "state_rewards": [[0, 2, 8, 0, -2, -8, 8]] * 5})
    assert shrunk["loglik"] == pytest.approx(
        TwoStageTwin(env_of(EnvConfig(env="env.json")), shrunk).loglik(trials)
    )


def test_each_held_out_trial_is_scored_by_a_fit_to_the_others():
    people, env = played("best+satisfice", SATISFICER, 6, seed=1), env_of(EnvConfig(env="env.json"))
    given = {"env": "env.json", "models": ["best"], "lapse": 0.2}
    found, expected = mouselab.fit(people, folds=6, **given).row(0, named=True), 0
    for row in range(6):
        x = mouselab.fit(people[[x for x in range(6) if x != row]], folds=0, **given).row(0, named=True)
        expected += TwoStageTwin(env, x).loglik(people[row])
    assert (found["lapse"], found["parameters"]) == (0.2, 2)
    assert found["heldout_loglik"] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    ("name", "x"),
    [
        ("depth+prune", {"beta_depth": 1.0, "theta_stop": -2.0, "beta_prune": 0.5, "theta_prune": 1.0}),
        ("optimal+stop", {"cost": 0.5, "beta_q": 2.0, "beta_q_stop": 0.7}),
    ],
)
def test_simulated_people_choose_as_the_twin_says_and_pay_the_tasks_cost(name, x):
    people, x = played(name, x | {"lapse": 0.1}, 6000), x | {"lapse": 0.1}
    twin = TwoStageTwin(
        env_of(EnvConfig(env="env.json", cost=x.get("cost", 1))), x, "cost" in x and "optimal"
    )
    first = people["clicks"].list.first().fill_null(7).to_numpy()
    expected = twin.probabilities(twin.start)
    assert np.bincount(first)[1:] / 6000 == pytest.approx([*expected.values()], abs=0.02)
    for util, clicks, rewards in people.head(20).select("util", "clicks", "state_rewards").rows():
        belief = [reward if node in (0, *clicks) else None for node, reward in enumerate(rewards)]
        assert util == pytest.approx(twin.stop_value(belief) - len(clicks))


def test_a_fitted_policy_is_simulated_with_its_noise_and_each_persons_cost():
    x = {"pid": ["a", "b"], "cost": [0.25, 1.5], "temperature": [0.1, 0.3], "lapse": [0.05, 0.2]}
    people = played("optimal", x, 1000)
    fits = mouselab.fit(people, env="env.json", models=["optimal"], per_person=True, costs=[0.25, 1, 1.5])
    assert fits["pid"].to_list() == x.pop("pid")
    for name, values in x.items():
        assert fits[name].to_list() == pytest.approx(values, rel=0.3)


def test_a_users_function_adds_terms_to_either_stage(cli):
    Path("mine.py").write_text("def twin(f): return {'worst': -f.quality_ev, 'content': f.term_reward}")
    played("best+satisfice", SATISFICER, 100).write_parquet("people.parquet")
    flags = "--env", "env.json", "--out", "fits.csv"
    cli("mouselab", "fit", "people.parquet", *flags, "--models", "best+satisfice", "stop+mine.py:twin")
    ours, theirs = pl.read_csv("fits.csv").iter_rows(named=True)
    assert [theirs[key] for key in ("loglik", "beta_worst", "beta_content")] == pytest.approx(
        [ours["loglik"], -ours["beta_best"], ours["beta_satisfice"]], rel=1e-2
    )
    built_in, own = (
        mouselab.simulate(env="env.json", policy=name, fits="fits.csv", repeats=200)["observations"]
        for name in ("best+satisfice", "stop+mine.py:twin")
    )
    assert (built_in == own).mean() > 0.95


def test_code_that_only_a_file_names_is_not_run(cli):
    Path("mine.py").write_text("open('ran', 'w').close()")
    Path("fits.csv").write_text("model,lapse\nmine.py:f,0.1")
    Path("fit.toml").write_text("models = ['best+mine.py:f']")
    assert "list it in --models" in cli("mouselab", "recover", "fits.csv", status=2).err
    assert "--trust-code" in cli("mouselab", "fit", "fits.csv", "--config", "fit.toml", status=2).err
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("f.depth", "should return a dict"),
        ("{'x': f.depth[:, 1:]}", r"x should have the shape \(2, 7\)"),
        ("{'x': f.gap + float('inf')}", "x should be finite"),
        ("{'gap': f.gap}", "a term named 'gap', which is taken"),
        ("{'x': f.height}", "failed: AttributeError"),
    ],
)
def test_a_users_mistake_is_named(body, message):
    Path("mine.py").write_text(f"def part(f): return {body}")
    with pytest.raises(InputError, match=message):
        mouselab.fit(saved_rows([trial([1])]), env=saved(SMALL), models=["mine.py:part"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit people.csv --models best+satisfy", "has no part 'satisfy'"),
        ("fit people.csv --models depth+breadth", "contradict each other"),
        ("fit people.csv --models optimal+expand", "as in optimal+expand+stop"),
        ("simulate --policy best+gap", "give its parameters as --fits"),
        ("simulate --policy depth --fits fits.csv", "have no model 'depth'; they have best, stop"),
        ("simulate --policy best --fits fits.csv", "should give beta_best"),
        ("simulate --policy stop --fits fits.csv", "a lapse of 2"),
        ("compare people.csv --policy best --fits fits.csv", "no row of best for pid 1"),
        ("recover fits.csv --out fits.csv", "is also the input"),
    ],
)
def test_a_bad_model_exits_with_2(cli, arguments, message):
    saved_rows([trial([1])])
    Path("fits.csv").write_text("pid,model,lapse,theta_stop\n5,best,0.1,0\n5,stop,2,0")
    assert message in cli("mouselab", *arguments.split(), "--env", saved(SMALL), status=2).err


def test_compare_plays_each_person_by_their_own_fit(cli):
    # The first stops at once, and the second clicks everything.
    Path("fits.csv").write_text("pid,model,lapse,theta_stop\n1,stop,0,99\n2,stop,0,-99")
    rows = saved_rows([trial([1, 2]), trial([], pid=2), trial([4], pid=2), trial([1], pid=2)])
    flags = "compare", rows, "--env", saved(SMALL), "--policy", "stop", "--fits", "fits.csv", "--json"

    def table(by, *more):
        return pl.DataFrame(json.loads(cli("mouselab", *flags, "--by", by, *more).out)["table"])

    assert table("depth").select("depth", "people", "policy").rows() == [(1, 0.75, 1.5), (2, 0.25, 3)]
    counts = table("clicks", "--picture", "clicks.svg")
    assert counts["people"].to_list() == [0.25, 0.5, 0.25, 0, 0, 0, 0]
    assert counts["policy"].to_list() == [0.25, 0, 0, 0, 0, 0, 0.75]
    assert counts.filter(pl.col("people").is_between("people_low", "people_high")).height == 7
    assert table("value").select("value", "people").rows() == [(0, 0.4), (2, 0.5), (10, 1)]
    assert "chance of stopping" in Path("clicks.svg").read_text()
