"""Checks that a task or a policy keeps its side of the contract. Each plays real episodes."""

import copy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from playout.core.batch import Batch, count_rows, leaves, take, to_device
from playout.core.choose import Forced, Sample
from playout.core.context import generator
from playout.core.rollout import rollout
from playout.core.types import Episodes, Output, Policy, Scores, Task
from playout.core.watch import WatchedPolicy, WatchedTask
from playout.runtime.errors import InputError

_PROBLEMS = 5
_TEMPERATURE = 0.7  # not 1, to catch a `score` that ignores it
_TOLERANCE = 1e-3


def check_task(
    task: Task, problems: Batch, *, policy: Policy | None = None, device: torch.device | str = "cpu"
) -> None:
    """Play a few of `problems`, and raise an `InputError` that says what to fix if `task` misbehaves.

    Actions are drawn at random from the legal ones. If the task gives no `legal`, pass the
    `policy`, whose logits tell how many actions there are.
    """
    watched, problems = WatchedTask(task), _few(problems, device)
    uniform = _Uniform(_count_actions(watched, policy, problems, device), device)

    def play() -> Episodes:
        given = copy.deepcopy(problems)
        episodes = rollout(watched, uniform, given, rng=generator(device, 0))
        if not _same(given, problems):
            raise InputError("the task changed its problems in place; clone them in reset before writing")
        return episodes

    once, again = play(), play()
    for name in ("lengths", "obs", "legal", "rewards"):
        if not _same(getattr(once, name), getattr(again, name)):
            raise InputError(
                f"the task gave other {name} for the same problems, actions and seed. Draw from `rng`, as in "
                "torch.rand(n, generator=rng, device=rng.device), and keep what changes in the state."
            )


def check_policy(policy: Policy, task: Task, problems: Batch, *, device: torch.device | str = "cpu") -> None:
    """Play a few of `problems`, and raise an `InputError` that says what to fix if `policy` misbehaves."""
    watched, rules = WatchedPolicy(policy), WatchedTask(task)
    problems = _few(problems, device)
    _count_actions(rules, policy, problems, device)

    def play(problems: Batch, choose: Sample | Forced, samples: int = 1) -> Episodes:
        return rollout(rules, watched, problems, rng=generator(device, 0), choose=choose, samples=samples)

    episodes = play(problems, Sample(_TEMPERATURE), samples=2)
    again = play(problems, Sample(_TEMPERATURE), samples=2)
    if not _same(episodes.actions, again.actions) or _gap(episodes.logprobs, again.logprobs, episodes):
        raise InputError(
            "the policy acted differently on the same problems with the same seed. Turn dropout off with "
            "policy.eval(), and keep what changes in the memory, not in the policy."
        )
    apart = play(take(problems, episodes.problem), Forced(episodes.actions, _TEMPERATURE))
    if gap := _gap(episodes.logprobs, apart.logprobs, episodes):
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


def _count_actions(task: Task, policy: Policy | None, problems: Batch, device: torch.device | str) -> int:
    first = task.reset(copy.deepcopy(problems), generator(device, 0))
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
