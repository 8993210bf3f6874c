"""`playout slate train`: fit an evaluator, train a generator against it, and have the result judged."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from playout.algorithms.base import Learner
from playout.algorithms.group import GroupReinforce
from playout.algorithms.on_policy import KLPenalty
from playout.algorithms.ppo import PPO
from playout.algorithms.q import QLearning, QSettings
from playout.algorithms.replay import ReplaySettings
from playout.core.choose import Greedy
from playout.core.types import Episodes
from playout.domains.slate import off_policy
from playout.domains.slate.config import SlateConfig
from playout.domains.slate.data.dataset import Dataset
from playout.domains.slate.data.requests import Requests, lookup
from playout.domains.slate.fitting import fit_clicks, fit_judge, fit_logger, prediction_metrics
from playout.domains.slate.job import SlateJob, store_log
from playout.domains.slate.learning import Cooling, Logging, episodes_at_once, rl_scalars
from playout.domains.slate.metrics import ndcg
from playout.domains.slate.models.clicks import Architecture, ClickModel, Frozen
from playout.domains.slate.models.networks import Shape, make_networks, self_taught
from playout.domains.slate.responses import ResponseLearner
from playout.domains.slate.task import Attempts, SlateTask, lists_of, logged_episodes, requests_of
from playout.domains.slate.verdict import conclude, in_words
from playout.errors import InputError
from playout.trainer.config import EvalConfig, PlayConfig, RunPlayConfig
from playout.trainer.evaluation import Evaluation, Figures
from playout.trainer.learners import adam_of, on_policy_learner, practice_of, settings_of
from playout.trainer.play import Player, Stage
from playout.trainer.q_config import Q_LEARNERS
from playout.trainer.setup import Setup

_STEPS, _OTHER_STEPS = {"rloo": 1000, "ppo": 1000, "grpo": 1000, "es": 200}, 700
_ATTEMPTS = 2
_ON_POLICY, _FIRST_ENTROPY = ("rloo", "ppo", "grpo"), 0.05
_ENOUGH_MATCHES = 200  # the effective sample size from which an off-policy estimate leads
_MEAN_WEIGHT = (0.8, 1.25)  # it is 1 if the logging policy could have shown every new list


def prepare(config: SlateConfig, data: Path) -> SlateConfig:
    if config.from_logs and config.learner in (*_ON_POLICY, "es"):
        raise InputError(f"{config.learner} learns from its own lists; with from_logs, use q or supervised")
    if config.pessimism and config.evaluators < 2:
        raise InputError("pessimism needs evaluators to be 2 or more, so that they can disagree")
    config, schema = store_log(
        replace(config, from_logs=config.from_logs or config.learner == "supervised"), data
    )
    if config.learner == "auto":
        learner = "supervised" if not schema.ordered else "q" if config.from_logs else "rloo"
        config = replace(config, learner=learner, from_logs=learner != "rloo")  # type: ignore[arg-type]
    trusted = schema.ordered and not (config.from_logs or config.kl_coef or config.pessimism)
    config = config._with_defaults(best_of=_ATTEMPTS if trusted else 1)
    if config.learner in _ON_POLICY and config.entropy is None:  # a stored config always has one
        config = config._with_defaults(first_entropy=_FIRST_ENTROPY)
    steps = _STEPS.get(config.learner, _OTHER_STEPS)
    return config._resolved(steps=steps, evaluator="bigru" if schema.ordered else "pointwise")


def build(config: SlateConfig, data: Path) -> "RerankJob":
    return RerankJob(config, data)


class RerankJob(SlateJob[SlateConfig]):
    def __init__(self, config: SlateConfig, data: Path) -> None:
        assert config.generator is not None, "the config is resolved"
        stored = Dataset.load(data)
        schema, (train, dev, test) = stored.schema, map(stored.part, ("train", "dev", "test"))
        shape = Shape(config.learner, config.generator, config.width, config.evaluator, config.evaluators)
        networks = make_networks(schema, shape)
        assert networks.evaluator is not None
        self.evaluator = networks.evaluator
        other: Architecture = "lstm" if config.evaluator == "gru" else "bilstm"
        judge = ClickModel(
            schema,
            other if schema.ordered else "pointwise",
            config.width // 2,
            config.judges,
            informant=self.evaluator,
        )
        self.judge = Frozen(judge)
        phases = {
            "evaluator": fit_clicks("evaluator", config, schema, self.evaluator.model, train, dev, test),
            "judge": fit_judge(config, judge, test),
        }
        self.logger = self_taught(schema, shape, plans=True) if config.kl_coef else None
        if self.logger is not None:
            phases["logger"] = fit_logger(config, self.logger, train, dev)
        super().__init__(config, data, stored, shape, networks, SlateTask(schema.k), self._claim, phases)

    def check(self) -> None:
        self._require_propensities(self.setup.test, self.config.log)

    def learner(self) -> Learner:
        return Logging(self._learner(), rl_scalars)

    def practised(self) -> Setup:
        return replace(super().practised(), reward=self._reward)

    def _learner(self) -> Learner:
        config = self.config
        if config.learner == "es":
            return super().learner()
        practice = practice_of(config, self.practised())
        adam = replace(adam_of(config), decay_over=config.steps, micro_batch=episodes_at_once(practice))
        logged = partial(logged_episodes, feedback=False) if config.from_logs else None
        if config.learner == "supervised":
            return ResponseLearner(practice, adam, ReplaySettings(memory=1), logged)
        if config.learner in Q_LEARNERS:
            return QLearning(practice, adam, settings_of(config, QSettings, method=config.learner), logged)
        kl = None
        if self.logger is not None and config.kl_coef:
            kl = KLPenalty(reference=self.logger.score, coefficient=config.kl_coef, target=config.kl_target)
        learner = on_policy_learner(config, practice, adam, kl, scale_rewards=True)
        if config.first_entropy is None:
            return learner
        assert isinstance(learner, PPO | GroupReinforce)
        assert config.steps is not None, "the config is resolved"
        return Cooling(learner, config.first_entropy, config.steps)

    def _claim(self, episodes: Episodes) -> Tensor:
        """What the evaluators expect of each item of the finished lists."""
        return self.evaluator.expected(lists_of(episodes)).mean(0)

    def _reward(self, episodes: Episodes) -> Tensor:
        """`_claim` less the pessimism, as a share of the largest response.

        A log with no order says nothing about position, so its rewards are discounted as in DCG.
        """
        opinions = self.evaluator.expected(lists_of(episodes)) / self.schema.top
        if not self.schema.ordered:
            opinions = opinions / torch.arange(2, opinions.shape[2] + 2, device=opinions.device).log2()
        doubt = self.config.pessimism * opinions.std(0) if self.config.pessimism else 0
        return opinions.mean(0) - doubt

    def _objective(self, episodes: Episodes) -> Tensor:
        """`_reward` less the KL cost of always serving these lists, so that selection heeds that cost too."""
        if self.logger is None or not self.config.kl_coef:
            return self._reward(episodes)
        return self._reward(episodes) + self.config.kl_coef * self.logger.score(episodes).logprobs

    def dev(self) -> Evaluation:
        def opinions(episodes: Episodes) -> dict[str, Tensor]:
            judged = self.judge.expected(lists_of(episodes)).mean(0).sum(1)
            return {"judge": judged, "evaluator": self._claim(episodes).sum(1)}

        setup = replace(self.setup, test=self.setup.dev, reward=self._objective, metrics=opinions)
        stage, play = Stage(setup, self.device, self.config.threads), PlayConfig(batch_size=1000)
        result = Player(stage, play, Greedy()).evaluate()
        per_item = result.metrics["evaluator"] / result.mean_length
        curves = result.metrics | {f"/eps_greedy_sampling/reward-{self.config.evaluator}": per_item}
        if self.config.select_by == "judge":
            result = replace(result, mean_return=result.metrics["judge"], ci95=None)
        return replace(result, metrics=curves)

    def evaluate(self, config: EvalConfig, show_progress: bool = False) -> Evaluation:
        config = replace(config, best_of=config.best_of if config.best_of > 1 else self.config.best_of or 1)
        stage = self.stage(config)
        requests: Requests = stage.setup.test
        self._require_propensities(requests, config.problems or self.config.log)
        choose = Attempts(config.best_of) if config.best_of > 1 else Greedy()
        found = Player(stage, config, choose, show_progress=show_progress).figures()
        value, baseline = found["judged"], found["given"]
        figures = {"evaluator_claim": found["return"].mean(), "judge": value.mean(), "off_policy": False}
        figures |= self._against_the_log(requests, found) | {"fixed_positions": self.fixed_positions()}
        if "weights" in found:
            parts = found["weights"], found["clicks"], found["claims"]
            figures |= off_policy.estimates(*parts)
            sound = figures["effective_sample_size"] >= _ENOUGH_MATCHES
            sound &= _MEAN_WEIGHT[0] <= figures["mean_weight"] <= _MEAN_WEIGHT[1]
            if self.config.headline == "off-policy" or (self.config.headline == "auto" and sound):
                figures["off_policy"] = True
                value = off_policy.doubly_robust(*parts)[:, None]
                baseline = found["clicks"].sum(1, keepdims=True)
        plain = {name: x if isinstance(x, bool) else float(x) for name, x in figures.items()}
        return conclude(value, baseline, requests.query.numpy()[found["problem"]], found["length"], plain)

    def _against_the_log(self, requests: Requests, found: Figures) -> dict[str, float]:
        """The figures that need logged responses."""
        if not requests.shown.all():
            return {}
        figures = {"logged": found["clicks"].sum(1).mean()}
        if (requests.shown == requests.count).all() and (clicked := ~np.isnan(found["ndcg"])).any():
            figures |= {name: found[name][clicked].mean() for name in ("ndcg", "given_ndcg")}
        return figures | prediction_metrics(self.evaluator.model, self.schema, requests)

    def setup_for(self, config: RunPlayConfig) -> Setup:
        return replace(super().setup_for(config), metrics=self._measure)

    def _measure(self, episodes: Episodes) -> dict[str, Tensor]:
        """For each episode, what `evaluate` needs: [B], [B, judges] or [B, k]."""
        requests, ours = requests_of(episodes), lists_of(episodes)
        actions, valid = requests.logged_actions(requests.length)
        given, grades = requests.pick(actions, valid), requests.candidates().clicks
        spare = self.schema.k - valid.shape[1]
        figures = {
            "judged": self.judge.expected(ours).sum(2).T,
            "given": self.judge.expected(given).sum(2).T,
            "ndcg": ndcg(ours.clicks, grades, valid),
            "given_ndcg": ndcg(given.clicks, grades, valid),
            "clicks": pad(given.clicks, (0, spare)),
            "claims": pad(episodes.rewards, (0, spare)),
        }
        if (propensities := requests.pool.propensities) is not None:
            weights = off_policy.importance_weights(
                episodes.actions, actions, lookup(propensities, given.rows), valid
            )
            figures["weights"] = pad(weights, (0, spare), mode="replicate")
        return figures

    def _require_propensities(self, requests: Requests, source: Path) -> None:
        if self.config.headline == "off-policy" and requests.pool.propensities is None:
            raise InputError(
                f"an off-policy estimate needs the chance with which each item was shown, and {source} has "
                "no propensity column. Name it with --propensity-column, or leave the headline to the judge."
            )

    def describe(self, result: Evaluation) -> str:
        source = "the doubly robust estimate" if result.metrics["off_policy"] else "the judge"
        return in_words(result, source, self.unit)
