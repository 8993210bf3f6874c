"""`playout gym train`: an environment as a task for a feed-forward policy. A problem is an episode's seed."""

import json
import warnings
import weakref
from ast import literal_eval
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.wrappers import TimeLimit
from torch import Tensor

from playout.core.batch import Batch
from playout.core.collectors import FilledRollouts
from playout.core.types import Episodes, Setup, Step
from playout.domains.gym.config import GymConfig
from playout.domains.gym.predict import Predictor, write_policy
from playout.errors import FAILURES, InputError, PlayoutError, brief, describe
from playout.io.files import read_manifest, write_manifest
from playout.io.objects import Given, import_module, import_object, was_given
from playout.io.tables import read_table
from playout.io.terminal import logger
from playout.nn.mlp import Part, Spaces
from playout.trainer.config import RunPlayConfig
from playout.trainer.defaults import POLICY_LEARNERS, Q_LEARNERS, resolved, with_defaults
from playout.trainer.play import summary
from playout.trainer.recipe import (
    MOST_VALIDATION_EPISODES,
    Learner,
    Recipe,
    Workspace,
    learner_of,
    rollout_recipe,
    training,
)

log = logger(__name__)

Env = gymnasium.Env[Any, Any]

TEST_SEEDS = range(100)
DEV_SEEDS = range(1_000_000, 1_000_032)
TRAIN_SEEDS = range(2_000_000, 2_100_000)
TIME_LIMIT, _BATCH_STEPS = 1000, 2048
_SPACES = "spaces.json"
_INFO_KEYS = {"action_mask", "action_masks"}


def spaces_of(env: Env) -> Spaces:
    actions = env.action_space
    if isinstance(actions, MultiBinary):
        actions = MultiDiscrete(np.full(actions.shape, 2))
    if not isinstance(actions, Discrete | MultiDiscrete):
        raise InputError(
            f"the action space should be Discrete, MultiDiscrete or MultiBinary, found {actions}"
        )
    if not (parts := [*_parts(env.observation_space)]):
        raise InputError(f"the observation space is empty: {env.observation_space}")
    keys = {part.path[0] for part in parts if part.path}
    # PettingZoo's and RLlib's name for the mask, and Tianshou's.
    key = "action_mask" if "action_mask" in keys else "mask" if {"obs", "mask"} <= keys else None
    return Spaces(parts, next(_parts(actions))._replace(dtype=str(env.action_space.dtype)), key)


def _parts(space: gymnasium.Space[Any], *path: str | int) -> Iterator[Part]:
    if isinstance(space, Dict | Tuple):
        for key, inner in space.items() if isinstance(space, Dict) else enumerate(space.spaces):
            yield from _parts(inner, *path, key)
    elif isinstance(space, Discrete | MultiDiscrete):
        counts = np.ravel(space.n if isinstance(space, Discrete) else space.nvec).tolist()
        yield Part([*path], [*(space.shape or ())], "int64", counts, np.ravel(space.start).tolist())
    elif isinstance(space, Box | MultiBinary):
        yield Part(
            [*path], [*map(int, space.shape)], "uint8" if space.dtype == np.uint8 else "float32", [], []
        )
    else:
        raise InputError(
            "an observation should be a Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of "
            f"them; found {space}. Convert or drop that in a wrapper."
        )


