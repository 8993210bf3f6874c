"""Settings that mean the same in every domain. Each field is also a flag, and its docstring the help.

For a field that is None, `--help` adds what `defaults_of` gives it, or else the rule that ends its
docstring, from "By default" on.

A command's config inherits the parts that it needs, and a part inherits nothing. This module stays
free of torch, so that `--help` answers at once.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from annotated_types import Interval
from tyro.conf import UseAppendAction, arg

from playout.errors import InputError, require_extra
from playout.io.objects import needs_consent
from playout.io.settings import Count, Fraction, Natural, NonNegative, Positive

C = TypeVar("C")
Learners = dict[str, dict[str, Any]]
"""The settings that each learner takes, with their defaults."""

Workers = Annotated[Count, arg(help="Processes to work on. The results are the same for any number.")]
Scheduler = Annotated[
    str | None,
    arg(
        metavar="ADDRESS",
        help="Work on the Dask cluster that has this scheduler. It must be one that you trust.",
    ),
]
Servers = Annotated[
    UseAppendAction[tuple[str, ...]],
    arg(
        metavar="URL",
        help="Sample text on this vLLM server: see `playout text serve`. Repeatable.",
    ),
]

RewardTimeout = Annotated[
    Positive | None,
    arg(
        metavar="SECONDS", help="Stop the run if one call of your reward, verifier or simulator takes longer."
    ),
]

_ON_POLICY = {"clip": 0.2, "kl_coef": 0.0, "kl_target": None}
_GROUP = {
    **_ON_POLICY,
    "entropy": 0.01,
    "learning_rate": 1e-2,
    "samples_per_problem": 4,
    "epochs": 1,
    "minibatches": 1,
}
POLICY_LEARNERS: Learners = {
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
}
_MONTE_CARLO = {
    "learning_rate": 1e-2,
    "samples_per_problem": 1,
    "minibatches": 8,
    "gamma": 0.99,
    "epsilon": 0.2,
    "memory": 20,
    "target_every": 8,
}
Q_LEARNERS: Learners = {
    **{name: _MONTE_CARLO | {"lam": 0.9} for name in ("q", "double-q", "sarsa")},
    "mc": _MONTE_CARLO,
}
_BUFFERS = {
    "learning_rate": 1e-2,
    "samples_per_problem": 8,
    "entropy": 0.0,
    "buffer_size": 10,
    "buffer_draws": None,
    "buffer_top": None,
    "explore": 0,
}
_EXPLORATION = 100
"""The default updates of exploration, for the learners that need it."""
BUFFER_LEARNERS: Learners = {
    "iml": _BUFFERS,
    "raml": _BUFFERS | {"raml_temperature": 0.2},
    "mml": _BUFFERS,
    "mapo": _BUFFERS,
    "mapox": _BUFFERS | {"explore": _EXPLORATION},
    "merl": _BUFFERS
    | {"auxiliary": None, "meta_learning_rate": 0.01, "merl_form": "posterior", "warm_start": 0},
    "borl": _BUFFERS | {"auxiliary": None, "merl_form": "posterior", "trials": 16, "trial_steps": 150},
    "inverse": _BUFFERS | {"inverse_steps": 400},
}
BufferLearnerName = Literal["iml", "raml", "mml", "mapo", "mapox", "merl", "borl", "inverse"]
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
ES_LEARNER: Learners = {"es": ES_DEFAULTS | {"population_batch": 32}}

_FAMILIES = {
    "ppo": ("ppo",),
    "groups": ("rloo", "grpo", "dr-grpo", "dapo", "gspo"),
    "values": Q_LEARNERS,
    "buffers": BUFFER_LEARNERS,
    "es": ("es",),
}
GRADED = "it keeps the episodes that pass, and here a return is a matter of degree"
"""The usual reason why the learners with buffers do not suit a task."""


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """What the training loop needs to know."""

    seed: Natural = 0
    """Decides every random choice."""
    steps: Count | None = None
    """How many updates to make."""
    stop_at: float | None = None
    """Stop once the 95% interval of the validation return lies at or above this."""
    eval_every: Count = 10
    """Updates between evaluations on the validation problems, which select the policy to keep."""
    checkpoint_every: Count = 10
    """Updates between checkpoints."""
    device: str = "auto"
    """A torch device. auto is CUDA if there is any, and otherwise the CPU."""
    threads: Natural = 1
    """CPU threads, or 0 for all. Small networks are fastest on one."""

    _unsuited: ClassVar[dict[str, str]] = {}
    """Why a family of learners is not on offer. The key * stands for all the others."""
    _variants: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """The settings, besides the learner, that `_defaults` depends on, with their other values."""
    _rules: ClassVar[dict[str, str]] = {}
    """In words, the defaults of inherited fields that depend on the task or the data. {} is the usual."""

    def _defaults(self) -> dict[str, Any]:
        """The domain's own, which replace its learner's."""
        return {}

    def _code(self) -> Mapping[str, str | tuple[str, ...]]:
        """By field, the values that name Python code to import, or an address that texts are sent to."""
        return {}

    @classmethod
    def _why_not(cls, learner: object) -> str | None:
        family = next((name for name, members in _FAMILIES.items() if learner in members), None)
        return family and cls._unsuited.get(family, cls._unsuited.get("*"))

    def _files(self) -> tuple[str, ...]:
        """The fields that may name a file which opening the run reads again. A cluster is sent those."""
        return tuple(self._code())


@dataclass(frozen=True, kw_only=True)
class LearnConfig:
    """How a policy learns from its episodes. A setting left as None takes the learner's default."""

    learner: str = "ppo"
    """How the policy is improved."""
    batch_size: Count = 128
    """Problems in each update."""
    samples_per_problem: Natural | None = None
    """The group size: episodes sampled for each problem in an update."""
    learning_rate: Positive | None = None
    """The optimiser's step size."""
    entropy: NonNegative | None = None
    """Weight of the entropy bonus."""
    epochs: Count | None = None
    """Passes over each batch."""
    minibatches: Count | None = None
    """Optimiser steps in each pass, or for Q-learning in each update."""
    clip: Positive | None = None
    """PPO's clip range: how far a probability ratio may move from 1 and still pay."""
    kl_coef: NonNegative | None = None
    """The KL penalty: the cost of each nat of KL from the reference model, which is the initial policy."""
    kl_target: Positive | None = None
    """Adapt the KL penalty, to reach this much KL in an episode."""
    gamma: Fraction | None = None
    """The discount factor."""
    lam: Fraction | None = None
    """The lambda of GAE, or for Q-learning of the return."""

    _learners: ClassVar[Learners] = POLICY_LEARNERS


