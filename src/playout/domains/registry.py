"""The domains that train. Each has a line in `CONFIGS`, and a module `setup` that is a `Domain`."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from playout.runtime.errors import InputError, require_extra

if TYPE_CHECKING:
    from playout.engine.config import LearnConfig
    from playout.engine.setup import Setup

CONFIGS = {"gym": "GymConfig", "maze": "MazeConfig", "custom": "TaskConfig"}
_NEEDS = {"gym": "gymnasium"}
"""The module that a domain needs from the extra of its name."""


class Domain(Protocol):
    def prepare(self, config: Any, data: Path) -> "LearnConfig":
        """On starting or resuming: fill in defaults, and write `data` if the run needs it and has none."""

    def build(self, config: Any, data: Path) -> "Setup":
        """Whenever a run is opened: its task, its problems and its untrained policy."""


def find_domain(name: str) -> Domain:
    if name in _NEEDS:
        require_extra(_NEEDS[name], name)
    return importlib.import_module(f"playout.domains.{name}.setup")


def config_type(name: str) -> type["LearnConfig"]:
    if name not in CONFIGS:
        raise InputError(
            f"this Playout has no domain {name!r}; a newer one may. It has {', '.join(CONFIGS)}."
        )
    return getattr(importlib.import_module(f"playout.domains.{name}"), CONFIGS[name])


def domain_of(config: object) -> str:
    for name in CONFIGS:
        if type(config) is config_type(name):
            return name
    raise InputError(f"expected one of {', '.join(CONFIGS.values())}; found {type(config).__name__}")
