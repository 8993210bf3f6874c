from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from annotated_types import Interval
from tyro.conf import Positional, arg

from playout.io.objects import names_object
from playout.io.settings import Count, Natural, NonNegative
from playout.trainer.config import ESConfig, LearnConfig, QConfig, RewardTimeout, RunConfig
from playout.trainer.defaults import ES_LEARNER, GRADED, POLICY_LEARNERS, Q_LEARNERS, Learners

LogFormat = Literal["auto", "table", "yandex", "mind", "letor", "npz"]
GeneratorKind = Literal["pointer", "gru", "mlp"]
EvaluatorKind = Literal["gru", "bigru", "transformer", "pointwise"]
Headline = Literal["auto", "judge", "off-policy"]
File = Annotated[Path | None, arg(metavar="FILE")]
Columns = Annotated[tuple[str, ...], arg(metavar="NAME [NAME ...]")]


@dataclass(frozen=True, kw_only=True)
class _Table:
    """How a log is read."""

    log: Annotated[Positional[Path], arg(metavar="LOG")]
    """A table with a row for each candidate; or a Yandex, MIND or LETOR file; or a folder of npz shards."""
    log_format: LogFormat = "auto"
    """The layout of the log. auto goes by its name and its first line."""
    allow_pickle: bool = False
    """Read the pickled arrays in npz shards."""
    items: File = None
    """A table with a row for each item, whose columns are joined to the log by the item column."""
    users: File = None
    """A table with a row for each user, joined by user_id, or else by its first column that the log has."""
    list_column: str = "list_id"
    """The column that names a row's list."""
    position_column: str = "position"
    """The column with a row's place in its list. Empty marks a candidate that was not shown."""
    item_column: str = "item_id"
    """The column that names a row's item."""
    click_column: str = "click"
    """The column with the user's response: 0 or 1, or any number from 0 up."""
    propensity_column: str | None = None
    """The chance of that item at that position. By default propensity or propensity_score, if any."""
    time_column: str | None = None
    """What --split time goes by. By default time, timestamp, datetime or date, if any."""
    session_column: str | None = None
    """Lists of one session stay in one split. By default session_id or session, if any."""
    query_column: str | None = None
    """Intervals resample these, not lists. By default query_id, query, qid or user_id, if any."""
    user_columns: Columns = ()
    """Features of the user or the request, besides those found to be the same throughout each list."""
    categorical_columns: Columns = ()
    """Features that are categories, though they look like numbers."""
    ignore_columns: Columns = ()
    """Columns that are no features, such as those only known after the click."""


@dataclass(frozen=True, kw_only=True)
class _Ranker:
    """What is known of the ranker that wrote the log, and what the new lists are compared with."""

    score_column: str | None = None
    """The score, or the rank, by which the logging ranker ordered each list."""
    propensity_kind: Literal["sequential", "item-position"] | None = None
    """Whether a propensity is given the items above, or whatever they are, as in the Open Bandit data.
    By default item-position for a column named propensity_score, and otherwise sequential."""
    baseline_column: str | None = None
    """The ranks, from 1, that a lift is measured against. By default, the logged order."""


@dataclass(frozen=True, kw_only=True)
class _Log:
    """What both ways of training share: how the log is split, and the size of the networks."""

    split: Literal["random", "time"] = "random"
    """How whole lists are held out. time takes the latest, or with no time column the last in the file."""
    test_share: Annotated[float, Interval(gt=0, lt=1)] = 0.2
    """The share of the lists that is held out to judge the result."""
    test_log: Path | None = None
    """A second log to hold out instead."""
    k: Count | None = None
    """The most items in a list. By default, as in the longest logged list; 10 for MIND and LETOR."""
    expand: NonNegative | None = None
    """Items that a training list borrows from others, for each it showed. By default 1, or 0 if the log
    has candidates that were not shown."""
    from_logs: bool = False
    """Learn from the logged lists and their real responses, and play none."""
    generator: GeneratorKind | None = None
    """The network that builds lists. By default pointer, or mlp for MIND and LETOR."""
    width: Count = 32
    """Units in each hidden layer."""
    fit_steps: Count | None = None
    """Optimiser steps for each click model. By default, from the size of the log."""
    judges: Annotated[int, Interval(ge=2)] = 8
    """How many click models judge a generator, each fitted to its own resample of the held-out lists."""


_VALUES = {"learning_rate": 5e-3, "minibatches": 2, "gamma": 1.0, "epsilon": 0.2, "target_every": 20}
_POLICY = {"learning_rate": 1e-2, "entropy": 0.003, "first_entropy": None, "samples_per_problem": 4}
_ROUND = {"learning_rate": 5e-3, "epsilon": 0.1}


