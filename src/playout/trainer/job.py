"""What a run does, as the commands see it: how it learns, how it is judged and what it can play.

Most domains return a `Setup`, which becomes a `RolloutJob`. One that differs overrides the
methods concerned, and one whose model plays no episodes starts from `Job`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, cast

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from playout.algorithms.base import Learner
from playout.core.batch import Batch, fingerprint, row_keys, take
from playout.core.checks import check_setup
from playout.core.choose import Choose, Greedy, Sample
from playout.core.context import generator
from playout.core.rollout import rollout
from playout.errors import InputError
from playout.io.files import file_hash
from playout.io.folder import RunFolder
from playout.io.terminal import counted
from playout.trainer.config import EvalConfig, LearnConfig, PlayConfig, RunConfig, RunPlayConfig, SampleConfig
from playout.trainer.es_config import ESConfig
from playout.trainer.es_objective import evolution
from playout.trainer.evaluation import Evaluation
from playout.trainer.findings import (
    Estimate,
    Listing,
    Picture,
    Split,
    Verdict,
    return_curves,
    split_of,
)
from playout.trainer.play import Player, Stage
from playout.trainer.setup import Setup
from playout.trainer.storage import copy_weights

C = TypeVar("C", bound=RunConfig)
L = TypeVar("L", bound=LearnConfig)

_EXAMPLES = 4


class Phase(NamedTuple):
    """Training that comes before the run's own, such as fitting the model that will reward the policy.

    It goes through the same loop, in `phases/NAME/`. Once it is over, and whenever the run is
    opened, `module` holds its selected weights.
    """

    module: nn.Module
    learner: Callable[[], Learner]
    """Called when the phase begins, so it may use what earlier phases have learned."""
    config: RunConfig
    """Its own `steps`, `seed`, `eval_every` and `checkpoint_every`."""
    dev: Callable[[], Evaluation] | None = None
    """Selects the weights to keep. With None, the last are kept."""


class Job(ABC, Generic[C]):
    """A job is built whenever a run is opened, so what only training needs should be made on first use."""

    extras: ClassVar[frozenset[str]] = frozenset()
    """Which it understands of the settings of `sample` and `eval` that only some domains have."""

    # These three are set once the job is built.
    device: torch.device
    folder: RunFolder
    reopen: "Callable[[], Job[C]]"

    def __init__(self, config: C, module: nn.Module, phases: Mapping[str, Phase] | None = None) -> None:
        self.config, self.module, self.phases = config, module, dict(phases or {})
        self.resources = ExitStack()
        """What is entered here, such as a pool of workers, is closed when training ends."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A task or a model may not pickle, so a worker opens the run for itself."""
        return self.reopen, ()

    @abstractmethod
    def inputs(self) -> dict[str, str]:
        """A hash of each thing that the run learns from, by a plural name. Resuming compares them."""

    def check(self) -> None:
        """Raise if training cannot work. This comes before the run's folder exists."""

    @abstractmethod
    def learner(self) -> Learner:
        """What improves `module`. It is made after the phases, and before any checkpoint is loaded."""

    @abstractmethod
    def dev(self) -> Evaluation:
        """Judge `module` as it stands. The weights with the highest `mean_return` are kept."""

    def export(self) -> None:
        """Write the selected `module` in any other form that the run offers."""

    @abstractmethod
    def evaluate(self, config: EvalConfig, show_progress: bool = False) -> Evaluation:
        """What `playout eval` reports. With the default settings, it is the run's result."""

    def describe(self, result: Evaluation) -> str:
        """A result in words: the verdict on one line, then the details."""
        return str(result)

    def player(self, config: SampleConfig, show_progress: bool = False) -> Player:
        """What `playout sample` plays."""
        raise InputError(f"{self.folder.path} holds a model that plays no episodes; try: playout eval")

    def examples(self) -> list[str]:
        """A few test cases as text, for the terminal and the report."""
        return []

    @abstractmethod
    def split(self) -> Split:
        """Whether the cases behind the run's result were held out."""

    def verdict(self, result: Evaluation) -> Verdict:
        """What the report opens with."""
        return Verdict(
            measure="success" if result._passes else "mean return",
            percent=result._passes,
            cases=counted(result.episodes, "episode"),
            result=Estimate("trained", result.mean_return, result.ci95),
        )

    def pictures(self, result: Evaluation) -> list[Picture]:
        """What else the report shows."""
        texts = self.examples()
        return [return_curves(result._passes), *[Listing("Test episodes", "", texts)] * bool(texts)]


