"""What a policy saves on the dev and test modules, and what the report shows of that."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from playout.core.intervals import gain_interval, mean_interval
from playout.domains.inline.environment import InliningEnv
from playout.domains.inline.modules import Corpus, Module
from playout.domains.inline.network import Network
from playout.domains.inline.sizes import METRICS, Sizes, measure
from playout.domains.inline.units import CompilePool
from playout.io.terminal import counted, logger
from playout.trainer.results import Bars, Curves, Estimate, Evaluation, Picture, Split, Table, Verdict

log = logger(__name__)

_MOST_MODULES = 30
_TEXT = "Text is code, read-only data and unwind tables, as the size command counts it."


def verdict(result: Evaluation) -> Verdict:
    found = result._as_dict()
    level, saved = found["level"], Estimate("policy", result.mean_return, result.ci95)
    savings = _sizes(result).savings()
    totals = [f"{name} {_signed(_change(found, key))}" for key, name in METRICS.items() if key in found]
    notes = [f"All together, against {level}: {', '.join(totals)}."]
    notes += [f"{found['failed']:,} more failed to compile, and are left out."] * bool(found["failed"])
    return Verdict(
        measure="object text saved, mean of modules",
        percent=True,
        cases=counted(result.episodes, "module"),
        result=saved,
        baseline=Estimate(f"clang {level}", 0.0),
        gain=replace(saved, interval=gain_interval(savings, 0 * savings)),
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
    return [name, f"{row[f'default_{key}']:,}", f"{row[key]:,}", _signed(_change(row, key))]


@dataclass(frozen=True)
class SizeEvaluation(Evaluation):
    """An episode is a module, and its return the share of the object's text that is saved."""

    level: str
    modules: list[dict[str, Any]]
    projects: list[dict[str, Any]]
    failed: int


def dev_savings(env: InliningEnv, network: Network) -> Evaluation:
    """The mean return is the share saved of the dev modules' whole cost. A failure saves nothing."""
    defaults = [env.defaults[module] for module in env.dev]
    found = env.outcomes([(module, network) for module in env.dev])
    outcomes = [outcome or default for outcome, default in zip(found, defaults, strict=True)]
    before, after = (np.array([[each.cost, *each.size] for each in side]) for side in (defaults, outcomes))
    saved = (before - after) / before.mean(0).clip(min=1)
    returns, decisions = saved[:, 0], float(np.mean([each.decisions for each in outcomes]))
    metrics = {"text_change": -float(saved[:, 1].mean()), "code_change": -float(saved[:, 2].mean())}
    return Evaluation(len(returns), float(returns.mean()), mean_interval(returns), decisions, metrics)


def held_out(corpus: Corpus, split: Split) -> list[Module]:
    if split == "train":
        log.warning("the corpus holds nothing out, so these are the modules that the policy learned from")
        return list(corpus.modules)
    if split == "dev":
        log.warning("the corpus has no test modules, so these are those that selected the policy")
    return [module for module in corpus.modules if module.split == ("dev" if split == "dev" else "test")]


def measure_savings(
    compiler: CompilePool, modules: list[Module], network: Network, show_progress: bool
) -> Evaluation:
    shown = show_progress and compiler.pool.ranks.leads
    sizes = measure(
        compiler, modules, lambda _: network, with_default=network.with_default, show_progress=shown
    )
    savings, decisions = sizes.savings(), float(np.mean([row["decisions"] for row in sizes.modules]))
    return SizeEvaluation(
        len(savings), float(savings.mean()), mean_interval(savings), decisions, sizes.totals(), **vars(sizes)
    )


def describe(result: Evaluation) -> str:
    return str(_sizes(result))


def _sizes(result: Evaluation) -> Sizes:
    fields = result._as_dict()
    return Sizes(fields["level"], fields["modules"], fields["projects"], fields["failed"])
