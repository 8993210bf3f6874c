"""The blind maze of Agarwal et al. 2019 (arXiv 1902.07198): follow an instruction, told only pass or fail."""

import importlib
from typing import TYPE_CHECKING, Any

from playout.domains.maze.config import MazeConfig

if TYPE_CHECKING:
    from playout.domains.maze.task import joint_features, load_mazes

__all__ = ["MazeConfig", "joint_features", "load_mazes"]


def __getattr__(name: str) -> Any:
    if name in __all__:  # these import torch, which `--help` cannot wait for
        return getattr(importlib.import_module(f"{__name__}.task"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
