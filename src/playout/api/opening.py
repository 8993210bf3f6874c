"""From a run folder back to its settings and its job, running no code that the user has not agreed to."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch

from playout.core.context import limited_threads, seeded_globals, without_dropout
from playout.domains.registry import config_type, find_domain
from playout.errors import InputError
from playout.io.folder import RunFolder
from playout.seeds import derive_seed
from playout.trainer.config import LearnConfig, RunConfig, WorkersConfig
from playout.trainer.job import Job, RolloutJob
from playout.trainer.storage import load_selected, require_selected


def stored_config(folder: RunFolder) -> RunConfig:
    return storable(folder.settings(config_type(folder.read()["domain"])))


def storable(config: RunConfig) -> RunConfig:
    """A run never names a scheduler: whoever answers at that address can run code here."""
    return config._placed(None, None) if isinstance(config, WorkersConfig) else config


def with_consent(
    config: RunConfig, folder: RunFolder, code: str | Sequence[str], trust_code: bool
) -> RunConfig:
    """`config`, if the user trusts the code it names; or with the code that they name in its place."""
    named, given = config._code(), [code] if isinstance(code, str) else list(code)
    if given and len(given) != len(named):
        raise InputError(f"{folder.path} names {len(named)} Python objects, but --code gives {len(given)}")
    if named and not given and not trust_code:
        flags = " ".join(f"--code {name}" for name in named.values())
        raise InputError(
            f"{folder.path} needs the Python code {' '.join(named.values())}, and opening a run runs no code "
            f"by itself. If you trust it, add {flags} or --trust-code (in Python, code= or trust_code=True)."
        )
    return replace(config, **dict(zip(named, given, strict=False)))  # type: ignore[arg-type]


def build(domain: str, config: RunConfig, folder: RunFolder, device: torch.device) -> Job[Any]:
    """The run's job, untrained: the same each time."""
    module = find_domain(domain)
    with limited_threads(config.threads), seeded_globals(derive_seed(config.seed, "setup")):
        built = module.build(config, folder.data)
    job = built if isinstance(built, Job) else RolloutJob(cast(LearnConfig, config), built)
    for network in (*(phase.module for phase in job.phases.values()), job.module):
        without_dropout(network.to(device))
    job.device = device
    settle(job, folder)
    return job


def settle(job: Job[Any], folder: RunFolder) -> None:
    job.folder, job.reopen = folder, partial(open_trained, folder, job.config, job.device)


def open_trained(folder: RunFolder, config: RunConfig, device: torch.device) -> Job[Any]:
    """The run's job, with the weights that it selected."""
    require_selected(folder)
    job = build(folder.read()["domain"], config, folder, device)
    for name, phase in job.phases.items():
        load_selected(phase.module, folder.phase(name))
    load_selected(job.module, folder)
    return job
