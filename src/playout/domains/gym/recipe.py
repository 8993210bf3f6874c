"""`playout gym train`: a feed-forward policy for an environment. A problem is the seed of an episode."""

import json
import math
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from playout.core.types import Episodes, Setup, Step
from playout.domains.gym.config import GymConfig
from playout.errors import FAILURES, InputError, brief, describe
from playout.io.objects import import_module
from playout.io.tables import read_table
from playout.nn.mlp import MLPPolicy
from playout.trainer.config import (
    RunPlayConfig,
    resolved,
    with_defaults,
)
from playout.trainer.recipe import (
    MOST_VALIDATION_EPISODES,
    Recipe,
    Workspace,
    learner_of,
    rollout_recipe,
    training,
)

Env = gymnasium.Env[Any, Any]


class GymTask:
    """The state is the list of running environments. They are kept, and reused by the next rollout."""

    def __init__(self, make: Callable[[], Env], horizon: int) -> None:
        self.make, self.horizon = make, horizon
        self.envs = [make()]
        weakref.finalize(self, _close, self.envs)
        actions, observations = self.envs[0].action_space, self.envs[0].observation_space
        if not isinstance(actions, Discrete):
            raise InputError(f"the action space should be Discrete, found {actions}")
        if not isinstance(observations, Box | Discrete):
            raise InputError(
                f"the observation space should be Box or Discrete, found {observations}. Register the "
                "environment inside gymnasium.wrappers.FlattenObservation to make it a Box."
            )
        self.actions, self.observations = actions, observations

    def reset(self, seeds: Tensor, rng: torch.Generator) -> Step:
        self.envs += [self.make() for _ in range(len(seeds) - len(self.envs))]
        envs = self.envs[: len(seeds)]
        obs, infos = zip(
            *(env.reset(seed=s) for env, s in zip(envs, seeds.tolist(), strict=True)), strict=True
        )
        return Step(envs, self._observe(obs, rng.device), self._legal(infos, rng.device))

    def step(self, envs: list[Env], action: Tensor, rng: torch.Generator) -> Step:
        device, first = rng.device, int(self.actions.start)
        results = [env.step(first + index) for env, index in zip(envs, action.tolist(), strict=True)]
        obs, reward, terminated, truncated, infos = zip(*results, strict=True)
        return Step(
            envs,
            self._observe(obs, device),
            self._legal(infos, device),
            _tensor(reward, np.float32, device).view(-1),
            _tensor(terminated, np.bool_, device) if any(terminated) else None,
            _tensor(truncated, np.bool_, device) if any(truncated) else None,
        )

    def _observe(self, obs: Sequence[Any], device: torch.device) -> Tensor:
        if isinstance(self.observations, Discrete):
            return _tensor(obs, np.int64, device) - int(self.observations.start)
        return _tensor(obs, np.uint8 if self.observations.dtype == np.uint8 else np.float32, device)

    def _legal(self, infos: Sequence[dict[str, Any]], device: torch.device) -> Tensor | None:
        masks = [info.get("action_mask") for info in infos]
        if all(mask is None for mask in masks):
            return None
        count = int(self.actions.n)
        for mask in masks:
            if mask is not None and np.shape(mask) != (count,):
                raise InputError(f"info['action_mask'] should have {count} entries, found {brief(mask)}")
        return _tensor([[True] * count if mask is None else mask for mask in masks], np.bool_, device)


def _tensor(values: Sequence[Any], dtype: type, device: torch.device) -> Tensor:
    return torch.from_numpy(np.array(values, dtype=dtype)).to(device)


def _close(envs: list[Env]) -> None:
    for env in envs:
        env.close()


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
    return resolved(config, max_episode_steps=spec.max_episode_steps)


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
