from dataclasses import dataclass
from typing import Literal

from playout.engine.config import LearnConfig
from playout.runtime.config import Count


@dataclass(frozen=True, kw_only=True)
class MazeConfig(LearnConfig):
    """Teach a policy to follow instructions through mazes it cannot see. Nothing is downloaded.

    This generates mazes, searches for paths that reach their goals, and trains on those
    paths without being told which of them the instruction describes.
    """

    learner: Literal["rloo", "grpo", "mml"] = "mml"
    batch_size: Count = 240
