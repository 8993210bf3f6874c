"""From a config to its learner, and the recipe of a policy that learns from its own episodes."""

import copy
from collections.abc import Callable, Hashable, Iterable
from dataclasses import fields, replace
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from playout.algorithms.es import ES
from playout.algorithms.grpo import GRPO
from playout.algorithms.optimizer import Optimizer
from playout.algorithms.ppo import PPO, KLPenalty
from playout.algorithms.q import QLearning
from playout.core.batch import Batch, fingerprint, row_keys, take
from playout.core.checks import check_setup
from playout.core.choose import Choose, EpsilonGreedy, Greedy, Sample
from playout.core.collectors import Replay, Rollouts
from playout.core.rollout import rollout
from playout.core.types import Setup
from playout.errors import InputError
from playout.io.terminal import counted
from playout.trainer.config import Q_LEARNERS, EvalConfig, LearnConfig, RunPlayConfig
from playout.trainer.evaluation import Evaluation
from playout.trainer.evolution import evolution
from playout.trainer.findings import Estimate, Listing, Picture, Verdict, return_curves, split_of
from playout.trainer.play import Player
from playout.trainer.recipe import Learner, Recipe, Stage, Workspace, examples
from playout.trainer.storage import copy_weights

T = TypeVar("T")


def configured(kind: type[T], config: object, *arguments: Any, **more: Any) -> T:
    """The dataclass `kind`, with `more`, and the other fields that `config` has a value for."""
    names = [field.name for field in fields(kind)][len(arguments) :]  # type: ignore[arg-type]
    given = {name: value for name in names if (value := getattr(config, name, None)) is not None}
    return kind(*arguments, **given | more)


def rollouts_of(config: LearnConfig, workspace: Workspace, setup: Setup, **more: Any) -> Rollouts:
    epsilon = getattr(config, "epsilon", None)
    rollouts = Rollouts(
        task=setup.task,
        policy=setup._policy,
        problems=setup.train,
        reward=setup.reward,
        batch_size=config.batch_size,
        samples=1 if config.samples_per_problem is None else config.samples_per_problem,
        choose=Sample() if epsilon is None else EpsilonGreedy(epsilon),
        seed=workspace.config.seed,
        backend=workspace.backend,
    )
    return replace(rollouts, **more)


def optimizer_of(config: LearnConfig, workspace: Workspace, policy: object, **more: Any) -> Optimizer:
    assert config.learning_rate is not None, "the config is resolved"
    return Optimizer(policy, config.learning_rate, backend=workspace.backend, **more)


def policy_gradient(
    config: LearnConfig, optimizer: Optimizer, kl: KLPenalty, *, scale_rewards: bool = True, **more: Any
) -> PPO | GRPO:
    if config.learner == "ppo":
        return configured(PPO, config, optimizer=optimizer, kl=kl, scale_rewards=scale_rewards, **more)
    more |= {"method": config.learner, "group_size": config.samples_per_problem}
    return configured(GRPO, config, optimizer=optimizer, kl=kl, **more)


def learner_of(config: LearnConfig, workspace: Workspace, setup: Setup) -> Learner:
    """Call this while the policy is still untrained: a copy of it is the reference for the KL penalty."""
    if config.learner == "es":
        return evolution(configured(ES, config, setup._policy), workspace, setup)
    rollouts, optimizer = rollouts_of(config, workspace, setup), optimizer_of(config, workspace, setup.policy)
    if config.learner in Q_LEARNERS:
        algorithm = configured(QLearning, config, optimizer=optimizer, method=config.learner)
        return configured(Replay, config, rollouts), algorithm
    reference = copy.deepcopy(setup._policy).score if config.kl_coef else None
    return rollouts, policy_gradient(
        config, optimizer, KLPenalty(reference, config.kl_coef or 0.0, config.kl_target)
    )


def rollout_recipe(
    config: LearnConfig,
    workspace: Workspace,
    setup: Setup,
    *,
    stages: list[Stage] | None = None,
    choose: Choose = Greedy(),
    played: Callable[[RunPlayConfig], Setup] | None = None,
    identities: Callable[[Batch], Iterable[Hashable]] = row_keys,
    case: str = "episode",
) -> Recipe:
    """Train the policy of `setup`, select it on the dev problems, and compare it with its untrained self.

    `choose` is how it acts when it is evaluated, `played` the setup for `sample` and `eval` if that
    differs, `identities` what makes two problems the same, and `case` the word for an episode.
    """
    module = cast(nn.Module, setup._policy)
    stages = stages or [training(workspace, setup, lambda: learner_of(config, workspace, setup), choose)]

    def check() -> None:
        check_setup(setup.task, setup._policy, setup.train, workspace.backend.device)
        problem, rng = take(setup.train, torch.arange(1)), workspace.backend.rng(0)
        trial = rollout(setup.task, setup._policy, problem, samples=2, reward=setup.reward, rng=rng)
        if config.learner == "ppo" and trial.values is None:
            raise InputError(
                "ppo needs a policy that estimates values, and this one gives none; try rloo or grpo"
            )
        if len(stages) == 1:
            stages[0].start()  # for its complaints; that is quick, and changes nothing

    def player(request: RunPlayConfig) -> Player:
        return workspace.player(played(request) if played else setup, request, choose)

    def pictures(result: Evaluation) -> list[Picture]:
        return [return_curves(result._passes), Listing("Test episodes", "", examples(player))]

    return Recipe(
        stages=stages,
        inputs=lambda: {
            "training problems": fingerprint(setup.train),
            "dev problems": fingerprint(setup.dev),
        },
        check=check,
        setup=lambda: setup,
        evaluate=lambda request: player(request).evaluate(),
        player=player,
        split=lambda: split_of(*map(identities, (setup.train, setup.dev, setup.test))),
        verdict=against_untrained(module, lambda: player(EvalConfig()).evaluate(), "untrained", case),
        pictures=pictures,
    )


def training(
    workspace: Workspace,
    setup: Setup,
    start: Callable[[], Learner],
    choose: Choose = Greedy(),
) -> Stage:
    """The stage that trains the policy of `setup`, and validates it on the dev problems."""
    module = cast(nn.Module, setup._policy)
    return Stage(
        "training", module, workspace.config, start, lambda: workspace.validator(setup, choose).evaluate()
    )


def against_untrained(
    module: nn.Module, evaluate: Callable[[], Evaluation], label: str, case: str
) -> Callable[[Evaluation], Verdict]:
    """A verdict whose baseline is what `evaluate` finds with the weights that `module` has now."""
    untrained = (
        None if any(map(is_lazy, module.parameters())) else copy_weights(module)
    )  # a lazy layer has none

    def verdict(result: Evaluation) -> Verdict:
        ours, baseline, passes = Estimate("trained", result.mean_return, result.ci95), None, result._passes
        if untrained is not None:
            trained = copy_weights(module)
            try:
                module.load_state_dict(untrained)
                found = evaluate()
            finally:
                module.load_state_dict(trained)
            baseline, passes = Estimate(label, found.mean_return, found.ci95), passes and found._passes
        return Verdict(
            measure="success" if passes else "mean return",
            percent=passes,
            cases=counted(result.episodes, case),
            result=ours,
            baseline=baseline,
            gain=baseline and ours.minus(baseline),
        )

    return verdict
