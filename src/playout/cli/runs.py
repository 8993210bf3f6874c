"""The commands that make a run of any kind or work on one, and what they print."""

import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from tyro.conf import Positional, UseAppendAction, arg

from playout.cli.parsing import Command, Options
from playout.domains.registry import KINDS, config_type
from playout.domains.text.labelling.config import Host, Port
from playout.errors import printable
from playout.io.settings import Count
from playout.io.terminal import counted, decimals, logger
from playout.trainer.config import EvalConfig, RunConfig, SampleConfig, Servers

if TYPE_CHECKING:
    from playout.api.run import Run
    from playout.trainer.play import Player
    from playout.trainer.results import Verdict

log = logger(__name__)

LogTo = Annotated[
    Literal["wandb", "mlflow"] | None,
    arg(help="Also send the settings and metrics to this tracker, as its environment variables direct."),
]
_GAP = 4
_DEMO = """This policy was trained to follow instructions through mazes that it cannot see.
Its success is the share of mazes in which it reaches the goal."""


@dataclass(frozen=True, kw_only=True)
class TrustOptions(Options):
    trust_code: bool = False
    """Import the Python code that the run or the config file names."""


@dataclass(frozen=True, kw_only=True)
class TableOptions(Options):
    out: Path | None = None
    """Write a .parquet, .csv, .tsv or .jsonl table. If that is cut short, the same command goes on."""


@dataclass(frozen=True, kw_only=True)
class _Train(TrustOptions):
    out: Path | None = None
    """The folder for the run. By default, a free name under runs/."""
    log_to: LogTo = None


@dataclass(frozen=True, kw_only=True)
class _OnRun(TrustOptions):
    run: Annotated[Positional[Path], arg(metavar="RUN")]
    """A run folder."""
    code: Annotated[UseAppendAction[tuple[str, ...]], arg(metavar="MODULE:NAME")] = ()
    """If the run names Python code, that name again (or its new name, if it has moved)."""
    device: str | None = None
    """A torch device. By default CUDA if there is any, and otherwise the CPU."""

    def load(self, later: bool = False) -> "Run":
        from playout.api.consent import stored_config
        from playout.api.run import opened, workspace_of
        from playout.io.folder import RunFolder

        config = stored_config(folder := RunFolder(self.run), self.code, self.trust_code, later=later)
        workspace = workspace_of(folder.read()["domain"], config, folder, self.device or "auto", self.ranks)
        workspace.backend, workspace.show_progress = replace(workspace.backend, shard=False), True
        return opened(workspace)


@dataclass(frozen=True, kw_only=True)
class _Sample(TableOptions, _OnRun):
    """Play episodes with a run's policy. --nsamples 0 goes on until interrupted."""


@dataclass(frozen=True, kw_only=True)
class _Eval(_OnRun):
    """Measure a run's policy, with a 95% confidence interval."""


@dataclass(frozen=True, kw_only=True)
class _Export(_OnRun):
    """Write a run's policy as an ONNX file, which runs without Python."""


@dataclass(frozen=True, kw_only=True)
class _ExportConfig:
    out: Annotated[Path, arg(metavar="FILE")]
    """The .onnx file."""


@dataclass(frozen=True, kw_only=True)
class _Resume(_OnRun):
    """Go on with a run from its last checkpoint. It ends as it would have if never stopped."""

    device: str | None = None
    """A torch device. By default, the run's own."""
    log_to: LogTo = None


@dataclass(frozen=True, kw_only=True)
class _ResumeConfig:
    steps: Count | None = None
    """Train to this many updates in all. By default, the run's own number."""
    workers: Count | None = None
    """Processes to work on (es). By default, the run's own number."""
    scheduler: Annotated[str | None, arg(metavar="ADDRESS")] = None
    """Work on the Dask cluster that has this scheduler. A run never remembers one (es)."""
    server: Servers = ()
    max_batch_tokens: Count | None = None
    """The most tokens in a training pass (text). By default, the run's own number."""
    host: Host = None
    port: Port = None


@dataclass(frozen=True, kw_only=True)
class _ReportConfig:
    """Write one self-contained HTML page about a run, or compare several.

    Runs that differ only in seed are pooled. No model is loaded, and none of a run's code is run.
    """

    runs: Annotated[
        Positional[tuple[Path, ...]], arg(metavar="RUN ...", help_behavior_hint="(required)")
    ] = ()
    """Run folders, finished or not, or tables that mouselab fit wrote."""


@dataclass(frozen=True, kw_only=True)
class _Report(Options):
    out: Annotated[Path | None, arg(metavar="FILE")] = None
    """The .html file. By default, a single run's own report.html, and otherwise report.html here."""


def _train(config: RunConfig, options: _Train, remark: str = "") -> None:
    from playout import train

    _print_run(train(config, options.out, progress=True, log_to=options.log_to), options, remark)


def _resume(config: _ResumeConfig, options: _Resume) -> None:
    from playout import resume

    passed: dict[str, Any] = {"code": options.code, "trust_code": options.trust_code}
    passed |= {"log_to": options.log_to}
    _print_run(resume(options.run, **vars(config), device=options.device, progress=True, **passed), options)


