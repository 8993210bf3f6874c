"""A trained policy, opened from its run folder."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict, Unpack

import polars as pl
from torch import nn

from playout.api.opening import open_trained, stored_config, with_consent
from playout.core.context import limited_threads, pick_device
from playout.core.types import Policy, Task
from playout.errors import InputError
from playout.io.files import write_text
from playout.io.folder import RunFolder, draft_run, publish
from playout.io.settings import check_values
from playout.report.page import page
from playout.report.records import read_record
from playout.trainer.config import EvalConfig, RunPlayConfig, SampleConfig
from playout.trainer.evaluation import Evaluation
from playout.trainer.findings import Findings, write_findings
from playout.trainer.job import Job, RolloutJob
from playout.trainer.play import Player
from playout.trainer.setup import Setup
from playout.trainer.storage import copy_weights, save_state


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

    def save(self, out: str | os.PathLike[str]) -> "Run":
        """Write the policy as it is now, perhaps after `set_vector`, as a new run that cannot be resumed."""
        source = self._job.folder
        with draft_run(Path(out)) as draft:
            for file in source.essentials():
                (copy := draft.path / file.relative_to(source.path)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
            save_state(draft.policy, "policy", copy_weights(self._network))
            saved = Run(open_trained(publish(draft, Path(out)), self._job.config, self._job.device))
        saved._conclude("These weights were saved from Python, and may not be those that training kept.")
        return saved

    def _conclude(self, *notes: str) -> None:
        """Give the run its exports, its result and its report."""
        job, folder = self._job, self._job.folder
        job.export()
        result = self.evaluate()
        with limited_threads(job.config.threads):
            verdict, pictures = job.verdict(result), job.pictures(result)
        verdict = replace(verdict, split=job.split(), notes=verdict.notes + notes)
        write_findings(folder, Findings(verdict, pictures))  # first, since a result vouches for them
        folder.update(result=result._as_dict())
        write_text(folder.report, page([read_record(folder, folder.path.resolve().name)]))
        folder.update(status="finished")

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
