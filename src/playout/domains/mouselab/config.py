"""The settings of each command. Each field is also a flag, and its docstring the help."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from annotated_types import Interval
from tyro.conf import Positional, arg

from playout.io.objects import names_object
from playout.io.settings import Count, Fraction, Natural, NonNegative, Positive
from playout.trainer import config as training
from playout.trainer.config import ESConfig, LearnConfig, RunConfig, Scheduler
from playout.trainer.defaults import ES_LEARNER, GRADED, POLICY_LEARNERS, Q_LEARNERS, Learners

if TYPE_CHECKING:
    from playout.parallel.pool import Pool

_Source = Annotated[str, arg(metavar="NAME|FILE")]

COSTS = ("cost", "depth_cost", "parent_surcharge", "child_surcharge", "distance_cost")
"""Each is a setting and a column of fits, and with an s the setting that holds its grid."""


def is_frame(source: object) -> bool:
    """In Python, a polars or pandas frame may stand for a file of people or of fits."""
    return hasattr(source, "columns") and hasattr(source, "shape")


def code_in(model: str) -> bool:
    return any(map(names_object, model.split("+")))


@dataclass(frozen=True, kw_only=True)
class EnvConfig:
    env: _Source = "constant_high"
    """constant_high, constant_low, increasing, decreasing, low_constant, high_increasing, high_decreasing,
    large_increasing, or a JSON file with "branching" and "levels", or a structure file."""
    priors: Annotated[str | None, arg(metavar="NAME|FILE")] = None
    """Take the priors from this environment or file instead. A structure file has none of its own."""
    resolution: Annotated[int, Interval(ge=2, le=1000)] = 6
    """How many values stand for a continuous prior."""
    cost: float = 1.0
    """What a click costs. The sign is ignored, unless you add --signed-cost."""
    signed_cost: bool = False
    """Take every cost with its sign, so that a click with a negative cost pays."""
    depth_cost: float = 0.0
    """Added to a click's cost for each level of its depth."""
    parent_surcharge: float = 0.0
    """Added to a click's cost if the node's parent is shown. The root always is."""
    child_surcharge: float = 0.0
    """Added to a click's cost if one of the node's children is shown."""
    distance_cost: NonNegative = 0.0
    """Added to a click's cost for each unit of screen distance from the last click, or from the root."""
    forward_only: bool = False
    """Allow clicks only on children of shown nodes."""
    term_belief: bool = True
    """Stopping pays the best path's expected sum. If not, it pays the true sum, averaged over best paths."""
    one_path: bool = False
    """With --no-term-belief: pay for one of the best paths, drawn uniformly."""


@dataclass(frozen=True, kw_only=True)
class ExactConfig:
    max_memory: Positive | None = None
    """GB that a table of exact values may take. By default, half of this machine's memory."""


@dataclass(frozen=True, kw_only=True)
class PolicyConfig:
    policy: Annotated[str, arg(metavar="NAME|RUN|FILE")] = "optimal"
    """optimal, myopic, random, depth_first, breadth_first, best_first, bmps (untrained),
    a run of playout mouselab train, or a JSON file of weights."""
    aspiration: float | None = None
    """A forward search stops once the best path is expected to pay this much."""
    pruning: float | None = None
    """A forward search skips nodes whose best path is expected to pay this or less."""
    depth_limit: Count | None = None
    """A forward search goes no deeper."""
    gap: NonNegative | None = None
    """A forward search stops once the best path leads the next by this much."""


@dataclass(frozen=True, kw_only=True)
class PlayerConfig(PolicyConfig):
    fits: Path | None = None
    """A table that fit wrote. --policy then names one of its models, to be played as it was fitted."""

    def _code(self) -> dict[str, str]:
        return {"policy": self.policy} if code_in(self.policy) else {}


@dataclass(frozen=True, kw_only=True)
class _Random:
    seed: Natural = 0
    """Decides every random choice."""
    workers: Count = 1
    """Threads to work on. The results are the same for any number."""
    scheduler: Scheduler = None

    def _pool(self, work: Any) -> "Pool[Any, Any]":
        from playout.parallel.pool import Pool

        return Pool(work, workers=self.workers, scheduler=self.scheduler, threads=True)


@dataclass(frozen=True, kw_only=True)
class BeliefsConfig:
    belief: str | None = None
    """A value or _ for each node, as in "0 _ 8 _ _"; several go on separate lines. By default, the start."""
    beliefs: Path | None = None
    """A file with one belief a line, or a table with a column of them named state."""


