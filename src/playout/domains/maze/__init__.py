"""The blind maze of Agarwal et al. 2019 (arXiv 1902.07198): follow an instruction, told only pass or fail."""

from playout.domains.maze.config import MazeConfig

__all__ = ["MazeConfig"]
