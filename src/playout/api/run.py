"""Starting a run, going on with one, and opening one. Under torchrun only the leader writes."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

import polars as pl
from torch import nn

from playout.api import trackers
from playout.api.consent import Code, stored_config
from playout.core.backend import Backend, join_ranks, limited_threads
from playout.core.types import Policy, Setup, Task
from playout.domains.registry import domain_of, find_domain
from playout.errors import (
    InputError,
    PlayoutError,
    UnavailableError,
    blaming_excess,
    brief,
    describe,
    no_quiet_end,
)
from playout.io.files import exclusive, write_text
from playout.io.folder import RunFolder, draft_run, moved, publish, publish_numbered, stored_settings
from playout.io.settings import check_values, checked, with_objects_of
from playout.io.terminal import counted, logger
from playout.parallel.ranks import ALONE, Ranks
from playout.report.page import run_page
from playout.report.records import read_record
from playout.trainer.config import EvalConfig, RunConfig, RunPlayConfig, SampleConfig
from playout.trainer.loop import Callback, fit
from playout.trainer.play import Player
from playout.trainer.recipe import Recipe, Workspace
from playout.trainer.results import Evaluation, Findings, write_findings
from playout.trainer.storage import copy_weights, save_state

log = logger(__name__)


def train(
    config: RunConfig,
    out: str | os.PathLike[str] | None = None,
    *,
    progress: bool = False,
    callbacks: Sequence[Callback] = (),
    log_to: Literal["wandb", "mlflow"] | None = None,
) -> "Run":
    """Train as a domain's `config` says, into the new folder `out` (by default, a free name under `runs/`).

    If the settings, the task or the policy are wrong, this raises before the folder exists.
    Each of the `callbacks` is called after every update, with its number and a dict of its metrics.
    """
    complete = _completion(progress, callbacks, log_to)
    domain, config = domain_of(config), checked(config)
    path, ranks, recipe = None if out is None else Path(out), join_ranks(f"{config} {out}"), None
    workspace = workspace_of(domain, config, RunFolder(Path()), config.device, ranks)

    def create() -> tuple[RunConfig, RunFolder]:
        nonlocal recipe
        with draft_run(path) as draft:
            workspace.config, workspace.folder = find_domain(domain).prepare(config, draft.data), draft
            recipe = workspace.untrained()
            recipe.check()
            draft.store(workspace.config)
            draft.start(domain, recipe.inputs())
            folder = publish_numbered(draft, domain) if path is None else publish(draft, path)
        log.info("writing the run to %s", folder.path)
        held.enter_context(exclusive(folder.path))
        settings = moved(vars(workspace.config), draft.data.resolve(), folder.data.resolve())
        recipe = recipe if settings == vars(workspace.config) else None  # it has read from the draft
        return replace(config, **settings), folder

    with blaming_excess(vars(config)), limited_threads(config.threads), ExitStack() as held:
        prepared, workspace.folder = ranks.on_leader(create)
        workspace.config = with_objects_of(config, prepared)
        return complete(recipe or workspace.untrained(), workspace)


def resume(
    path: str | os.PathLike[str],
    *,
    steps: int | None = None,
    code: Code = (),
    trust_code: bool = False,
    device: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = False,
    server: Sequence[str] = (),
    max_batch_tokens: int | None = None,
    callbacks: Sequence[Callback] = (),
    log_to: Literal["wandb", "mlflow"] | None = None,
    host: str | None = None,
    port: int | None = None,
) -> "Run":
    """Go on from a run's last checkpoint to its end, or to `steps` updates in all.

    `code` and `trust_code` are as for `load`. `device` replaces the run's own for this call.
    So do `workers` and `scheduler`, for a run by evolution strategies, `server` and
    `max_batch_tokens` for a text run, and `host` and `port` for a labelling page.
    A run never remembers a server, a scheduler or a host.
    """
    folder, complete = RunFolder(Path(path)), _completion(progress, callbacks, log_to)
    folder.read()
    ranks = join_ranks(f"{path} {steps}")
    with ExitStack() as held:
        ranks.on_leader(lambda: held.enter_context(exclusive(folder.path)))
        manifest, config = folder.read(), stored_config(folder, code, trust_code)
        workspace = workspace_of(manifest["domain"], config, folder, device or config.device, ranks)
        if manifest["status"] == "finished" and steps is None:
            log.info("%s is already finished; a larger --steps would train it further", folder.path)
            return opened(replace(workspace, backend=workspace.backend.alone()))
        if steps is not None:
            config = checked(replace(config, steps=steps, stop_at=None))
            if steps < manifest.get("step", 0):
                raise InputError(
                    f"steps should be at least the run's {manifest['step']} so far, found {steps}"
                )
        config = _placed(
            config,
            workers=workers,
            scheduler=scheduler,
            server=server or None,
            max_batch_tokens=max_batch_tokens,
            host=host,
            port=port,
        )
        held.enter_context(blaming_excess(vars(config)))
        # The config may have been edited.
        prepare = partial(find_domain(manifest["domain"]).prepare, config, folder.data)
        workspace.config = with_objects_of(config, ranks.on_leader(prepare))
        recipe = workspace.untrained()
        for name, digest in recipe.inputs().items():
            if manifest["inputs"].get(name) != digest:
                raise InputError(
                    f"the {name} are not those that {folder.path} began with, so it cannot go on"
                )
        if (before := manifest.get("ranks", 1)) != ranks.count:
            log.warning(
                "%s had %s until now, so it will draw other samples", folder.path, counted(before, "rank")
            )
        with limited_threads(config.threads):
            return complete(recipe, workspace)


def _completion(
    progress: bool, callbacks: Sequence[Callback], log_to: Literal["wandb", "mlflow"] | None
) -> Callable[[Recipe, Workspace], "Run"]:
    """Checks how training is to be watched, and returns what trains a recipe to its end."""
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise InputError(
            f"callbacks should be a list of functions of (step, metrics), found {brief(callbacks)}"
        )
    if log_to:
        trackers.require_tracker(log_to)

    def complete(recipe: Recipe, workspace: Workspace) -> "Run":
        with _noting_a_stop(workspace), ExitStack() as stack:
            told = [*callbacks]
            if log_to and workspace.backend.ranks.leads:
                settings = {key: str(x) for key, x in stored_settings(workspace.config).items()}
                told.append(stack.enter_context(trackers.tracking(log_to, workspace.folder, settings)))
            fit(recipe, workspace, progress, told)
            return _finished(workspace, recipe)

    return complete


def _placed(config: RunConfig, **where: Any) -> RunConfig:
    given = {name: value for name, value in where.items() if value is not None}
    foreign = given.keys() - vars(config).keys()
    if foreign & {"workers", "scheduler"}:
        raise InputError("only a run of --learner es takes workers or a scheduler; use torchrun for this one")
    if foreign:
        takers = "`playout text loop`" if min(foreign) in ("host", "port") else "text runs"
        raise InputError(f"{min(foreign)} is a setting of {takers}; it means nothing to this one")
    return checked(replace(config, **given))


def _finished(workspace: Workspace, recipe: Recipe) -> "Run":
    """The leader evaluates the run alone, and each rank gets it for its own use."""
    backend, workspace.backend = workspace.backend, workspace.backend.alone()
    run = Run(workspace) if backend.shard else opened(workspace, recipe)  # one rank cannot use a slice
    backend.ranks.on_leader(run._conclude)
    return run


@contextmanager
def _noting_a_stop(workspace: Workspace) -> Iterator[None]:
    folder, leads = workspace.folder, workspace.backend.ranks.leads
    try:
        with no_quiet_end():
            yield
    except BaseException as error:
        with suppress(OSError):  # as when a full disk is what went wrong
            if leads and folder.read()["status"] == "running":
                message = str(error) if isinstance(error, PlayoutError) else describe(error)
                failed = not isinstance(error, KeyboardInterrupt)
                folder.update(status="failed" if failed else "interrupted", error=message if failed else None)
        if leads and isinstance(error, KeyboardInterrupt | OSError | UnavailableError):
            flags = ["--trust-code"] * bool(workspace.config._code())
            flags += [word for url in getattr(workspace.config, "server", ()) for word in ("--server", url)]
            flags += ["--host", host] if (host := getattr(workspace.config, "host", None)) else []
            log.warning("stopped; go on with: %s", folder.command("resume", *flags))
        raise


class _PlayOptions(TypedDict, total=False):
    problems: str | os.PathLike[str] | None
    prompt_column: str | None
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
        config = SampleConfig(**check_values(SampleConfig, options))
        with blaming_excess(vars(config)):
            return self._player(config).table()

    def evaluate(self, **options: Unpack[_EvalOptions]) -> Evaluation:
        """The mean return and its interval. By default the policy acts greedily, unless it writes text."""
        return self._evaluate(EvalConfig(**check_values(EvalConfig, options)))

    def predict(self, observation: Any, mask: Any = None) -> Any:
        """The likeliest action for a Gymnasium observation, as `env.step` takes it; for a batch, an array.

        `mask` has a 1 for each action that is allowed, and for a batch a row for each observation.
        """
        if self._recipe.predict is None:
            raise InputError(f"only a gym run predicts from an observation; for {self.path}, try sample")
        return self._recipe.predict(observation, mask)

    def export(self, out: str | os.PathLike[str]) -> None:
        """Write the policy as the ONNX file `out`, which runs without Python."""
        if self._recipe.onnx is None:
            raise InputError(f"a {self._workspace.folder.read()['domain']} run has no ONNX form")
        self._recipe.onnx(Path(out))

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
        with blaming_excess(vars(config)), limited_threads(self._workspace.backend.threads):
            return self._recipe.evaluate(config)

    def _refuse_foreign(self, config: RunPlayConfig) -> None:
        if foreign := sorted(config._extras().keys() - self._recipe.extras):
            raise InputError(f"{foreign[0]} means nothing to a {self._workspace.folder.read()['domain']} run")


def load(
    path: str | os.PathLike[str],
    *,
    code: Code = (),
    trust_code: bool = False,
    device: str = "auto",
) -> Run:
    """Open a run, finished or not.

    If it names Python code, either name that again in `code` (by its new name, if it has
    moved) or pass `trust_code=True`. Objects that `train` was given go in `code` too.
    A gym run needs neither to `predict` or `export`.
    """
    folder = RunFolder(Path(path))
    config = stored_config(folder, code, trust_code, later=True)
    return opened(workspace_of(folder.read()["domain"], config, folder, device))


def opened(workspace: Workspace, recipe: Recipe | None = None) -> Run:
    """The run with its selected weights loaded now, or with a `recipe` that already has them."""
    run = Run(workspace)
    with blaming_excess(vars(workspace.config)):
        run._recipe = recipe or workspace.trained()
    return run


def workspace_of(
    domain: str, config: RunConfig, folder: RunFolder, device: str, ranks: Ranks = ALONE
) -> Workspace:
    dtype, shard = getattr(config, "dtype", "float32"), getattr(config, "shard", False)
    backend = Backend.of(device, dtype, config.threads, ranks, shard)
    return Workspace(find_domain(domain).recipe, config, folder, backend)
