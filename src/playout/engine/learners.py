"""From a resolved config to the learner it names."""

import copy
from dataclasses import fields
from typing import Any

from playout.engine.config import LearnConfig
from playout.engine.setup import Setup
from playout.learn.adam import AdamSettings
from playout.learn.base import Learner, Practice
from playout.learn.group import GroupReinforce, GroupSettings
from playout.learn.mml import MML, MMLSettings
from playout.learn.on_policy import KLPenalty
from playout.learn.ppo import PPO, PPOSettings


def make_learner(config: LearnConfig, setup: Setup) -> Learner:
    """Call this while the policy is still untrained: a copy of it is the reference for the KL penalty."""
    assert config.learning_rate is not None, "the config is resolved"
    practice = Practice(
        task=setup.task,
        policy=setup._policy,
        problems=setup.train,
        batch_size=config.batch_size,
        seed=config.seed,
        reward=setup.reward,
    )
    adam = AdamSettings(learning_rate=config.learning_rate)

    def settings(kind: type, **more: Any) -> Any:
        shared = {
            field.name: getattr(config, field.name) for field in fields(kind) if field.name in vars(config)
        }
        return kind(samples=config.samples_per_problem, **shared, **more)

    if config.learner == "mml":
        return MML(practice, adam, settings(MMLSettings), setup.solutions)
    kl = None
    if config.kl_coef:
        reference = copy.deepcopy(setup._policy)
        kl = KLPenalty(reference=reference.score, coefficient=config.kl_coef, target=config.kl_target)
    if config.learner == "ppo":
        return PPO(practice, adam, settings(PPOSettings, scale_rewards=True), kl)
    return GroupReinforce(practice, adam, settings(GroupSettings, method=config.learner), kl)
