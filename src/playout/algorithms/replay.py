"""Learning off policy: episodes go into a memory, and are learned from when they are drawn out again."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from playout.algorithms.adam import AdamSettings
from playout.algorithms.base import GradientLearner, Metrics, Practice, State, average
from playout.core.batch import Batch, leaves, map_leaves, take, to_device
from playout.core.choose import EpsilonGreedy
from playout.core.context import generator
from playout.core.types import Episodes

Logged = Callable[[Batch], Episodes]
"""The episodes that someone else played on some problems."""


@dataclass(frozen=True, kw_only=True)
class ReplaySettings:
    epsilon: float = 0.1
    """The chance of a uniformly random action."""
    samples: int = 1
    """Episodes for each problem."""
    collect: int = 1
    """New batches in each update."""
    memory: int = 100
    """How many of the latest batches are kept."""
    minibatches: int = 1
    """Optimiser steps in each update, each on one batch from the memory."""


class ReplayMemory:
    """The latest batches of episodes, each with the rows of the problems that it played."""

    def __init__(self, capacity: int) -> None:
        self.batches: deque[tuple[Tensor, Episodes]] = deque(maxlen=capacity)

    def add(self, rows: Tensor, episodes: Episodes) -> None:
        self.batches.append((rows, episodes))

    def draw(self, count: int, rng: torch.Generator) -> Iterator[Episodes]:
        """`count` batches at random. None comes a second time until all have come once."""
        size = len(self.batches)
        for start in range(0, count, size):
            for index in torch.randperm(size, generator=rng, device=rng.device)[: count - start].tolist():
                yield self.batches[index][1]

    def state_dict(self, latest: int) -> State:
        """The `latest` batches. Problems may be anything, so their rows are stored in their place."""
        kept = list(self.batches)[max(len(self.batches) - latest, 0) :]
        return {
            "batches": [
                vars(episodes) | {"problems": rows, "obs": leaves(episodes.obs)} for rows, episodes in kept
            ]
        }

    def load_state_dict(self, state: State, practice: Practice, device: torch.device) -> None:
        def problems(rows: Tensor) -> Batch:
            return to_device(take(practice.problems, rows), device)

        layout = practice.task.reset(problems(torch.arange(1)), generator(device, 0)).obs
        self.batches.clear()
        for fields in state["batches"]:
            rows, obs = fields["problems"], _arrange(fields["obs"], layout)
            episodes = to_device(Episodes(**fields | {"obs": obs}), device)
            self.add(rows, replace(episodes, problems=problems(rows)))


def _arrange(parts: list[Tensor | None], layout: Batch) -> Batch:
    """The inverse of `leaves`."""
    remaining = iter(parts)
    return map_leaves(lambda _: next(remaining), layout)


class ReplayLearner(GradientLearner, ABC):
    """An update plays new batches ε-greedily, or takes them from `logged`, and then learns from the memory.

    With `collect`, `memory` and `minibatches` all equal, that is one pass over fresh episodes.
    """

    def __init__(
        self, practice: Practice, adam: AdamSettings, replay: ReplaySettings, logged: Logged | None = None
    ) -> None:
        super().__init__(practice, adam)
        self.replay, self.logged, self.memory = replay, logged, ReplayMemory(replay.memory)

    @abstractmethod
    def learn(self, batch: Episodes, rng: torch.Generator) -> Metrics:
        """Take one optimiser step."""

    def update(self, rng: torch.Generator) -> Metrics:
        replay = self.replay
        first = self.updates * replay.collect
        played = [self._collect(self.practice.rows(first + n), rng) for n in range(replay.collect)]
        metrics = average(self.learn(batch, rng) for batch in self.memory.draw(replay.minibatches, rng))
        means = {
            name: torch.cat([getattr(batch, f"{name}s") for batch in played]).float().mean().item()
            for name in ("return", "length")
        }
        return self.finish(played[-1]) | means | metrics

    def _collect(self, rows: Tensor, rng: torch.Generator) -> Episodes:
        practice, replay = self.practice, self.replay
        if self.logged is not None:
            episodes = self.logged(to_device(take(practice.problems, rows), rng.device))
        else:
            episodes = practice.play(rows, replay.samples, rng, EpsilonGreedy(replay.epsilon))
        self.memory.add(rows, episodes)
        return episodes

    def state_dict(self) -> State:
        # The next update pushes the oldest batches out before it draws any.
        kept = max(self.replay.memory - self.replay.collect, 0)
        return {**super().state_dict(), "memory": self.memory.state_dict(kept)}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.memory.load_state_dict(state["memory"], self.practice, next(self.module.parameters()).device)
