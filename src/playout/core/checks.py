"""Checks that a task or a policy keeps its side of the contract. Each plays real episodes."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from playout.core.backend import generator
from playout.core.batch import Batch, count_rows, has_rows, leaves, map_leaves, select_rows, take, to_device
from playout.core.choose import Forced, Sample
from playout.core.rollout import rollout
from playout.core.types import Episodes, Output, Policy, Scores, Step, Task
from playout.errors import FAILURES, InputError, PlayoutError, brief, describe
from playout.io.terminal import logger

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
        again = rollout(
            _Recording(task, episodes), watched, problems, rng=rng, choose=forced, samples=samples
        )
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


def _check_scores(watched: "WatchedPolicy", episodes: Episodes) -> None:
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

    def __init__(self, task: Task, episodes: Episodes) -> None:
        self.episodes, self.lengths, self.horizon = episodes, episodes.lengths, episodes.valid.shape[1]
        self.action_parts = getattr(task, "action_parts", None)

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


class WatchedTask:
    def __init__(self, task: Task) -> None:
        _require_methods(task, "task", "reset(problems, rng)", "step(state, action, rng)")
        horizon = getattr(task, "horizon", None)
        if not isinstance(horizon, int) or horizon < 1:
            raise InputError(
                f"task.horizon should be the most steps an episode takes, found {brief(horizon)}"
            )
        self.task, self.horizon, self.action_parts = task, horizon, getattr(task, "action_parts", None)

    def reset(self, problems: Batch, rng: torch.Generator) -> Step:
        step = _call("task.reset", self.task.reset, problems, rng)
        self.layout: Any = None
        self.steps = 0
        self._check("task.reset", step, count_rows(problems))
        if any(end is not None and end.any() for end in (step.terminated, step.truncated)):
            raise InputError("task.reset ended an episode; every episode takes at least one step")
        return step

    def step(self, state: Any, action: Tensor, rng: torch.Generator) -> Step:
        step = _call("task.step", self.task.step, state, action, rng)
        self._check("task.step", step, len(action))
        self.steps += 1
        ended = sum(end for end in (step.terminated, step.truncated) if end is not None)
        if self.steps == self.horizon and not torch.as_tensor(ended).all():
            raise InputError(
                f"an episode is still running after task.horizon ({self.horizon}) steps. Set `terminated` "
                "if the limit is part of the task, or `truncated` if it only cuts the episode short."
            )
        return step

    def select(self, state: Any, rows: Tensor) -> Any:
        return _call("task.select", select_rows, self.task, state, rows)

    def _check(self, source: str, step: Step, count: int) -> None:
        if not isinstance(step, Step):
            raise InputError(f"{source} should return a playout.Step, found {_kind(step)}")
        for leaf in leaves(step.obs):
            if leaf is not None:
                _require_tensor(leaf, f"{source}'s obs", count, ...)
                if not leaf.isfinite().all():
                    raise InputError(f"{source}'s obs holds a NaN or an infinity")
        layout = map_leaves(lambda x: x if x is None else f"{x.dtype}{['B', *x.shape[1:]]}", step.obs)
        if self.layout not in (None, layout):
            raise InputError(f"obs should keep its shape and type; reset gave {self.layout}, step {layout}")
        self.layout = layout
        if step.legal is not None:
            _require_tensor(step.legal, f"{source}'s legal", count, "A", boolean=True)
        for name in ("reward", "terminated", "truncated"):
            if getattr(step, name) is not None:
                _require_tensor(getattr(step, name), f"{source}'s {name}", count, boolean=name != "reward")
        _require_rows(self.task, "task", f"{source}'s state", step.state, count)


class WatchedPolicy:
    def __init__(self, policy: Policy) -> None:
        _require_methods(policy, "policy", "begin(problems)", "step(memory, obs)", "score(episodes)")
        self.policy = policy

    def begin(self, problems: Batch) -> Any:
        self.count = count_rows(problems)
        memory = _call("policy.begin", self.policy.begin, problems)
        _require_rows(self.policy, "policy", "policy.begin's memory", memory, self.count)
        return memory

    def select(self, memory: Any, rows: Tensor) -> Any:
        self.count = len(rows)
        return _call("policy.select", select_rows, self.policy, memory, rows)

    def step(self, memory: Any, obs: Batch) -> tuple[Output, Any]:
        result = _call("policy.step", self.policy.step, memory, obs)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Output)):
            raise InputError(
                f"policy.step should return (playout.Output(...), memory), found {_kind(result)}"
            )
        output, memory = result
        _require_tensor(output.logits, "policy.step's logits", self.count, "A")
        if output.value is not None:
            _require_tensor(output.value, "policy.step's value", self.count)
        _require_rows(self.policy, "policy", "policy.step's memory", memory, self.count)
        return output, memory

    def score(self, episodes: Episodes) -> Scores:
        scores = _call("policy.score", self.policy.score, episodes)
        if not isinstance(scores, Scores):
            raise InputError(f"policy.score should return Scores.from_logits(...), found {_kind(scores)}")
        if (scores.values is None) != (episodes.values is None):
            raise InputError("policy.step and policy.score should both give values, or neither")
        for name, scored in scores._asdict().items():
            if name != "values" or scored is not None:
                _require_tensor(scored, f"policy.score's {name}", *episodes.valid.shape)
                if scored[~episodes.valid].any():
                    raise InputError(f"policy.score's {name} should be zero where episodes.valid is False")
        return scores


def _call(name: str, method: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return method(*arguments)
    except PlayoutError:
        raise
    except FAILURES as error:
        raise InputError(f"{name} raised {describe(error)}") from error


def _kind(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor {list(value.shape)}"
    return f"a value of type {type(value).__name__}"


def _require_methods(owner: object, role: str, *signatures: str) -> None:
    for signature in signatures:
        if not callable(getattr(owner, signature.partition("(")[0], None)):
            raise InputError(f"a {role} needs a method {signature}, and {type(owner).__name__} has none")


def _require_tensor(value: Any, name: str, *shape: int | str | EllipsisType, boolean: bool = False) -> None:
    """In `shape`, a string stands for any size and `...` for any further axes."""
    fixed = [size for size in shape if size is not ...]
    if not (
        isinstance(value, Tensor)
        and (value.ndim >= len(fixed) if ... in shape else value.ndim == len(fixed))
        and all(isinstance(want, str) or want == size for want, size in zip(fixed, value.shape, strict=False))
        and (value.dtype == torch.bool or not boolean)
    ):
        sizes = ", ".join("..." if size is ... else str(size) for size in shape)
        raise InputError(
            f"{name} should be a {'bool ' * boolean}tensor [{sizes}], with a row for each of the {shape[0]} "
            f"episodes it was called for; found {_kind(value)}"
        )


def _require_rows(owner: object, role: str, name: str, batch: Any, count: int) -> None:
    if not hasattr(owner, "select"):
        for leaf in leaves(batch):
            if has_rows(leaf) and len(leaf) != count:
                raise InputError(
                    f"{name} has a part with {len(leaf)} rows for {count} episodes. Put the episodes first "
                    f"in every part and keep shared data on the {role}, or give the {role} a select method."
                )
