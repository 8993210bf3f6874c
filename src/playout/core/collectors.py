"""The usual sources of batches: the rows of a data set, fresh rollouts, and a replay memory."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from playout.core.backend import CPU, Backend, generator
from playout.core.batch import Batch, count_rows, leaves, map_leaves, take, to_device
from playout.core.choose import Choose, Sample
from playout.core.episodes import join
from playout.core.rollout import rollout
from playout.core.types import Collector, Episodes, Policy, Reward, State, Task
from playout.errors import InputError, brief
from playout.io.limits import BATCH

_MOST_BATCHES = 8

Rollout = Callable[..., Episodes]
"""Takes the arguments of `rollout`, and does its work."""
Sampler = Callable[[], Rollout]
"""Gives a quicker way to play a policy, good until its weights next change."""


def next_rows(count: int, batch_size: int, seed: int, batch: int) -> Tensor:
    """Batch number `batch` in an endless series of shuffled passes through `count` rows."""
    if batch_size > max(count, BATCH):
        raise InputError(f"batch_size should be at most {max(count, BATCH):,}, found {brief(batch_size)}")
    start, end = batch * batch_size, (batch + 1) * batch_size
    passes = range(start // count, (end - 1) // count + 1)
    return torch.cat([_order(count, seed, n)[max(start - n * count, 0) : end - n * count] for n in passes])


@lru_cache(maxsize=2)
def _order(count: int, seed: int, number: int) -> Tensor:
    return torch.randperm(count, generator=generator("cpu", seed, "order", number), device="cpu")


@dataclass
class Rows(Collector[list[Tensor]]):
    """The row numbers of an update's `minibatches`, out of a data set of `count` rows."""

    count: int
    batch_size: int
    seed: int
    minibatches: int = 1

    def collect(self, step: int, rng: torch.Generator) -> list[Tensor]:
        size, first = min(self.batch_size, self.count), step * self.minibatches
        return [
            next_rows(self.count, size, self.seed, first + n) for n in range(self.minibatches * (size > 0))
        ]


@dataclass(kw_only=True)
class Rollouts(Collector[Episodes]):
    """A group of `samples` fresh episodes for each of the next `batch_size` problems."""

    task: Task
    policy: Policy
    problems: Batch
    batch_size: int
    samples: int = 1
    seed: int = 0
    """Decides the order of the problems."""
    choose: Choose = Sample()
    reward: Reward | None = None
    backend: Backend = CPU
    sampler: Sampler | None = None

    def collect(self, step: int, rng: torch.Generator) -> Episodes:
        return self.play(self.rows(step), rng)

    def rows(self, step: int) -> Tensor:
        return next_rows(count_rows(self.problems), self.batch_size, self.seed, step)

    def problems_at(self, rows: Tensor) -> Batch:
        return to_device(take(self.problems, rows), self.backend.device)

    def play(self, rows: Tensor, rng: torch.Generator) -> Episodes:
        """Ranks play a share of the problems each, with seeds of their own, and all get all the episodes."""
        backend, roll = self.backend, self.sampler() if self.sampler else rollout
        play = partial(
            roll, self.task, self.policy, choose=self.choose, samples=self.samples, reward=self.reward
        )
        if backend.ranks.count == 1:
            return play(take(self.problems, rows), rng=rng)
        rng = backend.rng(
            int(torch.randint(2**62, (), generator=rng, device=rng.device)), backend.ranks.index
        )
        own = backend.own_rows(rows)
        # Problems may not pickle, so their rows travel in their place.
        sent = replace(play(take(self.problems, own), rng=rng), problems=own) if len(own) else None
        return join([part for part in backend.from_all(sent) if part is not None], self.problems_at(rows))