@dataclass(frozen=True, kw_only=True)
class PeopleConfig:
    data: Annotated[Positional[Path | tuple[Path, ...]], arg(metavar="DATA ...")] = field(kw_only=False)
    """People's clicks: tables with a row for each trial, or JSON objects from people to their trials."""
    trials: Path | None = None
    """A JSON file of ground truths, matched by trial_id. Needed if DATA has no state_rewards."""
    block: str | None = None
    """Use only the rows of this block."""
    where: Annotated[tuple[str, ...], arg(metavar="FILTER ...")] = ()
    """Use only the rows that pass every filter, as in block=test pid!=3,17 'trial_index>=5'."""
    hover: Annotated[NonNegative | None, arg(metavar="MS")] = None
    """People saw a node by hovering on it. Count each node's first hover of at least this many ms."""


@dataclass(frozen=True, kw_only=True)
class SolveConfig(BeliefsConfig, ExactConfig, EnvConfig):
    """Solve the task exactly: V* of a belief, and Q* of each legal action."""

    picture: Path | None = None
    """Draw the belief's tree, coloured by Q*, to this .png, .svg or .pdf file."""
    tutor: Path | None = None
    """Write a JSON map from beliefs to Q* by action: for those given, those of --trials, or else all."""
    trials: Path | None = None
    """A JSON file of ground truths. The tutor's map covers every belief that can arise in them."""


@dataclass(frozen=True, kw_only=True)
class FeaturesConfig(BeliefsConfig, EnvConfig):
    """The BMPS features of each legal action."""


@dataclass(frozen=True, kw_only=True)
class QConfig(_Random, BeliefsConfig, PolicyConfig, ExactConfig, EnvConfig):
    """A policy's Q for each legal action: the expected return of taking it and then following the policy."""

    samples: Annotated[int, Interval(ge=2)] | None = None
    """Estimate each click's Q from this many rollouts, with a standard error. By default, exact."""


@dataclass(frozen=True, kw_only=True)
class SimulateConfig(_Random, PlayerConfig, ExactConfig, EnvConfig):
    """Play a policy on each trial's ground truth, or on fresh draws from the priors."""

    trials: Path | None = None
    """A JSON file of ground truths. Without it, each episode has a ground truth of its own."""
    repeats: Count | None = None
    """Episodes for each trial, and each person in --fits. By default 30, or with no trials 10,000 in all."""
    record: bool = False
    """Add each episode's clicks and state_rewards, so that fit can read the table."""


@dataclass(frozen=True, kw_only=True)
class YokedConfig(_Random, PolicyConfig, ExactConfig, EnvConfig, PeopleConfig):
    """For each of a person's clicks, the return of making it and then following a policy on that trial."""

    repeats: Count = 300
    """Rollouts for each click."""


@dataclass(frozen=True, kw_only=True)
class CompareConfig(_Random, PlayerConfig, ExactConfig, EnvConfig, PeopleConfig):
    """Where people click and when they stop, beside what a policy or fitted model does on the same trials."""

    repeats: Count = 30
    """The policy's episodes for each of people's trials."""
    by: Literal["node", "depth", "clicks", "value"] = "node"
    """The table: clicks by node or depth, trials by their clicks, or stops by the best path's value."""
    picture: Path | None = None
    """Draw all four comparisons, to this .png, .svg or .pdf file."""


@dataclass(frozen=True, kw_only=True)
class SearchConfig:
    costs: tuple[float, ...] = ()
    """The click costs to try. By default, only --cost."""
    depth_costs: tuple[float, ...] = ()
    """The depth costs to try, each with every value of the other costs. By default, only --depth-cost."""
    parent_surcharges: tuple[float, ...] = ()
    """The parent surcharges to try. By default, only --parent-surcharge."""
    child_surcharges: tuple[float, ...] = ()
    """The child surcharges to try. By default, only --child-surcharge."""
    distance_costs: tuple[NonNegative, ...] = ()
    """The distance costs to try. By default, only --distance-cost."""
    aspirations: tuple[float, ...] = ()
    """The aspiration levels to try in a forward search. By default, eight that span the rewards, and none."""
    prunings: tuple[float, ...] = ()
    """The pruning levels to try in a forward search. By default, three, and none."""
    temperature: NonNegative | None = None
    """Hold a policy's temperature at this value. By default, fitted."""
    lapse: Fraction | None = None
    """Hold the lapse rate at this value. By default, fitted."""
    starts: Count | None = None
    """Starting points in each round of a two-stage model's fit. By default 4 to 32, by the model."""
    shrink: bool = False
    """Put a weak prior on a two-stage model's weights, which keeps them finite where data are few."""

    def _code(self) -> dict[str, tuple[str, ...]]:
        models = vars(self)["models"]
        return {"models": models} if any(map(code_in, models)) else {}


