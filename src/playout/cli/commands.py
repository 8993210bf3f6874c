"""The commands. Each imports the heavy parts only when it runs."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from tyro.conf import Positional, UseAppendAction, arg

from playout.cli.parsing import Options
from playout.cli.printing import print_run, print_samples
from playout.domains.custom import TaskConfig
from playout.domains.gym import GymConfig
from playout.domains.maze import MazeConfig
from playout.domains.text import TextSampleConfig
from playout.engine.config import LearnConfig, RunPlayConfig
from playout.runtime.config import Count
from playout.runtime.terminal import printable

if TYPE_CHECKING:
    from playout.engine.play import Player

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class _Trust(Options):
    trust_code: bool = False
    """Import the Python code that the run or the config file names."""


@dataclass(frozen=True, kw_only=True)
class _Train(_Trust):
    out: Path | None = None
    """The folder for the run. By default, a free name under runs/."""


@dataclass(frozen=True, kw_only=True)
class _OnRun(_Trust):
    run: Annotated[Positional[Path], arg(metavar="RUN")]
    """A run folder."""
    code: Annotated[UseAppendAction[tuple[str, ...]], arg(metavar="MODULE:NAME")] = ()
    """If the run names Python code, that name again (or its new name, if it has moved)."""
    device: str | None = None
    """A torch device. auto is CUDA if there is any, and otherwise the CPU."""


@dataclass(frozen=True, kw_only=True)
class _Table(Options):
    out: Path | None = None
    """Write a .parquet, .csv, .tsv or .jsonl table. If that is cut short, the same command goes on."""


@dataclass(frozen=True, kw_only=True)
class _Sample(_Table, _OnRun):
    """Play episodes with a run's policy.

    The temperature is 1 unless you give one or --greedy. --nsamples 0 goes on until interrupted.
    """


@dataclass(frozen=True, kw_only=True)
class _Eval(_OnRun):
    """Measure a run's policy, with a 95% interval. It acts greedily unless you give a temperature."""


@dataclass(frozen=True, kw_only=True)
class _Resume(_OnRun):
    """Go on with a run from its last checkpoint. It ends as it would have if never stopped."""


@dataclass(frozen=True, kw_only=True)
class _ResumeConfig:
    steps: Count | None = None
    """Train to this many updates in all, instead of to the run's own end."""


def _train(config: LearnConfig, options: _Train) -> None:
    from playout import train

    print_run(train(config, options.out, progress=True), options.json)


def _resume(config: _ResumeConfig, options: _Resume) -> None:
    from playout import resume

    consent: dict[str, Any] = {"code": options.code, "trust_code": options.trust_code}
    print_run(
        resume(options.run, steps=config.steps, device=options.device, progress=True, **consent), options.json
    )


def _play(config: RunPlayConfig, options: _OnRun, greedy: bool) -> "Player":
    from playout import Greedy, Sample, load

    run = load(options.run, code=options.code, trust_code=options.trust_code, device=options.device or "auto")
    return run._player(config, Greedy() if greedy else Sample(), show_progress=True)


def _sample(config: RunPlayConfig, options: _Sample) -> None:
    print_samples(lambda: _play(config, options, greedy=False), config.problems, options.out, options.json)


def _eval(config: RunPlayConfig, options: _Eval) -> None:
    result = _play(config, options, greedy=True).evaluate()
    print(json.dumps(result._as_dict()) if options.json else printable(str(result)))


def _sample_text(config: TextSampleConfig, options: _Table) -> None:
    from playout.domains.text.sampling import make_player

    def start() -> "Player":
        player = make_player(config, show_progress=True)
        log.info(
            "%s", ", ".join(f"{key} {value}" for key, value in vars(config).items() if value is not None)
        )
        return player

    print_samples(start, config.prompts, options.out, options.json)


class Command(NamedTuple):
    summary: str
    config: type
    options: type[Options]
    run: Callable[[Any, Any], None]


COMMANDS = {
    "demo": Command("train a maze policy in seconds, with no download", MazeConfig, _Train, _train),
    "gym train": Command("train on a Gymnasium environment", GymConfig, _Train, _train),
    "task train": Command("train on a task of your own", TaskConfig, _Train, _train),
    "text sample": Command("continue prompts with a language model", TextSampleConfig, _Table, _sample_text),
    "sample": Command("play episodes with a run's policy", RunPlayConfig, _Sample, _sample),
    "eval": Command("measure a run's policy, with a confidence interval", RunPlayConfig, _Eval, _eval),
    "resume": Command("go on with a run that was stopped", _ResumeConfig, _Resume, _resume),
}
