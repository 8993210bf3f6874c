"""What a domain hands to the engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from playout.algorithms.buffers import Solutions
from playout.core.batch import Batch
from playout.core.types import Episodes, Policy, Reward, Task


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
