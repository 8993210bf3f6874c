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
from playout.core.batch import Batch, count_rows, fingerprint, row_keys, take
from playout.core.checks import check_setup
from playout.core.choose import Choose, EpsilonGreedy, Greedy, Sample
from playout.core.collectors import Replay, Rollouts
from playout.core.intervals import gain_interval
from playout.core.rollout import rollout
from playout.core.types import Setup
from playout.errors import InputError
from playout.io.terminal import counted
from playout.trainer.config import Q_LEARNERS, EvalConfig, LearnConfig, RunPlayConfig
from playout.trainer.evaluation import Evaluation, Figures, summarize
from playout.trainer.evolution import evolution
from playout.trainer.findings import Estimate, Listing, Picture, Verdict, return_curves, split_of
from playout.trainer.play import Player
from playout.trainer.recipe import Learner, Recipe, Stage, Workspace, examples
from playout.trainer.storage import copy_weights

T = TypeVar("T")

MOST_VALIDATION_EPISODES, _MOST_VALIDATION_STEPS = 1024, 20_000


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
    baseline: str = "untrained",
) -> Recipe:
    """Train the policy of `setup`, select it on the dev problems, and compare it with its untrained self.

    `choose` is how it acts when it is evaluated, `played` the setup for `sample` and `eval` if that
    differs, `identities` what makes two problems the same, `case` the word for an episode, and
    `baseline` the word for the untrained policy.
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
        verdict=against_untrained(module, lambda: player(EvalConfig()).figures(), baseline, case),
        pictures=pictures,
    )


def training(
    workspace: Workspace,
    setup: Setup,
    start: Callable[[], Learner],
    choose: Choose = Greedy(),
    first: int | None = None,
) -> Stage:
    """The stage that trains the policy of `setup`. Validation starts on the `first` dev problems, or all."""

    def most(found: Figures) -> int:
        """Problems are played again only if that can end otherwise."""
        rng, problems = workspace.backend.rng(0), count_rows(setup.dev)
        before, few = rng.get_state(), take(setup.dev, torch.arange(min(problems, 2)))
        rollout(setup.task, setup._policy, few, rng=rng, choose=choose)
        affordable = min(MOST_VALIDATION_EPISODES, int(_MOST_VALIDATION_STEPS / found["length"].mean()))
        return min(affordable, problems) if rng.get_state().equal(before) else affordable

    def validate() -> Evaluation:
        return workspace.validator(setup, choose, nsamples=first).validate(most)

    return Stage("training", cast(nn.Module, setup._policy), workspace.config, start, validate)


def against_untrained(
    module: nn.Module, play: Callable[[], Figures], label: str, case: str
) -> Callable[[Evaluation], Verdict]:
    """A verdict whose baseline is what `play` finds with the weights that `module` has now."""
    lazy = any(map(is_lazy, module.parameters()))  # such a layer has no weights yet
    untrained = None if lazy else copy_weights(module)

    def verdict(result: Evaluation) -> Verdict:
        alone = Verdict(
            measure="success" if result._passes else "mean return",
            percent=result._passes,
            cases=counted(result.episodes, case),
            result=Estimate("trained", result.mean_return, result.ci95),
        )
        if untrained is None:
            return alone
        ours, trained = play(), copy_weights(module)
        try:
            module.load_state_dict(untrained)
            baseline = summarize([theirs := play()])
        finally:
            module.load_state_dict(trained)
        interval = gain_interval(ours["return"], theirs["return"], ours["problem"])
        return replace(
            alone if baseline._passes else replace(alone, measure="mean return", percent=False),
            baseline=Estimate(label, baseline.mean_return, baseline.ci95),
            gain=Estimate("difference", result.mean_return - baseline.mean_return, interval),
        )

    return verdict