def _sample(config: SampleConfig, options: _Sample) -> None:
    print_samples(lambda: options.load()._player(config), config.problems, options)


def _eval(config: EvalConfig, options: _Eval) -> None:
    run = options.load()
    result = run._evaluate(config)
    cases = f"the problems in {config.problems}" if config.problems else "its own test problems"
    meaning = " The interval is for its mean on all problems like them." * bool(result.ci95)
    closing = f"That is how {options.run} does on {cases}.{meaning}"
    options.show(result._as_dict(), f"{run._recipe.describe(result)}\n{closing}")


def _export(config: _ExportConfig, options: _Export) -> None:
    options.load(later=True).export(config.out)
    options.show({"out": str(config.out)}, f"Wrote {config.out}; onnxruntime gets the same numbers from it.")


def _report(config: _ReportConfig, options: _Report) -> None:
    from playout import write_report

    out = write_report(*config.runs, out=options.out)
    options.show({"out": str(out)}, f"Wrote {out}; open it in a browser.")


def _print_run(run: "Run", options: Options, remark: str = "") -> None:
    """What a finished run achieved."""
    from playout.trainer.recipe import examples
    from playout.trainer.results import SELECTED, SPLITS, Evaluation, read_findings

    if not options.ranks.leads:
        return
    recipe, folder = run._recipe, run._workspace.folder
    manifest = folder.read()
    steps, selected, result = manifest["step"], manifest["selected"]["step"], manifest["result"]
    if options.json:
        print(json.dumps({"run": str(run.path), "steps": steps, "selected_step": selected, **result}))
        return
    findings, split = read_findings(folder), recipe.split()
    shown = Evaluation._from_dict(result | ({"ci95": None} if split == "dev" else {}))
    lines = [
        _side_by_side(examples(recipe.player), shutil.get_terminal_size().columns),
        "",
        f"{SPLITS[split]}: {recipe.describe(shown)}",
        "",
        *remark.splitlines(),
        *[SELECTED] * (split == "dev"),
        *([_outcome(findings.verdict)] if findings else []),
        f"Kept the weights of update {selected} of {steps}. Open {folder.report} to see how it learned.",
    ]
    print(printable("\n".join(lines).lstrip("\n")))


def _outcome(verdict: "Verdict") -> str:
    """The report's headline, with the figures behind it."""
    from playout.report.page import conclusion

    form = decimals(verdict.result.value, percent=True) if verdict.percent else ".4g"
    baseline = verdict.baseline
    against = f", against {baseline.value:{form}} ({baseline.label})" if baseline else ""
    return f"{conclusion(verdict)[0]}: {verdict.measure} {verdict.result.value:{form}}{against}."


def print_samples(start: Callable[[], "Player"], source: Path | None, options: TableOptions) -> None:
    """Episodes as drawings, as JSON, or in the table `--out`. `source` is the file of their problems."""
    from playout.io.tables import check_destination

    if (out := options.out) is not None:
        check_destination(out, source)
    player = start()
    if out is not None:
        player.write(out)
        words = f"Wrote {counted(player.total, 'episode')} to {out}, one to a row."
        options.show({"episodes": player.total, "out": str(out)}, words)
    elif options.json:
        print(json.dumps({"episodes": player.total, "samples": player.table().to_dicts()}))
    else:
        for drawing in player.drawings():
            print(printable(drawing), flush=True)
        log.info("Played %s. To keep a table of them, add --out FILE.csv.", counted(player.total, "episode"))


def _side_by_side(drawings: Sequence[str], columns: int) -> str:
    """Drawings of several lines, as many to a row as fit; those of one line, one below the other."""
    blocks = [drawing.split("\n") for drawing in drawings]
    if all(len(block) == 1 for block in blocks):
        return "\n".join(drawings)
    width = max(len(line) for block in blocks for line in block) + _GAP
    across = max((columns + _GAP) // width, 1)
    bands = [zip_longest(*blocks[i : i + across], fillvalue="") for i in range(0, len(blocks), across)]
    return "\n\n".join(
        "\n".join("".join(x.ljust(width) for x in line).rstrip() for line in band) for band in bands
    )


def training_commands() -> dict[str, Command]:
    return {
        kind.command: Command(kind.summary, config_type(name), _Train, _train, shared=True)
        for name, kind in KINDS.items()
    }


DEMO = training_commands()["maze train"]._replace(
    summary="train a maze policy in seconds, with no download", run=partial(_train, remark=_DEMO)
)
COMMANDS = {
    "report": Command("write a page about a run, or compare runs", _ReportConfig, _Report, _report),
    "sample": Command("play episodes with a run's policy", SampleConfig, _Sample, _sample, shared=True),
    "eval": Command(
        "measure a run's policy, with a confidence interval", EvalConfig, _Eval, _eval, shared=True
    ),
    "export": Command("write a run's policy as an ONNX file", _ExportConfig, _Export, _export),
    "resume": Command("go on with a run that was stopped", _ResumeConfig, _Resume, _resume, shared=True),
}
