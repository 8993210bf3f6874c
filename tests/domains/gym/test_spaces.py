"""Structured observations and actions, masks, and a policy at work without its environment."""

from functools import partial
from itertools import product
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from gymnasium.vector.utils import concatenate, create_empty_array

import playout
from playout import Forced, Greedy, InputError, rollout
from playout.domains.gym import GymConfig
from playout.nn.onnx import session

STORED = Path(__file__).parents[2] / "stored"
NESTED = Dict(a=MultiDiscrete([2, 4]), b=Tuple([Discrete(3, start=-1), Box(-5, 9, (2,))]), c=MultiBinary(3))
SPACES = {
    "box": Box(-5, 9, (2, 3)),
    "scalar": Box(0, 1, ()),
    "discrete": Discrete(5, start=2),
    "multi-discrete": MultiDiscrete([[2, 3], [4, 5]], start=[[0, 1], [-2, 0]]),
    "multi-binary": MultiBinary(4),
    "tuple": Tuple([Discrete(4), Discrete(3), Discrete(2)]),
    "nested": NESTED,
}


class Quiz(gymnasium.Env):
    """One step, which pays for each part of the action that equals `answer(observation)`."""

    def __init__(self, space, actions, answer=lambda obs: 0):
        self.observation_space, self.action_space, self.answer = space, actions, answer

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.obs = self.observation_space.sample()
        return self.obs, {}

    def step(self, action):
        assert action in self.action_space
        return self.obs, np.mean(action == self.answer(self.obs)), True, False, {}


class Doors(gymnasium.Env):
    """Half of the doors are shut at each of three steps, and it says which in the given `form`."""

    def __init__(self, form, parts=1):
        self.form, self.parts = form, parts
        self.action_space = Discrete(4) if parts == 1 else MultiDiscrete([4] * parts)
        self.keys = {"observation": ("observation", "action_mask"), "tianshou": ("obs", "mask")}.get(form)
        self.observation_space = Box(0, 1, (4,))
        if self.keys:
            self.observation_space = Dict(
                {self.keys[0]: Box(0, 1, (4,)), self.keys[1]: MultiBinary(4 * parts)}
            )
        if form == "method":
            self.action_masks = lambda: [bool(x) for x in np.ravel(self.open)]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 3
        return self.look()

    def look(self):
        self.prizes = self.np_random.random(4, dtype=np.float32)
        self.open = tuple(self.np_random.permutation(np.int8([1, 1, 0, 0])) for _ in range(self.parts))
        obs = (
            dict(zip(self.keys, (self.prizes, np.ravel(self.open)), strict=True))
            if self.keys
            else self.prizes
        )
        return obs, {self.form: self.open} if self.form.startswith("action_mask") else {}

    def step(self, action):
        assert all(own[door] for own, door in zip(self.open, np.ravel(action), strict=True)), "shut"
        self.left, paid = self.left - 1, self.prizes[action].mean()
        obs, info = self.look()
        return obs, paid, not self.left, False, info


def trained(make, out="run", **settings):
    return playout.train(GymConfig(env_id=make, **{"steps": 1, "batch_size": 4, "width": 16} | settings), out)


def scrambled(make):
    """A run whose actions vary with the observation."""
    run = trained(make)
    playout.set_vector(run, torch.randn(len(playout.get_vector(run)), generator=torch.manual_seed(0)))
    return run


@pytest.mark.parametrize("name", SPACES)
def test_predict_takes_the_actions_of_a_rollout_from_one_observation_or_any_form_of_batch(name, rng):
    space = SPACES[name]
    run = scrambled(make := partial(Quiz, space, Discrete(9, start=-1)))
    played = (
        rollout(run.task, run.policy, torch.arange(20), rng=rng, choose=Greedy()).actions[:, 0] - 1
    ).tolist()
    seen = [make().reset(seed=seed)[0] for seed in range(20)]
    assert len({*played}) > 1
    assert [run.predict(obs) for obs in seen] == played
    assert type(run.predict(seen[0])) is int
    for count in (1, 2, 3, 4, 20):  # some of which are also the length of an observation
        as_vector = concatenate(space, seen[:count], create_empty_array(space, count))
        assert run.predict(seen[:count]).tolist() == run.predict(as_vector).tolist() == played[:count]


def test_each_part_of_an_observation_is_learned_from_and_each_part_of_an_action_learns():
    def answer(obs):
        return np.array([obs["b"][0], obs["b"][1][0] > 2, obs["a"][1], obs["c"][2]])

    make = partial(Quiz, NESTED, MultiDiscrete([3, 2, 4, 2], start=[-1, 0, 0, 0]), answer)
    run = trained(make, steps=20, batch_size=128, width=64, learning_rate=0.01)
    assert run.evaluate().mean_return > 0.95
    assert run.sample(nsamples=5, greedy=True)["actions"].to_list() == [
        [run.predict(make().reset(seed=n)[0]).tolist()] for n in range(5)
    ]


