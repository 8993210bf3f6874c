"""The types that everything else is written against.

Shapes are batch first: P problems, B episodes, T steps, A actions. `legal` marks the
actions that are allowed, and `valid` marks the steps that happened.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor

from playout.core.batch import Batch, map_leaves, take
from playout.core.choose import log_probabilities


class Step(NamedTuple):
    """What a task returns for the episodes that are still running. `reset` gives no reward and no end."""

    state: Any
    """The task's own. It comes back in the next call to `step`."""
    obs: Batch
    """What the policy sees: a tensor [B, ...], or a dict or tuple of them."""
    legal: Tensor | None = None
    """Bool [B, A]. None allows every action."""
    reward: Tensor | None = None
    """[B], for the action just taken. None is zero."""
    terminated: Tensor | None = None
    """Bool [B]: the episode is over, and nothing more could be earned."""
    truncated: Tensor | None = None
    """Bool [B]: the episode is cut short, and a value estimate stands in for the rest."""


class Task(Protocol):
    """An environment that runs a batch of episodes. It draws all its randomness from `rng`.

    Finished episodes leave the batch and are never reset. Their rows are dropped from the
    state as from any batch (see `playout.core.batch`); a task whose state is something else
    adds `select(state, rows) -> state`.
    """

    @property
    def horizon(self) -> int:
        """The most steps an episode can take. One that is still running then is truncated."""

    def reset(self, problems: Batch, rng: torch.Generator, /) -> Step:
        """Start one episode for each problem."""

    def step(self, state: Any, action: Tensor, rng: torch.Generator, /) -> Step:
        """Take `action`, int64 [B], in each episode."""


class Output(NamedTuple):
    """What a policy says at one step."""

    logits: Tensor
    """[B, A], before the temperature and the legal actions are applied. Q-learning makes them Q values."""
    value: Tensor | None = None
    """[B], the expected return from here. PPO needs it."""


@dataclass(frozen=True)
class Episodes:
    """Whole episodes, padded with zeros to the longest. Those of one problem are next to each other."""

    problems: Batch
    """The P problems that were played."""
    problem: Tensor
    """[B], each episode's row in `problems`."""
    obs: Batch
    """[B, T, ...], what the policy saw before each action."""
    legal: Tensor | None
    """Bool [B, T, A], or None if every action was always allowed. Padding allows all."""
    actions: Tensor
    """[B, T]"""
    logprobs: Tensor
    """[B, T], under the distribution that each action was drawn from."""
    rewards: Tensor
    """[B, T]"""
    values: Tensor | None
    """[B, T], if the policy estimates them."""
    valid: Tensor
    """Bool [B, T]"""
    truncated: Tensor
    """Bool [B]"""
    bootstrap: Tensor
    """[B], the value of the state where a truncated episode stopped, and otherwise zero."""
    temperature: float
    """What the logits were divided by. Scoring divides by it too."""
    _notes: list[Any] | None = None
    """Whatever else a domain keeps of each episode, such as what tools answered."""

    def __len__(self) -> int:
        return len(self.actions)

    @property
    def lengths(self) -> Tensor:
        """[B]"""
        return self.valid.sum(1)

    @property
    def returns(self) -> Tensor:
        """[B], the undiscounted sum of rewards."""
        return self.rewards.sum(1)

    def select(self, rows: Tensor) -> Self:
        """Some of the episodes, with the same `problems` and the same padding."""
        return replace(take(replace(self, problems=None), rows), problems=self.problems)

    def flatten(self, steps: Batch) -> Batch:
        """[B, T, ...] to [N, ...], where N counts the valid steps."""
        return map_leaves(lambda leaf: leaf[self.valid], steps)

    def pad(self, flat: Tensor) -> Tensor:
        """[N] to [B, T]: the inverse of `flatten`."""
        return flat.new_zeros(self.valid.shape).masked_scatter(self.valid, flat)


class _Scores(NamedTuple):
    logprobs: Tensor
    entropy: Tensor
    values: Tensor | None = None