class RolloutJob(Job[L]):
    """A policy that learns from its episodes of a task."""

    judged: Choose = Greedy()
    """How the policy acts when it is evaluated."""
    baseline: str | None = "untrained"
    """What to call the policy as it was built. None if `verdict` has a baseline of its own."""

    def __init__(self, config: L, setup: Setup, phases: Mapping[str, Phase] | None = None) -> None:
        super().__init__(config, cast(nn.Module, setup._policy), phases)
        self.setup = setup
        # A lazy layer has no weights until it is used.
        kept = self.baseline and not any(map(is_lazy, self.module.parameters()))
        self._untrained = copy_weights(self.module) if kept else None

    def inputs(self) -> dict[str, str]:
        setup = self.setup
        return {"training problems": fingerprint(setup.train), "dev problems": fingerprint(setup.dev)}

    def check(self) -> None:
        setup = self.setup
        check_setup(setup.task, setup._policy, setup.train, self.device)
        problem, rng = take(setup.train, torch.arange(1)), generator(self.device, 0)
        trial = rollout(setup.task, setup._policy, problem, samples=2, reward=setup.reward, rng=rng)
        if self.config.learner == "ppo" and trial.values is None:
            raise InputError(
                "ppo needs a policy that estimates values, and this one gives none; try rloo or grpo"
            )

    def learner(self) -> Learner:
        if isinstance(self.config, ESConfig) and self.config.learner == "es":
            return evolution(self.config, self.practice_stage(), self.resources.enter_context)
        return self.config._learner(self.practised())

    def practised(self) -> Setup:
        """The setup to learn from."""
        return self.setup

    def practice_stage(self) -> Stage:
        return Stage(self.practised(), self.device, self.config.threads, rebuild=self.practice_stage)

    def dev(self) -> Evaluation:
        stage = Stage(replace(self.setup, test=self.setup.dev), self.device, self.config.threads)
        return Player(stage, PlayConfig(seed=self.config.seed), self.judged).evaluate()

    def evaluate(self, config: EvalConfig, show_progress: bool = False) -> Evaluation:
        return Player(self.stage(config), config, self.judged, show_progress=show_progress).evaluate()

    def player(self, config: SampleConfig, show_progress: bool = False) -> Player:
        return Player(self.stage(config), config, Sample(), show_progress=show_progress)

    def examples(self) -> list[str]:
        config = SampleConfig(nsamples=_EXAMPLES)
        return list(Player(self.stage(config), config, self.judged).drawings())

    def split(self) -> Split:
        setup = self.setup
        return split_of(*map(self.identities, (setup.train, setup.dev, setup.test)))

    def identities(self, problems: Batch) -> Iterable[Hashable]:
        """What makes each problem the same as another."""
        return row_keys(problems)

    def verdict(self, result: Evaluation) -> Verdict:
        verdict = super().verdict(result)
        if self.baseline is None or self._untrained is None:
            return verdict
        trained = copy_weights(self.module)
        try:
            self.module.load_state_dict(self._untrained)
            found = self.evaluate_baseline()
        finally:
            self.module.load_state_dict(trained)
        if not found._passes:
            verdict = replace(verdict, measure="mean return", percent=False)
        baseline = Estimate(self.baseline, found.mean_return, found.ci95)
        return replace(verdict, baseline=baseline, gain=verdict.result.minus(baseline))

    def evaluate_baseline(self) -> Evaluation:
        """Called while the policy has its untrained weights."""
        return self.evaluate(EvalConfig())

    def setup_for(self, config: RunPlayConfig) -> Setup:
        """The setup whose `test` problems `sample` or `eval` is to play."""
        if config.problems is None:
            return self.setup
        assert self.setup.read is not None, "every domain fills in a reader"
        return replace(self.setup, test=self.setup.read(config.problems))

    def stage(self, config: RunPlayConfig) -> Stage:
        identity = partial(_identity, self.folder, config.problems, config._extras())
        return Stage(
            self.setup_for(config),
            self.device,
            self.config.threads,
            rebuild=partial(self.stage, config),
            identity=identity,
        )


def _identity(folder: RunFolder, problems: Path | None, extras: dict[str, Any]) -> dict[str, Any]:
    return {"policy": file_hash(folder.policy), "problems": problems and file_hash(problems), **extras}
