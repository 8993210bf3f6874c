"""Playout trains, samples and evaluates policies that are judged by something with no gradient.

The names in `__all__`, here and in each `playout.domains.NAME`, are the public API. All else is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from playout.errors import InputError, PlayoutError
from playout.io.version import __version__

if TYPE_CHECKING:
    from playout.api.report import write_report
    from playout.api.run import Run, load
    from playout.api.training import resume, train
    from playout.core.checks import check_policy, check_task
    from playout.core.choose import EpsilonGreedy, Forced, Greedy, Sample
    from playout.core.rollout import rollout
    from playout.core.types import Episodes, Output, Policy, Scores, Setup, Step, Task
    from playout.core.vectors import get_vector, set_vector
    from playout.domains.custom.passfail import PassFail
    from playout.trainer.evaluation import Evaluation

__all__ = [
    "Episodes",
    "EpsilonGreedy",
    "Evaluation",
    "Forced",
    "Greedy",
    "InputError",
    "Output",
    "PassFail",
    "PlayoutError",
    "Policy",
    "Run",
    "Sample",
    "Scores",
    "Setup",
    "Step",
    "Task",
    "__version__",
    "check_policy",
    "check_task",
    "get_vector",
    "load",
    "resume",
    "rollout",
    "set_vector",
    "train",
    "write_report",
]

# Most of these import torch, which takes seconds, so they load on first use.
_LAZY = {
    "api.report": ("write_report",),
    "api.run": ("Run", "load"),
    "api.training": ("resume", "train"),
    "core.checks": ("check_policy", "check_task"),
    "core.choose": ("EpsilonGreedy", "Forced", "Greedy", "Sample"),
    "core.rollout": ("rollout",),
    "core.types": ("Episodes", "Output", "Policy", "Scores", "Setup", "Step", "Task"),
    "core.vectors": ("get_vector", "set_vector"),
    "domains.custom.passfail": ("PassFail",),
    "trainer.evaluation": ("Evaluation",),
}


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            globals()[name] = value = getattr(importlib.import_module(f"playout.{module}"), name)
            return value
    raise AttributeError(f"module 'playout' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
