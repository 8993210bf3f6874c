"""The blind maze of Agarwal et al. 2019 (arXiv 1902.07198): follow an instruction, told only pass or fail."""

import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from playout.domains.maze.config import GenerateConfig, MazeConfig
from playout.io.settings import checked

if TYPE_CHECKING:
    from playout.domains.maze.task import joint_features, load_mazes

__all__ = ["GenerateConfig", "MazeConfig", "generate_mazes", "joint_features", "load_mazes"]


def generate_mazes(config: GenerateConfig, out: str | os.PathLike[str]) -> dict[str, Path]:
    """Do what `playout maze generate` does, and return the file of each split."""
    from playout.domains.maze.generate import write_splits

    return {split: Path(out, f"{split}.jsonl") for split in write_splits(checked(config), Path(out))}


def __getattr__(name: str) -> Any:
    if name in __all__:  # these import torch, which `--help` cannot wait for
        return getattr(importlib.import_module(f"{__name__}.task"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