@dataclass(frozen=True, kw_only=True)
class QConfig:
    epsilon: Fraction | None = None
    """The chance of a random action while training."""
    memory: Count | None = None
    """The size of the replay buffer, in batches of episodes."""
    target_every: Count | None = None
    """Optimiser steps between copies to the target network."""


@dataclass(frozen=True, kw_only=True)
class BufferConfig:
    buffer_size: Count | None = None
    """How many solutions a problem's buffer gathers. Those that are given are all kept."""
    buffer_draws: Count | None = None
    """Learn from this many draws from each buffer. By default, all of it, or 10 for the original merl."""
    buffer_top: Count | None = None
    """Learn from only this many of each buffer's heaviest solutions. By default, all."""
    add_greedy: bool = False
    """Try the policy's greedy episodes for a place in the buffers, as well as its samples."""
    explore: Natural | None = None
    """Updates in which a copy of the policy first fills the buffers, while it learns by IML."""
    raml_temperature: Positive | None = None
    """An episode weighs exp(return / this)."""
    auxiliary: Literal["counts", "features"] | None = None
    """The auxiliary reward: tied weights on matching n-gram counts, or one for each feature."""
    meta_learning_rate: NonNegative | None = None
    """Adam's step size for the auxiliary reward. 0 leaves it as it starts."""
    merl_form: Literal["posterior", "original"] | None = None
    """How the auxiliary reward is used and learned: Playout's way, or that of the authors' code."""
    warm_start: Natural | None = None
    """Updates without the auxiliary reward. The rest go on from the best of them on validation."""
    trials: Count | None = None
    """How many auxiliary rewards to try."""
    trial_steps: Count | None = None
    """Updates that each trial trains for."""
    inverse_steps: Count | None = None
    """Updates that fit the inverse model."""

    _formerly_for: ClassVar[Learners] = {"borl": {"merl_form": "original"}}


@dataclass(frozen=True, kw_only=True)
class ESConfig:
    workers: Workers = 1
    scheduler: Scheduler = None
    directions: Count | None = None
    """Random directions to try in each update."""
    sigma: Positive | None = None
    """The standard deviation of the noise on each weight."""
    differences: Literal["antithetic", "forward"] | None = None
    """Compare each direction with its opposite, or with the unperturbed policy."""
    top_directions: Count | None = None
    """Learn from only this many directions: those with the highest returns. By default, all."""
    shaping: Literal["standardized", "ranked", "none"] | None = None
    """How an update's returns are rescaled."""
    gradient: Literal["monte-carlo", "ridge", "lasso", "least-squares"] | None = None
    """How the gradient is estimated from them."""
    optimizer: Literal["adam", "momentum"] | None = None
    """The optimiser that follows the gradient."""
    momentum: Annotated[float, Interval(ge=0, lt=1)] | None = None
    """How much of its last step --optimizer momentum keeps. By default, 0."""
    population_batch: Count | None = None
    """Perturbed policies that play as one batch. Workers take a batch each."""