class Scores(_Scores):
    """A policy's view of finished episodes, with gradients. Each is [B, T] and zero on padding."""

    _logits: Tensor | None = None
    """[N, A], for the valid steps, if these came from `from_logits`. Q-learning reads them as Q values."""

    @classmethod
    def from_logits(cls, logits: Tensor, episodes: Episodes, values: Tensor | None = None) -> "Scores":
        """Score `episodes`, applying their temperature and legal actions.

        `logits` is [B, T, A] with `values` [B, T], or, for the valid steps alone, [N, A] with [N].
        """
        if logits.ndim == 3:
            logits = episodes.flatten(logits)
            values = None if values is None else episodes.flatten(values)
        legal = None if episodes.legal is None else episodes.flatten(episodes.legal)
        logp = log_probabilities(logits, legal, episodes.temperature)
        chosen = logp.gather(1, episodes.flatten(episodes.actions)[:, None])[:, 0]
        entropy = -(logp.exp() * logp.clamp(min=-1e4)).sum(1)  # clamped so that 0·log 0 is 0
        padded_values = None if values is None else episodes.pad(values)
        scores = cls(episodes.pad(chosen), episodes.pad(entropy), padded_values)
        scores._logits = logits
        return scores


class Policy(Protocol):
    """A `torch.nn.Module` that acts one step at a time and scores whole episodes at once.

    Its memory is whatever it carries between steps. A memory is used once, so a method may
    change it in place. Rows are dropped or repeated as in any batch; a policy whose memory is
    something else adds `select(memory, rows) -> memory`.
    """

    def begin(self, problems: Batch, /) -> Any:
        """The memory for each problem. It is computed once, however many episodes share it."""

    def step(self, memory: Any, obs: Batch, /) -> tuple[Output, Any]:
        """The output for each running episode, and the next memory."""

    def score(self, episodes: Episodes, /) -> Scores:
        """What `step` would say at every step of `episodes`."""


Reward = Callable[[Episodes], Tensor]
"""Judges finished episodes: [B], paid at each one's last step, or [B, T]."""
Solutions = Sequence[Iterable[Sequence[int]]]
"""For each problem, any number of action sequences that solve it."""


@dataclass(frozen=True, kw_only=True)
class Setup:
    """A task with its problems: all that `playout task train` needs. Every field after `test` is optional."""

    task: Task
    train: Batch
    """The problems to learn from."""
    dev: Batch
    """The problems that select the policy to keep."""
    test: Batch
    """The problems that results are reported on."""
    policy: Policy | None = None
    """By default, a feed-forward network on the task's observations."""
    reward: Reward | None = None
    """Judges finished episodes, on top of the task's own rewards."""
    solutions: Solutions | None = None
    """For each training problem, action sequences known to solve it, which its buffer starts from."""
    dev_solutions: Solutions | None = None
    """The same for each dev problem. Only MeRL learns from them."""
    context: Callable[[Batch], Tensor] | None = None
    """The tokens that describe each problem: int64 [P, L], counted from 1 and padded with 0."""
    features: Callable[[Episodes], Tensor] | None = None
    """[B, D]: what an auxiliary reward may know of each episode."""
    show: Callable[[Episodes, int], str] | None = None
    """Draws one episode as text."""
    metrics: Callable[[Episodes], Mapping[str, Tensor]] | None = None
    """More figures for each episode, [B], whose means evaluation reports. NaN means unknown."""
    columns: Callable[[Episodes], Mapping[str, Sequence[Any]]] | None = None
    """More columns for the table of sampled episodes, each with B values."""
    read: Callable[[Path], Batch] | None = None
    """Reads the file given as --problems. By default, a table with a column for each part of a problem."""

    @property
    def _policy(self) -> Policy:
        assert self.policy is not None, "every domain fills in a policy"
        return self.policy


Metrics = dict[str, float]
State = dict[str, Any]
"""Tensors and JSON values, in dicts and lists."""
T = TypeVar("T")


class Stateful:
    """Something with a place in a checkpoint."""

    stored: ClassVar[tuple[str, ...]] = ()
    """The attributes that change in training: tensors, JSON values, or things with a `state_dict`."""

    def state_dict(self) -> State:
        parts = {name: getattr(self, name) for name in self.stored}
        return {name: x.state_dict() if hasattr(x, "state_dict") else x for name, x in parts.items()}

    def load_state_dict(self, state: State) -> None:
        for name in self.stored:
            if hasattr(part := getattr(self, name), "load_state_dict"):
                part.load_state_dict(state[name])
            else:
                setattr(self, name, state[name])


class Collector(Stateful, ABC, Generic[T]):
    """Where batches come from: rollouts, a buffer, the rows of a data set, perturbed weights."""

    @abstractmethod
    def collect(self, step: int, rng: torch.Generator) -> T:
        """The batch for update `step`, counted from 0."""

    def close(self) -> None:
        """Let go of any workers or servers."""


class Algorithm(Stateful, ABC, Generic[T]):
    """A loss and optimiser steps on a batch. It neither samples nor knows a domain."""

    @abstractmethod
    def update(self, batch: T, step: int, rng: torch.Generator) -> Metrics: ...
