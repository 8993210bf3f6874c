"""A trained policy, opened from its run folder."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypedDict, Unpack, cast

import polars as pl
from torch import nn

from playout.api.opening import build, stored_config, with_consent
from playout.core.choose import Choose, Greedy, Sample
from playout.core.context import pick_device
from playout.core.types import Policy, Task
from playout.engine.config import LearnConfig, RunPlayConfig
from playout.engine.evaluation import Evaluation
from playout.engine.play import Player, Stage
from playout.engine.storage import load_state, load_weights
from playout.runtime.config import check_values
from playout.runtime.errors import InputError
from playout.runtime.files import file_hash
from playout.runtime.folder import RunFolder


class _PlayOptions(TypedDict, total=False):
    problems: str | os.PathLike[str] | None
    nsamples: int | None
    samples_per_problem: int
    temperature: float | None
    greedy: bool
    batch_size: int
    seed: int
    workers: int


class Run:
    """A run's selected policy, with its task. Get one from `load`, `train` or `resume`.

    The options of `sample` and `evaluate` are the flags of `playout sample` and `playout eval`.
    """

    def __init__(self, folder: RunFolder, config: LearnConfig, device: str) -> None:
        self._folder, self._config, self._device = folder, config, pick_device(device)
        if not folder.policy.exists():
            raise InputError(f"{folder.path} has no policy yet; run: playout resume {folder.path}")
        self._setup = build(folder.read()["domain"], config, folder, self._device)
        load_weights(cast(nn.Module, self.policy), load_state(folder.policy, "policy"), folder.policy)

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def task(self) -> Task:
        return self._setup.task

    @property
    def policy(self) -> Policy:
        return self._setup._policy

    def sample(self, **options: Unpack[_PlayOptions]) -> pl.DataFrame:
        """A row for each episode. By default they are sampled at temperature 1."""
        return self._player(RunPlayConfig(**check_values(RunPlayConfig, options)), Sample()).table()

    def evaluate(self, **options: Unpack[_PlayOptions]) -> Evaluation:
        """The mean return and its interval. By default the policy acts greedily."""
        return self._player(RunPlayConfig(**check_values(RunPlayConfig, options)), Greedy()).evaluate()

    def _player(self, config: RunPlayConfig, default: Choose, show_progress: bool = False) -> Player:
        return Player(self._stage(config.problems), config, default, show_progress=show_progress)

    def _stage(self, problems: Path | None) -> Stage:
        setup = self._setup
        if problems is not None:
            assert setup.read is not None, "every domain fills in a reader"
            setup = replace(setup, test=setup.read(problems))

        def identity() -> dict[str, Any]:
            return {"policy": file_hash(self._folder.policy), "problems": problems and file_hash(problems)}

        rebuild = partial(_reopen, self._folder, self._config, str(self._device), problems)
        return Stage(setup, self._device, self._config.threads, rebuild=rebuild, identity=identity)


def _reopen(folder: RunFolder, config: LearnConfig, device: str, problems: Path | None) -> Stage:
    return Run(folder, config, device)._stage(problems)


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
    return Run(folder, with_consent(stored_config(folder), folder, code, trust_code), device)
