"""`playout maze train`. A run keeps its own copy of its mazes, so it opens and resumes with no other file."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from playout.core.types import Episodes, Setup, Solutions
from playout.domains.maze.config import MazeConfig
from playout.domains.maze.data import gather_mazes, read_playable
from playout.domains.maze.draw import draw, outcome, told
from playout.domains.maze.files import write_mazes
from playout.domains.maze.generate import SPLITS
from playout.domains.maze.maze import FREE, GOAL, TRAP, Maze
from playout.domains.maze.policy import NETWORKS
from playout.domains.maze.task import (
    Mazes,
    MazeTask,
    instructions,
    joint_features,
    load_mazes,
    stack,
    taken_paths,
)
from playout.errors import InputError
from playout.trainer.config import (
    BUFFER_LEARNERS,
    SampleConfig,
    exploration,
    resolved,
    with_defaults,
)
from playout.trainer.findings import Board, Boards, Curves, Picture, return_curves
from playout.trainer.passfail import pass_fail_recipe
from playout.trainer.play import Player
from playout.trainer.recipe import Recipe, Workspace

_TRAINING: dict[str, dict[str, Any]] = {
    "relative": {"steps": 150, "learning_rate": 0.1},
    "position": {"steps": 200, "learning_rate": 0.02},
    "gru": {"steps": 400, "learning_rate": 0.01},
    "original": {"steps": 2500, "learning_rate": 0.005},
}
_SAMPLES = 16
_EVOLUTION = {"directions": 48, "shaping": "ranked"}
_SHOWN, _SEARCHED = 6, 256
_CELLS = {FREE: ".", TRAP: "#", GOAL: "G"}
_MEANT = "How often it takes the very path that the instruction describes."


def prepare(config: MazeConfig, data: Path) -> MazeConfig:
    config = _resolved(config)
    if not data.exists():
        for split, mazes in gather_mazes(config).items():
            write_mazes(data / f"{split}.jsonl", mazes)
    return config


def _resolved(config: MazeConfig) -> MazeConfig:
    if config._tokens() < max(config.vocabulary):
        raise InputError(
            f"tokens should be at least the vocabulary's {max(config.vocabulary)}, found {config.tokens}"
        )
    keeps_buffers = config.learner in BUFFER_LEARNERS
    if not keeps_buffers and (config.paths == "gold" or config.scorer):
        raise InputError(f"{config.learner} learns from no given paths, so it cannot use gold or a scorer")
    if config.scorer and config.paths != "all":
        raise InputError(f"a scorer picks among all of a maze's paths, but paths is {config.paths!r}")
    if config.learner == "merl":
        config = with_defaults(config, dev_paths="none" if config.paths == "none" else "all")
    elif config.dev_paths:
        raise InputError(f"dev_paths is a setting of merl; it means nothing to {config.learner}")
    given = keeps_buffers and config.paths != "none"
    defaults: dict[str, Any] = {
        "samples_per_problem": 0 if given and config.learner != "raml" else _SAMPLES,
        "auxiliary": "counts",
    }
    defaults |= {} if given else {"explore": exploration(config.learner)}
    defaults |= _EVOLUTION | ({"sigma": 1.0} if config.network == "relative" else {})
    return resolved(config, **_TRAINING[config.network], **defaults)


def recipe(config: MazeConfig, workspace: Workspace) -> Recipe:
    tokens, data = config._tokens(), workspace.folder.data
    train, dev, test = (load_mazes(data / f"{split}.jsonl", tokens=tokens) for split in SPLITS)
    setup = Setup(
        task=MazeTask(),
        policy=NETWORKS[config.network](tokens),
        train=train,
        dev=dev,
        test=test,
        solutions=_solutions(train, config.paths),
        dev_solutions=_solutions(dev, config.dev_paths),
        context=instructions,
        features=partial(joint_features, tokens=tokens),
        read=lambda path: stack(read_playable(path, config)),
        show=_show,
        metrics=_metrics,
    )
    walker = partial(
        workspace.player, setup, SampleConfig(nsamples=min(len(test.source), _SEARCHED), greedy=True)
    )
    plain = pass_fail_recipe(config, workspace, setup, identities=_identities, case="maze")
    return replace(plain, pictures=lambda result: _pictures(walker()))


def _identities(problems: Mazes) -> Iterable[Hashable]:
    return (repr((maze.grid, maze.start, maze.instruction)) for maze in problems.source)


def _solutions(mazes: Mazes, paths: str | None) -> Solutions | None:
    if paths == "gold":
        return [[maze.gold] if maze.gold else [] for maze in mazes.source]
    return [maze.paths or [] for maze in mazes.source] if paths == "all" else None


def _show(episodes: Episodes, row: int) -> str:
    return draw(
        episodes.problems.source[int(episodes.problem[row])],
        episodes.actions[row][episodes.valid[row]].tolist(),
    )


def _metrics(episodes: Episodes) -> dict[str, Tensor]:
    taken = taken_paths(episodes)
    exact = [torch.nan if maze.gold is None else float(maze.gold == path) for maze, path in taken]
    unsolvable = [not maze.is_solvable() for maze, _ in taken]
    return {
        "exact_match": episodes.rewards.new_tensor(exact),
        "unsolvable": episodes.rewards.new_tensor(unsolvable),
    }


def _pictures(player: Player) -> list[Picture]:
    walks = [*zip(player.setup.test.source, player.table()["actions"].to_list(), strict=False)]
    ranks, seen = [], dict[str, int]()
    for walk in walks:  # the first of each outcome, then the second of each, and so on
        ranks.append(seen.setdefault(outcome(*walk), 0))
        seen[outcome(*walk)] += 1
    chosen = sorted(sorted(range(len(walks)), key=ranks.__getitem__)[:_SHOWN])
    caption = "From the dot to the green goal, around the grey traps."
    boards = [_board(*walks[row]) for row in chosen]
    if any(board.meant for board in boards):
        caption += " Amber is the instructed path, where the policy took another."
    if len(seen) > 1:
        caption += " They are picked to show each outcome, and not in proportion."
    exact = Curves("Exact match", _MEANT, {"dev": "dev/exact_match"}, percent=True)
    success = replace(return_curves(percent=True), caption="How often it reaches the goal.")
    return [success, exact, Boards("Test mazes", caption, boards)]


def _board(maze: Maze, actions: list[int]) -> Board:
    return Board(
        outcome(maze, actions).capitalize(),
        f"{maze.name}\ntold {told(maze)}",
        ["".join(_CELLS[value] for value in row) for row in maze.grid],
        [*maze.walk(actions)],
        [] if maze.gold is None or maze.gold == actions else [*maze.walk(maze.gold)],
        maze.is_solved_by(actions),
    )
