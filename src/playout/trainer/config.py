"""Settings that mean the same in every domain. Each field is also a flag, and its docstring the help.

For a field that is None, `--help` adds what `defaults_of` gives it, or else the rule that ends its
docstring, from "By default" on.

A command's config inherits the parts that it needs, and a part inherits nothing. This module stays
free of torch, so that `--help` answers at once.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from annotated_types import Interval
from tyro.conf import UseAppendAction, arg

from playout.io.objects import needs_consent
from playout.io.settings import Count, Fraction, Natural, NonNegative, Positive
from playout.trainer.defaults import FAMILIES, POLICY_LEARNERS, Learners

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
        family = next((name for name, members in FAMILIES.items() if learner in members), None)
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
