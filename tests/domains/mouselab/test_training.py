import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import playout
from playout import Forced, InputError, check_task, rollout
from playout.domains import mouselab
from playout.domains.mouselab import MouselabConfig, recipe
from playout.domains.mouselab.agent import Agent
from playout.domains.mouselab.bmps import BMPSPolicy
from playout.domains.mouselab.config import EnvConfig
from playout.domains.mouselab.env_files import env_of
from playout.domains.mouselab.policies import NAMED
from playout.domains.mouselab.task import MouselabTask
from tests.domains.mouselab.helpers import BREADTH_FIRST, SMALL, envs, q_of, saved, saved_rows, trial

pytest.importorskip("optuna")


@pytest.fixture(autouse=True)
def _few_problems(monkeypatch):
    monkeypatch.setattr(recipe, "_SPLITS", {"train": 20_000, "dev": 256, "test": 1024})


def replay(env, truths, actions):
    """The kernel's actions, taken in the tensor task."""
    policy = BMPSPolicy(env)
    policy.weights.zero_()
    forced = Forced(torch.from_numpy(env.tree.numbers[actions]))
    return rollout(MouselabTask(env), policy, torch.from_numpy(truths), choose=forced, rng=torch.Generator())


@given(envs(), st.booleans(), st.randoms())
def test_the_tensor_task_is_the_kernels_twin(env, term_belief, random):
    names = random.sample(env.tree.names, env.stop)
    env = replace(env, term_belief=term_belief, tree=replace(env.tree, names=tuple(names)))
    truths, agent = env.draw(20, np.random.default_rng(0)), Agent(env, NAMED["random"])
    played = agent.play(env.blank(20), 1, 0, truths=truths, keep=env.stop)
    episodes = replay(env, truths, played.actions[:, 0])
    assert episodes.returns.numpy() == pytest.approx(played.returns[:, 0], abs=1e-4)
    assert episodes.lengths.tolist() == (played.clicks[:, 0] + 1).tolist()
    legal = episodes.flatten(episodes.legal).numpy()[:, env.tree.numbers]
    assert (legal == np.isfinite(agent.scores(episodes.flatten(episodes.obs).belief.numpy()))).all()


def test_the_tensor_task_keeps_the_contract_and_draws_one_best_path():
    env = env_of(EnvConfig(env=saved(SMALL), term_belief=False, one_path=True))
    truths = np.array([[0, 1, 2, 1, 0, 0, 2]] * 4000, np.int16)
    check_task(MouselabTask(env), torch.from_numpy(truths))
    values, counts = replay(env, truths, np.full((4000, 1), env.stop)).returns.unique(return_counts=True)
    assert values.tolist() == [-10, 2, 6, 10]
    assert (counts / 4000).tolist() == pytest.approx([0.25] * 4, abs=0.03)


@pytest.mark.parametrize("form", ["stop", "cost"])
def test_the_search_beats_myopia_and_its_run_is_a_policy(cli, form):
    # One branch starts well ahead, so no single click can change the choice and the myopic policy makes none.
    env = saved(
        {"branching": [2, 1, 1], "levels": [{"values": [-4, 4]}] * 3, "nodes": {"4": {"values": [0, 8]}}}
    )
    settings = {"env": env, "cost": 0.25}
    flags = "--env", env, "--cost", 0.25, "--form", form, "--steps", 12, "--batch-size", 5000
    result = json.loads(cli("mouselab", "train", *flags, "--out", "run", "--json").out)
    myopic, trained = (
        mouselab.simulate(**settings, policy=name, repeats=50_000)["util"].mean()
        for name in ("myopic", "run")
    )
    assert trained > myopic + 0.1
    assert "trained with --cost 0.25" in cli("mouselab", "q", "--env", env, "--policy", "run").err
    assert trained == pytest.approx(result["exact_return"], abs=0.1)
    assert 0.9 * result["optimal_return"] < result["exact_return"] <= result["optimal_return"] + 1e-9
    assert result["mean_return"] == pytest.approx(result["exact_return"], abs=0.6)


def test_a_resumed_search_equals_an_unbroken_one_without_the_users_files():
    people = saved_rows([trial([3, 2], [0, 2, -2, 8, 0, -8, 8]), trial([], [0, 2, 2, 0, 0, 0, 8])])
    config = MouselabConfig(
        env=saved(BREADTH_FIRST), objective="yoked", data=people, batch_size=400, steps=12
    )
    playout.train(config, "unbroken")
    playout.train(replace(config, steps=10), "resumed")
    yoked = mouselab.yoked(people, env="env.json", policy="unbroken", repeats=2000)["q"].mean()
    assert json.loads(Path("unbroken/run.json").read_text())["selected"]["dev_return"] == pytest.approx(
        yoked, abs=0.3
    )
    Path("env.json").unlink(), Path(people).unlink()
    run = playout.resume("resumed", steps=12)
    one, other = (Path(name, "metrics.jsonl").read_text().splitlines() for name in ("unbroken", "resumed"))
    assert [json.loads(row) | {"seconds": 0} for row in one] == [
        json.loads(row) | {"seconds": 0} for row in other
    ]
    assert Path("unbroken/policy/weights.json").read_text() == Path("resumed/policy/weights.json").read_text()
    row = run.sample(problems=saved([{"stateRewards": [0, 2, 2, 8, 8, 8, 8]}], "trials.json")).row(
        0, named=True
    )
    assert row["actions"][0] in (3, 4, 5, 6)
    assert row["actions"][-1] == 7


@pytest.mark.parametrize("learner", ["ppo", "rloo", "grpo"])
def test_the_engines_learners_learn_to_plan(learner):
    env = saved({"branching": [3], "levels": [{"values": [-10, 10]}]})
    config = MouselabConfig(env=env, learner=learner, steps=20, batch_size=128, width=32)
    found = playout.train(config, "run").evaluate()
    assert found.metrics["optimal_return"] == max(q_of(mouselab.solve(env="env.json")).values())
    assert found.mean_return > 0.85 * found.metrics["optimal_return"]
    with pytest.raises(InputError, match="holds a network"):
        mouselab.simulate(env="env.json", policy="run")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objective": "yoked"}, "go together"),
        ({"learner": "ppo", "form": "cost"}, "form is a setting of bayes"),
        ({"learning_rate": 0.1}, "means nothing to bayes"),
        ({"env": "missing.json"}, "there is no environment"),
    ],
)
def test_bad_settings_leave_no_run(settings, message):
    with pytest.raises(InputError, match=message):
        playout.train(MouselabConfig(**settings), "run")
    assert not any(Path().iterdir())
