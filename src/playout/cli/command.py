"""What a command is, and the options that several share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from tyro.conf import Positional, UseAppendAction, arg

from playout.cli.parsing import Options
from playout.cli.printing import print_run
from playout.trainer.config import RunConfig

if TYPE_CHECKING:
    from playout.api.run import Run


class Command(NamedTuple):
    summary: str
    config: type
    options: type[Options]
    run: Callable[[Any, Any], None]
    """Takes the config and the options. It imports the heavy parts only when it is called."""
    shared: bool = False
    """Whether the ranks of a torchrun divide its work. If not, the first does it all."""


@dataclass(frozen=True, kw_only=True)
class TrustOptions(Options):
    trust_code: bool = False
    """Import the Python code that the run or the config file names."""


@dataclass(frozen=True, kw_only=True)
class TrainOptions(TrustOptions):
    out: Path | None = None
    """The folder for the run. By default, a free name under runs/."""


@dataclass(frozen=True, kw_only=True)
class RunOptions(TrustOptions):
    run: Annotated[Positional[Path], arg(metavar="RUN")]
    """A run folder."""
    code: Annotated[UseAppendAction[tuple[str, ...]], arg(metavar="MODULE:NAME")] = ()
    """If the run names Python code, that name again (or its new name, if it has moved)."""
    device: str | None = None
    """A torch device. auto is CUDA if there is any, and otherwise the CPU."""

    def load(self) -> "Run":
        from playout.api.run import opened, stored_config, workspace_of
        from playout.io.folder import RunFolder

        config = stored_config(folder := RunFolder(self.run), self.code, self.trust_code)
        workspace = workspace_of(folder.read()["domain"], config, folder, self.device or "auto", self.ranks)
        workspace.backend, workspace.show_progress = replace(workspace.backend, shard=False), True
        return opened(workspace)


@dataclass(frozen=True, kw_only=True)
class TableOptions(Options):
    out: Path | None = None
    """Write a .parquet, .csv, .tsv or .jsonl table. If that is cut short, the same command goes on."""


def training(summary: str, config: type[RunConfig]) -> Command:
    return Command(summary, config, TrainOptions, _train, shared=True)


def _train(config: RunConfig, options: TrainOptions) -> None:
    from playout import train

    print_run(train(config, options.out, progress=True), options)
