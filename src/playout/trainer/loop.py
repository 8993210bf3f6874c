"""The training loop.

An update depends only on the learner's state and on a generator named by (seed, step).
A checkpoint holds that state and the loop's own, so a run that is resumed from one does
exactly what an unbroken run would have done.
"""

import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from playout.algorithms.base import Learner, Metrics
from playout.core.context import generator
from playout.errors import InputError, NonFiniteError, RewardError
from playout.io.folder import RunFolder
from playout.io.metrics import MetricsLog
from playout.io.terminal import logger, progress
from playout.parallel.ranks import on_leader, ranks
from playout.parallel.signals import deferred_interrupt
from playout.trainer.config import RunConfig
from playout.trainer.evaluation import Evaluation
from playout.trainer.storage import check_weights, copy_weights, load_checkpoint, save_checkpoint, save_state

log = logger(__name__)


@dataclass
class Standing:
    """The loop's own state."""

    step: int = 0
    seconds: float = 0.0
    dev_lower_bound: float | None = None
    best_step: int = 0
    best_return: float | None = None
    best_weights: dict[str, Tensor] = field(default_factory=dict)


def train(
    learner: Learner,
    policy: nn.Module,
    evaluate: Callable[[], Evaluation] | None,
    config: RunConfig,
    folder: RunFolder,
    now: Standing,
    device: torch.device,
    label: str | None = None,
) -> None:
    """Update from `now` to the end. `evaluate` judges `policy` on the dev problems.

    The folder's policy is the best on dev so far, and of equals, or with no `evaluate`, the latest.
    Progress is shown if it has a `label`. Ctrl-C lets the update in hand finish, saves a
    checkpoint, and then raises KeyboardInterrupt.
    """
    steps = config.steps
    assert steps is not None, "the config is resolved"
    started = time.monotonic() - now.seconds

    def finished() -> bool:
        bound, goal = now.dev_lower_bound, config.stop_at
        return now.step >= steps or (bound is not None and goal is not None and bound >= goal)

    def judge() -> Metrics:
        if evaluate is None:
            now.best_step, now.best_weights = now.step, copy_weights(policy)
            return {}
        dev = evaluate()
        now.dev_lower_bound = dev.ci95[0] if dev.ci95 else dev.mean_return
        if now.best_return is None or dev.mean_return >= now.best_return:
            now.best_step, now.best_return, now.best_weights = now.step, dev.mean_return, copy_weights(policy)
        figures = {"return": dev.mean_return, "length": dev.mean_length, **dev.metrics}
        return _under("dev", figures)

    def record(metrics: Metrics) -> None:
        now.seconds = time.monotonic() - started
        if history:
            history.write(now.step, {"seconds": round(now.seconds, 3), **metrics})

    def checkpoint() -> None:
        assert history, "only the leader writes"
        check_weights(policy)
        history.sync()
        save_checkpoint(folder.checkpoints, now.step, {"learner": learner.state_dict(), "loop": vars(now)})
        _publish(now, folder)

    with (
        deferred_interrupt() as interrupted,
        closing(MetricsLog(folder, now.step if now.best_weights else -1))
        if ranks().leads
        else nullcontext() as history,
        progress(label or "", steps, start=now.step, shown=label is not None and ranks().leads) as advance,
    ):
        try:
            if not now.best_weights:
                record(judge())
                on_leader(checkpoint)
            while not finished():
                now.step += 1
                metrics = learner.update(generator(device, config.seed, "update", now.step))
                metrics = _under("train", metrics)
                if now.step % config.eval_every == 0 or now.step == steps:
                    metrics |= judge()
                record(metrics)
                advance(now.step, _status(metrics, now))
                stopping = any(ranks().gather(interrupted.is_set()))
                if stopping or finished() or now.step % config.checkpoint_every == 0:
                    on_leader(checkpoint)
                if stopping:
                    raise KeyboardInterrupt
        except (NonFiniteError, RewardError) as error:
            kept = folder.read().get("step")
            rest = "" if kept is None else f" The checkpoint of update {kept} is kept in {folder.path}."
            raise type(error)(f"training stopped at update {now.step}: {error}.{rest}") from error
    if now.step < steps:
        log.info("the dev return has reached %g, so training ends at update %d", config.stop_at, now.step)


def restore(learner: Learner, folder: RunFolder) -> Standing:
    """Put `learner` as it was at the newest checkpoint, and return where the run stood."""
    state = load_checkpoint(folder.checkpoints)
    if state is None:
        if "step" in folder.read():
            raise InputError(f"{folder.path} cannot be resumed: its checkpoints have been removed")
        return Standing()
    try:
        learner.load_state_dict(state["learner"])
    except (KeyError, RuntimeError) as error:
        reason = " ".join(str(error).split())
        raise InputError(f"the checkpoint in {folder.path} does not fit the policy: {reason}") from None
    now = Standing(**state["loop"])
    on_leader(lambda: _publish(now, folder))  # a kill may have come between the checkpoint and this
    return now


def _publish(now: Standing, folder: RunFolder) -> None:
    save_state(folder.policy, "policy", now.best_weights)
    folder.update(step=now.step, selected={"step": now.best_step, "dev_return": now.best_return})


def _under(group: str, metrics: Metrics) -> Metrics:
    """Prefix the names with `group`. One that starts with a slash names its own group."""
    return {name[1:] if name[0] == "/" else f"{group}/{name}": value for name, value in metrics.items()}


def _status(metrics: Metrics, now: Standing) -> str:
    shown = {name: metrics.get(f"train/{name}") for name in ("return", "kl", "loss")}
    shown["best on dev"] = now.best_return
    return ", ".join(f"{name} {value:.4g}" for name, value in shown.items() if value is not None)
