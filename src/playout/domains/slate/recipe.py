"""`playout slate train`: the choice of a learner, and training a generator against an evaluator."""

from dataclasses import fields, replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from playout.core.choose import Greedy
from playout.core.types import Episodes, Metrics, Setup
from playout.domains.slate import search_recipe
from playout.domains.slate.common import (
    evaluation,
    for_generator,
    reranker_recipe,
    setup_of,
    store_log,
    with_borrowed,
    without_rules,
)
from playout.domains.slate.config import SlateConfig
from playout.domains.slate.data.dataset import Dataset
from playout.domains.slate.estimates import Models, measure_episodes, require_propensities
from playout.domains.slate.learners import entropy_weight, learner_for, rl_scalars
from playout.domains.slate.models.clicks import Architecture, ClickModel, FrozenModel
from playout.domains.slate.models.generator import Shape, make_networks, with_own_encoder
from playout.domains.slate.models.played import generator_state
from playout.domains.slate.ordering import Ordering
from playout.domains.slate.stages import fit_clicks, fit_judge, fit_logging_policy, some
from playout.domains.slate.task import Attempts, SlateTask, lists_of
from playout.errors import InputError
from playout.trainer.config import EvalConfig, RunPlayConfig
from playout.trainer.defaults import resolved, with_defaults
from playout.trainer.play import Player
from playout.trainer.recipe import Learner, Recipe, Stage, Workspace
from playout.trainer.results import Evaluation

_ATTEMPTS, _BEAM = 2, 16
_OF_GENERATORS = """generator evaluator evaluators expand pessimism select_by from_logs batch_size stop_at
samples_per_problem entropy first_entropy epochs minibatches clip kl_coef kl_target"""
_ON_POLICY, _FIRST_ENTROPY = ("rloo", "ppo", "grpo"), 0.05


def prepare(config: SlateConfig, data: Path) -> SlateConfig:
    if config.from_logs and config.learner in (*_ON_POLICY, "es"):
        raise InputError(f"{config.learner} learns from its own lists; with from_logs, use q or supervised")
    if config.pessimism and config.evaluators < 2:
        raise InputError("pessimism needs evaluators to be 2 or more, so that they can disagree")
    config = replace(config, from_logs=config.from_logs or config.learner == "supervised")
    usual = {x.name: x.default for x in fields(config)}
    given = [name for name in _OF_GENERATORS.split() if getattr(config, name) != usual[name]]
    if config.learner == "search" and (foreign := [name for name in given if name != "batch_size"]):
        raise InputError(f"{foreign[0]} is a setting of generators; it means nothing to search")
    schema = (stored := store_log(config, data)).schema
    if config.learner == "auto":
        learner = (
            "supervised" if not schema.ordered else "q" if config.from_logs else "rloo" if given else "search"
        )
        config = replace(config, learner=learner, from_logs=learner in ("supervised", "q"))  # type: ignore[arg-type]
    if config.learner == "search":
        steps = {"steps": min(config.fit_steps, 250)} if config.fit_steps else {}
        return resolved(config, k=schema.k, best_of=_BEAM, **steps)
    config = for_generator(config, stored)
    trusted = schema.ordered and not (config.from_logs or config.kl_coef or config.pessimism)
    config = with_defaults(config, best_of=_ATTEMPTS if trusted else 1)
    if config.learner in _ON_POLICY and config.entropy is None:  # a stored config always has one
        config = with_defaults(config, first_entropy=_FIRST_ENTROPY)
    return resolved(config, evaluator="bigru" if schema.ordered else "pointwise")


def recipe(config: SlateConfig, workspace: Workspace) -> Recipe:
    if config.learner == "search":
        return search_recipe.recipe(config, workspace)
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

    setup = setup_of(config, workspace, stored, SlateTask(schema.k), networks.policy, claim)

    def to_learn() -> Setup:
        return replace(with_borrowed(config, setup), reward=reward)

    def validate() -> Evaluation:
        watched = replace(setup, reward=objective, metrics=opinions)
        result = workspace.validator(watched, batch_size=1000).evaluate()
        per_item = result.metrics["evaluator"] / result.mean_length
        curves = result.metrics | {f"/eps_greedy_sampling/reward-{config.evaluator}": per_item}
        if config.select_by == "judge":
            result = replace(result, mean_return=result.metrics["judge"], ci95=None)
        if config.expand:  # a list with borrowed candidates earns more, so the curves are of the real ones
            curves |= (
                workspace.validator(replace(watched, dev=some(dev, 2000)), batch_size=1000).evaluate().metrics
            )
        return replace(result, metrics=curves)

    def derived(metrics: Metrics, step: int) -> Metrics:
        bonus = {} if config.first_entropy is None else {"entropy_weight": entropy_weight(config, step)}
        return rl_scalars(metrics) | bonus

    models = Models(lambda x: judge.expected(x).sum(2).T, lambda x: evaluator.expected(x).mean(0))
    ordering = cache(lambda: Ordering(stored, evaluator.appeal, test))

    def player(request: RunPlayConfig, ruled: bool = True) -> Player:
        choose = Attempts(request.best_of) if request.best_of > 1 else Greedy()
        measured = replace(setup, metrics=partial(measure_episodes, models, schema))
        played = workspace.player(measured, request, choose, ruled=ruled)
        return played if ruled else without_rules(played)

    def evaluate(request: EvalConfig) -> Evaluation:
        request = request if request.best_of > 1 else replace(request, best_of=config.best_of or 1)
        return evaluation(config, stored, evaluator.model, ordering(), partial(player, request), {})

    def start() -> Learner:
        return learner_for(config, workspace, to_learn(), logging_policy)

    return reranker_recipe(
        workspace,
        stored,
        partial(generator_state, shape, networks, config.best_of or 1),
        player,
        stages=[*stages, Stage("training", networks.policy, config, start, validate, derived)],
        check=lambda: require_propensities(config.headline, test, config.log),
        setup=to_learn,
        evaluate=evaluate,
    )
