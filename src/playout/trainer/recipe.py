"""What a domain gives the trainer: a `Recipe`, made in a `Workspace`. `rollout_recipe` is the usual one."""

import copy
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from playout.algorithms.es import ES
from playout.algorithms.grpo import GRPO
from playout.algorithms.optimizer import Optimizer
from playout.algorithms.ppo import PPO, KLPenalty
from playout.algorithms.q import QLearning
from playout.core.backend import Backend, limited_threads, seeded_globals, without_dropout
from playout.core.batch import Batch, count_rows, fingerprint, row_keys, take
from playout.core.checks import check_setup
from playout.core.choose import Choose, EpsilonGreedy, Greedy, Sample
from playout.core.collectors import Replay, Rollouts, Sampler
from playout.core.intervals import gain_interval
from playout.core.rollout import rollout
from playout.core.types import Algorithm, Collector, Metrics, Setup
from playout.errors import InputError
from playout.io.files import file_hash
from playout.io.folder import RunFolder
from playout.io.terminal import counted
from playout.parallel.ranks import derive_seed
from playout.trainer.config import EvalConfig, LearnConfig, RunConfig, RunPlayConfig, SampleConfig
from playout.trainer.defaults import Q_LEARNERS
from playout.trainer.evolution import evolution
from playout.trainer.play import Player
from playout.trainer.results import (
    Estimate,
    Evaluation,
    Figures,
    Listing,
    Picture,
    Split,
    Verdict,
    return_curves,
    split_of,
    summarize,
)
from playout.trainer.storage import copy_weights, load_selected, require_selected

MOST_VALIDATION_EPISODES, _MOST_VALIDATION_STEPS = 1024, 20_000

T = TypeVar("T")
Learner = tuple[Collector[Any], Algorithm[Any]]
"""A source of batches, and what learns from them."""


@dataclass(frozen=True)
class Stage:
    """One module's training. Afterwards, and whenever the run is opened, it holds the selected weights."""

    name: str
    module: nn.Module
    schedule: RunConfig
    """Its `seed`, `steps`, `stop_at`, `eval_every` and `checkpoint_every`."""
    start: Callable[[], Learner]
    """Called when the stage begins, so it may use what earlier stages have learned."""
    validate: Callable[[], Evaluation] | None = None
    """The weights with the highest `mean_return` are selected. With None, the last are."""
    derived: Callable[[Metrics, int], Metrics] = lambda metrics, step: {}
    """More to log, from an update's metrics and its number."""
    memory_advice: str = "lower --batch-size"
    """What to do if an update runs out of memory."""
    _: KW_ONLY
    warning: Callable[[Metrics, int], str | None] = lambda metrics, step: None
    """What the user should know now, from an update's metrics and its number."""
    rewind_at: int | None = None
    """After this many updates, training goes on from the weights selected so far."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """All that a run does. It is made whenever the run is opened, so costly parts are functions."""

    stages: Sequence[Stage]
    """The last trains the run's policy. The others, such as a model of the reward, go in `phases/NAME/`."""
    inputs: Callable[[], dict[str, str]]
    """A hash of each thing that the run learns from, by a plural name. Resuming compares them."""
    check: Callable[[], object] = lambda: None
    """Raises if training cannot work. This comes before the run's folder exists."""
    setup: Callable[[], Setup] | None = None
    """The task that the policy learns on, if it has one."""

    evaluate: Callable[[EvalConfig], Evaluation]
    """What `playout eval` reports. With the default settings, it is the run's result."""
    player: Callable[..., Player] | None = None
    """Plays what the config of `sample` or `eval` asks for. See `Workspace.player`."""
    extras: frozenset[str] = frozenset()
    """Which it understands of the settings of `sample` and `eval` that only some domains have."""
    export: Callable[[], None] = lambda: None
    """Writes the selected weights in any other form that the run offers."""
    predict: Callable[[Any, Any], Any] | None = None
    """See `Run.predict`."""
    onnx: Callable[[Path], None] | None = None
    """Writes the policy to the file that `playout export` names, by `nn.onnx.write_onnx`."""

    describe: Callable[[Evaluation], str] = str
    """A result in words: the verdict on one line, then the details."""
    split: Callable[[], Split]
    """Whether the cases behind the run's result were held out."""
    verdict: Callable[[Evaluation], Verdict]
    """What the report opens with, given the result that `evaluate` has just found."""
    pictures: Callable[[Evaluation], list[Picture]]
    """What else the report shows."""

    @property
    def module(self) -> nn.Module:
        return self.stages[-1].module


