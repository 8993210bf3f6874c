"""A text run: its prompts, split once and kept in the run, and the tuning of a model on them."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import polars as pl
import torch
from torch import Tensor

from playout.algorithms.base import Learner
from playout.algorithms.on_policy import KLPenalty
from playout.core.batch import fingerprint
from playout.core.choose import Sample
from playout.core.types import Episodes, Policy, Scores
from playout.domains.text import findings, quality
from playout.domains.text.adapters import Unadapted
from playout.domains.text.chat import plain
from playout.domains.text.config import TextConfig
from playout.domains.text.defaults import resolve
from playout.domains.text.judges import Classifier, Function, Judge, load_judge
from playout.domains.text.models import Source, context_length, lasting, weights_hash
from playout.domains.text.policy import LanguagePolicy
from playout.domains.text.prompts import read_prompts, write_prompts
from playout.domains.text.queries import Query
from playout.domains.text.scoring import TextReward
from playout.domains.text.splits import NONE_HELD_OUT, hold_out
from playout.domains.text.task import Transcriber, written
from playout.domains.text.tuned import Tuned, framing_of
from playout.io.terminal import logger
from playout.trainer.config import EvalConfig, PlayConfig, RunPlayConfig, SampleConfig
from playout.trainer.evaluation import Evaluation
from playout.trainer.findings import Picture, Verdict
from playout.trainer.job import RolloutJob
from playout.trainer.learners import adam_of, on_policy_learner, practice_of
from playout.trainer.play import Player, Stage
from playout.trainer.setup import Setup

log = logger(__name__)

P = TypeVar("P", bound=PlayConfig)
_HELD_OUT = {"test": 256, "dev": 64}
_FEWEST_DEV_EPISODES = 32


def prepare(config: TextConfig, data: Path) -> TextConfig:
    config = resolve(config)
    if not data.exists():
        _split(config, data)
        config = replace(config, model=lasting(config.model), reward=lasting(config.reward))
    return config


def _split(config: TextConfig, data: Path) -> None:
    prompts = read_prompts(config.prompts)
    tests = config.test_prompts and read_prompts(config.test_prompts)
    source = Source(config.model, config.trust_remote_code)
    framing, tokenizer = framing_of(config, context_length(source.config())), source.tokenizer()
    usable = [prompts[query.row] for query in framing.encode(prompts, tokenizer)]
    splits = hold_out(
        usable, lambda prompt: plain(prompt.text), {"dev": _HELD_OUT["dev"]} if tests else _HELD_OUT
    )
    counts = {name: len(held) for name, held in splits.items()}
    if tests:
        splits["test"], counts["test"] = tests, len(framing.encode(tests, tokenizer))
    for name, held in splits.items():
        write_prompts(data / f"{name}.jsonl", held)
    log.info("prompts: %s", ", ".join(f"{counts[name]:,} {name}" for name in ("train", "dev", "test")))


def build(config: TextConfig, data: Path) -> "TextJob":
    return TextJob(config, data)


@dataclass(frozen=True, kw_only=True)
class _Measure(EvalConfig):
    initial: bool = False
    """Play the model as it was before tuning."""


class TextJob(RolloutJob[TextConfig]):
    extras = frozenset({"judge"})
    baseline = None

    def __init__(self, config: TextConfig, data: Path) -> None:
        self.tuned = tuned = Tuned(config)
        self.judged = Sample(config.temperature or 1.0)
        self.texts = Transcriber(tuned.task(), tuned.tokenizer)
        self.reward = TextReward(config, self.texts, self._load_reward)
        self._judge = cache(lambda name: load_judge(name, self.device))
        framing = framing_of(config, context_length(tuned.policy.model.config))

        def read(path: Path, quiet: bool = False) -> list[Query]:
            return framing.encode(read_prompts(path), tuned.tokenizer, quiet=quiet)

        train, dev, test = (read(data / f"{name}.jsonl", quiet=True) for name in ("train", "dev", "test"))
        setup = Setup(
            task=self.texts.task,
            policy=tuned.policy,
            train=train,
            dev=dev,
            test=test,
            reward=self.reward,
            read=read,
            show=self.texts.show,
            columns=self.texts.columns,
        )
        super().__init__(config, setup)

    def _load_reward(self) -> Judge:
        config = self.config
        options: dict[str, Any] = {"label": config.reward_label, "reads": config.reward_reads}
        return load_judge(config.reward, self.device, trust_remote_code=config.trust_remote_code, **options)

    @cached_property
    def initial(self) -> Policy:
        tuned = self.tuned
        if tuned.adapters:
            return Unadapted(tuned.policy, tuned.adapters)
        return LanguagePolicy(tuned.source.causal().requires_grad_(False).to(self.device))

    def inputs(self) -> dict[str, str]:
        return {
            "prompts": fingerprint([self.setup.train, self.setup.dev]),
            "model's weights": weights_hash(self.tuned.policy.model),
            "reward's weights": self.reward.judge.digest(),
        }

    def check(self) -> None:
        """The policy checked itself when it was loaded."""
        if isinstance(judge := self.reward.judge, Function):
            for queries in (self.setup.train, self.setup.test):
                judge.check(queries[0].prompt)

    def learner(self) -> Learner:
        config = self.config
        practice = replace(
            practice_of(config, self.setup), temperature=self.judged.temperature, at_once=config.micro_batch
        )
        adam = replace(
            adam_of(config),
            decay_over=config.steps,
            max_grad_norm=config.max_grad_norm or None,
            epsilon=config.adam_epsilon,
            tensorflow_epsilon=True,
            micro_batch=config.micro_batch,
        )
        assert config.kl_horizon is not None, "the config is resolved"
        kl = KLPenalty(
            reference=self.initial.score,
            coefficient=config.kl_coef or 0.0,
            target=config.kl_target,
            horizon=config.kl_horizon,
        )
        return on_policy_learner(config, practice, adam, kl)

    def dev(self) -> Evaluation:
        """Selects by the reward less the KL cost, since the reward alone would favour gaming it.

        KL up to a target is free: β was steered to allow it, perhaps to far below where it began.
        """
        setup = replace(
            self.setup, test=self.setup.dev, metrics=lambda episodes: {"kl": self._divergence(episodes)[0]}
        )
        config = self._bounded(
            PlayConfig(seed=self.config.seed, nsamples=max(len(setup.dev), _FEWEST_DEV_EPISODES))
        )
        found = Player(Stage(setup, self.device, self.config.threads), config, self.judged).evaluate()
        cost = (self.config.kl_coef or 0) * max(found.metrics["kl"] - (self.config.kl_target or 0), 0)
        interval = found.ci95 and (found.ci95[0] - cost, found.ci95[1] - cost)
        metrics = {"reward": found.mean_return, "kl": found.metrics["kl"]}
        return replace(found, mean_return=found.mean_return - cost, ci95=interval, metrics=metrics)

    def export(self) -> None:
        self.tuned.save(self.folder.policy.parent)

    def evaluate(self, config: EvalConfig, show_progress: bool = False) -> Evaluation:
        return quality.compare(*self._samples(config, show_progress))

    def _samples(self, config: EvalConfig, show_progress: bool = False) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Those of the tuned model, and of the initial one."""

        def samples(initial: bool) -> pl.DataFrame:
            # The initial model gets one attempt, so that the gain includes what best-of-N adds.
            request = _Measure(**vars(self._bounded(config)))
            request = replace(request, initial=True, best_of=1) if initial else request
            return Player(self.stage(request), request, self.judged, show_progress=show_progress).table()

        return samples(initial=False), samples(initial=True)

    def identities(self, problems: list[Query]) -> Iterable[Hashable]:
        return (tuple(query.tokens) for query in problems)

    def verdict(self, result: Evaluation) -> Verdict:
        return findings.tuning_verdict(result)

    def pictures(self, result: Evaluation) -> list[Picture]:
        few = EvalConfig(nsamples=min(findings.SHOWN, len(self.setup.test)))
        return findings.tuning_pictures(result, *self._samples(few))

    def describe(self, result: Evaluation) -> str:
        return quality.in_words(result) + NONE_HELD_OUT * (self.setup.train == self.setup.test)

    def player(self, config: SampleConfig, show_progress: bool = False) -> Player:
        return super().player(self._bounded(config), show_progress)

    def setup_for(self, config: RunPlayConfig) -> Setup:
        setup = super().setup_for(config)
        if not isinstance(config, _Measure):
            return setup
        judge = self._judge(config.judge) if config.judge else None
        policy = self.initial if config.initial else setup.policy
        return replace(setup, policy=policy, columns=partial(self._measures, config.initial, judge))

    def _measures(self, initial: bool, judge: Judge | None, episodes: Episodes) -> dict[str, list[Any]]:
        columns = self.texts.columns(episodes)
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
            played = (self.initial if initial else self.tuned.policy).score(episodes)
        reference = played if initial else self.initial.score(episodes)
        return (played.logprobs - reference.logprobs).sum(1), -reference.logprobs.sum(1)

    def _bounded(self, config: P) -> P:
        episodes = config.samples_per_problem * getattr(config, "best_of", 1)
        return replace(config, batch_size=min(config.batch_size, max(self.config.micro_batch // episodes, 1)))
