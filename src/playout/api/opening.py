"""From a run folder back to its settings and its setup, running no code that the user has not agreed to."""

from collections.abc import Sequence
from dataclasses import MISSING, fields, replace
from typing import cast

import torch
from torch import nn

from playout.core.context import limited_threads, seeded_globals, without_dropout
from playout.domains.registry import config_type, find_domain
from playout.engine.config import LearnConfig
from playout.engine.setup import Setup
from playout.runtime.config import read_config
from playout.runtime.errors import InputError
from playout.runtime.folder import RunFolder
from playout.runtime.seeds import derive_seed


def stored_config(folder: RunFolder) -> LearnConfig:
    kind = config_type(folder.read()["domain"])
    values = read_config(folder.config, kind)
    for field in fields(kind):
        if field.name not in values and field.default is MISSING:
            raise InputError(f"{folder.config} is damaged: it has no {field.name}")
    return kind(**values)


def with_consent(
    config: LearnConfig, folder: RunFolder, code: str | Sequence[str], trust_code: bool
) -> LearnConfig:
    """`config`, if the user trusts the code it names; or with the code that they name in its place."""
    named, given = config._code(), [code] if isinstance(code, str) else list(code)
    if given and len(given) != len(named):
        raise InputError(f"{folder.path} names {len(named)} Python objects, but --code gives {len(given)}")
    if named and not given and not trust_code:
        names = " ".join(named.values())
        raise InputError(
            f"{folder.path} needs the Python code {names}, and opening a run runs no code by itself. "
            f"If you trust it, add --code {names} or --trust-code (in Python, code= or trust_code=True)."
        )
    return replace(config, **dict(zip(named, given, strict=False)))  # type: ignore[arg-type]


def build(domain: str, config: LearnConfig, folder: RunFolder, device: torch.device) -> Setup:
    """The run's task, problems and untrained policy: the same each time."""
    module = find_domain(domain)
    with limited_threads(config.threads), seeded_globals(derive_seed(config.seed, "setup")):
        setup = module.build(config, folder.data)
    without_dropout(cast(nn.Module, setup.policy).to(device))
    return setup
