"""Values that the original code computed, or that its authors published."""

import math
from dataclasses import replace

import numpy as np
import pytest

from playout.domains import mouselab
from playout.domains.mouselab.agent import Agent
from playout.domains.mouselab.beliefs import outcomes_of, parse_belief
from playout.domains.mouselab.config import EnvConfig
from playout.domains.mouselab.env_files import NAMED, env_of
from playout.domains.mouselab.people import read_people
from playout.domains.mouselab.policies import Policy
from tests.domains.mouselab.helpers import GOLDEN, q_of, saved, text

COLUMNS = ["voi_myopic", "vpi_action", "vpi_full", "quality_ev", "quality_std", "depth"]


def cases(*names):
    every = [case for name in names for case in GOLDEN[name]]
    return pytest.mark.parametrize("case", every, ids=lambda case: case["env"])


def exactly(expected):
    return pytest.approx(expected, abs=1e-8, rel=0)


def settings(case):
    env = case["env"] if case["env"] in NAMED else saved(GOLDEN["envs"][case["env"]])
    found = {"env": env, "cost": case.get("cost", 1)}
    found |= {"belief": text(case["state"])} if "state" in case else {}
    return found | ({"policy": saved({"weights": case["x"]}, "x.json")} if "x" in case else {})


def expected_q(case, env):
    if "Q" in case:
        return {int(action): value for action, value in case["Q"].items()}
    return {node: case["Q_by_depth"][env.tree.depths[node] - 1] for node in range(1, env.stop)} | {
        env.stop: 0
    }


def env_for(case):
    return env_of(EnvConfig(env=settings(case)["env"], cost=case.get("cost", 1)))


@pytest.mark.parametrize("name", sorted(NAMED.keys() & GOLDEN["envs"].keys()))
def test_named_environments(name):
    ours, theirs = (env_of(EnvConfig(env=source)) for source in (name, saved(GOLDEN["envs"][name])))
    assert ours.tree == theirs.tree
    assert (ours.values == theirs.values).all()
    assert ours.probs == pytest.approx(theirs.probs, abs=1e-15)


@cases("features")
def test_features_and_tie_sets(case):
    *clicks, stop = mouselab.features(**settings(case)).iter_rows(named=True)
    assert {str(row["action"]) for row in clicks} == case["clicks"].keys()
    for row in clicks:
        assert [row[name] for name in COLUMNS] == exactly(case["clicks"][str(row["action"])])
        assert (row["is_term"], row["term_reward"]) == (0, 0)
    assert [stop[name] for name in ("is_term", "term_reward", *COLUMNS)] == exactly(
        [1, case["term_reward"], *[0] * 6]
    )
    env = env_for(case)
    choices = Agent(env, Policy.bmps(GOLDEN["stored_x"])).choices(
        np.array([parse_belief(env, text(case["state"]))])
    )
    assert np.flatnonzero(choices).tolist() == case["policy_choices"]


@cases("realised_stop_reward")
def test_realised_stop_reward(case):
    env = replace(env_for(case), term_belief=False)
    belief, truth = (
        np.array([parse_belief(env, text(case["state"]))]),
        np.array([outcomes_of(env, case["truth"])]),
    )
    played = Agent(env, Policy.weighing(is_term=1), belief).play(belief, 1, 0, truths=truth)
    assert played.returns.item() == exactly(case["reward"])


@cases("optimal", "optimal_full_trees")
def test_optimal_values(case):
    table = mouselab.solve(**settings(case))
    assert table["value"][0] == exactly(case["V"])
    assert q_of(table) == exactly(expected_q(case, env_for(case)))


@cases("published")
def test_published_values(case):
    assert mouselab.solve(**settings(case))["value"][0] == exactly(case["V"])


@cases("policy_exact", "policy_exact_full_trees")
def test_a_policys_exact_values(case):
    env, q = env_for(case), q_of(mouselab.q(**settings(case)))
    assert q == exactly(expected_q(case, env))
    belief = np.array([parse_belief(env, text(case["state"]))]) if "state" in case else env.blank()
    choices = np.flatnonzero(Agent(env, Policy.bmps(case["x"])).choices(belief))
    assert np.mean([q[action] for action in choices]) == exactly(case["V"])


@cases("policy_monte_carlo")
def test_simulated_returns(case):
    mean = mouselab.simulate(**settings(case), repeats=20_000)["util"].mean()
    assert mean == pytest.approx(case["mean"], abs=3 * case["se"])


@cases("q_job_monte_carlo")
def test_sampled_q(case):
    table = mouselab.q(**settings(case), samples=1000)
    assert table["action"].to_list() == list(map(int, case["q"]))
    for (mean, error), row in zip(case["q"].values(), table.iter_rows(named=True), strict=True):
        assert row["q"] == pytest.approx(mean, abs=3.5 * math.hypot(error, row["se"]))
        assert row["se"] == pytest.approx(error, rel=0.25)


def test_likelihood_of_peoples_clicks(data):
    known, folder = GOLDEN["human_likelihood"], data / "mouselab"
    env = env_of(EnvConfig(env=str(folder / "structure/312_2_4_24.json"), priors="high_increasing"))
    people = read_people(env, folder / "mouselab-mdp.csv", folder / "rewards/312_2_4_24.json")
    beliefs, actions, _ = people.decisions(env)
    counts = (
        len(people.clicks),
        people.labels["pid"].n_unique(),
        len(actions),
        len(np.unique(beliefs, axis=0)),
    )
    assert counts == (known["trials"], known["participants"], known["decisions"], known["distinct_beliefs"])
    assert people.labels["score"].mean() == exactly(known["mean_score"])
    optimal = Agent(env, Policy()).choices(beliefs)[np.arange(len(actions)), actions]
    assert optimal.mean() == exactly(known["share_optimal"])

    # The same clicks in a form that is quicker to read again and again.
    rewards = env.rewards(people.truths).tolist()
    rows = [
        {"clicks": own, "state_rewards": truth} for own, truth in zip(people.clicks, rewards, strict=True)
    ]
    common = {"data": saved(rows, "clicks.json"), "env": "high_increasing", "folds": 0}
    for point in known["loglik"]:
        fixed = mouselab.fit(
            **common, models=["optimal"], temperature=point["temperature"], lapse=point["lapse"]
        )
        assert fixed["loglik"].item() == exactly(point["value"])
    best, uniform = mouselab.fit(**common, models=["optimal", "random"]).iter_rows(named=True)
    assert uniform["loglik"] == exactly(known["loglik_uniform"])
    assert (best["temperature"], round(best["lapse"], 4)) == (0, known["best_found"]["lapse"])
    assert best["loglik"] == pytest.approx(known["best_found"]["value"], abs=1e-3)
