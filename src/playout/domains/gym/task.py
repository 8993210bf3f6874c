"""Gymnasium environments as a task. A problem is the seed that an environment is reset with."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from playout.core.types import Step
from playout.errors import InputError, brief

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
