"""The kinds of run. Each has a line in `KINDS`, and a module that is a `Domain`."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from playout.errors import InputError, require_extra

if TYPE_CHECKING:
    from playout.trainer.config import RunConfig
    from playout.trainer.recipe import Recipe, Workspace


class Kind(NamedTuple):
    package: str
    """The folder under `domains/`, which is also the name of its extra."""
    config: str
    command: str
    """The command that trains it, which has the config's fields as its flags."""
    summary: str
    module: str = "recipe"
    needs: tuple[str, ...] = ()
    """The modules that it takes from its extra."""


KINDS = {
    "custom": Kind("custom", "TaskConfig", "task train", "train on a task of your own"),
    "gym": Kind("gym", "GymConfig", "gym train", "train on a Gymnasium environment", needs=("gymnasium",)),
    "text": Kind(
        "text", "TextConfig", "text train", "tune a language model against a reward", needs=("transformers",)
    ),
    "text-sft": Kind(
        "text",
        "SFTConfig",
        "text sft",
        "tune a language model on demonstrations",
        "offline.sft",
        needs=("transformers",),
    ),
    "text-dpo": Kind(
        "text",
        "DPOConfig",
        "text dpo",
        "tune a language model on preferences",
        "offline.dpo",
        needs=("transformers",),
    ),
    "text-reward": Kind(
        "text",
        "RewardConfig",
        "text reward",
        "fit a reward model to human labels",
        "rewards.recipe",
        needs=("transformers",),
    ),
    "text-loop": Kind(
        "text",
        "LoopConfig",
        "text loop",
        "tune a language model while people label its responses",
        "labelling.recipe",
        needs=("transformers",),
    ),
    "maze": Kind("maze", "MazeConfig", "maze train", "train on mazes from pass-or-fail feedback"),
    "mouselab": Kind(
        "mouselab",
        "MouselabConfig",
        "mouselab train",
        "find BMPS weights, or train a network to plan",
        needs=("numba", "optuna"),
    ),
    "inline": Kind("inline", "InlineConfig", "inline train", "train an inlining policy for playout-cc"),
    "slate": Kind(
        "slate", "SlateConfig", "slate train", "turn a click log into a list re-ranker, and estimate its lift"
    ),
    "slate-online": Kind(
        "slate",
        "SlateOnlineConfig",
        "slate online",
        "train a re-ranker in rounds against a simulated user",
        module="online_recipe",
    ),
}
"""By the name that a run stores as its domain."""


class Domain(Protocol):
    def prepare(self, config: Any, data: Path) -> "RunConfig":
        """On starting or resuming: fill in defaults, and write `data` if the run needs it and has none."""

    def recipe(self, config: Any, workspace: "Workspace") -> "Recipe":
        """Whenever a run is opened: its stages, untrained, and how it is evaluated and shown."""


def find_domain(name: str) -> Domain:
    kind = _kind(name)
    for module in kind.needs:
        require_extra(module, kind.package)
    return importlib.import_module(f"playout.domains.{kind.package}.{kind.module}")


def config_type(name: str) -> type["RunConfig"]:
    kind = _kind(name)
    return getattr(importlib.import_module(f"playout.domains.{kind.package}"), kind.config)


def domain_of(config: object) -> str:
    for name in KINDS:
        if type(config) is config_type(name):
            return name
    expected = ", ".join(kind.config for kind in KINDS.values())
    raise InputError(f"expected one of {expected}; found {type(config).__name__}")


def _kind(name: str) -> Kind:
    if name not in KINDS:
        raise InputError(f"this Playout has no {name!r} runs; a newer one may. It has {', '.join(KINDS)}.")
    return KINDS[name]