@dataclass
class Workspace:
    """Where a recipe is made, and all that a worker needs to make it again: a task or model may not pickle.

    Read its fields when they are needed. A new run's `folder` moves once it has been checked, and
    `backend` loses the other ranks when training ends.
    """

    make: Callable[[Any, "Workspace"], Recipe]
    """A domain's `recipe`."""
    config: RunConfig
    folder: RunFolder
    backend: Backend
    show_progress: bool = False
    """Of sampling and evaluation."""

    def untrained(self) -> Recipe:
        """It is the same each time."""
        with limited_threads(self.backend.threads), seeded_globals(derive_seed(self.config.seed, "setup")):
            recipe = self.make(self.config, self)
        for stage in recipe.stages:
            without_dropout(stage.module.to(self.backend.device))
        return recipe

    def trained(self) -> Recipe:
        """With the weights that each stage has selected."""
        require_selected(self.folder)
        recipe = self.untrained()
        for stage in recipe.stages[:-1]:
            load_selected(stage.module, self.folder.phase(stage.name))
        load_selected(recipe.module, self.folder)
        return recipe

    def setup(self) -> Setup:
        """A worker's own copy of what the policy learns on."""
        setup = self.trained().setup
        assert setup is not None
        return setup()

    def validator(
        self, setup: Setup, choose: Choose = Greedy(), sampler: Sampler | None = None, **options: Any
    ) -> Player:
        """Plays the dev problems. Its draws are its own, so that no result repeats the luck that selected."""
        config = replace(EvalConfig(**options), seed=derive_seed(self.config.seed, "validation"))
        return Player(replace(setup, test=setup.dev), config, self.backend, choose, sampler=sampler)

    def player(
        self,
        setup: Setup,
        config: RunPlayConfig,
        choose: Choose = Greedy(),
        sampler: Sampler | None = None,
        **variant: Any,
    ) -> Player:
        """Plays the test problems, or those that `config` names. `eval` acts by `choose`, and `sample` draws.

        A worker gets its own as `recipe.player(config, **variant)`.
        """
        if config.problems is not None:
            assert setup.read is not None, "every domain fills in a reader"
            setup = replace(setup, test=setup.read(config.problems))

        def identity() -> dict[str, Any]:
            problems = config.problems and file_hash(config.problems)
            return {"policy": file_hash(self.folder.policy), "problems": problems, **config._extras()}

        return Player(
            setup,
            config,
            self.backend,
            Sample() if isinstance(config, SampleConfig) else choose,
            sampler=sampler,
            rebuild=partial(self._own_player, config, **variant),
            identity=identity,
            show_progress=self.show_progress,
        )

    def _own_player(self, config: RunPlayConfig, **variant: Any) -> Player:
        player = self.trained().player
        assert player is not None
        return player(config, **variant)


def examples(player: Callable[..., Player] | None) -> list[str]:
    """A few test episodes as text, for the terminal and the report."""
    return list(player(EvalConfig(nsamples=4)).drawings()) if player else []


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
        return evolution(
            configured(ES, config, setup._policy), config, workspace.backend, setup, workspace.setup
        )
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

    latest: Figures = {}

    def evaluate(request: EvalConfig) -> Evaluation:
        latest.update(found := player(request).figures())
        return summarize([found])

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
        evaluate=evaluate,
        player=player,
        split=lambda: split_of(*map(identities, (setup.train, setup.dev, setup.test))),
        verdict=_against_untrained(module, latest, lambda: player(EvalConfig()).figures(), baseline, case),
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


def _against_untrained(
    module: nn.Module, ours: Figures, play: Callable[[], Figures], label: str, case: str
) -> Callable[[Evaluation], Verdict]:
    """A verdict whose baseline is what `play` finds with the weights that `module` has now.

    By the time that it is asked for, `ours` holds the episodes behind the result.
    """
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
        trained = copy_weights(module)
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
