"""What the report shows of an inliner: the change in size, in all and by module."""

from typing import Any

from playout.domains.inline.sizes import METRICS
from playout.io.terminal import counted
from playout.trainer.evaluation import Evaluation
from playout.trainer.findings import Bars, Curves, Estimate, Picture, Table, Verdict

_MOST_MODULES = 30
_TEXT = "Text is code, read-only data and unwind tables, as the size command counts it."


def verdict(result: Evaluation) -> Verdict:
    found = result._as_dict()
    level, saved = found["level"], Estimate("policy", result.mean_return, result.ci95)
    totals = [f"{name} {_signed(_change(found, key))}" for key, name in METRICS.items() if key in found]
    notes = [f"All together, against {level}: {', '.join(totals)}."]
    notes += [f"{found['failed']:,} more failed to compile, and are left out."] * bool(found["failed"])
    return Verdict(
        measure="object text saved, mean of modules",
        percent=True,
        cases=counted(result.episodes, "module"),
        result=saved,
        baseline=Estimate(f"clang {level}", 0.0),
        gain=saved,
        notes=tuple(notes),
    )


def pictures(result: Evaluation) -> list[Picture]:
    found = result._as_dict()
    modules = sorted(found["modules"], key=lambda row: -row["default_text"])
    largest = f" The {_MOST_MODULES} largest of {len(modules):,} modules." * (len(modules) > _MOST_MODULES)
    bars = [Estimate(f"{row['project']}/{row['module']}", _change(row)) for row in modules[:_MOST_MODULES]]
    sizes = [_row(name, found, key) for key, name in METRICS.items() if key in found]
    if len(found["projects"]) > 1:
        sizes += [_row(f"{row['project']}, linked text", row, "linked_text") for row in found["projects"]]
    lines = {"object text": "dev/text_change", "object machine code": "dev/code_change"}
    return [
        Curves("Change in size", f"Of the dev modules, against {found['level']}.", lines, percent=True),
        Bars(
            f"Object text by module, against {found['level']}",
            f"{_TEXT} A module that would grow keeps clang's own object.{largest}",
            sorted(bars, key=lambda bar: bar.value),
            percent=True,
        ),
        Table("Bytes", "", ["", found["level"], "Policy", "Change"], sizes),
    ]


def _change(row: dict[str, Any], key: str = "text") -> float:
    return row[key] / row[f"default_{key}"] - 1 if row[f"default_{key}"] else 0.0


def _signed(share: float) -> str:
    return f"{share:+z.1%}".replace("-", "−")


def _row(name: str, row: dict[str, Any], key: str) -> list[str]:
    return [
        name,
        f"{row[f'default_{key}']:,}",
        f"{row[key]:,}",
        _signed(_change(row, key)),
    ]
