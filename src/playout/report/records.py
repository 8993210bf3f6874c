"""All that a page needs of a run, read from its folder's plain files."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from playout.domains.registry import config_type
from playout.errors import InputError
from playout.io.folder import RunFolder, read_metrics, stored_settings
from playout.io.terminal import counted
from playout.trainer.results import Estimate, Findings, Picture, Verdict, estimate_in, read_findings

_STOPPED = {"failed": "failed", "interrupted": "was interrupted"}
_MEASURES = {"success": "success", "accuracy": "accuracy", "pearson": "Pearson's r", "reward": "mean reward"}
_BASELINES = {
    "baseline": "given order",
    "initial_reward": "before tuning",
    "length_accuracy": "length alone",
    "length_pearson": "length alone",
}
"""With `_MEASURES`, what the result of a run from before findings.json says of its verdict."""


@dataclass(frozen=True)
class History:
    """The metrics of a run or of a phase."""

    rows: list[dict[str, Any]] = field(default_factory=list)
    kept: int | None = None
    """The update whose weights were selected on the dev data."""


class Notice(NamedTuple):
    """What is missing from a page, and the command that supplies it."""

    words: str
    command: str


@dataclass(frozen=True, kw_only=True)
class Record:
    name: str
    kind: str
    verdict: Verdict | None
    """None until the run is finished."""
    pictures: list[Picture]
    notice: Notice | None = None
    figures: dict[str, float] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    history: History = field(default_factory=History)
    phases: dict[str, History] = field(default_factory=dict)
    versions: str = ""


def read_record(folder: RunFolder, name: str, config: object = None) -> Record:
    """The run's `config` is read from its folder unless it is given."""
    manifest = folder.read()
    settings = stored_settings(config or folder.settings(config_type(manifest["domain"])))
    try:
        findings, notice = _findings(folder, manifest)
        phases = [RunFolder(path.parent) for path in folder.path.glob("phases/*/run.json")]
        phases.sort(key=lambda phase: (phase.manifest.stat().st_mtime_ns, phase.path))
        return Record(
            name=name,
            kind=manifest["domain"],
            verdict=findings.verdict if findings else None,
            pictures=findings.pictures if findings else [],
            notice=notice,
            figures={k: x for k, x in manifest.get("result", {}).items() if type(x) in (int, float)},
            settings={key: _written(value) for key, value in settings.items() if value not in (None, ())},
            history=_history(folder),
            phases={phase.path.name: _history(phase) for phase in phases},
            versions=", ".join(" ".join(pair) for pair in manifest.get("versions", {}).items()),
        )
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder.manifest} is damaged: {type(error).__name__}: {error}") from None


def _findings(folder: RunFolder, manifest: dict[str, Any]) -> tuple[Findings | None, Notice | None]:
    resume = folder.command("resume")
    if "result" not in manifest:
        state = _STOPPED.get(manifest["status"], "is still training, or was killed")
        reason = f" ({manifest['error']})" if "error" in manifest else ""
        return None, Notice(f"This run {state}{reason}, so it has no result yet. To go on with it:", resume)
    if findings := read_findings(folder):
        return findings, None
    words = "An earlier release finished this run, and stored no pictures. To add them without more training:"
    notice = Notice(words, f"{resume} --steps {manifest['step']}")
    return Findings(_earlier_verdict(manifest["result"]), []), notice


def _earlier_verdict(result: dict[str, Any]) -> Verdict:
    mean, bounds = float(result["mean_return"]), result["ci95"]
    measure = next((key for key in _MEASURES if result.get(key) == mean), "")
    overruled = result.get("lift_low", 0) > 0 and not result["lift_shown"]
    baseline = next((Estimate(x, float(result[key])) for key, x in _BASELINES.items() if key in result), None)
    return Verdict(
        measure=_MEASURES.get(measure, "mean return"),
        percent=measure in ("success", "accuracy"),
        cases=counted(result["episodes"], "case"),
        result=Estimate("trained", mean, (float(bounds[0]), float(bounds[1])) if bounds else None),
        baseline=baseline,
        gain=next((estimate_in(result, key) for key in ("gain", "lift") if key in result), None),
        doubt="The log keeps its items in place, so no lift can be shown." * overruled,
    )


def _history(folder: RunFolder) -> History:
    selected = folder.read().get("selected", {})
    rows = [{k: x for k, x in row.items() if type(x) in (int, float)} for row in read_metrics(folder)]
    return History(rows, None if selected.get("dev_return") is None else int(selected["step"]))


def _written(value: Any) -> str:
    if isinstance(value, tuple | list):
        return " ".join(map(_written, value))
    return json.dumps(value) if isinstance(value, bool) else str(value)
