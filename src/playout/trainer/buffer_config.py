"""The settings of the learners that keep buffers of successes. Like all configs, this imports no torch."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from playout.errors import InputError, require_extra
from playout.io.settings import Count, Natural, NonNegative, Positive
from playout.trainer.config import LearnConfig

BufferLearnerName = Literal["iml", "raml", "mml", "mapo", "mapox", "merl", "borl", "inverse"]

_COMMON = {
    "learning_rate": 1e-2,
    "samples_per_problem": 8,
    "entropy": 0.0,
    "buffer_size": 10,
    "buffer_draws": None,
    "buffer_top": None,
    "explore": 0,
}
EXPLORATION = 100
"""The default updates of exploration, for the learners that need it."""
BUFFER_LEARNERS: dict[str, dict[str, Any]] = {
    "iml": _COMMON,
    "raml": _COMMON | {"raml_temperature": 0.2},
    "mml": _COMMON,
    "mapo": _COMMON,
    "mapox": _COMMON | {"explore": EXPLORATION},
    "merl": _COMMON
    | {"auxiliary": None, "meta_learning_rate": 0.05, "merl_form": "posterior", "warm_start": 0},
    "borl": _COMMON | {"auxiliary": None, "trials": 16, "trial_steps": 150},
    "inverse": _COMMON | {"inverse_steps": 400},
}


@dataclass(frozen=True, kw_only=True)
class BufferConfig(LearnConfig):
    buffer_size: Count | None = None
    """How many solutions a problem's buffer gathers. Those that are given are all kept."""
    buffer_draws: Count | None = None
    """Learn from this many draws from each buffer, in place of the exact sum over it."""
    buffer_top: Count | None = None
    """Learn from only this many of each buffer's heaviest solutions."""
    add_greedy: bool = False
    """Try the policy's greedy episodes for a place in the buffers, as well as its samples."""
    explore: Natural | None = None
    """Updates in which a copy of the policy first fills the buffers, while it learns by IML."""
    raml_temperature: Positive | None = None
    """An episode weighs exp(return / this) (raml)."""
    auxiliary: Literal["counts", "features"] | None = None
    """The auxiliary reward: tied weights on matching n-gram counts, or one for each feature (merl, borl)."""
    meta_learning_rate: NonNegative | None = None
    """Adam's step size for the auxiliary reward. 0 leaves it as it starts (merl)."""
    merl_form: Literal["posterior", "original"] | None = None
    """Ours, or the paper's weights and dev objective (merl)."""
    warm_start: Natural | None = None
    """How many of the updates are plain MAPO, before the auxiliary reward comes in (merl)."""
    trials: Count | None = None
    """How many auxiliary rewards to try (borl)."""
    trial_steps: Count | None = None
    """Updates that each trial trains for (borl)."""
    inverse_steps: Count | None = None
    """Updates that fit the inverse model (inverse)."""

    def _learners(self) -> dict[str, dict[str, Any]]:
        return super()._learners() | BUFFER_LEARNERS

    def _resolved(self, **domain_defaults: Any) -> Self:
        """A domain may give defaults for all its learners. Those that this one lacks are dropped."""
        if self.add_greedy and self.learner not in BUFFER_LEARNERS:
            raise InputError(f"add_greedy fills buffers, and {self.learner} keeps none")
        if self.learner == "borl":
            require_extra("optuna", "maze")
        taken = {"steps", *self._learners()[self.learner]}
        return super()._resolved(**{key: value for key, value in domain_defaults.items() if key in taken})

    def _exploration(self) -> int:
        """The default of `explore` where no solution is known: some learners cannot begin without any."""
        return EXPLORATION if self.learner in ("mapox", "merl", "borl", "inverse") else 0