class GymTask:
    """The state is the list of running environments. They are made when first needed, and then reused."""

    def __init__(self, make: Callable[[], Env], horizon: int, spaces: Spaces) -> None:
        self.make, self.horizon, self.spaces = make, horizon, spaces
        self.action_parts = spaces.action.counts if spaces.action.shape else None
        self.envs: list[Env] = []
        weakref.finalize(self, _close, self.envs)

    def reset(self, seeds: Tensor, rng: torch.Generator) -> Step:
        while len(self.envs) < len(seeds):
            self._add(self.make())
        envs = self.envs[: len(seeds)]
        results = [env.reset(seed=seed) for env, seed in zip(envs, seeds.tolist(), strict=True)]
        obs, infos = zip(*results, strict=True)
        legal = self._legal(envs, obs, infos, [False] * len(envs), rng.device)
        return Step(envs, self._observe(obs, rng.device), legal)

    def step(self, envs: list[Env], action: Tensor, rng: torch.Generator) -> Step:
        device, first = rng.device, self.spaces.action.starts[0]
        actions = self.spaces.chosen(action) if self.action_parts else [first + x for x in action.tolist()]
        results = [env.step(chosen) for env, chosen in zip(envs, actions, strict=True)]
        obs, reward, terminated, truncated, infos = zip(*results, strict=True)
        return Step(
            envs,
            self._observe(obs, device),
            self._legal(envs, obs, infos, terminated, device),
            _tensor(reward, "float32", device).view(-1),
            _tensor(terminated, "bool", device) if any(terminated) else None,
            _tensor(truncated, "bool", device) if any(truncated) else None,
        )

    def _add(self, env: Env) -> None:
        if not self.envs and spaces_of(env) != self.spaces:
            raise InputError("the environment's spaces are not those that the run was trained with")
        if self.envs and env.unwrapped is self.envs[0].unwrapped:
            raise InputError(
                "episodes run side by side, so the function should make a new environment each time"
            )
        self.asks = env.has_wrapper_attr("action_masks")
        self.envs.append(env)

    def _observe(self, obs: Sequence[Any], device: torch.device) -> Batch:
        parts = self.spaces.observation
        return self.spaces.observed([_tensor([*map(x.within, obs)], x.dtype, device) for x in parts])

    def _legal(
        self,
        envs: list[Env],
        obs: Sequence[Any],
        infos: Sequence[Any],
        over: Sequence[bool],
        device: torch.device,
    ) -> Tensor | None:
        """An action must be allowed by every mask that the environment gives."""
        legal, key = None, self.spaces.mask_key
        for row, info in enumerate(infos if self.asks or key or any(infos) else ()):
            masks = [*map(info.get, _INFO_KEYS), key and obs[row][key]]
            if self.asks and not over[row]:  # as sb3-contrib does
                method = envs[row].get_wrapper_attr("action_masks")
                masks.append(method() if callable(method) else method)
            for mask in masks:
                if mask is not None:
                    legal = (
                        np.ones((len(envs), sum(self.spaces.action.counts)), bool) if legal is None else legal
                    )
                    legal[row] &= self.spaces.allowed(mask)
        return None if legal is None else torch.from_numpy(legal).to(device)


def _tensor(values: Sequence[Any], dtype: str, device: torch.device) -> Tensor:
    return torch.from_numpy(np.array(values, dtype=dtype)).to(device)


def _close(envs: list[Env]) -> None:
    for env in envs:
        env.close()


def prepare(config: GymConfig, data: Path) -> GymConfig:
    with _maker(config)() as env:
        spaces, spec, limit = spaces_of(env), env.spec, None
        with suppress(AttributeError):
            limit = env.get_wrapper_attr("_max_episode_steps")
        if not (data / _SPACES).exists():
            with suppress(Exception):  # the checks that follow will say what is wrong
                given = _INFO_KEYS & env.reset(seed=0)[1].keys() or env.has_wrapper_attr("action_masks")
                spaces = replace(spaces, masked=bool(given))
            write_manifest(data / _SPACES, "spaces", vars(spaces))
    if spaces.action.shape and config.learner in Q_LEARNERS:
        raise InputError(f"{config.learner} needs Discrete actions; ppo, rloo, grpo and es also take several")
    if limit is None:
        log.warning(
            "%s has no time limit, so episodes end after %d steps; --max-episode-steps changes that",
            config.env_id,
            TIME_LIMIT,
        )
    # The threshold was set for the environment as it is registered.
    changed = config.max_episode_steps or _arguments(config) or _function(config.env_id)
    if spec and config.steps is None and not changed:
        config = with_defaults(config, stop_at=spec.reward_threshold)
    if config.batch_steps and config.learner not in POLICY_LEARNERS:
        raise InputError(
            f"batch_steps is a setting of ppo, rloo and grpo; it means nothing to {config.learner}"
        )
    usual = config.learner in POLICY_LEARNERS and config.batch_size == GymConfig.batch_size
    return resolved(config, max_episode_steps=limit or TIME_LIMIT, batch_steps=_BATCH_STEPS * usual)


