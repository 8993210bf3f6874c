from dataclasses import replace

import pytest
import torch

from playout import InputError, Output, Scores, check_policy, check_task
from tests.toys import Climb, Recurrent, Slippery

HEIGHTS = torch.tensor([6, 3, 5, 4, 6])


def task_with(change):
    class Changed(Climb):
        def step(self, left, action, rng):
            return change(super().step(left, action, rng))

    return Changed()


class NoLegal(Climb):
    def view(self, left):
        return super().view(left)._replace(legal=None)


class Scribbles(Climb):
    def step(self, left, action, rng):
        step = super().step(left, action, rng)
        left.copy_(step.state)
        return step


class Short(Climb):
    horizon = 1


def test_sound_code_passes():
    assert check_task(Slippery(), HEIGHTS) is None
    assert check_policy(Recurrent(), Slippery(), HEIGHTS) is None


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (object(), r"needs a method reset\(problems, rng\)"),
        (task_with(tuple), "should return a playout.Step, found a value of type tuple"),
        (
            task_with(lambda s: s._replace(reward=s.reward[:, None])),
            r"reward should be a tensor \[5\].*\[5, 1\]",
        ),
        (
            task_with(lambda s: s._replace(terminated=s.terminated.long())),
            "terminated should be a bool tensor",
        ),
        (task_with(lambda s: s._replace(legal=s.legal.float())), "legal should be a bool tensor"),
        (task_with(lambda s: s._replace(obs=s.obs["left"].numpy())), "obs should be a tensor"),
        (task_with(lambda s: s._replace(obs=s.state)), "obs should keep its shape and type"),
        (task_with(lambda s: s._replace(obs=s.state / 0)), "obs holds a NaN or an infinity"),
        (task_with(lambda s: s._replace(state=torch.zeros(9))), "part with 9 rows for 5 episodes"),
        (
            task_with(lambda s: s._replace(reward=torch.rand(len(s.state)))),
            "other rewards .* Draw from `rng`",
        ),
        (task_with(lambda s: {}["key"]), r"task.step raised KeyError: 'key' \(.*test_checks.py, line \d+\)"),
        (NoLegal(), "number of actions is unknown"),
        (Scribbles(), "changed its problems in place"),
        (Short(), r"still running after task.horizon \(1\)"),
    ],
)
def test_a_faulty_task_is_told_what_to_fix(task, message):
    with pytest.raises(InputError, match=message):
        check_task(task, HEIGHTS)


class Drops(Recurrent):
    def begin(self, heights):
        return torch.nn.functional.dropout(super().begin(heights))


class IgnoresTemperature(Recurrent):
    def score(self, episodes):
        return super().score(replace(episodes, temperature=1.0))


class IgnoresLegal(Recurrent):
    def score(self, episodes):
        return super().score(replace(episodes, legal=None))


class WrongProblem(Recurrent):
    def score(self, episodes):
        return super().score(replace(episodes, problem=torch.arange(len(episodes)) // 2))


class WrongSelect(Recurrent):
    def select(self, memory, rows):
        return memory[rows.flip(0)]


class Detached(Recurrent):
    def score(self, episodes):
        return Scores(*(x.detach() for x in super().score(episodes)))


class Unpadded(Recurrent):
    def score(self, episodes):
        return Scores(*(x + 1 for x in super().score(episodes)))


class NoMemory(Recurrent):
    def step(self, memory, obs):
        return super().step(memory, obs)[0]


class TooFewLogits(Recurrent):
    def step(self, memory, obs):
        return Output(memory[:, :2]), memory


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (Drops, "Turn dropout off"),
        (IgnoresTemperature, "disagree on logprobs"),
        (IgnoresLegal, "disagree on logprobs"),
        (WrongProblem, "disagree on logprobs"),
        (WrongSelect, "share policy.begin differ"),
        (Detached, "no gradient"),
        (Unpadded, "should be zero where"),
        (NoMemory, r"should return \(playout.Output"),
        (TooFewLogits, "gives 2 logits, but `legal` has 3"),
    ],
)
def test_a_faulty_policy_is_told_what_to_fix(policy, message):
    with pytest.raises(InputError, match=message):
        check_policy(policy(), Climb(), HEIGHTS)