@dataclass(kw_only=True)
class FilledRollouts(Rollouts):
    """While episodes are short, up to 8 batches at once: as many as would have made `steps` last time."""

    steps: int
    batches: int = 1

    stored = ("batches",)

    def collect(self, step: int, rng: torch.Generator) -> Episodes:
        first = step * _MOST_BATCHES
        played = self.play(torch.cat([self.rows(first + n) for n in range(self.batches)]), rng)
        self.batches = min(math.ceil(self.steps * self.batches / int(played.valid.sum())), _MOST_BATCHES)
        return played


@dataclass
class Informative(Collector[Episodes]):
    """DAPO's dynamic sampling: a group whose returns are all equal teaches nothing, so others replace it.

    After `attempts` batches it makes do with the groups that it has, or else with the last batch.
    """

    source: Collector[Episodes]
    group_size: int
    attempts: int = 4
    drawn: int = 0
    """The batches that `source` has given."""

    stored = ("source", "drawn")

    def collect(self, step: int, rng: torch.Generator) -> Episodes:
        parts, before = list[Episodes](), self.drawn
        for attempt in range(self.attempts):
            parts.append(self.source.collect(before + attempt, rng))
            every = join(parts, [problem for part in parts for problem in part.problems])
            rows = varied(every, self.group_size).repeat_interleave(self.group_size).nonzero()[:, 0]
            if len(rows) >= len(parts[0]):
                break
        self.drawn = before + len(parts)
        return every.select(rows[: len(parts[0])]) if len(rows) else parts[-1]

    def close(self) -> None:
        self.source.close()


def varied(episodes: Episodes, group_size: int) -> Tensor:
    """For each group, whether its returns differ."""
    groups = episodes.returns.view(-1, group_size)
    return groups.amax(1) > groups.amin(1)


class Replayed(NamedTuple):
    fresh: list[Episodes]
    """What has just gone into the memory."""
    drawn: list[Episodes]
    """What is to be learned from."""


@dataclass
class Replay(Collector[Replayed]):
    """Adds `fresh` batches to a memory of the latest ones, and draws `minibatches` from it.

    None is drawn a second time until all have been drawn once. So with the three sizes equal,
    an update is one pass over new episodes.
    """

    rollouts: Rollouts
    memory: int = 100
    minibatches: int = 1
    fresh: int = 1
    logged: Callable[[Batch], Episodes] | None = None
    """The episodes that someone else played on some problems. They take the place of the policy's own."""

    def __post_init__(self) -> None:
        self.batches: deque[tuple[Tensor, Episodes]] = deque(maxlen=self.memory)

    def collect(self, step: int, rng: torch.Generator) -> Replayed:
        source, fresh = self.rollouts, []
        for rows in map(source.rows, range(step * self.fresh, (step + 1) * self.fresh)):
            fresh.append(self.logged(source.problems_at(rows)) if self.logged else source.play(rows, rng))
            self.batches.append((rows, fresh[-1]))
        order: list[int] = []
        while len(order) < self.minibatches:
            order += torch.randperm(len(self.batches), generator=rng, device=rng.device).tolist()
        return Replayed(fresh, [self.batches[index][1] for index in order[: self.minibatches]])

    def state_dict(self) -> State:
        """Problems may be anything, so their rows stand for them. What is about to be pushed out is left."""
        kept = list(self.batches)[max(len(self.batches) + self.fresh - self.memory, 0) :]
        return {
            "batches": [vars(batch) | {"problems": rows, "obs": leaves(batch.obs)} for rows, batch in kept]
        }

    def load_state_dict(self, state: State) -> None:
        source = self.rollouts
        layout = source.task.reset(source.problems_at(torch.arange(1)), source.backend.rng(0)).obs
        self.batches.clear()
        for fields in state["batches"]:
            rows, obs = fields["problems"], _arranged(fields["obs"], layout)
            episodes = to_device(Episodes(**fields | {"obs": obs}), source.backend.device)
            self.batches.append((rows, replace(episodes, problems=source.problems_at(rows))))


def _arranged(parts: list[Tensor | None], layout: Batch) -> Batch:
    """The inverse of `leaves`."""
    remaining = iter(parts)
    return map_leaves(lambda _: next(remaining), layout)
