"""Settings that mean the same in every domain. Each field is also a flag, and its docstring the help.

This module stays free of torch, so that `--help` answers at once.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from tyro.conf import arg

from playout.errors import InputError
from playout.io.objects import names_object
from playout.io.settings import Count, Fraction, Natural, NonNegative, Positive

if TYPE_CHECKING:
    from playout.algorithms.base import Learner
    from playout.parallel.shards import Where
    from playout.trainer.setup import Setup


_FAMILIES = {
    "ppo": ("ppo",),
    "groups": ("rloo", "grpo"),
    "values": ("q", "double-q", "sarsa", "mc"),
    "buffers": ("iml", "raml", "mml", "mapo", "mapox", "merl", "borl", "inverse"),
    "es": ("es",),
}
GRADED = "it keeps the episodes that pass, and here a return is a matter of degree"
"""The usual reason why the learners with buffers do not suit a task."""


@dataclass(frozen=True, kw_only=True)
class WorkersConfig:
    """Where shards of work run. The results are the same anywhere."""

    workers: Count = 1
    """Processes to work on. The results are the same for any number."""
    scheduler: Annotated[str | None, arg(metavar="ADDRESS")] = None
    """Work on the Dask cluster that has this scheduler instead. It must be one that you trust."""

    def _placed(self, workers: int | None, scheduler: str | None) -> Self:
        return replace(self, workers=self.workers if workers is None else workers, scheduler=scheduler)

    def _where(self) -> "Where":
        return {"workers": self.workers, "scheduler": self.scheduler}


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """What the training loop needs to know."""

    seed: Natural = 0
    """Decides every random choice."""
    steps: Count | None = None
    """How many updates to make. By default, the domain decides."""
    stop_at: float | None = None
    """Stop once the 95% interval of the dev return lies at or above this."""
    eval_every: Count = 10
    """Updates between evaluations on the dev problems, which select the policy to keep."""
    checkpoint_every: Count = 10
    """Updates between checkpoints."""
    device: str = "auto"
    """A torch device. auto is CUDA if there is any, and otherwise the CPU."""
    threads: Natural = 1
    """CPU threads, or 0 for all. Small networks are fastest on one."""

    _unsuited: ClassVar[dict[str, str]] = {}
    """Why a family of learners is not on offer. The key * stands for all the others."""

    def _code(self) -> dict[str, str]:
        """The fields whose values name Python code to import."""
        return {}

    @classmethod
    def _why_not(cls, learner: object) -> str | None:
        family = next((name for name, members in _FAMILIES.items() if learner in members), None)
        return family and cls._unsuited.get(family, cls._unsuited.get("*"))

    def _files(self) -> tuple[str, ...]:
        """The fields that may name a file which opening the run reads again. A cluster is sent those."""
        return tuple(self._code())

    def _with_defaults(self, **defaults: Any) -> Self:
        return replace(self, **{key: value for key, value in defaults.items() if getattr(self, key) is None})


_ON_POLICY = {"clip": 0.2, "kl_coef": 0.0, "kl_target": None}
_GROUP = {
    **_ON_POLICY,
    "entropy": 0.01,
    "learning_rate": 1e-2,
    "samples_per_problem": 4,
    "epochs": 1,
    "minibatches": 1,
}
_LEARNERS: dict[str, dict[str, Any]] = {
    "ppo": {
        **_ON_POLICY,
        "learning_rate": 2e-3,
        "samples_per_problem": 1,
        "epochs": 6,
        "minibatches": 4,
        "entropy": 0.03,
        "gamma": 0.99,
        "lam": 0.98,
    },
    "rloo": _GROUP,
    "grpo": _GROUP,
    "mml": {"learning_rate": 1e-2, "samples_per_problem": 8, "entropy": 0.0},
}


@dataclass(frozen=True, kw_only=True)
class LearnConfig(RunConfig):
    """What the gradient learners need to know. A setting left as None takes the learner's default.

    Another family of learners is a subclass with its own fields, which extends `_learners` and
    `_learner`. A domain's config inherits the families that suit it, and lists them in `learner`.
    """

    learner: str = "ppo"
    """How the policy is improved."""
    batch_size: Count = 128
    """Problems in each update."""
    samples_per_problem: Natural | None = None
    """Episodes sampled for each problem in an update."""
    learning_rate: Positive | None = None
    """Adam's step size."""
    entropy: NonNegative | None = None
    """Weight of the entropy bonus."""
    epochs: Count | None = None
    """Passes over each batch (ppo, rloo, grpo)."""
    minibatches: Count | None = None
    """Optimiser steps in each pass (ppo, rloo, grpo), or in each update (the Q learners)."""
    clip: Positive | None = None
    """How far a probability ratio may move from 1 and still pay (ppo, rloo, grpo)."""
    kl_coef: NonNegative | None = None
    """Cost of each nat of KL from the initial policy (ppo, rloo, grpo)."""
    kl_target: Positive | None = None
    """KL for each episode that the cost is steered toward (ppo, rloo, grpo)."""
    gamma: Fraction | None = None
    """Discount (ppo, and the Q learners)."""
    lam: Fraction | None = None
    """The lambda of GAE (ppo) or of the return (q, double-q, sarsa)."""

    def _learners(self) -> dict[str, dict[str, Any]]:
        """The settings that each learner takes, with their defaults."""
        return _LEARNERS

    def _learner(self, setup: "Setup") -> "Learner":
        from playout.trainer.learners import make_learner

        return make_learner(self, setup)

    def _resolved(self, **domain_defaults: Any) -> Self:
        """This config with the domain's defaults filled in, and then the learner's."""
        learners = self._learners()
        own = learners[self.learner]
        for key in sorted({key for settings in learners.values() for key in settings} - own.keys()):
            if getattr(self, key) is not None:
                takers = ", ".join(name for name, settings in learners.items() if key in settings)
                raise InputError(f"{key} is a setting of {takers}; it means nothing to {self.learner}")
        if self.kl_target is not None and not self.kl_coef:
            raise InputError("kl_target steers kl_coef, which should therefore start above 0")
        if self.samples_per_problem == 0 and self.learner in ("ppo", "rloo", "grpo"):
            raise InputError(f"samples_per_problem should be 1 or more for {self.learner}, found 0")
        return self._with_defaults(**(own | domain_defaults))


