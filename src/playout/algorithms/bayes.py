"""Bayesian search: maximise a costly, noisy function of a few numbers that lie in a box.

A Gaussian process is fitted to the trials so far, and the next point maximises its log
expected improvement (Ament et al. 2023, arXiv 2310.20708). Optuna does both. Its study is
rebuilt for each proposal, so the trials are the whole state and a search resumes exactly.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from playout.errors import NonFiniteError
from playout.seeds import derive_seed


class Trial(NamedTuple):
    point: list[float]
    value: float


class BayesianSearch:
    """Ask for a point, measure it, tell the value. A proposal depends on `seed` and the trials told.

    `box` holds a (low, high) for each coordinate. The `guesses` are proposed first, then
    uniform draws until there are `startup` trials to fit the model to.
    """

    def __init__(
        self,
        box: Sequence[tuple[float, float]],
        *,
        seed: int,
        guesses: Sequence[Sequence[float]] = (),
        startup: int = 10,
    ) -> None:
        self.box, self.seed, self.guesses, self.startup = box, seed, guesses, startup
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

    def tell(self, point: Sequence[float], value: float) -> None:
        """Record the value measured at a point of the box."""
        if not math.isfinite(value):
            raise NonFiniteError(f"the objective is {value} at {list(point)}")
        self.trials.append(Trial([float(x) for x in point], float(value)))

    @property
    def best(self) -> Trial:
        """The earliest trial with the highest value."""
        return max(self.trials, key=lambda trial: trial.value)

    def state_dict(self) -> dict[str, Any]:
        return {"trials": [trial._asdict() for trial in self.trials]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.trials = [Trial(**trial) for trial in state["trials"]]


@contextmanager
def _quiet() -> Iterator[None]:
    import optuna

    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)
