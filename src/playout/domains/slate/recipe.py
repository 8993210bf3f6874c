"""`playout slate train`: fit an evaluator, train a generator against it, and have the result judged."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from playout.algorithms.ppo import KLPenalty
from playout.algorithms.q import QLearning
from playout.core.choose import Greedy
from playout.core.collectors import Replay
from playout.core.types import Episodes, Metrics, Setup
from playout.domains.slate.common import (
    fixed_positions,
    optimizer_for,
    reranker_recipe,
    rl_scalars,
    setup_of,
    store_log,
    with_borrowed,
)
from playout.domains.slate.config import SlateConfig
from playout.domains.slate.data.dataset import Dataset
from playout.domains.slate.estimates import estimate, measure, require_propensities
from playout.domains.slate.fitting import fit_clicks, fit_judge, fit_logger
from playout.domains.slate.models.clicks import Architecture, ClickModel, Frozen
from playout.domains.slate.models.generator import Generator
from playout.domains.slate.models.networks import Shape, make_networks, self_taught
from playout.domains.slate.responses import ResponseFit
from playout.domains.slate.task import Attempts, SlateTask, lists_of, logged_episodes
from playout.errors import InputError
from playout.trainer.config import (
    Q_LEARNERS,
    EvalConfig,
    RunPlayConfig,
    resolved,
    with_defaults,
)
from playout.trainer.evaluation import Evaluation
from playout.trainer.learners import (
    configured,
    learner_of,
    policy_gradient,
    rollouts_of,
)
from playout.trainer.play import Player
from playout.trainer.recipe import Learner, Recipe, Stage, Workspace

_STEPS, _OTHER_STEPS = {"rloo": 1000, "ppo": 1000, "grpo": 1000, "es": 200}, 700
_ATTEMPTS = 2
_ON_POLICY, _FIRST_ENTROPY = ("rloo", "ppo", "grpo"), 0.05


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
    config = with_defaults(config, best_of=_ATTEMPTS if trusted else 1)
    if config.learner in _ON_POLICY and config.entropy is None:  # a stored config always has one
        config = with_defaults(config, first_entropy=_FIRST_ENTROPY)
    steps = _STEPS.get(config.learner, _OTHER_STEPS)
    return resolved(config, steps=steps, evaluator="bigru" if schema.ordered else "pointwise")


def recipe(config: SlateConfig, workspace: Workspace) -> Recipe:
    assert config.generator is not None, "the config is resolved"
    stored, backend = Dataset.load(workspace.folder.data), workspace.backend
    schema, (train, dev, test) = stored.schema, map(stored.part, ("train", "dev", "test"))
    shape = Shape(config.learner, config.generator, config.width, config.evaluator, config.evaluators)
    networks = make_networks(schema, shape)
    evaluator = networks.evaluator
    assert evaluator is not None
    other: Architecture = "lstm" if config.evaluator == "gru" else "bilstm"
    judge = Frozen(
        ClickModel(
            schema,
            other if schema.ordered else "pointwise",
            config.width // 2,
            config.judges,
            informant=evaluator,
        )
    )
    stages = [
        fit_clicks("evaluator", config, backend, schema, evaluator.model, train, dev, test),
        fit_judge(config, backend, judge.model, test),
    ]
    logger = self_taught(schema, shape, plans=True) if config.kl_coef else None
    if logger is not None:
        stages.append(fit_logger(config, backend, logger, train, dev))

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
        return reward(episodes) + ((config.kl_coef or 0) * logger.score(episodes).logprobs if logger else 0)

    def opinions(episodes: Episodes) -> dict[str, Tensor]:
        return {
            "judge": judge.expected(lists_of(episodes)).mean(0).sum(1),
            "evaluator": claim(episodes).sum(1),
        }

    setup = setup_of(config, stored, SlateTask(schema.k), networks, claim)

    def to_learn() -> Setup:
        return replace(with_borrowed(config, setup), reward=reward)

    def validate() -> Evaluation:
        result = workspace.validator(
            replace(setup, reward=objective, metrics=opinions), batch_size=1000
        ).evaluate()
        per_item = result.metrics["evaluator"] / result.mean_length
        curves = result.metrics | {f"/eps_greedy_sampling/reward-{config.evaluator}": per_item}
        if config.select_by == "judge":
            result = replace(result, mean_return=result.metrics["judge"], ci95=None)
        return replace(result, metrics=curves)

    def derived(metrics: Metrics, step: int) -> Metrics:
        return rl_scalars(metrics) | (
            {} if config.first_entropy is None else {"entropy_weight": _entropy(config, step)}
        )

    def player(request: RunPlayConfig) -> Player:
        choose = Attempts(request.best_of) if request.best_of > 1 else Greedy()
        return workspace.player(replace(setup, metrics=partial(measure, judge, schema.k)), request, choose)

    def evaluate(request: EvalConfig) -> Evaluation:
        served = player(
            replace(request, best_of=request.best_of if request.best_of > 1 else config.best_of or 1)
        )
        require_propensities(config, served.setup.test, request.problems or config.log)
        return estimate(config, schema, evaluator, served.setup.test, served.figures(), fixed_positions(test))

    stages.append(
        Stage(
            "training",
            networks.policy,
            config,
            lambda: _learner(config, workspace, to_learn(), logger),
            validate,
            derived,
        )
    )
    return reranker_recipe(
        workspace,
        schema,
        shape,
        networks,
        player,
        source=lambda result: "the doubly robust estimate" if result.metrics["off_policy"] else "the judge",
        stages=stages,
        check=lambda: require_propensities(config, test, config.log),
        setup=to_learn,
        evaluate=evaluate,
    )


def _learner(config: SlateConfig, workspace: Workspace, setup: Setup, logger: Generator | None) -> Learner:
    if config.learner == "es":
        return learner_of(config, workspace, setup)
    rollouts, optimizer = rollouts_of(config, workspace, setup), optimizer_for(config, workspace, setup)
    logged = partial(logged_episodes, feedback=False) if config.from_logs else None
    if config.learner == "supervised":
        return Replay(rollouts, memory=1, logged=logged), ResponseFit(optimizer)
    if config.learner in Q_LEARNERS:
        algorithm = configured(QLearning, config, optimizer=optimizer, method=config.learner)
        return configured(Replay, config, rollouts, logged=logged), algorithm
    kl = KLPenalty(logger.score if logger else None, config.kl_coef or 0.0, config.kl_target)
    return rollouts, policy_gradient(config, optimizer, kl, entropy=partial(_entropy, config))


def _entropy(config: SlateConfig, step: int) -> float:
    """The weight of the bonus, which falls quadratically from `first_entropy` to `entropy`.

    A large bonus keeps the policy trying close alternatives while it learns, and a small one lets it settle.
    """
    first, last = config.first_entropy, config.entropy or 0.0
    return last if first is None else last + (first - last) * (1 - step / (config.steps or 1)) ** 2
