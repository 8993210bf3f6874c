"""Checks that a task or a policy keeps its side of the contract. Each plays real episodes."""

import copy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from playout.core.batch import Batch, count_rows, leaves, map_leaves, take, to_device
from playout.core.choose import Forced, Sample
from playout.core.context import generator
from playout.core.rollout import rollout
from playout.core.types import Episodes, Output, Policy, Scores, Step, Task
from playout.core.watch import WatchedPolicy, WatchedTask
from playout.runtime.errors import InputError
from playout.runtime.terminal import logger

log = logger(__name__)

_PROBLEMS = 5
_TEMPERATURE = 0.7  # not 1, to catch a `score` that ignores it
_TOLERANCE = 1e-3


class UnrepeatableError(InputError):
    """A task has randomness that its seed does not decide. It can be learned, but no result will repeat."""


def check_setup(task: Task, policy: Policy, problems: Batch, device: torch.device) -> None:
    """The checks that come before training. A task that does not repeat is only warned of."""
    try:
        check_task(task, problems, policy=policy, device=device)
    except UnrepeatableError:
        log.warning(
            "the same seed gave different episodes, so this run will not repeat or resume exactly. A task "
            "should draw from its `rng` argument, and a Gymnasium environment from `self.np_random`."
        )
    check_policy(policy, task, problems, device=device)


def check_task(
    task: Task, problems: Batch, *, policy: Policy | None = None, device: torch.device | str = "cpu"
) -> None:
    """Play a few of `problems`, and raise an `InputError` that says what to fix if `task` misbehaves.

    Actions are drawn at random from the legal ones. If the task gives no `legal`, pass the
    `policy`, whose logits tell how many actions there are.
    """
    watched, problems = WatchedTask(task), _few(problems, device)
    uniform = _Uniform(count_actions(task, policy, problems, device), device)

    def play() -> Episodes:
        given = copy.deepcopy(problems)
        episodes = rollout(watched, uniform, given, rng=generator(device, 0))
        if not _same(given, problems):
            raise InputError("the task changed its problems in place; clone them in reset before writing")
        return episodes

    once, again = play(), play()
    for name in ("lengths", "obs", "legal", "rewards"):
        if not _same(getattr(once, name), getattr(again, name)):
            raise UnrepeatableError(
                f"the task gave other {name} for the same problems, actions and seed. Draw from `rng`, as in "
                "torch.rand(n, generator=rng, device=rng.device), and keep what changes in the state."
            )


def check_policy(policy: Policy, task: Task, problems: Batch, *, device: torch.device | str = "cpu") -> None:
    """Play a few of `problems`, and raise an `InputError` that says what to fix if `policy` misbehaves."""
    watched, problems, rng = WatchedPolicy(policy), _few(problems, device), generator(device, 0)
    count_actions(task, policy, problems, device)
    episodes = rollout(WatchedTask(task), watched, problems, rng=rng, choose=Sample(_TEMPERATURE), samples=2)

    def replay_gap(problems: Batch, samples: int) -> str | None:
        forced = Forced(episodes.actions, _TEMPERATURE)
        again = rollout(_Recording(episodes), watched, problems, rng=rng, choose=forced, samples=samples)
        return _gap(episodes.logprobs, again.logprobs, episodes)

    if gap := replay_gap(problems, samples=2):
        raise InputError(
            f"the policy gave other logprobs when it saw the same episodes again: {gap}. Turn dropout off "
            "with policy.eval(), and keep what changes in the memory, not in the policy."
        )
    if gap := replay_gap(take(problems, episodes.problem), samples=1):
        raise InputError(
            f"two episodes that share policy.begin differ from two that do not: {gap}. Each part of the "
            "memory should have the episodes first; otherwise define policy.select(memory, rows)."
        )
    _check_scores(watched, episodes)
    # Reversed and one short, as a minibatch may be.
    _check_scores(watched, episodes.select(torch.arange(len(episodes) - 1, 0, -1, device=device)))


