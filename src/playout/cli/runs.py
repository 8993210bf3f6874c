"""The commands that work on a run of any kind."""

from dataclasses import dataclass
from typing import Annotated, Any

from tyro.conf import arg

from playout.cli.command import Command, RunOptions, TableOptions
from playout.cli.printing import print_run, print_samples
from playout.io.settings import Count
from playout.trainer.config import EvalConfig, SampleConfig


@dataclass(frozen=True, kw_only=True)
class _Sample(TableOptions, RunOptions):
    """Play episodes with a run's policy.

    The temperature is 1 unless you give one or --greedy. --nsamples 0 goes on until interrupted.
    """


@dataclass(frozen=True, kw_only=True)
class _Eval(RunOptions):
    """Measure a run's policy, with a 95% interval.

    Unless you give a temperature, it acts greedily, or writes text at the temperature it was trained at.
    """


@dataclass(frozen=True, kw_only=True)
class _Resume(RunOptions):
    """Go on with a run from its last checkpoint. It ends as it would have if never stopped."""


@dataclass(frozen=True, kw_only=True)
class _ResumeConfig:
    steps: Count | None = None
    """Train to this many updates in all, instead of to the run's own end."""
    workers: Count | None = None
    """Processes to work on, instead of the run's own number (es)."""
    scheduler: Annotated[str | None, arg(metavar="ADDRESS")] = None
    """Work on the Dask cluster that has this scheduler. A run never remembers one (es)."""


def _sample(config: SampleConfig, options: _Sample) -> None:
    print_samples(lambda: options.load()._player(config), config.problems, options.out, options.json)


def _eval(config: EvalConfig, options: _Eval) -> None:
    run = options.load()
    result = run._evaluate(config)
    options.show(result._as_dict(), run._recipe.describe(result))


def _resume(config: _ResumeConfig, options: _Resume) -> None:
    from playout import resume

    consent: dict[str, Any] = {"code": options.code, "trust_code": options.trust_code}
    print_run(resume(options.run, **vars(config), device=options.device, progress=True, **consent), options)


COMMANDS = {
    "sample": Command("play episodes with a run's policy", SampleConfig, _Sample, _sample, shared=True),
    "eval": Command(
        "measure a run's policy, with a confidence interval", EvalConfig, _Eval, _eval, shared=True
    ),
    "resume": Command("go on with a run that was stopped", _ResumeConfig, _Resume, _resume, shared=True),
}
