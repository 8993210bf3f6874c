"""`playout slate train`: fit an evaluator, train a generator against it, and have the result judged."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from playout.core.choose import Greedy
from playout.core.types import Episodes, Metrics, Setup
from playout.domains.slate.common import reranker_recipe, setup_of, store_log, with_borrowed
from playout.domains.slate.config import SlateConfig
from playout.domains.slate.data.dataset import Dataset
from playout.domains.slate.estimates import estimate, measure, require_propensities
from playout.domains.slate.learners import entropy_weight, learner_for, rl_scalars
from playout.domains.slate.models.clicks import Architecture, ClickModel, FrozenModel
from playout.domains.slate.models.generator import Shape, make_networks, with_own_encoder
from playout.domains.slate.stages import fit_clicks, fit_judge, fit_logging_policy
from playout.domains.slate.task import Attempts, SlateTask, lists_of
from playout.errors import InputError
from playout.trainer.config import EvalConfig, RunPlayConfig, resolved, with_defaults
from playout.trainer.play import Player
from playout.trainer.recipe import Learner, Recipe, Stage, Workspace
from playout.trainer.results import Evaluation

_ATTEMPTS = 2
_ON_POLICY, _FIRST_ENTROPY = ("rloo", "ppo", "grpo"), 0.05


def prepare(config: SlateConfig, data: Path) -> SlateConfig:
    if config.from_logs and config.learner in (*_ON_POLICY, "es"):
        raise InputError(f"{config.learner} learns from its own lists; with from_logs, use q or supervised")
    if config.pessimism and config.evaluators < 2:
        raise InputError("pessimism needs evaluators to be 2 or more, so that they can disagree")
    config = replace(config, from_logs=config.from_logs or config.learner == "supervised")
    config, schema = store_log(config, data)
    if config.learner == "auto":
        learner = "supervised" if not schema.ordered else "q" if config.from_logs else "rloo"
        config = replace(config, learner=learner, from_logs=learner != "rloo")  # type: ignore[arg-type]
    trusted = schema.ordered and not (config.from_logs or config.kl_coef or config.pessimism)
    config = with_defaults(config, best_of=_ATTEMPTS if trusted else 1)
    if config.learner in _ON_POLICY and config.entropy is None:  # a stored config always has one
        config = with_defaults(config, first_entropy=_FIRST_ENTROPY)
    return resolved(config, evaluator="bigru" if schema.ordered else "pointwise")


def recipe(config: SlateConfig, workspace: Workspace) -> Recipe:
    assert config.generator is not None, "the config is resolved"
    stored, backend = Dataset.load(workspace.folder.data), workspace.backend
    schema, (train, dev, test) = stored.schema, map(stored.part, ("train", "dev", "test"))
    shape = Shape(config.learner, config.generator, config.width, config.evaluator, config.evaluators)
    networks = make_networks(schema, shape)
    evaluator = networks.evaluator
    assert evaluator is not None
    kind: Architecture = "pointwise"
    if schema.ordered:  # the judge is of another kind than the evaluator
        kind = "lstm" if config.evaluator == "gru" else "bilstm"
    judge = FrozenModel(ClickModel(schema, kind, config.width // 2, config.judges, backbone=evaluator))
    stages = [
        fit_clicks("evaluator", config, backend, schema, evaluator.model, train, dev, test),
        fit_judge(config, backend, judge.model, test),
    ]
    logging_policy = with_own_encoder(schema, shape, plans=True) if config.kl_coef else None
    if logging_policy is not None:
        stages.append(fit_logging_policy(config, backend, logging_policy, train, dev))

    def claim(episodes: Episodes) -> Tensor:
        """What the evaluators expect of each item of the finished lists."""
        return evaluator.expected(lists_of(episodes)).mean(0)

    def reward(episodes: Episodes) -> Tensor:
        """The claim less the pessimism, as a share of the largest response."""
        opinions = evaluator.expected(lists_of(episodes)) / schema.top
        if not schema.ordered:  # such a log says nothing about position, so this discounts as DCG does
            opinions = opinions / torch.arange(2, opinions.shape[2] + 2, device=opinions.device).log2()
        return opinions.mean(0) - (config.pessimism * opinions.std(0) if config.pessimism else 0)

    def objective(episodes: Episodes) -> Tensor:
        """The reward less the KL cost of always serving these lists, so that selection heeds both."""
        return reward(episodes) + (
            (config.kl_coef or 0) * logging_policy.score(episodes).logprobs if logging_policy else 0
        )

    def opinions(episodes: Episodes) -> dict[str, Tensor]:
        judged = judge.expected(lists_of(episodes)).mean(0)
        return {"judge": judged.sum(1), "evaluator": claim(episodes).sum(1)}

    setup = setup_of(config, stored, SlateTask(schema.k), networks, claim)

    def to_learn() -> Setup:
        return replace(with_borrowed(config, setup), reward=reward)

    def validate() -> Evaluation:
        watched = replace(setup, reward=objective, metrics=opinions)
        result = workspace.validator(watched, batch_size=1000).evaluate()
        per_item = result.metrics["evaluator"] / result.mean_length
        curves = result.metrics | {f"/eps_greedy_sampling/reward-{config.evaluator}": per_item}
        if config.select_by == "judge":
            result = replace(result, mean_return=result.metrics["judge"], ci95=None)
        return replace(result, metrics=curves)

    def derived(metrics: Metrics, step: int) -> Metrics:
        bonus = {} if config.first_entropy is None else {"entropy_weight": entropy_weight(config, step)}
        return rl_scalars(metrics) | bonus

    def player(request: RunPlayConfig) -> Player:
        choose = Attempts(request.best_of) if request.best_of > 1 else Greedy()
        return workspace.player(replace(setup, metrics=partial(measure, judge, schema.k)), request, choose)

    def evaluate(request: EvalConfig) -> Evaluation:
        served = player(request if request.best_of > 1 else replace(request, best_of=config.best_of or 1))
        require_propensities(config, served.setup.test, request.problems or config.log)
        return estimate(config, schema, evaluator, served.setup.test, served.figures(), stored)

    def start() -> Learner:
        return learner_for(config, workspace, to_learn(), logging_policy)

    return reranker_recipe(
        workspace,
        stored,
        shape,
        networks,
        player,
        source=lambda result: "the doubly robust estimate" if result.metrics["off_policy"] else "the judge",
        stages=[*stages, Stage("training", networks.policy, config, start, validate, derived)],
        check=lambda: require_propensities(config, test, config.log),
        setup=to_learn,
        evaluate=evaluate,
    )
