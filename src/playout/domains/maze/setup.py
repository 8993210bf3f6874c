"""A maze run: its mazes are generated once and kept in the run."""

from pathlib import Path

import torch
from torch import Tensor

from playout.core.types import Episodes
from playout.domains.maze.config import MazeConfig
from playout.domains.maze.draw import draw
from playout.domains.maze.files import read_mazes, write_mazes
from playout.domains.maze.generate import generate
from playout.domains.maze.policy import RelativePolicy
from playout.domains.maze.task import Mazes, MazeTask, stack, taken_paths
from playout.engine.setup import Setup
from playout.runtime.seeds import derive_seed

_SPLITS = {"train": 240, "dev": 60, "test": 1000}
_TOKENS = 4


def prepare(config: MazeConfig, data: Path) -> MazeConfig:
    if not data.exists():
        for split, count in _SPLITS.items():
            mazes = generate(count, split, derive_seed(config.seed, "mazes", split))
            write_mazes(data / f"{split}.jsonl", mazes)
    return config._resolved(
        steps=150, learning_rate=0.1, samples_per_problem=0 if config.learner == "mml" else 16
    )


def build(config: MazeConfig, data: Path) -> Setup:
    train, dev, test = (_read(data / f"{split}.jsonl") for split in _SPLITS)
    return Setup(
        task=MazeTask(),
        policy=RelativePolicy(_TOKENS),
        train=train,
        dev=dev,
        test=test,
        solutions=[maze.paths or [] for maze in train.source],
        read=_read,
        show=_show,
        metrics=_metrics,
    )


def _read(path: Path) -> Mazes:
    return stack(read_mazes(path, _TOKENS))


def _show(episodes: Episodes, row: int) -> str:
    return draw(
        episodes.problems.source[int(episodes.problem[row])],
        episodes.actions[row][episodes.valid[row]].tolist(),
    )


def _metrics(episodes: Episodes) -> dict[str, Tensor]:
    exact = [
        torch.nan if maze.gold is None else float(maze.gold == path) for maze, path in taken_paths(episodes)
    ]
    return {"exact_match": episodes.rewards.new_tensor(exact)}
