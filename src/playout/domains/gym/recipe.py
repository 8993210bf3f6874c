"""`playout gym train`: a feed-forward policy for an environment. A problem is the seed of an episode."""

import json
import math
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
import torch
from gymnasium.spaces import Discrete

from playout.core.types import Episodes, Setup
from playout.domains.gym.config import GymConfig
from playout.domains.gym.task import Env, GymTask
from playout.errors import FAILURES, InputError, brief, describe
from playout.io.objects import import_module
from playout.io.tables import read_table
from playout.nn.mlp import MLPPolicy
from playout.trainer.config import (
    RunPlayConfig,
    resolved,
    with_defaults,
)
from playout.trainer.learners import (
    MOST_VALIDATION_EPISODES,
    learner_of,
    rollout_recipe,
    training,
)
from playout.trainer.recipe import Recipe, Workspace

_STEPS = 300
TEST_SEEDS = range(100)
DEV_SEEDS = range(1_000_000, 1_000_032)
TRAIN_SEEDS = range(2_000_000, 2_100_000)


def prepare(config: GymConfig, data: Path) -> GymConfig:
    with _make(config) as env:
        spec = env.spec
    assert spec is not None
    if config.steps is None and config.max_episode_steps is None and not _arguments(config):
        # The threshold was set for the environment as it is registered.
        config = with_defaults(config, stop_at=spec.reward_threshold)
    return resolved(config, steps=_STEPS, max_episode_steps=spec.max_episode_steps)


def recipe(config: GymConfig, workspace: Workspace) -> Recipe:
    task = GymTask(lambda: _make(config), config.max_episode_steps or 0)
    if not task.horizon:
        raise InputError(
            f"{config.env_id} has no time limit, so an episode might never end. "
            "Give one, as in --max-episode-steps 200."
        )
    space, actions, first = task.observations, int(task.actions.n), int(task.actions.start)
    if isinstance(space, Discrete):
        policy = MLPPolicy(int(space.n), actions, config.width, categorical=True)
    else:
        policy = MLPPolicy(math.prod(space.shape), actions, config.width)

    def own_numbering(episodes: Episodes) -> dict[str, list[Any]]:
        taken = (episodes.flatten(episodes.actions) + first).split(episodes.lengths.tolist())
        return {"actions": [row.tolist() for row in taken]}

    train, dev, test = (torch.arange(r.start, r.stop) for r in (TRAIN_SEEDS, DEV_SEEDS, TEST_SEEDS))
    columns = own_numbering if first else None
    setup = Setup(
        task=task, policy=policy, train=train, dev=dev, test=test, read=_read_seeds, columns=columns
    )
    validated = replace(setup, dev=torch.arange(MOST_VALIDATION_EPISODES) + DEV_SEEDS.start)
    stage = training(workspace, validated, lambda: learner_of(config, workspace, setup), first=len(DEV_SEEDS))

    def played(request: RunPlayConfig) -> Setup:
        """More episodes take more seeds, up to where the dev seeds begin."""
        wanted = (
            len(test) if request.nsamples is None else -(-request.nsamples // request.samples_per_problem)
        )
        return replace(setup, test=torch.arange(min(wanted or DEV_SEEDS.start, DEV_SEEDS.start)))

    return rollout_recipe(config, workspace, setup, stages=[stage], played=played)


def _arguments(config: GymConfig) -> dict[str, Any]:
    try:
        arguments = json.loads(config.env_kwargs)
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        example = '{"is_slippery": false}'
        raise InputError(
            f"env_kwargs should be a JSON object like {example}, found {brief(config.env_kwargs)}"
        )
    return arguments


def _make(config: GymConfig) -> Env:
    module, _, name = config.env_id.rpartition(":")
    if module and name not in gymnasium.registry:
        import_module(module)
    arguments = _arguments(config)
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # the error says it too
            return gymnasium.make(name, config.max_episode_steps, disable_env_checker=True, **arguments)
    except gymnasium.error.Error as error:
        raise InputError(f"cannot make {config.env_id}: {error}") from None
    except FAILURES as error:
        raise InputError(f"cannot make {config.env_id}: {describe(error)}") from error


def _read_seeds(path: Path) -> torch.Tensor:
    table = read_table(path, expect=["seed"])
    seeds = table.integers("seed")
    if len(negative := (seeds < 0).arg_true()):
        raise table.error(negative[0], f"seed should be 0 or more, found {seeds[negative[0]]}")
    return torch.tensor(seeds.to_numpy())
