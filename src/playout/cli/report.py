"""`playout report`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, arg

from playout.cli.command import Command
from playout.cli.parsing import Options


@dataclass(frozen=True, kw_only=True)
class _Config:
    """Write one self-contained HTML page about a run, or compare several.

    Runs that differ only in seed are pooled. No model is loaded, and none of a run's code is run.
    """

    runs: Annotated[
        Positional[tuple[Path, ...]], arg(metavar="RUN ...", help_behavior_hint="(required)")
    ] = ()
    """Run folders, finished or not, or tables that mouselab fit wrote."""


@dataclass(frozen=True, kw_only=True)
class _Options(Options):
    out: Annotated[Path | None, arg(metavar="FILE")] = None
    """The .html file. By default, a single run's own report.html, and otherwise report.html here."""


def _report(config: _Config, options: _Options) -> None:
    from playout import write_report

    out = write_report(*config.runs, out=options.out)
    options.show({"out": str(out)}, f"Wrote {out}")


COMMANDS = {"report": Command("write a page about a run, or compare runs", _Config, _Options, _report)}