@dataclass(frozen=True, kw_only=True)
class FitConfig(_Random, SearchConfig, ExactConfig, EnvConfig, PeopleConfig):
    """Fit models of people's clicks and stops, and compare them by BIC and held-out likelihood.

    Under a policy, P(action) = (1 - lapse) softmax(score / temperature) + lapse / legal actions.
    A two-stage model first stops or goes on, and then chooses a node.
    """

    models: Annotated[tuple[str, ...], arg(metavar="NAME|RUN|FILE ...")] = ("optimal", "myopic", "random")
    """Policies, or two-stage models such as best+satisfice+gap or optimal+stop. Their other parts are depth,
    breadth, expand, prob_best, prob_better, prune, limit, myopic+stop and your own FILE.py:NAME."""
    per_person: bool = False
    """Fit each pid separately, instead of everyone at once."""
    folds: Natural = 5
    """Folds of each person's trials for the held-out likelihood, or 0 for none."""
    condition: Annotated[str | None, arg(metavar="COLUMN")] = None
    """The column that says which of --envs a trial was played in."""
    envs: Annotated[tuple[str, ...], arg(metavar="VALUE=ENV ...")] = ()
    """An environment for each value of --condition, in place of --env."""


@dataclass(frozen=True, kw_only=True)
class _Fits:
    fits: Annotated[Positional[Path], arg(metavar="FITS")] = field(kw_only=False)
    """A table that fit wrote."""


@dataclass(frozen=True, kw_only=True)
class RankConfig(_Fits):
    """Compare fitted models: by BIC, and over people by random effects and held-out likelihood."""

    evidence: Literal["bic", "heldout"] = "bic"
    """What stands for a model's log evidence in the random effects: -BIC / 2, or the held-out likelihood."""


@dataclass(frozen=True, kw_only=True)
class RecoverConfig(_Random, SearchConfig, ExactConfig, EnvConfig, _Fits):
    """Simulate people from fitted models, and fit them again to see if models and parameters come back.

    A cost that is given no grid is sought among its values in FITS.
    """

    models: Annotated[tuple[str, ...], arg(metavar="NAME ...")] = ()
    """The models to simulate and to fit. By default, all in FITS."""
    people: Count | None = None
    """How many to simulate from each model, drawn from its rows. By default, one for each row."""
    repeats: Count = 40
    """Trials for each simulated person, on fresh draws from the priors."""


_SEARCH: dict[str, Any] = {"steps": 60, "batch_size": 100_000, "form": "stop", "objective": "return"}
_NETWORKS = {
    name: own | {"steps": 100, "batch_size": 512, "width": 128} | ({"gamma": 1.0} if "gamma" in own else {})
    for name, own in (POLICY_LEARNERS | Q_LEARNERS | ES_LEARNER).items()
}


@dataclass(frozen=True, kw_only=True)
class MouselabConfig(ESConfig, training.QConfig, LearnConfig, RunConfig, EnvConfig):
    """Find BMPS weights by Bayesian search, or train a network on the same task."""

    learner: Literal["bayes", "ppo", "rloo", "grpo", "q", "double-q", "sarsa", "mc", "es"] = "bayes"
    """bayes searches for BMPS weights, trying one set in each update. The others train a network."""
    batch_size: Count | None = None  # type: ignore[assignment]
    form: Literal["stop", "cost"] | None = None
    """Weigh clicks against a score for stopping (five weights) or against their cost (four)."""
    objective: Literal["return", "yoked"] | None = None
    """Maximise the expected return, or the mean q of rollouts yoked to the clicks in --data."""
    data: Path | None = None
    """People's clicks, for the yoked objective."""
    trials: Path | None = None
    """A JSON file of ground truths, if --data has no state_rewards."""
    block: str | None = None
    """Use only the rows of --data in this block."""
    width: Count | None = None
    """Units in each of the network's two hidden layers."""

    _unsuited: ClassVar[dict[str, str]] = {"buffers": GRADED}
    _learners: ClassVar[Learners] = {
        "bayes": _SEARCH | dict.fromkeys(["data", "trials", "block"]),
        **_NETWORKS,
    }
