"""Small tasks and policies whose right answers are known."""

import itertools
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from playout import Forced, Output, PassFail, Scores, Setup, Step, rollout
from playout.core.backend import generator, seeded_globals
from playout.core.collectors import Rollouts

PLAYOUT = [sys.executable, "-m", "playout"]
ROOT = Path(__file__).parents[1]


def named(name):
    return f"{__file__}:{name}"


class Climb:
    """Go up 1, 2 or 3 rungs at a time to a problem's height, never past it. A 2 pays 1 and the others 0.1."""

    horizon = 6

    def reset(self, heights, rng):
        return self.view(heights)

    def step(self, left, action, rng):
        left = left - action - 1
        return self.view(left)._replace(
            reward=torch.where(action == 1, 1.0, action * 0 + 0.1), terminated=left == 0
        )

    def view(self, left):
        rungs = torch.arange(7, device=left.device)
        return Step(left, {"left": left[:, None] == rungs}, left[:, None] > rungs[:3])


class Recurrent(nn.Module):
    """Starts from an embedding of the problem and reads each observation with a GRU."""

    def __init__(self, seed=0):
        super().__init__()
        with seeded_globals(seed):
            self.start, self.gru, self.head = (
                nn.Embedding(7, 8),
                nn.GRU(7, 8, batch_first=True),
                nn.Linear(8, 4),
            )

    def begin(self, heights):
        return self.start(heights)

    def step(self, memory, obs):
        hidden = self.gru(obs["left"].float()[:, None], memory[None].contiguous())[1][0]
        out = self.head(hidden)
        return Output(out[:, :3], out[:, 3]), hidden

    def score(self, episodes):
        start = self.start(episodes.problems[episodes.problem])
        out = self.head(self.gru(episodes.obs["left"].float(), start[None])[0])
        return Scores.from_logits(out[..., :3], episodes, out[..., 3])


def climbs(height):
    """Every action sequence that reaches `height`."""
    every = (s for n in range(1, height + 1) for s in itertools.product(range(3), repeat=n))
    return [list(s) for s in every if sum(s) + len(s) == height]


def replay(policy, height, sequences, task=None):
    actions = torch.tensor([s + [-1] * (height - len(s)) for s in sequences])
    problem, rng = torch.tensor([height]), torch.Generator()
    return rollout(task or Climb(), policy, problem, samples=len(sequences), choose=Forced(actions), rng=rng)


def rollouts(heights=(2, 3, 4, 5, 6), task=None, policy=None, **options):
    """By default a batch has each problem once."""
    options = {"batch_size": len(heights)} | options
    return Rollouts(
        task=task or Climb(), policy=policy or Recurrent(), problems=torch.tensor(heights), **options
    )


def learn(collector, algorithm, steps):
    """The trainer's loop, with nothing around it. `steps` is a count or a range."""
    rngs = {step: generator("cpu", 0, step) for step in (range(steps) if isinstance(steps, int) else steps)}
    return [algorithm.update(collector.collect(step, rng), step, rng) for step, rng in rngs.items()]


class ClimbByTwos(Climb):
    """Pass or fail: 1 at the top if no single rung was taken."""

    def step(self, left, action, rng):
        step = super().step(left, action, rng)
        return step._replace(
            reward=step.terminated & (action > 0), terminated=step.terminated | (action == 0)
        )


class Slippery(Climb):
    """Rewards are noisy, so that exact resumption depends on the random streams."""

    def step(self, left, action, rng):
        step = super().step(left, action, rng)
        return step._replace(
            reward=step.reward + 0.1 * torch.rand(len(left), generator=rng, device=rng.device)
        )


def _setup(task, **more):
    heights = torch.tensor([2, 3, 4, 5, 6])
    return Setup(task=task, train=heights, dev=heights[1:], test=heights[2:], **more)


def climb():
    return _setup(Climb())


def slippery():
    return _setup(Slippery())


def twos():
    return _setup(ClimbByTwos(), policy=Recurrent())


def faulty():
    """`slippery`, except that the reward's Nth call does what the variable FAULT says, as in `nan 5`."""
    calls = itertools.count(1)
    fault, when = os.environ.get("FAULT", "none 0").split()

    def reward(episodes):
        zero = torch.zeros(len(episodes))
        if next(calls) != int(when):
            return zero
        if fault == "raise":
            raise RuntimeError("the judge is away")
        if fault.startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, fault))
            return zero
        return zero + float(fault)

    alike = torch.full((4,), 6)  # so that validation needs only one call
    return replace(_setup(Slippery(), reward=reward), dev=alike)


def terms():
    """Write the digits of a text, told only whether they add up."""
    texts = [" ".join(digits) for count in (1, 2) for digits in itertools.product("123", repeat=count)]
    return PassFail(
        train=texts[:8],
        dev=texts[8:],
        test=texts,
        context=str,
        vocabulary=["0", "1", "2", "3"],
        stop="0",
        max_length=3,
        verify=lambda text, tokens: sum(map(int, tokens)) == sum(map(int, text.split())),
    )
