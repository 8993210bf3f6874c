"""The trainer: the one loop, which runs every domain's recipe.

An update depends only on the state of the collector and the algorithm, and on a generator named
by (seed, step). A checkpoint holds those states and the loop's own, so a run that is resumed
from one does exactly what an unbroken run would have done.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from playout.core.backend import Backend, seeded_globals
from playout.core.types import Metrics
from playout.errors import InputError, NonFiniteError, RewardError, UnavailableError, out_of_memory
from playout.io.folder import MetricsLog, RunFolder
from playout.io.terminal import deferred_interrupt, logger, progress
from playout.parallel.ranks import Ranks, derive_seed
from playout.trainer.config import RunConfig
from playout.trainer.recipe import Learner, Recipe, Stage, Workspace
from playout.trainer.storage import (
    check_weights,
    copy_weights,
    load_checkpoint,
    load_selected,
    save_checkpoint,
    save_policy,
)

log = logger(__name__)

Callback = Callable[[int, Metrics], object]
"""The leader calls it with each update's number and metrics. An earlier stage's names start with its own."""


@dataclass
class Progress:
    """The loop's own state."""

    step: int = 0
    seconds: float = 0.0
    dev_lower_bound: float | None = None
    best_step: int = 0
    best_return: float | None = None
    best_weights: dict[str, Tensor] = field(default_factory=dict)

    def reached(self, schedule: RunConfig) -> bool:
        bound, goal = self.dev_lower_bound, schedule.stop_at
        return self.step >= (schedule.steps or 0) or (
            bound is not None and goal is not None and bound >= goal
        )


def fit(
    recipe: Recipe, workspace: Workspace, show_progress: bool = False, callbacks: Sequence[Callback] = ()
) -> None:
    """Train each stage in turn, from wherever the run's folder says that it stands."""
    ranks = workspace.backend.ranks

    def tell(prefix: str, step: int, metrics: Metrics) -> None:
        for callback in callbacks:
            callback(step, {prefix + name: value for name, value in metrics.items()})

    for stage in recipe.stages[:-1]:
        folder = workspace.folder.phase(stage.name)
        if ranks.on_leader(partial(_is_finished, folder, stage.name)):
            load_selected(stage.module, folder)
        else:
            fit_stage(stage, folder, workspace, show_progress, partial(tell, f"{stage.name}/"))
            ranks.on_leader(partial(folder.update, status="finished"))
    fit_stage(recipe.stages[-1], workspace.folder, workspace, show_progress, partial(tell, ""))


