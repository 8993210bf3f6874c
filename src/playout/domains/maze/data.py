"""The mazes of a run: generated or read, given their paths, and written to its folder once."""

import random
from dataclasses import replace
from pathlib import Path

from playout.algorithms.auxiliary import (
    AuxiliaryReward,
    CountReward,
    LinearReward,
    set_weights,
    top_solutions,
)
from playout.core.backend import generator
from playout.core.buffers import BufferedRollouts, SuccessBuffers
from playout.core.collectors import Rollouts
from playout.domains.maze.config import LayoutConfig, MazeConfig
from playout.domains.maze.files import read_mazes
from playout.domains.maze.generate import generate_splits
from playout.domains.maze.maze import MOVES, Maze, search_paths
from playout.domains.maze.policy import RelativePolicy
from playout.domains.maze.task import MazeTask, instructions, joint_features, stack
from playout.errors import InputError, brief
from playout.io.terminal import logger
from playout.parallel.ranks import derive_seed
from playout.trainer.passfail import read_auxiliary

log = logger(__name__)


def gather_mazes(config: MazeConfig) -> dict[str, list[Maze]]:
    """The train, dev and test mazes."""
    if config.train is None and config.dev is None:
        splits = {split: made.mazes for split, made in generate_splits(config, config.seed).items()}
        splits |= {"test": _read(config, "test", config.test)} if config.test else {}
    else:
        splits = _read_splits(config)
    for split, paths in (("train", config.paths), ("dev", config.dev_paths)):
        if paths == "all":
            splits[split] = [_with_paths(maze, config) for maze in splits[split]]
        if paths == "gold" and (lacking := [maze.name for maze in splits[split] if maze.gold is None]):
            raise InputError(f"gold paths were asked for, but {split} maze {brief(lacking[0])} has none")
    if config.scorer is not None:
        splits["train"] = _with_top_paths(splits["train"], config.scorer, config._tokens())
    return splits


def read_playable(path: Path, config: MazeConfig, count: int | None = None) -> list[Maze]:
    """The first `count` mazes of a user's file. The unsolvable stay, and are counted."""
    mazes = read_mazes(path, config._tokens(), config.seed)
    if len(mazes) < (count or 0):
        raise InputError(f"{path} has {len(mazes)} mazes, fewer than the {count} asked for")
    mazes = mazes[:count]
    if lost := [maze.name for maze in mazes if not maze.is_solvable()]:
        log.warning(
            "%s: %d of %d mazes are unsolvable, such as %s", path, len(lost), len(mazes), brief(lost[0])
        )
    return mazes


def _read_splits(config: MazeConfig) -> dict[str, list[Maze]]:
    if config.train is None or config.dev is None:
        raise InputError("train and dev go together: give both files, or neither to generate the mazes")
    for name in ("size", "traps", "order", "vocabulary"):
        if getattr(config, name) != getattr(LayoutConfig, name):
            raise InputError(f"{name} shapes generated mazes; it means nothing to those in {config.train}")
    splits = {"train": _read(config, "train", config.train), "dev": _read(config, "dev", config.dev)}
    if config.test is None:
        log.warning(
            "with no --test, the result is on the --dev mazes, which flatter the policy that they select"
        )
    return splits | {"test": _read(config, "test", config.test) if config.test else splits["dev"]}


def _read(config: MazeConfig, split: str, path: Path) -> list[Maze]:
    return read_playable(path, config, getattr(config, f"{split}_mazes"))


def _with_paths(maze: Maze, config: MazeConfig) -> Maze:
    if maze.paths is not None:
        return maze
    rng = random.Random(derive_seed(config.seed, "paths", maze.name))
    return replace(maze, paths=search_paths(maze.grid, maze.start, maze.limit, config.max_paths, rng))


def _with_top_paths(mazes: list[Maze], scorer: Path, tokens: int) -> list[Maze]:
    pairs, weights = len(MOVES) * tokens, read_auxiliary(scorer)
    reward: AuxiliaryReward
    if len(weights) == pairs + 2:
        reward = CountReward(instructions, len(MOVES), tokens)
    elif len(weights) == pairs + pairs**2:
        reward = LinearReward(lambda episodes: joint_features(episodes, tokens), len(weights))
    else:
        raise InputError(
            f"{scorer}: expected {pairs + 2} or {pairs + pairs**2} weights, found {len(weights)}"
        )
    set_weights(reward, weights)
    rollouts = Rollouts(task=MazeTask(), policy=RelativePolicy(tokens), problems=stack(mazes), batch_size=1)
    known = BufferedRollouts(rollouts, SuccessBuffers([maze.paths or [] for maze in mazes]))
    top = top_solutions(known, reward, generator("cpu", 0))
    return [replace(maze, paths=[*map(list, paths)]) for maze, paths in zip(mazes, top, strict=True)]
