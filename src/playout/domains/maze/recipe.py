"""`playout maze train`. A run keeps its own copy of its mazes, so it opens and resumes with no other file."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from playout.core.types import Setup, Solutions
from playout.domains.maze.config import MazeConfig
from playout.domains.maze.data import gather_mazes, read_playable
from playout.domains.maze.files import write_mazes
from playout.domains.maze.generate import SPLITS
from playout.domains.maze.pictures import draw_episode, pictures
from playout.domains.maze.policy import NETWORKS
from playout.domains.maze.task import (
    Mazes,
    MazeTask,
    instructions,
    joint_features,
    load_mazes,
    path_metrics,
    stack,
)
from playout.errors import InputError
from playout.trainer.config import SampleConfig
from playout.trainer.defaults import BUFFER_LEARNERS, resolved, with_defaults
from playout.trainer.passfail import pass_fail_recipe
from playout.trainer.recipe import Recipe, Workspace

_SEARCHED = 256  # test mazes from which the report picks its pictures
_COUNT_UNIT = 2.0  # with less, MeRL and BoRL often settle on the shortest paths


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
    if config.learner not in BUFFER_LEARNERS and (config.paths == "gold" or config.scorer):
        raise InputError(f"{config.learner} learns from no given paths, so it cannot use gold or a scorer")
    if config.scorer and config.paths != "all":
        raise InputError(f"a scorer picks among all of a maze's paths, but paths is {config.paths!r}")
    if config.learner == "merl":
        config = with_defaults(config, dev_paths="none" if config.paths == "none" else "all")
    elif config.dev_paths:
        raise InputError(f"dev_paths is a setting of merl; it means nothing to {config.learner}")
    return resolved(config)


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
        show=draw_episode,
        metrics=path_metrics,
    )
    walker = partial(
        workspace.player, setup, SampleConfig(nsamples=min(len(test.source), _SEARCHED), greedy=True)
    )
    plain = pass_fail_recipe(
        config, workspace, setup, count_unit=_COUNT_UNIT, identities=_identities, case="maze"
    )
    return replace(plain, pictures=lambda result: pictures(walker()))


def _identities(problems: Mazes) -> Iterable[Hashable]:
    return (repr((maze.grid, maze.start, maze.instruction)) for maze in problems.source)


def _solutions(mazes: Mazes, paths: str | None) -> Solutions | None:
    if paths == "gold":
        return [[maze.gold] if maze.gold else [] for maze in mazes.source]
    return [maze.paths or [] for maze in mazes.source] if paths == "all" else None
