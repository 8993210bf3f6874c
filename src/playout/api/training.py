"""Starting a run and going on with one. Under torchrun every rank trains, and the leader alone writes."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from playout.api.run import Run, opened, stored_config, workspace_of
from playout.core.backend import join_ranks, limited_threads
from playout.domains.registry import domain_of, find_domain
from playout.errors import InputError, PlayoutError, UnavailableError, describe, no_quiet_end
from playout.io.files import exclusive
from playout.io.folder import RunFolder, draft_run, publish, publish_numbered
from playout.io.settings import checked
from playout.io.terminal import counted, logger
from playout.trainer.config import RunConfig
from playout.trainer.loop import fit
from playout.trainer.recipe import Recipe, Workspace

log = logger(__name__)


def train(config: RunConfig, out: str | os.PathLike[str] | None = None, *, progress: bool = False) -> Run:
    """Train as a domain's `config` says, into the new folder `out` (by default, a free name under `runs/`).

    If the settings, the task or the policy are wrong, this raises before the folder exists.
    """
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
        return workspace.config, folder

    with limited_threads(config.threads), ExitStack() as held:
        workspace.config, workspace.folder = ranks.on_leader(create)
        with _noting_a_stop(workspace):
            fit(recipe := recipe or workspace.untrained(), workspace, progress)
            return _finished(workspace, recipe)


def resume(
    path: str | os.PathLike[str],
    *,
    steps: int | None = None,
    code: str | Sequence[str] = (),
    trust_code: bool = False,
    device: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = False,
    server: Sequence[str] = (),
    max_batch_tokens: int | None = None,
) -> Run:
    """Go on from a run's last checkpoint to its end, or to `steps` updates in all.

    `code` and `trust_code` are as for `load`. `device` replaces the run's own for this call.
    So do `workers` and `scheduler`, for a run by evolution strategies, and `server` and
    `max_batch_tokens` for a text run. A run never remembers a server or a scheduler.
    """
    folder = RunFolder(Path(path))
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
        )
        # The config may have been edited.
        workspace.config = ranks.on_leader(
            partial(find_domain(manifest["domain"]).prepare, config, folder.data)
        )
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
        with limited_threads(config.threads), _noting_a_stop(workspace):
            fit(recipe, workspace, progress)
            return _finished(workspace, recipe)


def _placed(config: RunConfig, **where: Any) -> RunConfig:
    given = {name: value for name, value in where.items() if value is not None}
    foreign = given.keys() - vars(config).keys()
    if foreign & {"workers", "scheduler"}:
        raise InputError("only a run of --learner es takes workers or a scheduler; use torchrun for this one")
    if foreign:
        raise InputError(f"{min(foreign)} is a setting of text runs; it means nothing to this one")
    return checked(replace(config, **given))


def _finished(workspace: Workspace, recipe: Recipe) -> Run:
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
            log.warning("stopped; go on with: %s", folder.command("resume", *flags))
        raise
