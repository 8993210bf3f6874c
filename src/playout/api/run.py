"""A trained policy, opened from its run folder."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

import polars as pl
from torch import nn

from playout.api.opening import open_trained, stored_config, with_consent
from playout.core.context import limited_threads, pick_device
from playout.core.types import Policy, Task
from playout.engine.config import EvalConfig, RunPlayConfig, SampleConfig
from playout.engine.evaluation import Evaluation
from playout.engine.job import Job, RolloutJob
from playout.engine.play import Player
from playout.engine.setup import Setup
from playout.runtime.config import check_values
from playout.runtime.errors import InputError
from playout.runtime.folder import RunFolder


class _PlayOptions(TypedDict, total=False):
    problems: str | os.PathLike[str] | None
    nsamples: int | None
    samples_per_problem: int
    best_of: int
    temperature: float | None
    greedy: bool
    batch_size: int
    seed: int
    workers: int
    scheduler: str | None


class _SampleOptions(_PlayOptions, total=False):
    features: bool


class _EvalOptions(_PlayOptions, total=False):
    judge: str | None


class Run:
    """A run's selected policy, with its task. Get one from `load`, `train` or `resume`.

    The options of `sample` and `evaluate` are the flags of `playout sample` and `playout eval`.
    """

    def __init__(self, job: Job[Any]) -> None:
        self._job = job

    @property
    def path(self) -> Path:
        return self._job.folder.path

    @property
    def task(self) -> Task:
        return self._setup.task

    @property
    def policy(self) -> Policy:
        return self._setup._policy

    def sample(self, **options: Unpack[_SampleOptions]) -> pl.DataFrame:
        """A row for each episode. By default they are sampled at temperature 1."""
        return self._player(SampleConfig(**check_values(SampleConfig, options))).table()

    def evaluate(self, **options: Unpack[_EvalOptions]) -> Evaluation:
        """The mean return and its interval. By default the policy acts greedily, unless it writes text."""
        return self._evaluate(EvalConfig(**check_values(EvalConfig, options)))

    @property
    def _network(self) -> nn.Module:
        return self._job.module

    @property
    def _setup(self) -> Setup:
        if not isinstance(self._job, RolloutJob):
            raise InputError(f"{self.path} holds a model that plays no task")
        return self._job.setup

    def _player(self, config: SampleConfig, show_progress: bool = False) -> Player:
        self._refuse_foreign(config)
        return self._job.player(config, show_progress)

    def _evaluate(self, config: EvalConfig, show_progress: bool = False) -> Evaluation:
        self._refuse_foreign(config)
        with limited_threads(self._job.config.threads):
            return self._job.evaluate(config, show_progress)

    def _refuse_foreign(self, config: RunPlayConfig) -> None:
        if foreign := sorted(config._extras().keys() - self._job.extras):
            raise InputError(f"{foreign[0]} means nothing to a {self._job.folder.read()['domain']} run")


def load(
    path: str | os.PathLike[str],
    *,
    code: str | Sequence[str] = (),
    trust_code: bool = False,
    device: str = "auto",
) -> Run:
    """Open a run, finished or not.

    If it names Python code, either name that again in `code` (by its new name, if it has
    moved) or pass `trust_code=True`.
    """
    folder = RunFolder(Path(path))
    config = with_consent(stored_config(folder), folder, code, trust_code)
    return Run(open_trained(folder, config, pick_device(device)))
