"""What a learner is, and what those that follow a gradient have in common."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from statistics import fmean
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from playout.algorithms.adam import Adam, AdamSettings
from playout.core.batch import Batch, count_rows, take, to_device
from playout.core.choose import Choose, Sample
from playout.core.context import generator, without_dropout
from playout.core.distributed import from_all, own_rows, summed
from playout.core.episodes import join
from playout.core.rollout import rollout
from playout.core.types import Episodes, Policy, Reward, Scores, Task
from playout.errors import InputError, NonFiniteError
from playout.parallel.ranks import ranks

Metrics = dict[str, float]
State = dict[str, Any]
"""Tensors and JSON values, in dicts and lists."""


class Learner(Protocol):
    """What the training loop drives. Its next update depends on its state and `rng`, and nothing else."""

    def update(self, rng: torch.Generator) -> Metrics: ...

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Practice:
    """What a learner practises on."""

    task: Task
    policy: Policy
    problems: Batch
    batch_size: int
    """Problems in each update."""
    seed: int = 0
    """Decides the order of the problems."""
    temperature: float = 1.0
    reward: Reward | None = None
    at_once: int | None = None
    """The most episodes to play together, though a problem's own are never parted."""

    def rows(self, update: int) -> Tensor:
        """The problems of an update."""
        return next_rows(count_rows(self.problems), self.batch_size, self.seed, update)

    def play(
        self, rows: Tensor, samples: int, rng: torch.Generator, choose: Choose | None = None
    ) -> Episodes:
        """Ranks play a share of the problems each, with seeds of their own, and all get all the episodes."""
        group, choose = ranks(), choose or Sample(self.temperature)
        if group.count > 1:
            rng = generator(
                rng.device, int(torch.randint(2**62, (), generator=rng, device=rng.device)), group.index
            )
        play = partial(
            rollout, self.task, self.policy, rng=rng, choose=choose, samples=samples, reward=self.reward
        )
        size = max(self.at_once // samples, 1) if self.at_once else len(rows)
        shares = [part for part in own_rows(rows).split(size) if len(part)]
        parts = [play(take(self.problems, part)) for part in shares]
        if group.count > 1:  # problems may not pickle, so their rows travel in their place
            sent = tuple(replace(part, problems=share) for part, share in zip(parts, shares, strict=True))
            parts = [part for each in from_all(sent, rng.device) for part in each]
        elif len(parts) == 1:
            return parts[0]
        return join(parts, to_device(take(self.problems, rows), rng.device))


def next_rows(count: int, batch_size: int, seed: int, batch: int) -> Tensor:
    """Batch number `batch` in an endless series of shuffled passes through `count` rows."""
    start, end = batch * batch_size, (batch + 1) * batch_size
    passes = range(start // count, (end - 1) // count + 1)
    return torch.cat([_order(count, seed, n)[max(start - n * count, 0) : end - n * count] for n in passes])


@lru_cache(maxsize=2)
def _order(count: int, seed: int, number: int) -> Tensor:
    return torch.randperm(count, generator=generator("cpu", seed, "order", number), device="cpu")


Terms = Callable[[Scores, Tensor], dict[str, Tensor]]
"""Given the scores of some rows of a batch, the [rows, T] terms of a loss and of its diagnostics.

Terms whose names start with `loss/` are added up and minimised.
"""


def total_loss(terms: dict[str, Tensor]) -> Tensor:
    """The sum of the scalars named `loss` or `loss/...`, which must be finite."""
    losses = {name: term for name, term in terms.items() if name.partition("/")[0] == "loss"}
    total = torch.stack([*losses.values()]).sum()
    if not total.isfinite():
        causes = ", ".join(f"{name} is {term.item():g}" for name, term in losses.items())
        raise NonFiniteError(f"the loss is not finite: {causes}")
    return total


class Descent:
    """A module, its optimiser, and the count of updates that says which rows come next."""

    def __init__(self, module: nn.Module, adam: AdamSettings) -> None:
        self.module = module
        without_dropout(self.module)
        self.adam = Adam(self.module, adam)
        self.updates = 0

    def state_dict(self) -> State:
        return {"policy": self.module.state_dict(), "adam": self.adam.state_dict(), "updates": self.updates}

    def load_state_dict(self, state: State) -> None:
        self.module.load_state_dict(state["policy"])
        self.adam.load_state_dict(state["adam"])
        self.updates = state["updates"]


class GradientLearner(Descent):
    """Descent on a loss over the steps of a policy's episodes."""

    def __init__(self, practice: Practice, adam: AdamSettings) -> None:
        if not isinstance(practice.policy, nn.Module):
            raise InputError(f"a policy that learns must be a torch.nn.Module, found {type(practice.policy)}")
        super().__init__(practice.policy, adam)
        self.practice = practice

    def descend(self, episodes: Episodes, terms: Terms, divisor: float | None = None) -> Metrics:
        """Take one optimiser step, and return each term's mean over the valid steps.

        The loss is summed over the valid steps and divided by `divisor`, by default their number.
        """
        steps = float(episodes.valid.sum())
        means: Metrics = defaultdict(float)
        for rows, part in self.micro_batches(episodes):
            by_step = terms(self.practice.policy.score(part), rows)
            sums = {name: term.where(part.valid, 0).sum() for name, term in by_step.items()}
            (total_loss(sums) / ((divisor or steps) / ranks().count)).backward()
            for name, total in sums.items():
                means[name] += total.item() / steps
        return {**summed(means), **self.adam.step(self.updates)}

    def micro_batches(self, episodes: Episodes) -> Iterator[tuple[Tensor, Episodes]]:
        """This rank's share. A problem's episodes stay together, so that a policy can share work on them."""
        size = self.adam.settings.micro_batch or len(episodes)
        if size >= len(episodes) and ranks().count == 1:
            yield torch.arange(len(episodes), device=episodes.valid.device), episodes
            return
        for rows in own_rows(episodes.problem.argsort(stable=True)).split(size):
            if len(rows):
                yield rows, episodes.select(rows)

    @torch.no_grad()
    def logprobs(self, score: Callable[[Episodes], Scores], episodes: Episodes) -> Tensor:
        """What `score` gives each action, [B, T], a micro-batch at a time."""
        found = torch.empty_like(episodes.logprobs)
        own = tuple((rows, score(part).logprobs) for rows, part in self.micro_batches(episodes))
        for rows, values in itertools.chain(*from_all(own, found.device)):
            found[rows] = values.to(found)
        return found

    def finish(self, played: Episodes | None) -> Metrics:
        """End an update in which `played` were sampled, and return their statistics.

        Only now may a policy with an `observe` method adapt to them (as by rescaling its
        inputs): any earlier, it would score them otherwise than it played them.
        """
        self.updates += 1
        if played is None:
            return {}
        if observe := getattr(self.module, "observe", None):
            observe(played)
        return {"return": played.returns.mean().item(), "length": played.lengths.float().mean().item()}


def minibatches(episodes: Episodes, epochs: int, count: int, rng: torch.Generator) -> Iterator[Tensor]:
    """The rows of `count` minibatches of whole episodes, dealt anew for each epoch."""
    for _ in range(epochs):
        order = torch.randperm(len(episodes), generator=rng, device=rng.device)
        yield from order.tensor_split(min(count, len(episodes)))


def average(metrics: Iterable[Metrics]) -> Metrics:
    every = list(metrics)
    return {name: fmean(each[name] for each in every) for name in every[0]}
