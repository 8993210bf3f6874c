"""The maze as a tensor task."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from playout.algorithms.auxiliary import count_features
from playout.core.episodes import sequences
from playout.core.types import Episodes, Step
from playout.domains.maze.files import MAX_STEPS, read_mazes
from playout.domains.maze.maze import FREE, GOAL, MOVES, TRAP, Maze


class Mazes(NamedTuple):
    """A batch of mazes."""

    grid: Tensor
    """[P, H, W], padded with traps."""
    start: Tensor
    """[P, 2]"""
    limit: Tensor
    """[P]"""
    instruction: Tensor
    """[P, L], padded with 0."""
    source: list[Maze]


def stack(mazes: Sequence[Maze]) -> Mazes:
    height, width = max(len(maze.grid) for maze in mazes), max(len(maze.grid[0]) for maze in mazes)
    grid = np.full((len(mazes), height, width), TRAP, dtype=np.int8)
    instruction = np.zeros((len(mazes), max(len(maze.instruction) for maze in mazes)), dtype=np.int64)
    for row, maze in enumerate(mazes):
        grid[row, : len(maze.grid), : len(maze.grid[0])] = maze.grid
        instruction[row, : len(maze.instruction)] = maze.instruction
    start, limit = torch.tensor([maze.start for maze in mazes]), torch.tensor([maze.limit for maze in mazes])
    return Mazes(torch.from_numpy(grid), start, limit, torch.from_numpy(instruction), list(mazes))


def load_mazes(path: str | os.PathLike[str], *, tokens: int = 4, seed: int = 0) -> Mazes:
    """A maze file as a batch of problems for `rollout`. `seed` draws the instructions of a pickle."""
    return stack(read_mazes(Path(path), tokens, seed))


def instructions(mazes: Mazes) -> Tensor:
    return mazes.instruction


def joint_features(episodes: Episodes, tokens: int = 4) -> Tensor:
    """The features of each episode's moves and its instruction: [B, 272] for four tokens."""
    return count_features(episodes, episodes.problems.instruction, len(MOVES), tokens)


class _Walk(NamedTuple):
    cells: Tensor
    """Every grid, end to end. Shared by all rows."""
    moves: Tensor
    """What each action adds to a place. Shared by all rows."""
    place: Tensor
    """[B], an index into `cells`."""
    left: Tensor
    """[B], the steps still allowed."""


class MazeTask:
    """The goal pays 1 and ends the episode. A trap or the step limit ends it unpaid. Nothing is observed."""

    horizon = MAX_STEPS  # each maze has its own limit

    def reset(self, mazes: Mazes, rng: torch.Generator) -> Step:
        count, height, width = mazes.grid.shape
        corner = torch.arange(count, device=rng.device) * (height * width)
        place = corner + mazes.start[:, 0] * width + mazes.start[:, 1]
        moves = place.new_tensor([down * width + right for down, right in MOVES])
        return Step(_Walk(mazes.grid.flatten(), moves, place, mazes.limit), obs=None)

    def step(self, walk: _Walk, action: Tensor, rng: torch.Generator) -> Step:
        walk = walk._replace(place=walk.place + walk.moves[action], left=walk.left - 1)
        cell = walk.cells[walk.place]
        return Step(walk, obs=None, reward=cell == GOAL, terminated=(cell != FREE) | (walk.left == 0))

    def select(self, walk: _Walk, rows: Tensor) -> _Walk:
        return walk._replace(place=walk.place[rows], left=walk.left[rows])


def taken_paths(episodes: Episodes) -> list[tuple[Maze, list[int]]]:
    """Each episode's maze and actions."""
    rows = zip(episodes.problem.tolist(), sequences(episodes), strict=True)
    return [(episodes.problems.source[problem], [*actions]) for problem, actions in rows]


def path_metrics(episodes: Episodes) -> dict[str, Tensor]:
    taken = taken_paths(episodes)
    exact = [torch.nan if maze.gold is None else float(maze.gold == path) for maze, path in taken]
    unsolvable = [not maze.is_solvable() for maze, _ in taken]
    return {
        "exact_match": episodes.rewards.new_tensor(exact),
        "unsolvable": episodes.rewards.new_tensor(unsolvable),
    }