@dataclass(frozen=True, kw_only=True)
class PlayConfig:
    """Which episodes to play with a policy that is not learning."""

    workers: Workers = 1
    scheduler: Scheduler = None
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
class _OnRun:
    problems: Path | None = None
    """A table of problems. By default, the run's test problems."""
    prompt_column: str | None = None
    """The prompts' column in --problems (text). By default the run's own, or else one with a usual name."""
    best_of: Count = 1
    """Play each episode this many times, and keep the attempt with the highest return."""
    server: Servers = ()

    def _files(self) -> tuple[str, ...]:
        return ("problems", *self._extras().keys() & {"judge"})

    def _extras(self) -> dict[str, Any]:
        """Those in use of the settings that only some domains have. No address is given away."""
        keys = ("features", "judge", "prompt_column")
        given = {key: value for key in keys if (value := getattr(self, key, None))}
        return given | ({"server": True} if self.server else {})


@dataclass(frozen=True, kw_only=True)
class SampleConfig(_OnRun, PlayConfig):
    features: bool = False
    """Add a column with each episode's features (maze)."""

    _rules: ClassVar[dict[str, str]] = {"temperature": "1"}


@dataclass(frozen=True, kw_only=True)
class EvalConfig(_OnRun, PlayConfig):
    judge: str | None = None
    """A second opinion, named as a reward is (text)."""

    _rules: ClassVar[dict[str, str]] = {"temperature": "greedy, or for text the temperature of training"}

    def _code(self) -> dict[str, str]:
        return {"judge": self.judge} if self.judge and needs_consent(self.judge) else {}


RunPlayConfig = SampleConfig | EvalConfig


def with_defaults(config: C, **defaults: Any) -> C:
    """`config` with `defaults` in place of the settings that are None."""
    unset = {key: value for key, value in defaults.items() if getattr(config, key) is None}
    return replace(config, **unset)  # type: ignore[type-var]


def defaults_of(config: Any, **found: Any) -> dict[str, Any]:
    """Its learner's defaults, then its domain's, then those `found` in the task or the data.

    A domain may give defaults for all its learners. Those that this one lacks are dropped.
    """
    if not hasattr(config, "learner"):
        return config._defaults() | found
    every, foreign = config._learners[config.learner] | config._defaults() | found, _foreign(config)
    return {key: value for key, value in every.items() if key not in foreign}


def _foreign(config: Any) -> set[str]:
    """The settings that only other learners take."""
    return {key for own in config._learners.values() for key in own} - config._learners[config.learner].keys()


def resolved(config: C, **found: Any) -> C:
    """`config` with `defaults_of` it filled in. It refuses what cannot work."""
    given: Any = config
    for key in sorted(_foreign(config)):
        if getattr(config, key) is not None:
            takers = ", ".join(name for name, settings in given._learners.items() if key in settings)
            raise InputError(f"{key} is a setting of {takers}; it means nothing to {given.learner}")
    _check(vars(config := with_defaults(config, **defaults_of(config, **found))), given.learner)
    return config


def _check(settings: dict[str, Any], learner: str) -> None:
    get = settings.get
    if get("kl_target") is not None and not get("kl_coef"):
        raise InputError("kl_target steers kl_coef, which should therefore start above 0")
    if learner in _FAMILIES["groups"] and settings["samples_per_problem"] < 2:
        raise InputError(
            f"{learner} compares episodes of one problem, so samples_per_problem should be 2 or more; "
            f"found {settings['samples_per_problem']}"
        )
    if learner not in BUFFER_LEARNERS and get("samples_per_problem") == 0:
        raise InputError(f"samples_per_problem should be 1 or more for {learner}, found 0")
    if learner not in BUFFER_LEARNERS and get("add_greedy"):
        raise InputError(f"add_greedy adds to buffers of solutions, and {learner} keeps none")
    if learner == "borl":
        require_extra("optuna", "maze")
    if learner != "es" and (get("workers", 1) > 1 or get("scheduler")):
        raise InputError(
            f"workers and scheduler share out the population of es; to spread {learner} "
            "over processes, run it under torchrun"
        )
    if get("momentum") is not None and get("optimizer") != "momentum":
        raise InputError("momentum is a setting of --optimizer momentum; it means nothing to adam")
    if (top := get("top_directions")) and top > (directions := settings["directions"]):
        raise InputError(f"top_directions should be at most the {directions} directions, found {top}")


def exploration(learner: str) -> int:
    """The default of `explore` where no solution is known: some learners cannot begin without any."""
    return _EXPLORATION if learner in ("mapox", "merl", "borl", "inverse") else 0
