import json
import random
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import playout
from playout import InputError
from playout.domains.gym import GymConfig
from tests.kinds import outcome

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


def test_printed_actions_are_numbered_as_the_environment_numbers_them(cli):
    run = playout.train(GymConfig(env_id="Picky-v0", steps=1), "run")
    taken = " ".join(map(str, run.sample(nsamples=1)["actions"][0]))
    assert cli("sample", "run", "--nsamples", 1).out.endswith(f"8 steps: {taken}\n")


def test_a_time_limit_is_bootstrapped(rng):
    run = playout.train(GymConfig(env_id=CLIFF, max_episode_steps=5, steps=1), "run")
    episodes = playout.rollout(run.task, run.policy, run._setup.test[:3], rng=rng)
    assert episodes.lengths.tolist() == [5, 5, 5]
    assert episodes.truncated.all()
    assert episodes.bootstrap.all()


def test_an_environment_with_no_time_limit_gets_one_and_a_notice(caplog):
    run = playout.train(GymConfig(env_id="Blackjack-v1", steps=1), "run")
    assert "no time limit, so episodes end after 1000 steps" in caplog.text
    assert playout.load(run.path).task.horizon == 1000


@pytest.mark.parametrize(
    ("settings", "episodes"), [({}, 128), ({"batch_steps": 300}, 48), ({"batch_size": 5}, 5)]
)
def test_short_episodes_are_played_in_greater_numbers(rng, settings, episodes):
    run = playout.train(GymConfig(env_id="Picky-v0", steps=1, **settings), "run")
    collector, _ = run._recipe.stages[0].start()
    assert [len(collector.collect(step, rng)) for step in range(3)][1:] == [episodes] * 2


def test_a_run_that_fills_its_batches_resumes_exactly():
    whole = playout.train(GymConfig(env_id="Picky-v0", steps=2, eval_every=1, batch_steps=200), "whole")
    playout.train(GymConfig(env_id="Picky-v0", steps=1, eval_every=1, batch_steps=200), "part")
    assert outcome(playout.resume("part", steps=2).path) == outcome(whole.path)


def lake(**arguments):
    return gymnasium.make("FrozenLake-v1", max_episode_steps=7, **arguments)


def test_a_function_makes_the_environment_from_a_dict_of_arguments():
    config = GymConfig(env_id=lake, env_kwargs={"desc": ["SG"], "is_slippery": False}, steps=2)
    assert playout.train(config, "run").evaluate().mean_return == 1
    again = playout.load("run", trust_code=True)
    assert (again.task.horizon, again.evaluate().mean_return) == (7, 1)


def test_arguments_reach_the_environment_as_they_were_given():
    given, received = {"goal": (1, 2), "prizes": {3: [0.5]}}, []
    config = GymConfig(env_id=lambda **x: received.append(x) or lake(), env_kwargs=given, steps=1)
    playout.load(playout.train(config, "run").path, code=config.env_id).evaluate()
    assert received[0] == received[-1] == given


def test_a_closure_can_be_given_again():
    near, far = (lambda row=row: lake(desc=[row], is_slippery=False) for row in ("SG", "SFFG"))
    config = GymConfig(env_id=near, steps=2)
    assert playout.train(config, "run").evaluate().mean_length == 1
    with pytest.raises(InputError, match="pass them as code="):
        playout.load("run", trust_code=True).evaluate()
    with pytest.raises(InputError, match="spaces are not those that the run was trained with"):
        playout.load("run", code=far).evaluate()
    assert playout.resume("run", code=near, steps=3).evaluate().mean_length == 1


def test_what_cannot_make_environments_is_refused():
    env = lake()
    for settings, message in [
        ({"env_id": env}, "a function that makes new ones"),
        ({"env_id": lambda: env}, "a new environment each time"),
        ({"env_id": lambda: gymnasium.make_vec("CartPole-v1", 2)}, "should return a gymnasium.Env"),
        ({"env_id": lake, "env_kwargs": {"desc": env}}, "should be plain values"),
    ]:
        with pytest.raises(InputError, match=message):
            playout.train(GymConfig(**settings), "run")
    assert not list(Path().iterdir())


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


def test_an_id_that_imports_a_module_needs_consent_for_all_but_predicting():
    Path("my_envs.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('Mine-v0', 'gymnasium.envs.toy_text:FrozenLakeEnv', max_episode_steps=5)\n"
    )
    playout.train(GymConfig(env_id="my_envs:Mine-v0", steps=1), "run")
    Path("my_envs.py").unlink()
    run = playout.load("run")
    assert run.predict(0) in range(4)
    for needs_the_environment in (run.evaluate, run.sample, lambda: playout.resume("run", steps=2)):
        with pytest.raises(InputError, match="--code my_envs:Mine-v0"):
            needs_the_environment()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Pendulum-v1"], "action space should be Discrete, MultiDiscrete or MultiBinary, found Box"),
        (["CartPole-v1", "--learner", "q", "--batch-steps", 9], "it means nothing to q"),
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
    run = playout.train(GymConfig(env_id="Blackjack-v1", max_episode_steps=20, steps=1), "run")
    assert run._recipe.stages[-1].validate().episodes == 1024
    assert run.sample(nsamples=300)["problem"].n_unique() == 300
    assert run.sample(nsamples=300, samples_per_problem=2)["problem"].n_unique() == 150
    few, many = (run.evaluate(nsamples=count).ci95 for count in (100, 1600))
    assert many[1] - many[0] < (few[1] - few[0]) / 3
