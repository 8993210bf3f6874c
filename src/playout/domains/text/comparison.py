"""A tuned model beside the initial one: in validation, and in the result of a run."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import polars as pl
from torch import Tensor

from playout.core.choose import Sample
from playout.core.types import Episodes, Setup
from playout.domains.text.config import TextConfig
from playout.domains.text.data.queries import Query
from playout.domains.text.dialogue import Dialogue
from playout.domains.text.rewards.functions import RewardFunction
from playout.domains.text.rewards.scoring import ClassifierReward, TextReward
from playout.domains.text.servers.check import check_player
from playout.domains.text.servers.sampler import ServerSampler
from playout.domains.text.task import notes, written
from playout.domains.text.tuned import TunedModel
from playout.trainer.config import EvalConfig, RunPlayConfig
from playout.trainer.play import Player
from playout.trainer.recipe import MOST_VALIDATION_EPISODES, Workspace
from playout.trainer.results import Evaluation

P = TypeVar("P", bound=RunPlayConfig)
_FEWEST_DEV_EPISODES = 32


@dataclass
class Comparison:
    config: TextConfig
    tuned: TunedModel
    workspace: Workspace
    setup: Setup
    reward: TextReward
    read: Callable[[Path, str | None], list[Query]]
    """Takes a file of prompts, and its column if one is named."""
    dialogue: Dialogue

    def __post_init__(self) -> None:
        self.choose, self._judge = Sample(self.config.temperature or 1.0), cache(self.reward.load)
        self.servers = cache(partial(ServerSampler, tuned=self.tuned))

    def validate(self) -> Evaluation:
        """Selects by the reward less the KL cost, since the reward alone would favour gaming it.

        KL up to a target is free: β was steered to allow it, perhaps to far below where it began.
        """
        reference, workspace, urls = self.tuned.reference, self.workspace, self.config.server
        servers = self.servers(urls, workspace.backend) if urls else None
        rollout = self.dialogue.around(servers or self.tuned.sampler, servers)()
        if urls:  # then it is `rollout` that shares the work among the ranks
            workspace = replace(workspace, backend=workspace.backend.alone())
        same = not self.config.reference and self.tuned.adapters and self.tuned.adapters.untouched

        def kl(played: Episodes) -> dict[str, Tensor]:
            return {
                "kl": (played.logprobs - (played.logprobs if same else reference.logprobs(played))).sum(1)
            }

        setup = replace(self.setup, metrics=kl)
        request = self._bounded(EvalConfig(nsamples=max(len(setup.dev), _FEWEST_DEV_EPISODES)))
        config = self.config
        updates = min(config.eval_every, config.steps or 1)
        trained = updates * (config.batch_size or 1) * (config.samples_per_problem or 1)
        with self.tuned.whole_reference():
            player = workspace.validator(setup, self.choose, lambda: rollout, **vars(request))
            found = player.validate(lambda first: min(trained // 4, MOST_VALIDATION_EPISODES))
        cost = (self.config.kl_coef or 0) * max(found.metrics["kl"] - (self.config.kl_target or 0), 0)
        interval = found.ci95 and (found.ci95[0] - cost, found.ci95[1] - cost)
        metrics = {"reward": found.mean_return, "kl": found.metrics["kl"]}
        return replace(found, mean_return=found.mean_return - cost, ci95=interval, metrics=metrics)

    def samples(self, request: EvalConfig) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Of the tuned model, and of the initial one. That gets one attempt, so best-of-N counts as gain."""
        request = self._bounded(request)
        return self.player(request).table(), self.player(replace(request, best_of=1), initial=True).table()

    def player(self, request: RunPlayConfig, initial: bool = False) -> Player:
        setup = replace(self.setup, policy=self.tuned.initial) if initial else self.setup
        setup = replace(setup, read=lambda path: self.read(path, request.prompt_column))
        if isinstance(request, EvalConfig):
            judge = self._judge(request.judge) if request.judge else None
            setup = replace(setup, columns=partial(self._measures, initial, judge))
        player = self.workspace.player(setup, self._bounded(request), self.choose, initial=initial)
        servers = None
        if urls := request.server or self.config.server:
            servers = self.servers(urls, player.backend)
            if not initial and (request.server or not servers.checked):
                check_player(servers, self.tuned.initial, player)
            servers.serving(player, untuned=initial)
        sampler = player.sampler or (self.tuned.initial_sampler if initial else self.tuned.sampler)
        player.sampler = self.dialogue.around(sampler, servers)
        return player

    def _measures(
        self, initial: bool, judge: RewardFunction | None, episodes: Episodes
    ) -> dict[str, list[Any]]:
        columns = self.reward.texts.columns(episodes)
        kl, surprise = self._divergence(episodes, initial)
        figures = {"kl": kl, "surprise": surprise}
        columns["noted"] = [json.dumps(note.named) for note in notes(episodes)]
        if self.reward.texts.task.stop_tokens:
            figures["cut_off"] = self.reward.texts.task.cut_off(episodes)
        if self.reward.token is not None:
            columns["penalized"] = self.reward.penalized(episodes)
        if (own := self.reward.classifier) and self.config.reward_scale:
            figures["probability"] = own.probabilities(episodes.returns / self.config.reward_scale)
        if judge is not None:
            prompts = [query.prompt for query, _ in written(episodes)]
            figures["judge"] = judge(prompts, self.reward.responses(episodes))
            if isinstance(judge, ClassifierReward) and judge.has_classes:
                figures["judge_probability"] = judge.probabilities(figures["judge"])
        return columns | {name: values.tolist() for name, values in figures.items()}

    def _divergence(self, episodes: Episodes, initial: bool) -> tuple[Tensor, Tensor]:
        """log π − log ρ and −log ρ of each response, at the temperature it was drawn at, or 1 if greedy."""
        played = episodes.logprobs
        if not played.any():
            episodes = replace(episodes, temperature=1.0)
            played = (self.tuned.initial if initial else self.tuned.policy).logprobs(episodes)
        own = initial and not self.config.reference
        reference = played if own else self.tuned.reference.logprobs(episodes)
        return (played - reference).sum(1), -reference.sum(1)

    def _bounded(self, config: P) -> P:
        if config.server or self.config.server:
            return config
        episodes = config.samples_per_problem * config.best_of
        return replace(config, batch_size=min(config.batch_size, max(self.config.micro_batch // episodes, 1)))