def recipe(config: GymConfig, workspace: Workspace) -> Recipe:
    spaces = _stored_spaces(config, workspace.folder.data / _SPACES)
    task = GymTask(_maker(config), config.max_episode_steps or TIME_LIMIT, spaces)
    policy = spaces.policy(config.width)

    def taken(episodes: Episodes, row: int) -> list[Any]:
        return spaces.chosen(episodes.actions[row, episodes.valid[row]]).tolist()

    train, dev, test = (torch.arange(r.start, r.stop) for r in (TRAIN_SEEDS, DEV_SEEDS, TEST_SEEDS))
    setup = Setup(task=task, policy=policy, train=train, dev=dev, test=test, read=_read_seeds)
    if spaces.action.shape or any(spaces.action.starts):  # the policy's indices are not the environment's
        setup = replace(
            setup,
            columns=lambda x: {"actions": [taken(x, row) for row in range(len(x))]},
            show=lambda x, row: (
                f"seed {x.problems[x.problem[row]]}: {summary(x.returns[row].item(), taken(x, row))}"
            ),
        )

    def start() -> Learner:
        collector, algorithm = learner_of(config, workspace, setup)
        if config.batch_steps:
            collector = FilledRollouts(**vars(collector), steps=config.batch_steps)
        return collector, algorithm

    validated = replace(setup, dev=torch.arange(MOST_VALIDATION_EPISODES) + DEV_SEEDS.start)
    stage = training(workspace, validated, start, first=len(DEV_SEEDS))

    def played(request: RunPlayConfig) -> Setup:
        """More episodes take more seeds, up to where the dev seeds begin."""
        wanted = (
            len(test) if request.nsamples is None else -(-request.nsamples // request.samples_per_problem)
        )
        return replace(setup, test=torch.arange(min(wanted or DEV_SEEDS.start, DEV_SEEDS.start)))

    plain = rollout_recipe(config, workspace, setup, stages=[stage], played=played)
    return replace(plain, predict=Predictor(spaces, policy), onnx=partial(write_policy, spaces, policy))


def _stored_spaces(config: GymConfig, path: Path) -> Spaces:
    if not path.exists():  # the first release stored none
        with _maker(config)() as env:
            return spaces_of(env)
    stored = read_manifest(path, "spaces")
    try:
        return Spaces(
            [Part(*part) for part in stored["observation"]],
            Part(*stored["action"]),
            stored["mask_key"],
            stored["masked"],
        )
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def _arguments(config: GymConfig) -> dict[str, Any]:
    for read in (json.loads, literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            if isinstance(arguments := read(str(config.env_kwargs)), dict):
                return arguments
    example = '{"is_slippery": false}'
    raise InputError(f"env_kwargs should be a JSON object like {example}, found {brief(config.env_kwargs)}")


def _function(env_id: str) -> Callable[..., Any] | None:
    """What makes the environment, unless Gymnasium's registry does."""
    source, _, name = env_id.rpartition(":")
    if isinstance(env_id, Given) or was_given(env_id):
        return import_object(env_id)
    if not source or name in gymnasium.registry:
        return None
    found = getattr(import_module(source), name, None)
    if not callable(found) or any(spec.name == name for spec in gymnasium.registry.values()):
        return None
    return found


def _maker(config: GymConfig) -> Callable[[], Env]:
    env_id, limit, arguments = config.env_id, config.max_episode_steps, _arguments(config)
    find = cache(partial(_function, env_id))

    def make() -> Env:
        try:
            if function := find():
                env = function(**arguments)
                if not isinstance(env, gymnasium.Env):
                    raise InputError(f"{env_id} should return a gymnasium.Env, found {type(env).__name__}")
                return TimeLimit(env, limit) if limit else env
            with warnings.catch_warnings(
                action="ignore", category=DeprecationWarning
            ):  # the error says it too
                return gymnasium.make(env_id.rpartition(":")[2], limit, disable_env_checker=True, **arguments)
        except PlayoutError:
            raise
        except gymnasium.error.Error as error:
            raise InputError(f"cannot make {env_id}: {error}") from None
        except FAILURES as error:
            raise InputError(f"cannot make {env_id}: {describe(error)}") from error

    return make


def _read_seeds(path: Path) -> torch.Tensor:
    table = read_table(path, expect=["seed"])
    seeds = table.integers("seed")
    if len(negative := (seeds < 0).arg_true()):
        raise table.error(negative[0], f"seed should be 0 or more, found {seeds[negative[0]]}")
    return torch.tensor(seeds.to_numpy())
