"""A trained policy, opened from its run folder."""

import os
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TypedDict, Unpack

import polars as pl
from torch import nn

from playout.core.backend import Backend, limited_threads
from playout.core.types import Policy, Setup, Task
from playout.domains.registry import config_type, find_domain
from playout.errors import InputError
from playout.io.files import write_text
from playout.io.folder import RunFolder, draft_run, publish
from playout.io.settings import check_values
from playout.parallel.ranks import ALONE, Ranks
from playout.report.page import run_page
from playout.report.records import read_record
from playout.trainer.config import EvalConfig, RunConfig, RunPlayConfig, SampleConfig
from playout.trainer.evaluation import Evaluation
from playout.trainer.findings import Findings, write_findings
from playout.trainer.play import Player
from playout.trainer.recipe import Recipe, Workspace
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
    server: Sequence[str]


class _SampleOptions(_PlayOptions, total=False):
    features: bool


class _EvalOptions(_PlayOptions, total=False):
    judge: str | None


class Run:
    """A run's selected policy, with its task. Get one from `load`, `train` or `resume`.

    The options of `sample` and `evaluate` are the flags of `playout sample` and `playout eval`.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    @property
    def path(self) -> Path:
        return self._workspace.folder.path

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
        source = self._workspace.folder
        with draft_run(Path(out)) as draft:
            for file in source.essentials():
                (copy := draft.path / file.relative_to(source.path)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
            save_state(draft.policy, "policy", copy_weights(self._network))
            saved = Run(replace(self._workspace, folder=publish(draft, Path(out))))
        saved._conclude("These weights were saved from Python, and may not be those that training kept.")
        return saved

    @cached_property
    def _recipe(self) -> Recipe:
        return self._workspace.trained()

    def _conclude(self, *notes: str) -> None:
        """Give the run its exports, its result and its report."""
        recipe, folder = self._recipe, self._workspace.folder
        recipe.export()
        result = self.evaluate()
        with limited_threads(self._workspace.backend.threads):
            verdict, pictures = recipe.verdict(result), recipe.pictures(result)
        verdict = replace(verdict.on(recipe.split()), notes=verdict.notes + notes)
        write_findings(folder, Findings(verdict, pictures))  # first, since a result vouches for them
        folder.update(result=result._as_dict())
        record = read_record(folder, folder.path.resolve().name, self._workspace.config)
        write_text(folder.report, run_page(record))
        folder.update(status="finished")

    @property
    def _network(self) -> nn.Module:
        return self._recipe.module

    @property
    def _setup(self) -> Setup:
        if self._recipe.setup is None:
            raise InputError(f"{self.path} holds a model that plays no task")
        return self._recipe.setup()

    def _player(self, config: SampleConfig) -> Player:
        self._refuse_foreign(config)
        if self._recipe.player is None:
            raise InputError(f"{self.path} holds a model that plays no episodes; try: playout eval")
        return self._recipe.player(config)

    def _evaluate(self, config: EvalConfig) -> Evaluation:
        self._refuse_foreign(config)
        with limited_threads(self._workspace.backend.threads):
            return self._recipe.evaluate(config)

    def _refuse_foreign(self, config: RunPlayConfig) -> None:
        if foreign := sorted(config._extras().keys() - self._recipe.extras):
            raise InputError(f"{foreign[0]} means nothing to a {self._workspace.folder.read()['domain']} run")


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
    config = stored_config(folder, code, trust_code)
    return opened(workspace_of(folder.read()["domain"], config, folder, device))


def opened(workspace: Workspace, recipe: Recipe | None = None) -> Run:
    """The run with its selected weights loaded now, or with a `recipe` that already has them."""
    run = Run(workspace)
    run._recipe = recipe or workspace.trained()
    return run


def workspace_of(
    domain: str, config: RunConfig, folder: RunFolder, device: str, ranks: Ranks = ALONE
) -> Workspace:
    dtype, shard = getattr(config, "dtype", "float32"), getattr(config, "shard", False)
    backend = Backend.of(device, dtype, config.threads, ranks, shard)
    return Workspace(find_domain(domain).recipe, config, folder, backend)


def stored_config(folder: RunFolder, code: str | Sequence[str], trust_code: bool) -> RunConfig:
    """A run's config, if the user trusts the code that it names, or names other code in its place."""
    config = folder.settings(config_type(folder.read()["domain"]))
    named, given = config._code(), [code] if isinstance(code, str) else list(code)
    if given and len(given) != len(named):
        raise InputError(f"{folder.path} names {len(named)} Python objects, but --code gives {len(given)}")
    if named and not given and not trust_code:
        flags = " ".join(f"--code {shlex.quote(name)}" for name in named.values())
        raise InputError(
            f"{folder.path} needs the Python code {' '.join(named.values())}, and opening a run runs no code "
            f"by itself. If you trust it, add {flags} or --trust-code (in Python, code= or trust_code=True)."
        )
    return replace(config, **dict(zip(named, given, strict=False)))  # type: ignore[arg-type]
