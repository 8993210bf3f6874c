"""What a domain hands to the trainer: a `Recipe`, made in a `Workspace`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from playout.core.backend import Backend, limited_threads, seeded_globals, without_dropout
from playout.core.choose import Choose, Greedy, Sample
from playout.core.collectors import Sampler
from playout.core.types import Algorithm, Collector, Metrics, Setup
from playout.io.files import file_hash
from playout.io.folder import RunFolder
from playout.seeds import derive_seed
from playout.trainer.config import EvalConfig, RunConfig, RunPlayConfig, SampleConfig
from playout.trainer.evaluation import Evaluation
from playout.trainer.findings import Picture, Split, Verdict
from playout.trainer.play import Player
from playout.trainer.storage import load_selected, require_selected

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

    describe: Callable[[Evaluation], str] = str
    """A result in words: the verdict on one line, then the details."""
    split: Callable[[], Split]
    """Whether the cases behind the run's result were held out."""
    verdict: Callable[[Evaluation], Verdict]
    """What the report opens with."""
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