def fit_stage(
    stage: Stage,
    folder: RunFolder,
    workspace: Workspace,
    show_progress: bool,
    tell: Callback = lambda *_: None,
) -> None:
    """Ctrl-C lets the update in hand finish, saves a checkpoint, and then raises KeyboardInterrupt."""
    schedule, backend, ranks = stage.schedule, workspace.backend, workspace.backend.ranks
    assert schedule.steps is not None, "the config is resolved"

    def record(metrics: Metrics) -> None:
        now.seconds = time.monotonic() - started
        if history:
            history.write(now.step, metrics := {"seconds": round(now.seconds, 3), **metrics})
            tell(now.step, metrics)

    def checkpoint() -> None:
        check_weights(stage.module)
        ranks.on_leader(history.sync if history else lambda: None)
        state = {"collector": collector.state_dict(), "algorithm": algorithm.state_dict()}
        save_checkpoint(folder.checkpoints, now.step, state | {"progress": vars(now)}, backend)
        _publish(now, folder, ranks)

    with ExitStack() as stack:
        with seeded_globals(derive_seed(schedule.seed, "learner")):
            collector, algorithm = learner = stage.start()
        stack.callback(collector.close)
        now = _restore(learner, folder, backend)
        # Only now, so that a resumption that is refused changes nothing.
        ranks.on_leader(partial(workspace.folder.mark_running, workspace.config, ranks.count))
        if now.best_weights:  # a kill may have come between the checkpoint and this
            _publish(now, folder, ranks)

        started, logged = time.monotonic() - now.seconds, now.step if now.best_weights else -1
        interrupted = stack.enter_context(deferred_interrupt())
        history = stack.enter_context(closing(MetricsLog(folder, logged))) if ranks.leads else None
        shown = show_progress and ranks.leads
        advance = stack.enter_context(progress(stage.name, schedule.steps, start=now.step, shown=shown))
        try:
            if not now.best_weights:
                record(_validate(stage, now))
                checkpoint()
            while not now.reached(schedule):
                step, rng = now.step, backend.rng(schedule.seed, "update", now.step + 1)
                if step == stage.rewind_at:
                    stage.module.load_state_dict(now.best_weights)
                now.step += 1
                try:
                    batch = collector.collect(step, rng)
                except UnavailableError:  # nothing has changed since the last update, so none is lost
                    now.step = step
                    checkpoint()
                    raise
                with out_of_memory(f"in update {now.step}; {stage.memory_advice}"):
                    metrics = algorithm.update(batch, step, rng)

                if ranks.leads and (warning := stage.warning(metrics, step)):
                    log.warning("%s", warning)
                metrics = _under("train", metrics | stage.derived(metrics, step))
                if now.step % schedule.eval_every == 0 or now.step == schedule.steps:
                    metrics |= _validate(stage, now)
                record(metrics)
                advance(now.step, _status(metrics, now))
                stopping = any(ranks.gather(interrupted.is_set()))
                if stopping or now.reached(schedule) or now.step % schedule.checkpoint_every == 0:
                    checkpoint()
                if stopping:
                    raise KeyboardInterrupt
        except (NonFiniteError, RewardError, UnavailableError) as error:
            kept = folder.read().get("step")
            rest = "" if kept is None else f" The checkpoint of update {kept} is kept in {folder.path}."
            raise type(error)(f"training stopped at update {now.step}: {error}.{rest}") from error
    if now.step < schedule.steps:
        log.info("the validation return is at least %g; stopping at update %d", schedule.stop_at, now.step)
    stage.module.load_state_dict(now.best_weights)


def _validate(stage: Stage, now: Progress) -> Metrics:
    """Select the weights if they are the best so far. Of equals, the latest count."""
    if stage.validate is None:
        now.best_step, now.best_weights = now.step, copy_weights(stage.module)
        return {}
    dev = stage.validate()
    now.dev_lower_bound = dev.ci95[0] if dev.ci95 else dev.mean_return
    if now.best_return is None or dev.mean_return >= now.best_return:
        now.best_step, now.best_return, now.best_weights = (
            now.step,
            dev.mean_return,
            copy_weights(stage.module),
        )
    return _under("dev", {"return": dev.mean_return, "length": dev.mean_length, **dev.metrics})


def _is_finished(folder: RunFolder, name: str) -> bool:
    if not folder.manifest.exists():
        folder.start(name, {})
    return folder.read()["status"] == "finished"


def _restore(learner: Learner, folder: RunFolder, backend: Backend) -> Progress:
    """Put `learner` as it was at the newest checkpoint, and return where the stage stood."""
    state = load_checkpoint(folder.checkpoints, backend)
    if state is None:
        if "step" in folder.read():
            raise InputError(f"{folder.path} cannot be resumed: its checkpoints have been removed")
        return Progress()
    try:
        learner[0].load_state_dict(state["collector"])
        learner[1].load_state_dict(state["algorithm"])
    except (KeyError, RuntimeError) as error:
        reason = " ".join(str(error).split())
        raise InputError(f"the checkpoint in {folder.path} does not fit the policy: {reason}") from None
    return Progress(**state["progress"])


def _publish(now: Progress, folder: RunFolder, ranks: Ranks) -> None:
    save_policy(folder.policy, now.best_weights, ranks)
    selected = {"step": now.best_step, "dev_return": now.best_return}
    ranks.on_leader(partial(folder.update, step=now.step, selected=selected))


def _under(group: str, metrics: Metrics) -> Metrics:
    """Prefix the names with `group`. One that starts with a slash names its own group."""
    return {name[1:] if name[0] == "/" else f"{group}/{name}": value for name, value in metrics.items()}


def _status(metrics: Metrics, now: Progress) -> str:
    shown = {name: metrics.get(f"train/{name}") for name in ("return", "kl", "loss")}
    shown["best on dev"] = now.best_return
    return ", ".join(f"{name} {value:.4g}" for name, value in shown.items() if value is not None)
