"""Playing many weight vectors of one policy on the same problems."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from playout.core.batch import Batch, count_rows, leaves, map_leaves, take, to_device
from playout.core.episodes import join
from playout.core.types import Episodes, Output, Policy
from playout.core.vectors import get_vector, set_vector, unflatten

Play = Callable[[Policy, Batch], Episodes]
"""A rollout, with all but the policy and the problems decided."""


def play_population(play: Play, policy: Policy, vectors: Tensor, problems: Batch) -> Episodes:
    """An episode of each of N problems for each of `vectors` [M, D]. Member m has rows mN to mN + N − 1.

    They play as one batch if `torch.vmap` can map the policy, and otherwise one by one.
    """
    if not hasattr(policy, "select"):  # which marks a memory that is not plain tensors
        try:
            return play_together(play, policy, vectors, problems)
        except _UnmappableError:
            pass
    return play_in_turn(play, policy, vectors, problems)


def play_together(play: Play, policy: Policy, vectors: Tensor, problems: Batch) -> Episodes:
    return play(cast(Policy, _Population(policy, vectors, problems)), _repeated(problems, len(vectors)))


def play_in_turn(play: Play, policy: Policy, vectors: Tensor, problems: Batch) -> Episodes:
    own, parts = get_vector(policy), []
    try:
        for vector in vectors:
            set_vector(policy, vector)
            parts.append(replace(play(policy, problems), values=None))
    finally:
        set_vector(policy, own)
    return join(parts, to_device(_repeated(problems, len(vectors)), parts[0].valid.device))


def _repeated(problems: Batch, times: int) -> Batch:
    return take(problems, torch.arange(count_rows(problems)).repeat(times))


class _UnmappableError(Exception):
    pass


class _Memory(NamedTuple):
    running: Tensor
    """[B], which of the M·N episodes are left. The others keep their places, and their last observations."""
    own: Any
    """The policy's, [M, N, ...]."""
    obs: Batch
    """[M·N, ...]"""


class _Methods(nn.Module):
    """`functional_call` calls only `forward`."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, call: Callable[[Policy], Any]) -> Any:
        return call(self.policy)


class _Population:
    """A policy that can act, though not score, for all the members at once."""

    def __init__(self, policy: Policy, vectors: Tensor, problems: Batch) -> None:
        self.methods, self.shape = _Methods(policy), (len(vectors), count_rows(problems))
        own = dict(cast(nn.Module, policy).named_parameters())
        self.weights = {
            f"policy.{name}": x.to(own[name]).contiguous() for name, x in unflatten(policy, vectors).items()
        }
        self.device = next(iter(own.values())).device
        self.problems = to_device(problems, self.device)

    def begin(self, repeated: Batch) -> _Memory:
        running = torch.arange(count_rows(repeated), device=self.device)
        return _Memory(running, self._each(lambda policy: policy.begin(self.problems)), None)

    def select(self, memory: _Memory, rows: Tensor) -> _Memory:
        return memory._replace(running=memory.running[rows])

    def step(self, memory: _Memory, obs: Batch) -> tuple[Output, _Memory]:
        def put(new: Any, old: Any) -> Any:
            return old.index_copy(0, memory.running, new) if isinstance(new, Tensor) else new

        def act(policy: Policy, own: Any, seen: Batch) -> tuple[Tensor, Any]:
            output, own = policy.step(own, seen)
            return output.logits, own

        if len(memory.running) < self.shape[0] * self.shape[1]:
            obs = map_leaves(put, obs, memory.obs)
        logits, own = self._each(
            act, memory.own, _with_tensors(obs, [x.unflatten(0, self.shape) for x in _tensors(obs)])
        )
        return Output(logits.flatten(0, 1)[memory.running]), _Memory(memory.running, own, obs)

    def _each(self, call: Callable[..., Any], *arguments: Batch) -> Any:
        """`call(policy, *arguments)` for each member. Tensors, in and out, have the members first."""
        outline = None

        def one(weights: dict[str, Tensor], tensors: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            nonlocal outline
            given = _with_tensors(arguments, tensors)
            outline = torch.func.functional_call(
                self.methods, weights, (lambda policy: call(policy, *given),)
            )
            return torch.zeros(()), _tensors(outline)  # vmap must return something

        try:
            found = torch.vmap(one)(self.weights, _tensors(arguments))[1]
        except Exception as error:  # if the fault is the policy's own, it comes again without vmap
            raise _UnmappableError from error
        return _with_tensors(outline, found)


def _tensors(tree: Batch) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def _with_tensors(tree: Batch, tensors: list[Tensor]) -> Batch:
    remaining = iter(tensors)
    return map_leaves(lambda leaf: next(remaining) if isinstance(leaf, Tensor) else leaf, tree)
