import json
import random
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import FlattenObservation

import playout
from playout import InputError
from playout.domains.gym import GymConfig

TAXI, CLIFF = (
    max(x for x in gymnasium.registry if x.startswith(name)) for name in ("Taxi-", "CliffWalking-")
)


class Picky(gymnasium.Env):
    """Numbers its actions from -1, forbids a different one at each step, and reuses its arrays."""

    action_space, observation_space = Discrete(3, start=-1), Box(0, 9, (2, 2))

    def __init__(self, seeded=True):
        self.obs, self.mask, self.seeded = np.zeros((2, 2), np.float32), np.ones(3, np.int8), seeded

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.look()

    def look(self):
        banned = self.np_random.integers(3) if self.seeded else random.randrange(3)
        self.obs[:], self.mask[:] = banned, np.arange(3) != banned
        return self.obs, {"action_mask": self.mask}

    def step(self, action):
        assert self.mask[action + 1], "a masked action was taken"
        obs, info = self.look()
        return obs, action, False, False, info


gymnasium.register("Picky-v0", Picky, max_episode_steps=8)


@pytest.mark.parametrize("env_id", ["CartPole-v1", TAXI, "FrozenLake-v1", "Picky-v0"])
def test_sampled_episodes_replay_in_plain_gymnasium(env_id):
    run = playout.train(GymConfig(env_id=env_id, steps=1, batch_size=4), "run")
    Path("seeds.csv").write_text("seed\n5\n77\n123456789012\n")
    env = gymnasium.make(env_id, disable_env_checker=True)
    for row in run.sample(problems="seeds.csv", samples_per_problem=2).iter_rows(named=True):
        _, info = env.reset(seed=[5, 77, 123456789012][row["problem"]])
        for t, (action, reward) in enumerate(zip(row["actions"], row["rewards"], strict=True), 1):
            assert "action_mask" not in info or info["action_mask"][action - env.action_space.start]
            _, paid, terminated, truncated, info = env.step(action)
            assert (paid, terminated or truncated) == (reward, t == len(row["actions"]))


def test_a_time_limit_is_bootstrapped(rng):
    run = playout.train(GymConfig(env_id=CLIFF, max_episode_steps=5, steps=1), "run")
    episodes = playout.rollout(run.task, run.policy, run._setup.test[:3], rng=rng)
    assert episodes.lengths.tolist() == [5, 5, 5]
    assert episodes.truncated.all()
    assert episodes.bootstrap.all()


def test_the_defaults_solve_cartpole_and_then_stop():
    run = playout.train(GymConfig(env_id="CartPole-v1"), "run")
    assert run.evaluate().mean_return >= 475
    assert json.loads(Path("run/run.json").read_text())["step"] < 100


@pytest.mark.parametrize("learner", ["ppo", "rloo", "grpo"])
def test_each_learner_finds_a_way_across_a_lake_that_is_not_slippery(learner):
    config = GymConfig(env_id="FrozenLake-v1", env_kwargs='{"is_slippery": false}', learner=learner, steps=30)
    assert playout.train(config, "run").evaluate().metrics == {"success": 1}


def test_an_environment_that_ignores_its_seed_trains_with_a_warning(caplog):
    run = playout.train(GymConfig(env_id="Picky-v0", env_kwargs='{"seeded": false}', steps=10), "run")
    assert "will not repeat" in caplog.text
    assert run.evaluate().mean_return > 4


def test_an_id_that_imports_a_module_needs_consent():
    Path("my_envs.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('Mine-v0', 'gymnasium.envs.toy_text:FrozenLakeEnv', max_episode_steps=5)\n"
    )
    playout.train(GymConfig(env_id="my_envs:Mine-v0", steps=1), "run")
    with pytest.raises(InputError, match="--code my_envs:Mine-v0"):
        playout.load("run")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Pendulum-v1"], "action space should be Discrete, found Box"),
        (["Blackjack-v1"], "observation space should be Box or Discrete, found Tuple"),
        ([CLIFF], "--max-episode-steps"),
        (["Cartpole-v1"], "Did you mean: `CartPole`"),
        (["CartPole-v1", "--env-kwargs", "a=1"], "should be a JSON object"),
        (["CartPole-v1", "--env-kwargs", '{"a": 1}'], "unexpected keyword argument 'a'"),
    ],
)
def test_an_unsuitable_environment_is_refused(cli, arguments, message):
    assert message in cli("gym", "train", *arguments, status=2).err
    assert not list(Path().iterdir())


def test_q_learning_crosses_the_frozen_lake(cli):
    arguments = ["FrozenLake-v1", "--env-kwargs", '{"is_slippery": false}', "--max-episode-steps", 20]
    printed = cli("gym", "train", *arguments, "--learner", "q", "--epsilon", 0.8, "--steps", 40, "--json").out
    assert json.loads(printed)["mean_return"] == 1


def test_noisy_returns_are_validated_on_many_episodes_and_more_test_episodes_take_new_seeds():
    gymnasium.register("FlatBlackjack", lambda: FlattenObservation(gymnasium.make("Blackjack-v1")))
    run = playout.train(GymConfig(env_id="FlatBlackjack", max_episode_steps=20, steps=1), "run")
    assert run._recipe.stages[-1].validate().episodes == 1024
    assert run.sample(nsamples=300)["problem"].n_unique() == 300
    assert run.sample(nsamples=300, samples_per_problem=2)["problem"].n_unique() == 150
    few, many = (run.evaluate(nsamples=count).ci95 for count in (100, 1600))
    assert many[1] - many[0] < (few[1] - few[0]) / 3
