"""The settings of evolution strategies. Like all configs, this imports no torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from annotated_types import Interval

from playout.errors import InputError
from playout.io.settings import Count, Positive
from playout.trainer.config import LearnConfig, WorkersConfig

if TYPE_CHECKING:
    from playout.algorithms.es import ESSettings

ES_DEFAULTS: dict[str, Any] = {
    "directions": 16,
    "sigma": 0.1,
    "differences": "antithetic",
    "top_directions": None,
    "shaping": "standardized",
    "gradient": "monte-carlo",
    "optimizer": "adam",
    "momentum": None,
    "learning_rate": 0.05,
}


@dataclass(frozen=True, kw_only=True)
class StrategyConfig(WorkersConfig):
    """What any run by evolution strategies can set. `ES_DEFAULTS` fills in what is left as None."""

    directions: Count | None = None
    """Random directions to try in each update (es)."""
    sigma: Positive | None = None
    """The standard deviation of the noise on each weight (es)."""
    differences: Literal["antithetic", "forward"] | None = None
    """Compare each direction with its opposite, or with the unperturbed policy (es)."""
    top_directions: Count | None = None
    """Learn from only this many directions: those with the highest returns (es)."""
    shaping: Literal["standardized", "ranked", "none"] | None = None
    """How an update's returns are rescaled (es)."""
    gradient: Literal["monte-carlo", "ridge", "lasso", "least-squares"] | None = None
    """How the gradient is estimated from them (es)."""
    optimizer: Literal["adam", "momentum"] | None = None
    """What follows the gradient (es)."""
    momentum: Annotated[float, Interval(ge=0, lt=1)] | None = None
    """How much of its last step --optimizer momentum keeps; by default none (es)."""
    learning_rate: Positive | None = None
    """The optimiser's step size."""

    def _strategy(self, **more: Any) -> "ESSettings":
        from playout.algorithms.es import ESSettings

        if self.momentum is not None and self.optimizer != "momentum":
            raise InputError("momentum is a setting of --optimizer momentum; it means nothing to adam")
        given = {key: value for key in ES_DEFAULTS if (value := getattr(self, key)) is not None}
        return ESSettings(top=given.pop("top_directions", None), **given | more)


@dataclass(frozen=True, kw_only=True)
class ESConfig(StrategyConfig, LearnConfig):
    """Adds the learner es to a task that goes through `rollout`."""

    population_batch: Count | None = None
    """Perturbed policies that play as one batch. Workers take a batch each (es)."""

    def _learners(self) -> dict[str, dict[str, Any]]:
        return super()._learners() | {"es": ES_DEFAULTS | {"population_batch": 32}}

    def _resolved(self, **domain_defaults: Any) -> Self:
        if self.learner != "es" and (self.workers > 1 or self.scheduler):
            raise InputError(
                f"workers and scheduler share out the population of es; to spread {self.learner} "
                "over processes, run it under torchrun"
            )
        return super()._resolved(**domain_defaults)
