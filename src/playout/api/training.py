"""Starting a run and going on with one."""

import logging
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
from torch import nn

from playout.api.opening import build, stored_config, with_consent
from playout.api.run import Run
from playout.core.batch import fingerprint, take
from playout.core.checks import UnrepeatableError, check_policy, check_task
from playout.core.choose import Greedy
from playout.core.context import generator, limited_threads, pick_device
from playout.core.rollout import rollout
from playout.domains.registry import domain_of, find_domain
from playout.engine import loop
from playout.engine.config import LearnConfig, PlayConfig, RunPlayConfig
from playout.engine.learners import make_learner
from playout.engine.play import Player, Stage
from playout.engine.setup import Setup
from playout.learn.base import Learner
from playout.report.page import write_report
from playout.runtime.config import checked, to_toml
from playout.runtime.errors import InputError, PlayoutError, describe
from playout.runtime.files import exclusive, write_text
from playout.runtime.folder import RunFolder, draft_run, publish, publish_numbered

log = logging.getLogger(__name__)

_EXAMPLES = 4


def train(config: LearnConfig, out: str | os.PathLike[str] | None = None, *, progress: bool = False) -> Run:
    """Train as a domain's `config` says, into the new folder `out` (by default, a free name under `runs/`).

    If the settings, the task or the policy are wrong, this raises before the folder exists.
    """
    domain = domain_of(config)
    config = checked(config)
    path, device = None if out is None else Path(out), pick_device(config.device)
    with limited_threads(config.threads):
        with draft_run(path) as draft:
            config = find_domain(domain).prepare(config, draft.data)
            setup = build(domain, config, draft, device)
            _check(config, setup, device)
            learner = make_learner(config, setup)
            write_text(draft.config, to_toml(config))
            draft.start(domain, _inputs(setup))
            folder = publish_numbered(draft, domain) if path is None else publish(draft, path)
        log.info("writing the run to %s", folder.path)
        with exclusive(folder.path):
            return _carry_out(folder, config, setup, learner, loop.Standing(), device, progress)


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
        if manifest["status"] == "finished" and steps is None:
            log.info("%s is already finished; a larger --steps would train it further", folder.path)
            return Run(folder, config, device or config.device)
        if steps is not None:
            config = checked(replace(config, steps=steps, stop_at=None))
            if steps < manifest.get("step", 0):
                raise InputError(
                    f"steps should be at least the run's {manifest['step']} so far, found {steps}"
                )
        config = find_domain(manifest["domain"]).prepare(config, folder.data)  # it may have been edited
        place = pick_device(device or config.device)
        setup = build(manifest["domain"], config, folder, place)
        if changed := [
            name for name, digest in _inputs(setup).items() if manifest["inputs"].get(name) != digest
        ]:
            raise InputError(
                f"the {changed[0]} are not those that {folder.path} began with, so it cannot go on"
            )
        with limited_threads(config.threads):
            learner = make_learner(config, setup)
            standing = loop.restore(learner, folder)
            folder.update(status="running", error=None, result=None)
            write_text(folder.config, to_toml(config))
            return _carry_out(folder, config, setup, learner, standing, place, progress)


def _check(config: LearnConfig, setup: Setup, device: torch.device) -> None:
    try:
        check_task(setup.task, setup.train, policy=setup.policy, device=device)
    except UnrepeatableError:
        log.warning(
            "the same seed gave different episodes, so this run will not repeat or resume exactly. A task "
            "should draw from its `rng` argument, and a Gymnasium environment from `self.np_random`."
        )
    check_policy(setup._policy, setup.task, setup.train, device=device)
    problem, rng = take(setup.train, torch.arange(1)), generator(device, 0)
    trial = rollout(setup.task, setup._policy, problem, samples=2, reward=setup.reward, rng=rng)
    if config.learner == "ppo" and trial.values is None:
        raise InputError(
            "ppo needs a policy that estimates values, and this one gives none; try rloo or grpo"
        )


def _inputs(setup: Setup) -> dict[str, str]:
    return {"training problems": fingerprint(setup.train), "dev problems": fingerprint(setup.dev)}


def _carry_out(
    folder: RunFolder,
    config: LearnConfig,
    setup: Setup,
    learner: Learner,
    standing: loop.Standing,
    device: torch.device,
    progress: bool,
) -> Run:
    dev = Player(
        Stage(replace(setup, test=setup.dev), device, config.threads), PlayConfig(seed=config.seed), Greedy()
    )
    try:
        policy = cast(nn.Module, setup.policy)
        loop.train(
            learner, policy, dev.evaluate, config, folder, standing, device=device, show_progress=progress
        )
        run = Run(folder, config, str(device))
        result = run.evaluate()
        folder.update(result=result._as_dict())
        write_report(folder, result, examples(run))
    except KeyboardInterrupt:
        folder.update(status="interrupted")
        command = ["playout", "resume", str(folder.path), *["--trust-code"] * bool(config._code())]
        log.warning("stopped; go on with: %s", shlex.join(command))
        raise
    except Exception as error:
        with suppress(OSError):  # as when a full disk is what went wrong
            folder.update(
                status="failed", error=str(error) if isinstance(error, PlayoutError) else describe(error)
            )
        raise
    folder.update(status="finished")
    return run


def examples(run: Run) -> list[str]:
    """Greedy episodes of the first few test problems, as text."""
    return list(run._player(RunPlayConfig(nsamples=_EXAMPLES), Greedy()).drawings())