def _check_scores(watched: WatchedPolicy, episodes: Episodes) -> None:
    with torch.enable_grad():
        scores = watched.score(episodes)
    for name in ("logprobs", "values"):
        stepped = getattr(episodes, name)
        if stepped is not None and (gap := _gap(stepped, getattr(scores, name).detach(), episodes)):
            raise InputError(
                f"policy.step and policy.score disagree on {name}: {gap}. In score, step t may use only what "
                "came before action t, episode i plays problem episodes.problem[i], and the temperature and "
                "legal actions apply (Scores.from_logits applies both)."
            )
    policy = watched.policy
    learns = isinstance(policy, nn.Module) and any(p.requires_grad for p in policy.parameters())
    if learns and not scores.logprobs.requires_grad:
        raise InputError("policy.score's logprobs have no gradient; remove detach() or no_grad() from it")


def count_actions(task: Task, policy: Policy | None, problems: Batch, device: torch.device | str) -> int:
    first = WatchedTask(task).reset(copy.deepcopy(problems), generator(device, 0))
    if policy is None:
        if first.legal is None:
            raise InputError(
                "task.reset gives no `legal`, so the number of actions is unknown. Return legal, a bool "
                "tensor [B, A] (all True if every action is allowed), or give a policy."
            )
        return first.legal.shape[1]
    watched = WatchedPolicy(policy)
    with torch.no_grad():
        count = watched.step(watched.begin(problems), first.obs)[0].logits.shape[1]
    if first.legal is not None and first.legal.shape[1] != count:
        raise InputError(f"the policy gives {count} logits, but `legal` has {first.legal.shape[1]} actions")
    return count


@dataclass
class _Uniform:
    """A policy with no preference."""

    actions: int
    device: torch.device | str

    def begin(self, problems: Batch) -> Tensor:
        return torch.zeros(count_rows(problems), self.actions, device=self.device)

    def step(self, memory: Tensor, obs: Batch) -> tuple[Output, Tensor]:
        return Output(memory), memory

    def score(self, episodes: Episodes) -> Scores:
        return Scores.from_logits(episodes.rewards.new_zeros(*episodes.valid.shape, self.actions), episodes)


class _Recording:
    """A task that shows the given episodes again, so that a policy can be checked apart from its task."""

    def __init__(self, episodes: Episodes) -> None:
        self.episodes, self.lengths, self.horizon = episodes, episodes.lengths, episodes.valid.shape[1]

    def reset(self, problems: Batch, rng: torch.Generator) -> Step:
        return self._at(torch.arange(len(self.episodes), device=rng.device), 0)

    def step(self, state: tuple[Tensor, int], action: Tensor, rng: torch.Generator) -> Step:
        rows, t = state[0], state[1] + 1
        return self._at(rows, min(t, self.horizon - 1))._replace(terminated=self.lengths[rows] == t)

    def _at(self, rows: Tensor, t: int) -> Step:
        seen = (self.episodes.obs, self.episodes.legal)
        return Step((rows, t), *map_leaves(lambda steps: None if steps is None else steps[rows, t], seen))


def _few(problems: Batch, device: torch.device | str) -> Batch:
    rows = torch.arange(min(count_rows(problems), _PROBLEMS), device=device)
    if not len(rows):
        raise InputError("there are no problems to play")
    return to_device(take(problems, rows), rows.device)


def _same(a: Batch, b: Batch) -> bool:
    """Whether the tensors and arrays in two batches of one structure are equal."""
    return all(
        np.array_equal(x, y) if isinstance(x, np.ndarray) else not isinstance(x, Tensor) or torch.equal(x, y)
        for x, y in zip(leaves(a), leaves(b), strict=True)
    )


def _gap(a: Tensor, b: Tensor, episodes: Episodes) -> str | None:
    """Where two [B, T] results first differ by more than rounding, if they do."""
    wrong = (
        episodes.valid & ~torch.isclose(a.float(), b.float(), rtol=_TOLERANCE, atol=_TOLERANCE)
    ).nonzero()
    if not len(wrong):
        return None
    row, t = wrong[0].tolist()
    return f"{float(a[row, t]):.4g} against {float(b[row, t]):.4g} at step {t} of episode {row}"
