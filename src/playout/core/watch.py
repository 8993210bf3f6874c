"""Wrappers that check the shape of everything a task or a policy returns, call by call."""

from collections.abc import Callable
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from playout.core.batch import Batch, count_rows, has_rows, leaves, map_leaves, select_rows
from playout.core.types import Episodes, Output, Policy, Scores, Step, Task
from playout.runtime.errors import InputError, PlayoutError, brief, describe


class WatchedTask:
    def __init__(self, task: Task) -> None:
        _require_methods(task, "task", "reset(problems, rng)", "step(state, action, rng)")
        horizon = getattr(task, "horizon", None)
        if not isinstance(horizon, int) or horizon < 1:
            raise InputError(
                f"task.horizon should be the most steps an episode takes, found {brief(horizon)}"
            )
        self.task, self.horizon = task, horizon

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
    except Exception as error:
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
