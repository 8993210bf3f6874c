"""Starting a run and going on with one."""

import logging
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from playout.api.opening import build, open_trained, settle, stored_config, with_consent
from playout.api.run import Run
from playout.core.context import limited_threads, pick_device, seeded_globals
from playout.domains.registry import domain_of, find_domain
from playout.engine import loop
from playout.engine.config import RunConfig
from playout.engine.job import Job, Phase
from playout.engine.storage import load_selected
from playout.learn.base import Learner
from playout.report.page import write_report
from playout.runtime.config import checked, to_toml
from playout.runtime.errors import InputError, PlayoutError, describe
from playout.runtime.files import exclusive, write_text
from playout.runtime.folder import RunFolder, draft_run, publish, publish_numbered
from playout.runtime.seeds import derive_seed

log = logging.getLogger(__name__)


def train(config: RunConfig, out: str | os.PathLike[str] | None = None, *, progress: bool = False) -> Run:
    """Train as a domain's `config` says, into the new folder `out` (by default, a free name under `runs/`).

    If the settings, the task or the policy are wrong, this raises before the folder exists.
    """
    domain = domain_of(config)
    config = checked(config)
    path, device = None if out is None else Path(out), pick_device(config.device)
    with limited_threads(config.threads):
        with draft_run(path) as draft:
            config = find_domain(domain).prepare(config, draft.data)
            job = build(domain, config, draft, device)
            job.check()
            ready = [] if job.phases else [_make(_main(job))]  # its complaints too come before the folder
            write_text(draft.config, to_toml(config))
            draft.start(domain, job.inputs())
            settle(job, publish_numbered(draft, domain) if path is None else publish(draft, path))
        log.info("writing the run to %s", job.folder.path)
        with exclusive(job.folder.path):
            return _carry_out(job, ready, progress)


def resume(
    path: str | os.PathLike[str],
    *,
    steps: int | None = None,
    code: str | Sequence[str] = (),
    trust_code: bool = False,
    device: str | None = None,
    progress: bool = False,
) -> Run:
    """Go on from a run's last checkpoint to its end, or to `steps` updates in all.

    `code` and `trust_code` are as for `load`. `device` replaces the run's own for this call.
    """
    folder = RunFolder(Path(path))
    folder.read()
    with exclusive(folder.path):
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
        config = find_domain(manifest["domain"]).prepare(config, folder.data)  # it may have been edited
        job = build(manifest["domain"], config, folder, place)
        if changed := [
            name for name, digest in job.inputs().items() if manifest["inputs"].get(name) != digest
        ]:
            raise InputError(
                f"the {changed[0]} are not those that {folder.path} began with, so it cannot go on"
            )
        with limited_threads(config.threads):
            return _carry_out(job, [], progress)


def _main(job: Job[Any]) -> Phase:
    return Phase(job.module, job.learner, job.config, job.dev)


def _make(phase: Phase) -> Learner:
    with seeded_globals(derive_seed(phase.config.seed, "learner")):
        return phase.learner()


def _carry_out(job: Job[Any], ready: list[Learner], progress: bool) -> Run:
    """`ready` holds the main learner if it has been made. It is taken out, to be freed when it is done."""
    folder = job.folder

    def learn(name: str, phase: Phase, learner: Learner, place: RunFolder) -> None:
        standing = loop.restore(learner, place)
        # Only now, so that a resumption that is refused changes nothing.
        folder.update(status="running", error=None, result=None)
        write_text(folder.config, to_toml(job.config))
        label = name if progress else None
        loop.train(learner, phase.module, phase.dev, phase.config, place, standing, job.device, label)
        load_selected(phase.module, place)

    with _recording_the_end(job), job.resources:
        for name, phase in job.phases.items():
            place = folder.phase(name)
            if not place.manifest.exists():
                place.start(name, {})
            if place.read()["status"] == "finished":
                load_selected(phase.module, place)
            else:
                learn(name, phase, _make(phase), place)
                place.update(status="finished")
        learn("training", _main(job), ready.pop() if ready else _make(_main(job)), folder)
        job.export()
        run = Run(job)
        result = run.evaluate()
        folder.update(result=result._as_dict())
        write_report(folder, job.describe(result), job.examples())
    return run


@contextmanager
def _recording_the_end(job: Job[Any]) -> Iterator[None]:
    folder = job.folder
    try:
        yield
    except KeyboardInterrupt:
        folder.update(status="interrupted")
        command = ["playout", "resume", str(folder.path), *["--trust-code"] * bool(job.config._code())]
        log.warning("stopped; go on with: %s", shlex.join(command))
        raise
    except Exception as error:
        with suppress(OSError):  # as when a full disk is what went wrong
            if folder.read()["status"] == "running":
                message = str(error) if isinstance(error, PlayoutError) else describe(error)
                folder.update(status="failed", error=message)
        raise
    folder.update(status="finished")
