"""A run on a task that says only pass or fail: its phases, its learner and what its evaluation adds.

The phases, each there only if it is needed, share the job's buffers:

    search, dev-search    the task's own search fills them
    explore               a copy of the policy adds to them while it learns by IML
    inverse, or borl      a judge of their solutions is fitted
"""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar, cast

import torch
from torch import nn

from playout.algorithms.auxiliary import (
    FEATURE_VALUE,
    AuxiliaryReward,
    Context,
    CountReward,
    LinearReward,
    checked_context,
    checked_features,
    top_solutions,
)
from playout.algorithms.base import Learner, Practice
from playout.algorithms.borl import RewardSearch
from playout.algorithms.buffered import BufferLearner, BufferSettings
from playout.algorithms.buffers import Replays, SuccessBuffers
from playout.algorithms.inverse import InverseModel, InversePreference, fit_inverse
from playout.algorithms.merl import MeRL, MetaSettings
from playout.algorithms.search import PROBLEMS_PER_UPDATE, BufferSearch, Search
from playout.core.batch import Batch, take, to_device
from playout.core.checks import count_actions
from playout.core.context import generator
from playout.core.rollout import rollout
from playout.errors import InputError
from playout.seeds import derive_seed
from playout.trainer.buffer_config import BUFFER_LEARNERS, BufferConfig
from playout.trainer.buffer_results import empty_buffers, with_features, with_unseen, write_auxiliary
from playout.trainer.config import EvalConfig, PlayConfig, RunConfig, RunPlayConfig
from playout.trainer.evaluation import Evaluation
from playout.trainer.job import Phase, RolloutJob
from playout.trainer.learners import adam_of, practice_of, settings_of
from playout.trainer.play import Player, Stage
from playout.trainer.setup import Setup

B = TypeVar("B", bound=BufferConfig)

_OBJECTIVES = {"mapox": "mapo", "merl": "mapo", "borl": "mapo", "inverse": "mml"}
_EXPLORING_SAMPLES = 8
_POSTERIOR_UNIT = 0.5
"""What a count feature is worth beside log π. The original's 1/20 takes the meta-gradient long to outgrow."""


