"""Weights & Biases and MLflow, as callbacks. Each is set up by its own environment variables.

A run remembers its id there, so a resumed one goes on with the same curves.
"""

import importlib
import math
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

from playout.core.types import Metrics
from playout.errors import InputError, PlayoutError, describe, require_extra
from playout.io.folder import RunFolder
from playout.trainer.loop import Callback

Tracker = Literal["wandb", "mlflow"]


def require_tracker(name: str) -> None:
    if name not in _TRACKERS:
        raise InputError(f"log_to should be {' or '.join(_TRACKERS)}, found {name!r}")
    require_extra(name, name)


@contextmanager
def tracking(name: Tracker, folder: RunFolder, settings: dict[str, str]) -> Iterator[Callback]:
    """On leaving, it logs the run's result."""
    known = folder.read().get("trackers", {})
    with ExitStack() as stack:
        try:
            started = _TRACKERS[name](importlib.import_module(name), folder, known.get(name), settings)
            identity, callback = stack.enter_context(started)
        except Exception as error:  # each has its own, for a missing key or a server that is down
            raise PlayoutError(
                f"cannot log to {name}: {describe(error)}. To go on: {folder.command('resume')}"
            ) from error
        folder.update(trackers=known | {name: identity})
        yield callback
        result = (manifest := folder.read())["result"]
        callback(manifest["step"], {f"test/{key}": x for key, x in result.items() if type(x) in (int, float)})


@contextmanager
def _wandb(
    wandb: Any, folder: RunFolder, known: str | None, settings: dict[str, str]
) -> Iterator[tuple[str, Callback]]:
    names = {"project": os.environ.get("WANDB_PROJECT", "playout"), "name": os.environ.get("WANDB_NAME")}
    names["name"] = names["name"] or folder.path.resolve().name
    with wandb.init(**names, id=known, resume="allow", dir=folder.path, config=settings) as run:
        run.define_metric("*", step_metric="update")  # its own steps cannot go back, as a resumed run's may
        yield run.id, lambda step, metrics: run.log({"update": step, **metrics})


@contextmanager
def _mlflow(
    mlflow: Any, folder: RunFolder, known: str | None, settings: dict[str, str]
) -> Iterator[tuple[str, Callback]]:
    def callback(step: int, metrics: Metrics) -> None:
        allowed = {re.sub(r"[^\w/. -]", "_", name): x for name, x in metrics.items() if math.isfinite(x)}
        mlflow.log_metrics(allowed, step=step)

    with mlflow.start_run(run_id=known, run_name=folder.path.resolve().name) as run:
        if known is None:  # they cannot be changed
            mlflow.log_params(settings)
        yield run.info.run_id, callback


_TRACKERS = {"wandb": _wandb, "mlflow": _mlflow}
