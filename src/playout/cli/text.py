"""The commands for language models."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from tyro.conf import Positional, Suppress, arg

from playout.cli.parsing import Command, Options
from playout.cli.runs import TableOptions, TrustOptions, print_samples
from playout.domains.text import TextSampleConfig, export
from playout.domains.text.servers.launch import ServeConfig, serve
from playout.io.terminal import logger

if TYPE_CHECKING:
    from playout.trainer.play import Player

log = logger(__name__)


@dataclass(frozen=True, kw_only=True)
class _Sample(TableOptions, TrustOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class _Export(Options):
    """Write a run's language model or reward model for plain transformers, with any adapters merged in."""

    run: Annotated[Positional[Path], arg(metavar="RUN")]
    """A run of `playout text train`, `sft`, `dpo` or `reward`."""
    trust_remote_code: bool = False
    """Run the code that comes with the model, if it has any."""


@dataclass(frozen=True, kw_only=True)
class _ExportConfig:
    out: Path
    """A new folder for the model."""


@dataclass(frozen=True, kw_only=True)
class _Serve(Options):
    json: Suppress[bool] = False
    passed_on: Suppress[Sequence[str]] = ()
    """The arguments that are not Playout's."""


def _serve(config: ServeConfig, options: _Serve) -> None:
    serve(config, options.passed_on)


def _export(config: _ExportConfig, options: _Export) -> None:
    export(options.run, config.out, trust_remote_code=options.trust_remote_code)
    options.show({"out": str(config.out)}, f"Wrote the model to {config.out}; transformers can load it.")


def _sample(config: TextSampleConfig, options: _Sample) -> None:
    def start() -> "Player":
        from playout.domains.text.sampling import make_player

        player = make_player(config, options.ranks, show_progress=True)
        log.info(
            "%s", ", ".join(f"{key} {value}" for key, value in vars(config).items() if value is not None)
        )
        return player

    print_samples(start, config.prompts, options)


COMMANDS = {
    "text sample": Command(
        "continue prompts with a language model", TextSampleConfig, _Sample, _sample, shared=True
    ),
    "text serve": Command("start vLLM, for --server to sample on", ServeConfig, _Serve, _serve),
    "text export": Command("write a tuned model for plain transformers", _ExportConfig, _Export, _export),
}
