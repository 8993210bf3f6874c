"""A feed-forward actor and critic, and how structured observations and actions meet it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import silu

from playout.core.batch import Batch, leaves
from playout.core.estimators import RunningMoments
from playout.core.types import Episodes, Output, Scores
from playout.errors import InputError, brief


def flat_features(obs: Batch) -> Tensor:
    """Every number in an observation, as floats [N, D]."""
    parts = [leaf.reshape(leaf.shape[0], -1).float() for leaf in leaves(obs) if leaf is not None]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


class MLPPolicy(nn.Module):
    """Two separate SiLU networks of two hidden layers, one for the logits and one for the value.

    The observation is `inputs` numbers, which are standardised by their running moments,
    or, if `categorical`, one index below `inputs`, which is embedded. With `categories` it is a tuple:
    the numbers if there are any, and an index below each of those counts.
    Several counts of `actions` make an action of several parts, which are independent given the observation.
    """

    def __init__(
        self,
        inputs: int,
        actions: int | Sequence[int],
        width: int,
        *,
        categorical: bool = False,
        categories: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.mixed, self.action_parts = bool(categories), None if isinstance(actions, int) else [*actions]
        self.moments = RunningMoments(inputs) if inputs and not categorical else None

        def first() -> nn.Module:
            if categories:
                return _Mixed(inputs, categories, width)
            return nn.Embedding(inputs, width) if categorical else _linear(inputs, width, 2**0.5)

        self.actor = _Network(first(), width, int(np.sum(actions)), output_gain=0.01)  # starts near uniform
        # Starts at zero: until a reward is seen, its noise would be all that the actor learned from.
        self.critic = _Network(first(), width, 1, output_gain=0.0)

    def begin(self, problems: Batch) -> None:
        return None

    def step(self, memory: None, obs: Batch) -> tuple[Output, None]:
        x = self.standardized(obs)
        return Output(self.actor(x), self.critic(x)[:, 0]), None

    def standardized(self, obs: Batch) -> Batch:
        if self.moments is None:
            if not self.mixed and obs.ndim != 1:
                raise InputError(f"the policy takes a batch of indices [B], found {list(obs.shape)}")
            return obs
        numbers, mean = flat_features(obs[0] if self.mixed else obs), self.moments.mean
        if numbers.shape[1] != len(mean):
            raise InputError(
                f"the policy takes a batch of observations with {len(mean)} numbers in each row, and these "
                f"rows have {numbers.shape[1]}. Put the batch first, or call run.predict."
            )
        # The floor keeps a feature that has hardly varied yet from swamping the others when it does.
        numbers = ((numbers - mean) * (self.moments.variance + 1e-4).rsqrt()).clamp(-10, 10)
        return (numbers, obs[1]) if self.mixed else numbers

    def score(self, episodes: Episodes) -> Scores:
        (logits, value), _ = self.step(None, episodes.flatten(episodes.obs))
        if (counts := self.action_parts) is None:
            return Scores.from_logits(logits, episodes, value)
        legal = [None] * len(counts) if episodes.legal is None else episodes.legal.split(counts, 2)
        logprobs, entropy, values = zip(
            *(
                Scores.from_logits(own, replace(episodes, legal=allowed, actions=taken), value)
                for own, allowed, taken in zip(
                    logits.split(counts, 1), legal, episodes.actions.unbind(2), strict=True
                )
            ),
            strict=True,
        )
        return Scores(torch.stack(logprobs).sum(0), torch.stack(entropy).sum(0), values[0])

    def observe(self, episodes: Episodes) -> None:
        if self.moments is not None:
            self.moments.update(
                flat_features(episodes.flatten(episodes.obs[0] if self.mixed else episodes.obs))
            )


class _Network(nn.Module):
    def __init__(self, first: nn.Module, width: int, outputs: int, output_gain: float) -> None:
        super().__init__()
        self.input = first
        self.hidden = _linear(width, width, 2**0.5)
        self.output = _linear(width, outputs, output_gain)

    def forward(self, x: Batch) -> Tensor:
        return self.output(silu(self.hidden(silu(self.input(x)))))


class _Mixed(nn.Module):
    """A linear layer on numbers and one-hot codes, which are never written out."""

    offsets: Tensor

    def __init__(self, numbers: int, categories: Sequence[int], width: int) -> None:
        super().__init__()
        self.linear = _linear(numbers, width, 2**0.5) if numbers else None
        self.embedding = nn.Embedding(sum(categories), width)
        nn.init.normal_(self.embedding.weight, std=(numbers + len(categories)) ** -0.5)
        self.register_buffer("offsets", torch.tensor([0, *categories[:-1]]).cumsum(0), persistent=False)

    def forward(self, x: tuple[Tensor, ...]) -> Tensor:
        embedded = self.embedding(x[-1] + self.offsets).sum(1)
        return embedded if self.linear is None else embedded + self.linear(x[0])


def _linear(inputs: int, outputs: int, gain: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Part(NamedTuple):
    """An array within an observation, or an action."""

    path: list[str | int]
    """The keys and indices that lead to it."""
    shape: list[int]
    dtype: str
    counts: list[int]
    """How many values each entry can take, from its place in `starts` up. Plain numbers have none."""
    starts: list[int]

    def within(self, whole: Any) -> Any:
        return reduce(getitem, self.path, whole)


@dataclass(frozen=True)
class Spaces:
    """What a policy must know of its environment. A run that stores it can act without one."""

    observation: list[Part]
    action: Part
    mask_key: str | None = None
    """Where an observation holds the action mask, if it does."""
    masked: bool = field(default=False, compare=False)
    """Whether the environment gives a mask apart from its observations."""

    def policy(self, width: int) -> MLPPolicy:
        numbers = sum(math.prod(part.shape) for part in self.observation if not part.counts)
        categories = [count for part in self.observation for count in part.counts]
        actions = self.action.counts if self.action.shape else self.action.counts[0]
        if not numbers and len(categories) == 1:
            return MLPPolicy(categories[0], actions, width, categorical=True)
        return MLPPolicy(numbers, actions, width, categories=categories)

    def observed(self, arrays: Sequence[Tensor]) -> Batch:
        """What that policy takes, from each part of a batch of observations."""
        if len(arrays) == 1 and not self.observation[0].counts:
            return arrays[0]
        numbers, indices = [], []
        for part, array in zip(self.observation, arrays, strict=True):
            x = array.reshape(array.shape[0], math.prod(part.shape))
            if part.counts:
                indices.append(x.long() - x.new_tensor(part.starts).long() if any(part.starts) else x.long())
            else:
                numbers.append(x.float())
        if not numbers and len(indices) == indices[0].shape[1] == 1:
            return indices[0][:, 0]
        kinds = tuple(torch.cat(kind, 1) for kind in (numbers, indices) if kind)
        return kinds if indices else kinds[0]

    def chosen(self, indices: Tensor) -> NDArray[Any]:
        """A batch of actions, as the environment numbers and shapes them."""
        numbered = indices.cpu().numpy().reshape(-1, len(self.action.starts)) + self.action.starts
        return numbered.astype(self.action.dtype).reshape(-1, *self.action.shape)

    def allowed(self, mask: Any, most: float = math.inf) -> NDArray[np.bool_]:
        """One mask, flat. For an action of several parts it may come as a mask for each."""
        flat, size = _flat(mask), sum(self.action.counts)
        if flat.size != size or not 0 <= flat.min() <= flat.max() <= most:
            raise InputError(f"an action mask should have {size} entries of 0 or 1, found {brief(mask)}")
        return flat != 0


def _flat(mask: Any) -> NDArray[Any]:
    nested = isinstance(mask, tuple | list) and len(mask) and not np.isscalar(mask[0])
    return np.concatenate([*map(_flat, mask)]) if nested else np.asarray(mask, float).ravel()
