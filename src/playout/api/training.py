"""Starting a run and going on with one. Under torchrun every rank trains, and the leader alone writes."""

import os
import shlex
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from playout.algorithms.base import Learner
from playout.api.opening import build, open_trained, settle, storable, stored_config, with_consent
from playout.api.run import Run
from playout.core.context import limited_threads, pick_device, seeded_globals
from playout.core.distributed import together
from playout.domains.registry import domain_of, find_domain
from playout.errors import InputError, PlayoutError, describe
from playout.io.files import exclusive, write_text
from playout.io.folder import RunFolder, draft_run, publish, publish_numbered
from playout.io.settings import checked, to_toml
from playout.io.terminal import logger
from playout.parallel.ranks import on_leader, ranks
from playout.seeds import derive_seed
from playout.trainer import loop
from playout.trainer.config import RunConfig, WorkersConfig
from playout.trainer.job import Job, Phase, RolloutJob
from playout.trainer.storage import load_selected

log = logger(__name__)


def train(config: RunConfig, out: str | os.PathLike[str] | None = None, *, progress: bool = False) -> Run:
    """Train as a domain's `config` says, into the new folder `out` (by default, a free name under `runs/`).

    If the settings, the task or the policy are wrong, this raises before the folder exists.
    """
    domain, config = domain_of(config), checked(config)
    path, job = None if out is None else Path(out), None

    def create() -> tuple[RunFolder, RunConfig]:
        nonlocal job
        with draft_run(path) as draft:
            prepared = find_domain(domain).prepare(config, draft.data)
            job = build(domain, prepared, draft, device)
            job.check()
            if isinstance(job, RolloutJob) and not job.phases:
                _make(_main(job))  # for its complaints; making such a learner is quick, and changes nothing
            write_text(draft.config, to_toml(storable(job.config)))
            draft.start(domain, job.inputs())
            settle(job, publish_numbered(draft, domain) if path is None else publish(draft, path))
        log.info("writing the run to %s", job.folder.path)
        held.enter_context(exclusive(job.folder.path))
        return job.folder, prepared

    with together(f"{config} {out}"), limited_threads(config.threads), ExitStack() as held:
        device = pick_device(config.device)
        folder, prepared = on_leader(create)
        return _carry_out(job or build(domain, prepared, folder, device), progress)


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
) -> Run:
    """Go on from a run's last checkpoint to its end, or to `steps` updates in all.

    `code` and `trust_code` are as for `load`. `device` replaces the run's own for this call.
    So do `workers` and `scheduler`, for a run by evolution strategies.
    """
    folder = RunFolder(Path(path))
    folder.read()
    with together(f"{path} {steps}"), ExitStack() as held:
        on_leader(lambda: held.enter_context(exclusive(folder.path)))
        manifest, config = folder.read(), with_consent(stored_config(folder), folder, code, trust_code)
        place = pick_device(device or config.device)
        if manifest["status"] == "finished" and steps is None:
            log.info("%s is already finished; a larger --steps would train it further", folder.path)
            return Run(open_trained(folder, config, place))
        if steps is not None:
            config = checked(replace(config, steps=steps, stop_at=None))
            if steps < manifest.get("step", 0):
                raise InputError(
                    f"steps should be at least the run's {manifest['step']} so far, found {steps}"
                )
        config = _placed(config, workers, scheduler)
        # The config may have been edited.
        config = on_leader(partial(find_domain(manifest["domain"]).prepare, config, folder.data))
        job = build(manifest["domain"], config, folder, place)
        for name, digest in job.inputs().items():
            if manifest["inputs"].get(name) != digest:
                raise InputError(
                    f"the {name} are not those that {folder.path} began with, so it cannot go on"
                )
        if (before := manifest.get("ranks", 1)) != ranks().count:
            log.warning("%s had %s ranks until now, so it will draw other samples", folder.path, before)
        with limited_threads(config.threads):
            return _carry_out(job, progress, resumed=True)


def _placed(config: RunConfig, workers: int | None, scheduler: str | None) -> RunConfig:
    if workers is None and scheduler is None:
        return config
    if not isinstance(config, WorkersConfig):
        raise InputError("this run has no work to give to workers or a scheduler; torchrun can spread it")
    return checked(config._placed(workers, scheduler))


def _main(job: Job[Any]) -> Phase:
    return Phase(job.module, job.learner, job.config, job.dev)


def _make(phase: Phase) -> Learner:
    with seeded_globals(derive_seed(phase.config.seed, "learner")):
        return phase.learner()


def _carry_out(job: Job[Any], progress: bool, *, resumed: bool = False) -> Run:
    folder, count, run = job.folder, ranks().count, Run(job)
    begun = not resumed

    def begin() -> None:
        folder.update(status="running", error=None, result=None, ranks=count if count > 1 else None)
        write_text(folder.config, to_toml(storable(job.config)))

    def learn(name: str, phase: Phase, place: RunFolder) -> None:
        nonlocal begun
        learner, label = _make(phase), name if progress else None
        standing = loop.restore(learner, place)
        begun = True  # only now, so that a resumption that is refused changes nothing
        on_leader(begin)
        loop.train(learner, phase.module, phase.dev, phase.config, place, standing, job.device, label)
        phase.module.load_state_dict(standing.best_weights)

    try:
        with job.resources:
            for name, phase in job.phases.items():
                place = folder.phase(name)
                if on_leader(partial(_phase_is_over, place, name)):
                    load_selected(phase.module, place)
                else:
                    learn(name, phase, place)
                    on_leader(partial(place.update, status="finished"))
            learn("training", _main(job), folder)
            on_leader(run._conclude)
    except (Exception, KeyboardInterrupt) as error:
        if begun and ranks().leads:
            _record_stop(job, error)
        raise
    return run


def _phase_is_over(place: RunFolder, name: str) -> bool:
    if not place.manifest.exists():
        place.start(name, {})
    return place.read()["status"] == "finished"


def _record_stop(job: Job[Any], error: BaseException) -> None:
    with suppress(OSError):  # as when a full disk is what went wrong
        if isinstance(error, KeyboardInterrupt):
            job.folder.update(status="interrupted")
        else:
            message = str(error) if isinstance(error, PlayoutError) else describe(error)
            job.folder.update(status="failed", error=message)
    if isinstance(error, KeyboardInterrupt | OSError):
        command = ["playout", "resume", str(job.folder.path), *["--trust-code"] * bool(job.config._code())]
        log.warning("stopped; go on with: %s", shlex.join(command))
