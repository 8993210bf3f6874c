from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from playout import Greedy, InputError, Output, Sample, Scores, rollout
from playout.algorithms.optimizer import Optimizer
from playout.algorithms.q import QLearning, q_values
from playout.core.choose import EpsilonGreedy
from playout.core.collectors import Replay
from playout.trainer.storage import load_state, save_state
from tests.toys import Climb, Recurrent, Slippery, learn, replay, rollouts

HEIGHTS = torch.tensor([2, 3, 4, 5, 6])


class Lookup(nn.Module):
    """A Q table by the rungs that are left."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(7, 3))

    def begin(self, heights):
        return None

    def step(self, memory, obs):
        return Output(obs["left"].float() @ self.table), None

    def score(self, episodes):
        return Scores.from_logits(episodes.obs["left"].float() @ self.table, episodes)


class Costly(Climb):
    """Every reward is below zero, so a mask that gave illegal actions the value 0 would win each maximum."""

    def step(self, left, action, rng):
        step = super().step(left, action, rng)
        return step._replace(reward=step.reward - 2)


def learner(policy, task=None, logged=None, updates=0, epsilon=0.1, minibatches=1, **settings):
    work = rollouts(task=task, policy=policy, batch_size=100, choose=EpsilonGreedy(epsilon))
    optimizer = Optimizer(policy, 0.1, decay_over=updates or None, max_grad_norm=None)
    memory = Replay(work, memory=5, minibatches=minibatches, logged=logged)
    learn(memory, algorithm := QLearning(optimizer=optimizer, target_every=5, **settings), updates)
    return memory, algorithm


def exact(backup, cost=0.0, gamma=1.0):
    """Q by dynamic programming, where `backup` turns a state's legal Q values into its value."""
    q = {0: []}
    for left in range(1, 7):
        after = [q[left - action - 1] for action in range(min(left, 3))]
        q[left] = [
            (1 if a == 1 else 0.1) - cost + gamma * (backup(x) if x else 0) for a, x in enumerate(after)
        ]
    return [value for left in q for value in q[left]]


def learned(policy):
    return [value for left in range(7) for value in policy.table[left, :left].tolist()]


@pytest.mark.parametrize("method", ["q", "double-q"])
def test_random_play_teaches_the_optimal_values(method):
    policy = Lookup()
    learner(policy, Costly(), method=method, epsilon=1, gamma=0.9, updates=200)
    assert learned(policy) == pytest.approx(exact(max, cost=2, gamma=0.9), abs=0.02)


@pytest.mark.parametrize("method", ["sarsa", "mc"])
def test_logged_episodes_teach_the_values_of_the_policy_that_played_them(method, rng):
    def logged(heights):
        return rollout(Climb(), Lookup(), heights, choose=Sample(), samples=4, rng=rng)

    policy = Lookup()
    learner(policy, logged=logged, method=method, updates=120)
    assert learned(policy) == pytest.approx(exact(lambda q: sum(q) / len(q)), abs=0.06)


def test_a_recurrent_duelling_policy_finds_the_optimum(rng):
    policy = Recurrent()
    learner(policy, epsilon=0.5, updates=80)
    returns = rollout(Climb(), policy, HEIGHTS, choose=Greedy(), rng=rng).returns
    assert returns.tolist() == pytest.approx([1, 1.1, 2, 2.1, 3])


@pytest.mark.parametrize(
    ("settings", "truncated", "expected"),
    [
        ({"method": "q"}, False, [0.1 + 0.5 * 6, 1 + 0.5 * 9, 0.1]),
        ({"method": "double-q"}, False, [0.1 + 0.5 * 4, 1 + 0.5 * 7, 0.1]),
        ({"method": "sarsa"}, False, [0.1 + 0.5 * 5, 1 + 0.5 * 7, 0.1]),
        ({"method": "mc"}, False, [0.1 + 0.5 + 0.025, 1 + 0.05, 0.1]),
        ({"method": "q", "lam": 0.5}, False, [0.1 + 0.25 * 6 + 0.25 * 3.275, 1 + 0.25 * 9 + 0.025, 0.1]),
        ({"method": "q"}, True, [0.1 + 0.5 * 6, 1 + 0.5 * 9]),
        ({"method": "mc"}, True, [0.1 + 0.5 + 0.25 * 7, 1 + 0.5 * 7]),
    ],
)
def test_each_method_has_its_own_target(settings, truncated, expected):
    episodes = replace(replay(Lookup(), 4, [[0, 1, 0]]), truncated=torch.tensor([truncated]))
    lagged = torch.arange(1.0, 10).view(3, 3)
    targets, known = learner(Lookup(), gamma=0.5, **settings)[1].targets(-lagged, lagged, episodes)
    assert targets[known].tolist() == pytest.approx(expected, abs=1e-5)


def test_a_restored_learner_goes_on_as_the_original_does():
    first, second = (learner(Recurrent(seed), Slippery(), minibatches=3) for seed in (0, 1))
    learn(*first, 7)
    for original, restored in zip(first, second, strict=True):
        save_state(Path("state"), "checkpoint", original.state_dict())
        restored.load_state_dict(load_state(Path("state"), "checkpoint"))
    assert learn(*first, range(7, 10)) == learn(*second, range(7, 10))


def test_the_memory_keeps_the_latest_batches_and_deals_each_once_a_pass(rng):
    memory = Replay(rollouts(), memory=4, minibatches=10)
    batches = [memory.collect(step, rng) for step in range(6)]
    ages = [id(batch.fresh[0]) for batch in batches]
    drawn = [ages.index(id(episodes)) for episodes in batches[-1].drawn]
    assert (sorted(drawn[:4]), sorted(drawn[4:8]), len(drawn)) == ([2, 3, 4, 5], [2, 3, 4, 5], 10)


def test_scores_are_still_three_values_and_hand_made_ones_are_refused():
    episodes = replay(Lookup(), 2, [[1]])
    logprobs, entropy, values = Lookup().score(episodes)
    with pytest.raises(InputError, match="from_logits"):
        q_values(Scores(logprobs, entropy, values), episodes)