@dataclass(frozen=True, kw_only=True)
class PlayConfig(WorkersConfig):
    """Which episodes to play with a policy that is not learning."""

    nsamples: Natural | None = None
    """How many episodes in all, going round the problems in order. By default, one pass."""
    samples_per_problem: Count = 1
    """How many episodes in a row to play for each problem."""
    temperature: NonNegative | None = None
    """Sample from softmax(logits / temperature)."""
    greedy: bool = False
    """Always take the likeliest action."""
    batch_size: Count = 256
    """Problems played at once."""
    seed: Natural = 0
    """Decides every random choice."""


@dataclass(frozen=True, kw_only=True)
class RunPlayConfig(PlayConfig):
    problems: Path | None = None
    """A table of problems. By default, the run's test problems."""
    best_of: Count = 1
    """Play each episode this many times, and keep the attempt with the highest return."""

    def _files(self) -> tuple[str, ...]:
        return ("problems", *self._extras().keys() & {"judge"})

    def _extras(self) -> dict[str, Any]:
        """Those in use of the settings that only some domains have."""
        return {key: value for key in ("features", "judge") if (value := getattr(self, key, None))}


@dataclass(frozen=True, kw_only=True)
class SampleConfig(RunPlayConfig):
    features: bool = False
    """Add a column with each episode's features (maze)."""


@dataclass(frozen=True, kw_only=True)
class EvalConfig(RunPlayConfig):
    judge: str | None = None
    """A second opinion: a reward run, a Hugging Face classifier or MODULE:NAME (text)."""

    def _code(self) -> dict[str, str]:
        return {"judge": self.judge} if self.judge and names_object(self.judge) else {}