class BufferJob(RolloutJob[B]):
    extras = frozenset({"features"})

    def __init__(self, config: B, setup: Setup, search: Search | None = None) -> None:
        super().__init__(config, setup)
        if config.learner not in BUFFER_LEARNERS:
            return
        capacity = cast(int, config.buffer_size)
        self.buffers = SuccessBuffers.of(setup.train, setup.solutions, capacity)
        self.dev_buffers = SuccessBuffers.of(setup.dev, setup.dev_solutions, capacity)
        if search:
            self._add_search("search", search, setup.train, self.buffers)
        if search and config.learner == "merl":
            self._add_search("dev-search", search, setup.dev, self.dev_buffers)
        if config.explore:
            self._add_phase("explore", self.buffers, self._explorer, config.explore)
        if config.learner == "inverse":
            self.inverse = InverseModel(self._context(setup.train), self._actions)
            fit = partial(fit_inverse, self.inverse, self.buffers, config.seed)
            self._add_phase("inverse", self.inverse, fit, config.inverse_steps)
        if config.learner in ("merl", "borl"):
            self.reward = self._auxiliary_reward()
        if config.learner == "borl":
            self._add_phase("borl", self.reward, self._reward_search, config.trials, checkpoint_every=1)

    def learner(self) -> Learner:
        config = self.config
        if config.learner not in BUFFER_LEARNERS:
            return super().learner()
        practice, adam, settings = self._practice(), adam_of(config), self._settings()
        if config.learner == "merl":
            dev = replace(practice, problems=self.setup.dev)
            dev = replace(dev, batch_size=min(dev.batch_size, len(self.dev_buffers.solutions)))
            return MeRL(
                practice,
                adam,
                settings,
                self.buffers,
                meta=settings_of(config, MetaSettings),
                reward=self.reward.to(self.device),
                dev=Replays(dev, self.dev_buffers, "dev"),
                actions=self._actions,
            )
        if config.learner == "borl":
            top = top_solutions(Replays(practice, self.buffers), self.reward, generator(self.device, 0))
            return self._on_top(practice, SuccessBuffers(top))
        prefer = InversePreference(self.inverse, self.buffers) if config.learner == "inverse" else None
        return BufferLearner(practice, adam, settings, self.buffers, prefer)

    def export(self) -> None:
        if self.config.learner in ("merl", "borl"):
            write_auxiliary(self.folder, self.reward)

    def evaluate(self, config: EvalConfig, show_progress: bool = False) -> Evaluation:
        result = super().evaluate(config, show_progress)
        return replace(result, metrics=result.metrics | empty_buffers(self.folder))

    def setup_for(self, config: RunPlayConfig) -> Setup:
        setup = with_unseen(super().setup_for(config))
        return with_features(setup) if "features" in config._extras() else setup

    def _add_phase(
        self, name: str, module: nn.Module, learner: Callable[[], Learner], steps: int | None, **more: Any
    ) -> None:
        every = self.config.checkpoint_every
        own = RunConfig(
            seed=derive_seed(self.config.seed, name), steps=steps, eval_every=every, checkpoint_every=every
        )
        self.phases[name] = Phase(module, learner, replace(own, **more))

    def _add_search(self, name: str, search: Search, problems: Batch, buffers: SuccessBuffers) -> None:
        steps = math.ceil(len(buffers.solutions) / PROBLEMS_PER_UPDATE)
        self._add_phase(name, buffers, partial(BufferSearch, search, problems, buffers), steps)

    def _practice(self, *, on_copy: bool = False) -> Practice:
        """A copy leaves the run's own policy untrained."""
        practice = practice_of(self.config, self.setup)
        return replace(practice, policy=copy.deepcopy(practice.policy)) if on_copy else practice

    def _settings(self, **more: Any) -> BufferSettings:
        learner = self.config.learner
        return settings_of(
            self.config, BufferSettings, **{"objective": _OBJECTIVES.get(learner, learner)} | more
        )

    def _explorer(self) -> Learner:
        settings = self._settings(
            objective="iml", samples=self.config.samples_per_problem or _EXPLORING_SAMPLES
        )
        return BufferLearner(self._practice(on_copy=True), adam_of(self.config), settings, self.buffers)

    def _on_top(self, practice: Practice, top: SuccessBuffers) -> BufferLearner:
        """MAPO on the solutions that a reward has picked, and on no others."""
        if top.empty_share == 1:
            raise InputError("no training problem has a known solution for borl to judge; explore more")
        return BufferLearner(practice, adam_of(self.config), self._settings(samples=0, add_greedy=False), top)

    def _reward_search(self) -> Learner:
        config = self.config

        def judge(top: SuccessBuffers) -> float:
            learner = self._on_top(self._practice(on_copy=True), top)
            for update in range(cast(int, config.trial_steps)):
                learner.update(generator(self.device, config.seed, "trial", update))
            trial = replace(self.setup, policy=learner.practice.policy, test=self.setup.dev)
            player = Player(
                Stage(trial, self.device, config.threads), PlayConfig(seed=config.seed), self.judged
            )
            return player.evaluate().mean_return

        return RewardSearch(self.reward, Replays(self._practice(), self.buffers), judge, config.seed)

    def _auxiliary_reward(self) -> AuxiliaryReward:
        setup, kind = self.setup, self.config.auxiliary
        if kind == "counts" or (kind is None and setup.features is None):
            tokens = max(int(self._context(problems).max()) for problems in (setup.train, setup.dev))
            unit = _POSTERIOR_UNIT if self.config.merl_form == "posterior" else FEATURE_VALUE
            return CountReward(self._context, self._actions, tokens, unit)
        if setup.features is None:
            raise InputError("auxiliary is 'features', but the task gives no `features`")
        rng = generator(self._home, 0)
        trial = rollout(setup.task, setup._policy, take(setup.train, torch.arange(1)), rng=rng)
        return LinearReward(setup.features, checked_features(setup.features, trial).shape[1])

    @property
    def _context(self) -> Context:
        if self.setup.context is None:
            other = "" if self.config.learner == "inverse" else ", or `features`"
            raise InputError(f"{self.config.learner} needs the task's `context`{other}, and it has none")
        return partial(checked_context, self.setup.context)

    @cached_property
    def _actions(self) -> int:
        first = to_device(take(self.setup.train, torch.arange(1)), self._home)
        return count_actions(self.setup.task, self.setup.policy, first, self._home)

    @property
    def _home(self) -> torch.device:
        """Where the policy is now. A job learns its `device` only once it is built."""
        return next(self.module.parameters(), torch.empty(0)).device
