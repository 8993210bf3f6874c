"""From a resolved config to the learner it names, and the pieces that each family of learners needs."""

import copy
from dataclasses import fields
from typing import Any, TypeVar

from playout.algorithms.adam import AdamSettings
from playout.algorithms.base import Learner, Practice
from playout.algorithms.buffered import BufferLearner, BufferSettings
from playout.algorithms.buffers import SuccessBuffers
from playout.algorithms.group import GroupReinforce, GroupSettings
from playout.algorithms.on_policy import KLPenalty
from playout.algorithms.ppo import PPO, PPOSettings
from playout.trainer.config import LearnConfig
from playout.trainer.setup import Setup

S = TypeVar("S")


def practice_of(config: LearnConfig, setup: Setup) -> Practice:
    return Practice(
        task=setup.task,
        policy=setup._policy,
        problems=setup.train,
        batch_size=config.batch_size,
        seed=config.seed,
        reward=setup.reward,
    )


def adam_of(config: LearnConfig) -> AdamSettings:
    assert config.learning_rate is not None, "the config is resolved"
    return AdamSettings(learning_rate=config.learning_rate)


def settings_of(config: LearnConfig, kind: type[S], **more: Any) -> S:
    """The dataclass `kind`, with the fields that `config` has a value for, and `more`."""
    offered = vars(config) | {"samples": config.samples_per_problem}
    names = [field.name for field in fields(kind)]  # type: ignore[arg-type]
    return kind(**{name: offered[name] for name in names if offered.get(name) is not None} | more)


def make_learner(config: LearnConfig, setup: Setup) -> Learner:
    """Call this while the policy is still untrained: a copy of it is the reference for the KL penalty."""
    practice, adam = practice_of(config, setup), adam_of(config)
    if config.learner == "mml":
        buffers = SuccessBuffers.of(setup.train, setup.solutions)
        return BufferLearner(practice, adam, settings_of(config, BufferSettings, objective="mml"), buffers)
    kl = None
    if config.kl_coef:
        reference = copy.deepcopy(setup._policy)
        kl = KLPenalty(reference=reference.score, coefficient=config.kl_coef, target=config.kl_target)
    return on_policy_learner(config, practice, adam, kl, scale_rewards=True)


def on_policy_learner(
    config: LearnConfig,
    practice: Practice,
    adam: AdamSettings,
    kl: KLPenalty | None,
    *,
    scale_rewards: bool = False,
) -> Learner:
    if config.learner == "ppo":
        return PPO(practice, adam, settings_of(config, PPOSettings, scale_rewards=scale_rewards), kl)
    return GroupReinforce(practice, adam, settings_of(config, GroupSettings, method=config.learner), kl)