@dataclass(frozen=True, kw_only=True)
class SlateConfig(ESConfig, _Ranker, _Log, _Table, QConfig, LearnConfig, RunConfig):
    """Fit a click model to a log, build the lists that it likes best, and estimate their lift.

    The estimate comes from held-out lists, and is given only if the log can tell position from merit.
    """

    learner: Literal[
        "auto", "search", "rloo", "ppo", "grpo", "q", "double-q", "sarsa", "mc", "es", "supervised"
    ] = "auto"
    """search builds each list by beam search, and the others train a generator. auto is search; rloo if a
    setting of generators is given; q with --from-logs; supervised for MIND and LETOR."""
    rules: File = None
    """A TOML file of items to pin, values to exclude and categories to cap."""
    first_entropy: NonNegative | None = None
    """Weight of the entropy bonus at the start, from which it falls to --entropy. By default 0.05, or
    if --entropy is given, that throughout."""
    evaluator: EvaluatorKind | None = None
    """The click model that rewards a generator. By default bigru, or pointwise for MIND and LETOR."""
    evaluators: Count = 2
    """How many evaluators to fit. The reward is their mean."""
    pessimism: NonNegative = 0.0
    """Take this many times the evaluators' standard deviation off the reward."""
    kl_coef: NonNegative | None = None
    """The KL penalty: the cost of each nat of KL from a reference model of the logging policy."""
    select_by: Literal["evaluator", "judge"] = "evaluator"
    """Whose opinion of the validation lists picks the weights to keep."""
    best_of: Count | None = None
    """Serve the evaluator's pick of this many lists. By default a beam of 16 for search; for a generator 2,
    or 1 with --from-logs, --kl-coef or --pessimism, and for MIND and LETOR."""
    headline: Headline = "auto"
    """Which estimate leads. auto is the doubly robust one if enough logged lists match, else the judge's."""
    batch_size: Count = 128
    eval_every: Count = 50
    checkpoint_every: Count = 50

    _unsuited: ClassVar[dict[str, str]] = {"buffers": GRADED}
    _learners: ClassVar[Learners] = {
        "search": {"learning_rate": 2e-2},
        "rloo": POLICY_LEARNERS["rloo"] | _POLICY,
        "grpo": POLICY_LEARNERS["grpo"] | _POLICY,
        "ppo": POLICY_LEARNERS["ppo"] | _POLICY | {"epochs": 1, "minibatches": 2, "gamma": 1.0, "lam": 0.9},
        **{
            name: own | _VALUES | {"samples_per_problem": 2, "memory": 50} for name, own in Q_LEARNERS.items()
        },
        **ES_LEARNER,
        "supervised": {"learning_rate": 1e-2},
    }

    def _defaults(self) -> dict[str, Any]:
        steps = {"search": 250, "rloo": 1000, "ppo": 1000, "grpo": 1000, "es": 200}
        return {"steps": steps.get(self.learner, 700)}


@dataclass(frozen=True, kw_only=True)
class SlateOnlineConfig(_Log, _Table, QConfig, LearnConfig, RunConfig):
    """Train a policy that sees the user's response to each item, in rounds against a frozen simulator.

    An update is a round: collect episodes, train one pass on them, and test greedily.
    """

    learner: Literal["mbcal", "supervised", "q", "double-q", "sarsa", "mc"] = "mbcal"
    """How the policy learns. supervised takes the item with the highest predicted response."""
    simulator: Annotated[str, arg(metavar="{gru,lstm,MODULE:NAME}")] = "gru"
    """A network to fit to the log, or a function f(list_ids, items, responses) of your own."""
    round_batches: Count = 40
    """Batches of episodes in a round."""
    reward_timeout: RewardTimeout = None
    batch_size: Count = 256
    eval_every: Count = 1
    checkpoint_every: Count = 1

    _unsuited: ClassVar[dict[str, str]] = {
        "buffers": GRADED,
        "*": "the rounds learn from lists that another policy showed, which it cannot; see slate train",
    }
    _learners: ClassVar[Learners] = {
        **{
            name: _ROUND | {"gamma": 0.9, "target_every": 20, "lam": 0.0}
            for name in ("q", "double-q", "sarsa")
        },
        "mc": _ROUND | {"gamma": 0.9, "target_every": 20},
        "mbcal": _ROUND | {"gamma": 0.9},
        "supervised": _ROUND,
    }

    def _defaults(self) -> dict[str, Any]:
        return {"steps": 20}

    def _code(self) -> dict[str, str]:
        return {"simulator": self.simulator} if names_object(self.simulator) else {}


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(_Ranker, _Table):
    """Estimate the clicks that any ranking of a log's candidates would get, and its lift.

    The ranking must not have been trained on these clicks.
    """

    rank_column: str
    """Each row's place in the ranking to judge, from 1. Empty for a candidate that it leaves out."""
    k: Count | None = None
    """The most items in a list. By default, as in the longest logged list."""
    headline: Headline = "auto"
    """Which estimate leads. auto is the off-policy one if enough logged lists match, else the judge's."""
    seed: Natural = 0
    """Decides every random choice."""


LogConfig = SlateConfig | SlateOnlineConfig
ReadConfig = LogConfig | EvaluateConfig
