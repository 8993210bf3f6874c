"""The settings of the inline commands."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from annotated_types import Interval
from tyro.conf import Positional, arg

from playout.io.settings import Count, Natural, NonNegative, Positive
from playout.trainer.config import ESConfig, RunConfig, Scheduler, Workers
from playout.trainer.defaults import ES_DEFAULTS, Learners

Share = Annotated[float, Interval(ge=0, lt=1)]
TIMEOUT = 300.0
SIZES: dict[str, dict[str, Any]] = {
    "compact": {"hidden": (64, 32), "quantiles": 256},
    "reference": {"hidden": (64, 64, 64, 64), "quantiles": 1000},
}


@dataclass(frozen=True, kw_only=True)
class CorpusConfig:
    """Compile C and C++ as far as the inliner, and keep the bitcode for train, tune and eval.

    If it is cut short, the same command goes on.
    """

    sources: Annotated[Positional[tuple[Path, ...]], arg(metavar="SOURCE")]
    """The log of a build through playout-cc, which has its link too; a compile_commands.json, or its folder,
    for each project; source files, which make one project; or corpora to merge."""
    program: str | None = None
    """Which link to take from a log that has several: the name of its output."""
    flags: str = ""
    """Added to every compile, as in --flags="-Iinclude -std=c++17"."""
    project: str | None = None
    """Make it all one project of this name. By default, each project has its folder's name."""
    exclude: Annotated[tuple[str, ...], arg(metavar="PATTERN [PATTERN ...]")] = ()
    """Leave out the sources whose paths end like this, as in 'tests/*'."""
    clang: str | None = None
    """The compiler. By default PLAYOUT_CLANG, or the commands' own clang, or the newest on PATH."""
    split: Literal["auto", "project", "module"] = "auto"
    """What is held out whole. auto is project if there are five or more."""
    dev_share: Share = 0.15
    """The share that is held out for validation, which selects the policy."""
    test_share: Share = 0.2
    """The share that is held out to test the result."""
    seed: Natural = 0
    """Decides the split."""
    timeout: Positive = TIMEOUT
    """Seconds after which a compile counts as hung."""
    workers: Count = 1
    """Processes to compile on. The results are the same for any number."""


@dataclass(frozen=True, kw_only=True)
class _OnCorpus:
    corpus: Annotated[Positional[Path], arg(metavar="CORPUS")]
    """A folder from `playout inline corpus`."""
    code_weight: NonNegative = 1.0
    """Minimise linked text plus this much of its machine code. A corpus with a link counts only text."""
    timeout: Positive = TIMEOUT
    """Seconds after which a compile counts as hung."""


@dataclass(frozen=True, kw_only=True)
class TuneConfig(_OnCorpus):
    """Search for the decisions that make a corpus's program smallest, and store them for playout-cc.

    What has been found is saved as it goes. The same command goes on from there.
    """

    workers: Workers = 1
    scheduler: Scheduler = None
    minutes: Positive = 10.0
    """How long to search. Compiles under way are finished, and then the result is measured."""
    rounds: Natural | None = None
    """Stop after this many rounds of the search, if that comes first. The result is then repeatable."""
    policy: Path | None = None
    """The run to start from. By default, a policy that comes with Playout."""
    seed: Natural = 0
    """Decides every random choice."""


@dataclass(frozen=True, kw_only=True)
class ExportConfig:
    """Write tuned decisions as a shell script, DIR/cc, that takes the place of playout-cc.

    A project can commit the folder, and then builds with no Python.
    """

    tuned: Annotated[Positional[Path], arg(metavar="TUNED")]
    """A folder from `playout inline tune`."""


@dataclass(frozen=True, kw_only=True)
class SummaryConfig:
    """Say how many files playout-cc acted on in a build, and why not on the others."""

    log: Annotated[Positional[Path], arg(metavar="LOG")]
    """The file that PLAYOUT_LOG named during the build."""


@dataclass(frozen=True, kw_only=True)
class InlineConfig(_OnCorpus, ESConfig, RunConfig):
    """Train an inlining policy for playout-cc: imitate what a search finds, then run evolution strategies.

    --steps counts the updates of evolution strategies.
    """

    learner: Literal["es"] = "es"
    """How the policy is improved after the search."""
    network: Literal["compact", "reference"] = "compact"
    """compact corrects a prior that agrees with clang. reference is MLGO's, and begins by cloning clang."""
    hidden: Annotated[tuple[Count, ...] | None, arg(metavar="WIDTH [WIDTH ...]")] = None
    """The widths of the hidden layers."""
    quantiles: Count | None = None
    """How many to keep of each feature."""
    search_steps: Natural | None = None
    """Updates that learn from searching 12 modules each. By default, enough for 4 passes, up to 100."""
    learning_rate: Positive | None = None
    """The optimiser's step size."""
    batch_size: Count = 1
    """Modules on which each direction is tried."""
    eval_every: Count = 5
    """Updates between evaluations on the validation modules, which select the policy to keep."""
    checkpoint_every: Count = 1
    """Updates between checkpoints."""
    device: str = "cpu"
    """A torch device. The time goes to compiling, so a GPU gains nothing."""

    population_batch: ClassVar[None] = None  # type: ignore[misc]
    _learners: ClassVar[Learners] = {"es": ES_DEFAULTS | {"steps": 20, "sigma": 0.05, "learning_rate": 0.001}}
    _unsuited: ClassVar[dict[str, str]] = {"*": "an episode is a run of clang, which only returns a size"}
    _variants: ClassVar[dict[str, tuple[Any, ...]]] = {"network": tuple(SIZES)}

    def _defaults(self) -> dict[str, Any]:
        return SIZES[self.network]
