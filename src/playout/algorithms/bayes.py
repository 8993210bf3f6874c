"""Bayesian search: maximise a costly, noisy function of a few numbers that lie in a box.

A Gaussian process is fitted to the trials so far, and the next point maximises its log
expected improvement (Ament et al. 2023, arXiv 2310.20708). Optuna does both. Its study is
rebuilt for each proposal, so the trials are the whole state and a search resumes exactly.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import torch

from playout.core.types import Algorithm, Collector, Metrics, State
from playout.errors import NonFiniteError
from playout.parallel.ranks import derive_seed


class Trial(NamedTuple):
    point: list[float]
    value: float


@dataclass
class BayesianSearch(Algorithm[Trial]):
    """A proposal depends on `seed` and the trials so far.

    The `guesses` are proposed first, then uniform draws until there are `startup` trials to fit the model to.
    """

    box: Sequence[tuple[float, float]]
    """A (low, high) for each coordinate."""
    adopt: Callable[[list[float]], None]
    """Is given the best point so far after each update."""
    _: KW_ONLY
    seed: int
    guesses: Sequence[Sequence[float]] = ()
    startup: int = 10
    describe: Callable[[list[float]], Metrics] = lambda point: {}
    """What to log of a point."""

    def __post_init__(self) -> None:
        self.trials: list[Trial] = []

    def ask(self) -> list[float]:
        if len(self.trials) < len(self.guesses):
            return [float(x) for x in self.guesses[len(self.trials)]]
        import optuna

        space: dict[str, Any] = {
            f"x{i:04d}": optuna.distributions.FloatDistribution(*edges) for i, edges in enumerate(self.box)
        }
        sampler = optuna.samplers.GPSampler(
            seed=derive_seed(self.seed, "proposal", len(self.trials)) % 2**32, n_startup_trials=self.startup
        )
        with _quiet():
            study = optuna.create_study(direction="maximize", sampler=sampler)
            for point, value in self.trials:
                params = dict(zip(space, point, strict=True))
                study.add_trial(optuna.trial.create_trial(params=params, distributions=space, value=value))
            proposal = study.ask(space).params
        return [proposal[name] for name in space]

    def update(self, batch: Trial, step: int, rng: torch.Generator) -> Metrics:
        if not math.isfinite(batch.value):
            raise NonFiniteError(f"the objective is {batch.value} at {batch.point}")
        self.trials.append(batch)
        self.adopt(self.best.point)
        return {"return": batch.value, "best_return": self.best.value} | self.describe(batch.point)

    @property
    def best(self) -> Trial:
        """The earliest trial with the highest value."""
        return max(self.trials, key=lambda trial: trial.value)

    def state_dict(self) -> State:
        return {"trials": [trial._asdict() for trial in self.trials]}

    def load_state_dict(self, state: State) -> None:
        self.trials = [Trial(**trial) for trial in state["trials"]]
        if self.trials:
            self.adopt(self.best.point)


@dataclass
class Trials(Collector[Trial]):
    """The point that `search` asks about, and its value."""

    search: BayesianSearch
    objective: Callable[[list[float], torch.Generator], float]

    def collect(self, step: int, rng: torch.Generator) -> Trial:
        point = self.search.ask()
        return Trial(point, self.objective(point, rng))


@contextmanager
def _quiet() -> Iterator[None]:
    import optuna

    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)
