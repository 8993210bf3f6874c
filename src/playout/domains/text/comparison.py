"""A tuned model beside its reference model: in validation, and in the result of a run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeVar

import polars as pl
import torch
from torch import Tensor

from playout.core.choose import Sample
from playout.core.types import Episodes, Policy, Scores, Setup
from playout.domains.text.config import TextConfig
from playout.domains.text.judges import Classifier, Judge, load_judge
from playout.domains.text.scoring import TextReward
from playout.domains.text.task import written
from playout.trainer.config import EvalConfig, RunPlayConfig
from playout.trainer.evaluation import Evaluation
from playout.trainer.play import Player
from playout.trainer.recipe import Workspace

P = TypeVar("P", bound=RunPlayConfig)
_FEWEST_DEV_EPISODES = 32


@dataclass
class Comparison:
    config: TextConfig
    workspace: Workspace
    setup: Setup
    reward: TextReward
    reference: Callable[[], Policy]
    """The model as it was before tuning."""

    def __post_init__(self) -> None:
        self.choose = Sample(self.config.temperature or 1.0)
        self._judge = cache(lambda name: load_judge(name, self.workspace.backend.device))

    def validate(self) -> Evaluation:
        """Selects by the reward less the KL cost, since the reward alone would favour gaming it.

        KL up to a target is free: β was steered to allow it, perhaps to far below where it began.
        """
        setup = replace(self.setup, metrics=lambda episodes: {"kl": self._divergence(episodes)[0]})
        request = self._bounded(
            EvalConfig(seed=self.config.seed, nsamples=max(len(setup.dev), _FEWEST_DEV_EPISODES))
        )
        found = self.workspace.validator(setup, self.choose, **vars(request)).evaluate()
        cost = (self.config.kl_coef or 0) * max(found.metrics["kl"] - (self.config.kl_target or 0), 0)
        interval = found.ci95 and (found.ci95[0] - cost, found.ci95[1] - cost)
        metrics = {"reward": found.mean_return, "kl": found.metrics["kl"]}
        return replace(found, mean_return=found.mean_return - cost, ci95=interval, metrics=metrics)

    def samples(self, request: EvalConfig) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Of the tuned model, and of the reference. That gets one attempt, so best-of-N counts as gain."""
        request = self._bounded(request)
        return self.player(request).table(), self.player(replace(request, best_of=1), initial=True).table()

    def player(self, request: RunPlayConfig, initial: bool = False) -> Player:
        setup = replace(self.setup, policy=self.reference()) if initial else self.setup
        if isinstance(request, EvalConfig):
            judge = self._judge(request.judge) if request.judge else None
            setup = replace(setup, columns=partial(self._measures, initial, judge))
        return self.workspace.player(setup, self._bounded(request), self.choose, initial=initial)

    def _measures(self, initial: bool, judge: Judge | None, episodes: Episodes) -> dict[str, list[Any]]:
        columns = self.reward.texts.columns(episodes)
        kl, surprise = self._divergence(episodes, initial)
        figures = {"kl": kl, "surprise": surprise}
        if self.reward.token is not None:
            columns["penalized"] = self.reward.penalized(episodes)
        elif (
            isinstance(own := self.reward.judge, Classifier) and own.has_classes and self.config.reward_scale
        ):
            figures["probability"] = own.probabilities(episodes.returns / self.config.reward_scale)
        if judge is not None:
            figures["judge"] = judge([query.prompt for query, _ in written(episodes)], columns["response"])
            if isinstance(judge, Classifier) and judge.has_classes:
                figures["judge_probability"] = judge.probabilities(figures["judge"])
        return columns | {name: values.tolist() for name, values in figures.items()}

    @torch.no_grad()
    def _divergence(self, episodes: Episodes, initial: bool = False) -> tuple[Tensor, Tensor]:
        """log π − log ρ and −log ρ of each response, at the temperature it was drawn at, or 1 if greedy."""
        played: Episodes | Scores = episodes
        if not episodes.logprobs.any():
            episodes = replace(episodes, temperature=1.0)
            played = (self.reference() if initial else self.setup._policy).score(episodes)
        reference = played if initial else self.reference().score(episodes)
        return (played.logprobs - reference.logprobs).sum(1), -reference.logprobs.sum(1)

    def _bounded(self, config: P) -> P:
        episodes = config.samples_per_problem * config.best_of
        return replace(config, batch_size=min(config.batch_size, max(self.config.micro_batch // episodes, 1)))
