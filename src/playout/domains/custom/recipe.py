"""`playout task train`: import a user's `Setup` or `PassFail`, and fill in what it leaves out."""

import copy
from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from playout.core.backend import generator
from playout.core.batch import count_rows, leaves, take
from playout.core.checks import count_actions
from playout.core.types import Setup
from playout.domains.custom.cases import Cases
from playout.domains.custom.config import PASS_FAIL_DEFAULTS, TaskConfig
from playout.domains.custom.passfail import PassFail
from playout.domains.custom.problems import read_like
from playout.domains.custom.sequences import search, sequence_setup
from playout.errors import FAILURES, InputError, PlayoutError, describe
from playout.io.objects import import_object
from playout.io.watchdog import watched
from playout.nn.mlp import MLPPolicy, flat_features
from playout.trainer.defaults import exploration, resolved
from playout.trainer.passfail import pass_fail_recipe
from playout.trainer.recipe import Recipe, Workspace


def prepare(config: TaskConfig, data: Path) -> TaskConfig:
    return config  # its defaults depend on what `recipe` imports


def recipe(config: TaskConfig, workspace: Workspace) -> Recipe:
    found = _import_task(config.task)
    if isinstance(found, PassFail):
        found = replace(
            found,
            verify=watched(found.verify, "the verifier", config.reward_timeout),
            check=found.check and watched(found.check, "the check", config.reward_timeout),
        )
        known = found.solutions is not None or config.search != 0
        workspace.config = config = _resolved(config, "mml", known, **PASS_FAIL_DEFAULTS)
        finder = partial(search, config.search) if config.search else None
        return pass_fail_recipe(
            config, workspace, sequence_setup(found, config.width), finder, identities=_identities
        )
    if config.search is not None:
        raise InputError(
            f"search enumerates the sequences of a playout.PassFail, and {config.task} is a Setup"
        )
    workspace.config = config = _resolved(config, "ppo", found.solutions is not None)
    return pass_fail_recipe(config, workspace, _completed(found, config))


def _identities(problems: Cases) -> Iterable[Hashable]:
    return zip((tuple(case.words) for case in problems.cases), problems.digests, strict=True)


def _resolved(config: TaskConfig, auto: Any, solutions_known: bool, **defaults: Any) -> TaskConfig:
    config = replace(config, learner=auto) if config.learner == "auto" else config
    return resolved(
        config, **defaults, **({} if solutions_known else {"explore": exploration(config.learner)})
    )


def _completed(setup: Setup, config: TaskConfig) -> Setup:
    for split in ("train", "dev", "test"):
        if not count_rows(getattr(setup, split), f"the {split} problems"):
            raise InputError(f"{config.task} has no {split} problems")
    if setup.policy is not None and not isinstance(setup.policy, nn.Module):
        raise InputError(f"the policy should be a torch.nn.Module, found {type(setup.policy).__name__}")
    return replace(
        setup,
        policy=_default_policy(setup, config.width) if setup.policy is None else setup.policy,
        reward=setup.reward and watched(setup.reward, "the reward", config.reward_timeout),
        read=setup.read or partial(read_like, setup.test),
    )


def _import_task(name: str) -> Setup | PassFail[Any]:
    found = import_object(name)
    if isinstance(found, Setup):
        return replace(found, policy=copy.deepcopy(found.policy))  # the module's own stays untrained
    if isinstance(found, PassFail):
        return found
    expected = f"{name} should be a playout.Setup or PassFail, or a function of no arguments that returns one"
    if not callable(found):
        raise InputError(f"{expected}; found {type(found).__name__}")
    try:
        setup = found()
    except PlayoutError:
        raise
    except FAILURES as error:
        raise InputError(f"{name} raised {describe(error)}") from error
    if not isinstance(setup, Setup | PassFail):
        raise InputError(f"{expected}; it returned {type(setup).__name__}")
    return setup


def _default_policy(setup: Setup, width: int) -> MLPPolicy:
    problem = take(setup.train, torch.arange(1))
    actions = count_actions(setup.task, None, problem, "cpu")
    first = setup.task.reset(problem, generator("cpu", 0))
    if all(leaf is None for leaf in leaves(first.obs)):
        raise InputError(
            "the default policy sees only `obs`, and the task gives none; give it some, or a policy"
        )
    return MLPPolicy(flat_features(first.obs).shape[1], actions, width)
