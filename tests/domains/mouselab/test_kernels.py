"""The compiled code against the plain reference, on trees of any shape and under every rule."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import playout
from benchmarks.mouselab_reference import Reference
from playout.domains.mouselab import agent, reduction
from playout.domains.mouselab.agent import Agent, features_of
from playout.domains.mouselab.config import EnvConfig
from playout.domains.mouselab.env_files import env_of
from playout.domains.mouselab.kernels.features import FEATURES
from playout.domains.mouselab.policies import NAMED, Policy
from playout.domains.mouselab.reduction import Reduction
from tests.domains.mouselab.helpers import SMALL, as_values, envs, saved, walk

POLICIES = [
    *NAMED.values(),
    Policy.bmps([0.5, 0.05, 1, 2, 1]),
    Policy.bmps([0, 0, 0, 1, 1], cost_weight=1.5),
    Policy.weighing(is_term=2, quality_std=1),
    Policy.weighing(is_term=1.5, depth=1, quality_ev=0.2),
    replace(NAMED["best_first"], aspiration=6, pruning=-1),
    replace(NAMED["depth_first"], gap=3),
    replace(NAMED["breadth_first"], depth_limit=1),
]
seeds = st.integers(0, 99)


def assert_exact(env, policy, beliefs):
    reference = Reference(env, policy)
    for belief, q in zip(beliefs, Agent(env, policy, beliefs).q(beliefs), strict=True):
        values, last = as_values(env, belief)
        expected = {action: reference.q(values, last, action) for action in reference.legal(values)}
        assert {action: x for action, x in enumerate(q) if not np.isnan(x)} == pytest.approx(
            expected, abs=1e-9
        )


@settings(max_examples=120)
@given(envs(), seeds, st.integers(0, 2))
def test_the_sweep_is_exact(env, seed, start):
    assert_exact(env, NAMED["optimal"], walk(env, seed)[min(start, env.stop - 1) :])


@given(envs(), seeds, st.sampled_from([1, 4, 12]))
def test_the_general_solver_is_exact(env, seed, most_forms):
    with patch.object(reduction, "_MOST_FORMS", most_forms):
        assert_exact(env, NAMED["optimal"], walk(env, seed))


@settings(max_examples=150)
@given(envs(), st.sampled_from(POLICIES[1:]), seeds, st.sampled_from([4, 1000]))
def test_a_policys_q_is_exact(env, policy, seed, most_forms):
    with patch.object(reduction, "_MOST_FORMS", most_forms):
        assert_exact(env, policy, walk(env, seed))


def test_free_clicks_are_exact():
    env = env_of(EnvConfig(env=saved(SMALL), cost=0))
    assert_exact(env, NAMED["optimal"], walk(env, 0))


def test_a_hash_table_that_grows_gives_what_a_plain_one_does(monkeypatch):
    env, policy = env_of(EnvConfig(env="low_constant")), Policy.bmps([3, 0, 2, 1, 1])
    plain = Agent(env, policy).q(env.blank())
    monkeypatch.setattr(agent, "_PLAIN_TABLE", 0)
    np.testing.assert_array_equal(Agent(env, policy).q(env.blank()), plain)


@given(envs(), seeds)
def test_features_follow_their_definitions(env, seed):
    beliefs, reference = walk(env, seed), Reference(env, NAMED["random"])
    for belief, found in zip(beliefs, features_of(env, beliefs), strict=True):
        for action, expected in reference.features(*as_values(env, belief)).items():
            assert found[action].tolist() == pytest.approx([expected.get(f, 0) for f in FEATURES], abs=1e-9)


@settings(max_examples=100)
@given(envs(), st.sampled_from(POLICIES), seeds, st.sampled_from([4, 1000]))
def test_a_rollout_takes_the_policys_actions_and_pays_by_the_rules(env, policy, seed, most_forms):
    truths, reference = env.draw(4, np.random.default_rng(seed)), Reference(env, policy)
    with patch.object(reduction, "_MOST_FORMS", most_forms):
        played = Agent(env, policy).play(env.blank(4), 5, seed, truths=truths, keep=env.stop)
    for row, repeat in np.ndindex(4, 5):
        belief, spent = env.blank()[0], 0.0
        for action in played.actions[row, repeat, : played.clicks[row, repeat] + 1]:
            values, last = as_values(env, belief)
            assert action in reference.choices(values, last)
            if action != env.stop:
                spent += reference.cost(values, last, action)
                belief[action], belief[-1] = truths[row, action], action if env.distance_cost else 0
        assert action == env.stop
        assert played.returns[row, repeat] == pytest.approx(reference.stop_value(values) - spent)


@pytest.mark.parametrize("memoized", [True, False])
@pytest.mark.parametrize("policy", ["optimal", "random", "myopic", "best_first"])
def test_rollouts_break_ties_evenly_and_average_to_the_exact_value(policy, memoized, monkeypatch):
    monkeypatch.setattr(Agent, "_memoized", memoized)
    env = env_of(EnvConfig(env=saved(SMALL | {"branching": [3, 2]}), cost=0.3))
    player = Agent(env, NAMED[policy])
    returns, _, first = player.play(env.blank(), 50_000, 0, keep=1)
    choices = player.choices(env.blank())[0]
    assert np.bincount(first.ravel(), minlength=env.stop + 1) / 50_000 == pytest.approx(
        choices / choices.sum(), abs=0.008
    )
    assert returns.mean() == pytest.approx(player.value(), abs=4 * returns.std() / 50_000**0.5)


def test_what_the_memo_holds_does_not_change_a_rollout():
    env, policy = env_of(EnvConfig()), Policy.bmps([2, 0, 1, 1, 1])
    used = Agent(env, policy)
    used.play(env.blank(), 20_000, 1)
    fresh, again = (
        player.play(env.blank(), 2000, 0, keep=17).actions for player in (Agent(env, policy), used)
    )
    assert (fresh == again).all()


def test_one_best_path_is_drawn_uniformly():
    # One leaf under the root, and two under its other child: three paths, which all tie.
    graph = {0: {"a": [0, 1], "b": [0, 2]}, 1: {}, 2: {"a": [0, 3], "b": [0, 4]}, 3: {}, 4: {}}
    tree = saved({"graph": graph, "levels": [{"values": [-1, 1]}, {"values": [-9, 9]}]})
    env, truth = env_of(EnvConfig(env=tree, term_belief=False, one_path=True)), np.array([[0, 0, 1, 0, 1]])
    paid = Agent(env, Policy.weighing(is_term=1)).play(env.blank(), 30_000, 0, truths=truth).returns
    values, counts = np.unique(paid, return_counts=True)
    assert values.tolist() == [-8, -1, 10]
    assert counts / 30_000 == pytest.approx([1 / 3] * 3, abs=0.01)


@pytest.mark.parametrize(
    ("name", "most"), [("low_constant", 82), ("constant_high", 141), ("high_increasing", 174)]
)
def test_branches_fall_into_few_classes(name, most):
    env = env_of(EnvConfig(env=name))
    [group] = Reduction(env, env.blank()[0], reduction.Detail.VALUE).groups
    assert len(group.beliefs) <= most


@pytest.mark.parametrize("user_cache", [True, False])
def test_kernels_run_from_a_folder_that_cannot_be_written(user_cache):
    shutil.copytree(Path(playout.__file__).parent, "playout", ignore=shutil.ignore_patterns("__pycache__"))
    Path("playout/domains/mouselab/kernels/__pycache__").touch()  # a file in the way stops even the superuser
    Path("home").mkdir() if user_cache else Path("home").touch()
    variables = {key: value for key, value in os.environ.items() if not key.startswith(("NUMBA_", "XDG_"))}
    script = """if True:
        import numpy as np
        from playout.domains.mouselab.kernels.solvers import Values, rehash
        new = Values(np.full(4, -1), np.zeros(4))
        rehash(Values(np.array([-1, 5]), np.array([0.0, 2.5])), new)
        print(new.values[new.keys == 5])
    """
    variables |= {"HOME": str(Path("home").resolve()), "PYTHONPATH": "."}
    done = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True)
    assert done.stdout == "[2.5]\n", done.stderr
    assert any(Path().rglob("*.nbi")) == user_cache