def test_the_chances_of_an_action_of_several_parts_sum_to_one_and_give_its_entropy(rng):
    run, every = scrambled(partial(Quiz, Discrete(2), MultiDiscrete([2, 3]))), [*product(range(2), range(3))]
    choose = Forced(torch.tensor(every)[:, None], temperature=20)
    played = rollout(run.task, run.policy, torch.tensor([0]), rng=rng, choose=choose, samples=6)
    chances, scores = played.logprobs.exp(), run.policy.score(played)
    assert chances.sum().item() == pytest.approx(1)
    assert scores.entropy[0].item() == pytest.approx(-(chances * played.logprobs).sum().item(), abs=1e-5)


@pytest.mark.parametrize("learner", ["grpo", "es"])
def test_other_learners_take_several_parts_and_q_learning_says_that_it_does_not(learner):
    make = partial(Quiz, NESTED, MultiBinary(3))
    assert len(trained(make, learner=learner).sample(nsamples=1)["actions"][0][0]) == 3
    with pytest.raises(InputError, match="q needs Discrete actions"):
        trained(make, "other", learner="q")


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("form", ["action_mask", "action_masks", "observation", "tianshou", "method"])
def test_every_form_of_mask_is_obeyed(form, parts, caplog):
    run, env = scrambled(partial(Doors, form, parts)), Doors(form, parts)
    for seed in range(10):  # a shut door raises
        obs, _ = env.reset(seed=seed)
        env.step(run.predict(obs, None if env.keys else env.open))
    assert "without `mask`" not in caplog.text
    run.predict(obs)
    assert ("without `mask`" in caplog.text) == (not env.keys)


def test_a_batch_has_a_mask_for_each_observation():
    run, masks = scrambled(partial(Doors, "method", 2)), np.eye(4, dtype=bool)
    for form in (
        np.hstack([masks, masks[::-1]]),
        (masks, masks[::-1]),
        [*zip(masks, masks[::-1], strict=True)],
    ):
        assert run.predict(np.zeros((4, 4)), form).tolist() == [[0, 3], [1, 2], [2, 1], [3, 0]]


def test_what_would_be_misread_is_refused():
    pole = trained("CartPole-v1")
    lake = playout.load(STORED / "a0aaa11-gym")
    for call, message in [
        (partial(pole.predict, np.zeros(8)), r"of shape \[4\], or a batch of them; found shape \[8\]"),
        (partial(pole.predict, np.zeros((4, 1))), "found shape"),
        (partial(pole.predict, (np.zeros(4), {})), "expected observation"),
        (partial(pole.predict, [0, 0, 0, np.nan]), "NaN"),
        (partial(pole.predict, np.zeros(4), [0, 0]), "allows no action"),
        (partial(pole.predict, np.zeros(4), [0, -np.inf]), "2 entries of 0 or 1"),
        (partial(pole.predict, np.zeros((2, 4)), [0, 1]), "2 entries of 0 or 1"),
        (partial(pole.predict, np.zeros((3, 4)), [0, 1]), "a mask for each of the 3"),
        (partial(pole.policy.step, None, torch.zeros(4)), "Put the batch first"),
        (partial(lake.predict, 16), "from 0 to 15, found 16"),
        (partial(lake.predict, 0.5), "whole number"),
        (partial(lake.predict, 0, [0, 1, 2, 3]), "4 entries of 0 or 1"),
        (partial(playout.load(STORED / "a0aaa11-maze").predict, 0), "only a gym run"),
        (partial(trained, partial(Quiz, Dict(name=Text(4)), Discrete(2)), "other"), "found Text"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def side_by_side(obs):
    parts = map(obs.get, sorted(obs)) if isinstance(obs, dict) else obs if isinstance(obs, tuple) else None
    return np.ravel(obs) if parts is None else np.concatenate([*map(side_by_side, parts)])


@pytest.mark.parametrize("name", ["box", "discrete", "nested", "masked"])
def test_an_onnx_file_needs_no_environment_and_takes_the_same_actions(name, cli):
    make = partial(Quiz, SPACES[name], Discrete(9)) if name in SPACES else partial(Doors, "observation")
    run = scrambled(make).save("saved")
    said = cli("export", "saved", "--out", "policy.onnx").err
    assert name != "masked" or "[batch, 8]: 4 from observation['action_mask'], then 4 from" in said
    for count in (1, 30):
        seen = [make().reset(seed=seed)[0] for seed in range(count)]
        rows = np.array(seen) if name in ("box", "discrete") else np.float32([*map(side_by_side, seen)])
        [logits] = session("policy.onnx").run(["logits"], {"observation": rows})
        assert logits.argmax(1).tolist() == run.predict(seen).tolist()
