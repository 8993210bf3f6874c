"""What a run found, as plain data: an evaluation, a verdict and some pictures.

A recipe says what to show in these forms, and `report/` knows how to draw them. They are stored
with the run, so a report needs no torch, no model and none of the user's code.
"""

from collections.abc import Hashable, Iterable
from dataclasses import asdict, dataclass, fields, replace
from functools import cache
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, TypeAdapter, ValidationError

from playout.core.intervals import mean_interval
from playout.errors import InputError
from playout.io.files import read_manifest, write_manifest
from playout.io.folder import RunFolder
from playout.io.terminal import counted, decimals, interval_words

Figures = dict[str, NDArray[Any]]
"""`problem`, `return`, `length` and the domain's own figures, one value for each episode."""


@dataclass(frozen=True)
class Evaluation:
    episodes: int
    mean_return: float
    ci95: tuple[float, float] | None
    """A 95% interval for the mean return on problems like these. None for a single episode."""
    mean_length: float
    metrics: dict[str, float]
    """The means of the domain's own figures, and `success` if every return is 0 or 1."""

    def _as_dict(self) -> dict[str, Any]:
        """The flat object that `playout eval --json` prints."""
        common = {name: value for name, value in vars(self).items() if name != "metrics"}
        return common | {name: value for name, value in self.metrics.items() if name not in common}

    @classmethod
    def _from_dict(cls, flat: dict[str, Any]) -> Self:
        rest = dict(flat)
        episodes, mean, interval, length = (rest.pop(field.name) for field in fields(cls)[:-1])
        return cls(episodes, mean, interval and tuple(interval), length, rest)

    @property
    def _passes(self) -> bool:
        """Whether the mean return is a rate of success."""
        return self.metrics.get("success") == self.mean_return

    def __str__(self) -> str:
        name, form = (
            ("success", decimals(self.mean_return, percent=True)) if self._passes else ("mean return", ".5g")
        )
        interval = interval_words(self.ci95, form)
        others = {"mean_length": self.mean_length} | {k: v for k, v in self.metrics.items() if k != name}
        details = ", ".join(
            f"{key.replace('_', ' ')} {value:{decimals(value)}}" for key, value in others.items()
        )
        count = counted(self.episodes, "episode")
        return f"{name} {self.mean_return:{form}}{interval} over {count}\n{details}"


def together(batches: Iterable[Figures]) -> Figures:
    parts = list(batches)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def summarize(batches: Iterable[Figures]) -> Evaluation:
    figures = together(batches)
    problem, returns, lengths = (figures.pop(name) for name in ("problem", "return", "length"))
    if np.isin(returns, (0, 1)).all():
        figures = {"success": returns} | figures
    metrics = {name: float(np.nanmean(x)) for name, x in figures.items() if not np.isnan(x).all()}
    return Evaluation(
        len(returns), float(returns.mean()), mean_interval(returns, problem), float(lengths.mean()), metrics
    )


Pair = tuple[float, float]
Split = Literal["held out", "fresh", "mixed", "dev", "train"]

SPLITS: dict[Split, str] = {
    "held out": "Held out",
    "fresh": "On fresh draws",
    "mixed": "On test data that partly repeats the training or validation data",
    "dev": "On the validation data, which chose the weights",
    "train": "On data that it trained on",
}
"""How the cases behind a result relate to those that the run learned from, and the words for that."""
SELECTED = "These cases chose the weights, so the result flatters them. Measure it on other cases."


@dataclass(frozen=True)
class Estimate:
    label: str
    value: float
    interval: Pair | None = None


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """More is always better."""

    measure: str
    percent: bool = False
    cases: str
    """What was measured, such as "500 mazes"."""
    split: Split | None = None
    result: Estimate
    baseline: Estimate | None = None
    gain: Estimate | None = None
    """The result less the baseline."""
    doubt: str = ""
    """Why no gain can be claimed, whatever its interval says."""
    others: tuple[Estimate, ...] = ()
    """More to compare with, such as the optimum."""
    notes: tuple[str, ...] = ()
    withheld: tuple[str, ...] = ()
    """Figures of the result that a page leaves out, since they would pass for a gain."""

    def on(self, split: Split) -> "Verdict":
        """The best of many scores is partly luck, so cases that chose the weights give no estimate."""
        if split != "dev":
            return replace(self, split=split)
        result = replace(self.result, interval=None)
        return replace(self, split=split, result=result, gain=None, doubt=SELECTED)


@dataclass(frozen=True)
class _Titled:
    title: str
    caption: str


@dataclass(frozen=True)
class Curves(_Titled):
    """Metrics of the run, by the labels of their lines. Those that it never logged are left out."""

    lines: dict[str, str]
    percent: bool = False
    against: tuple[str, str] = ("update", "step")
    """The label of the x axis, and its metric. A name with no group is looked up in each line's own."""
    form: Literal["curves"] = "curves"

    @property
    def by_update(self) -> bool:
        return self.against[1] == "step"


@dataclass(frozen=True)
class Bars(_Titled):
    bars: list[Estimate]
    percent: bool = False
    references: tuple[Estimate, ...] = ()
    """More bars, in grey."""
    form: Literal["bars"] = "bars"


@dataclass(frozen=True)
class Scatter(_Titled):
    x: str
    y: str
    points: list[Pair]
    form: Literal["scatter"] = "scatter"


@dataclass(frozen=True)
class Table(_Titled):
    """A table of `prose` has long cells, which a narrow screen stacks. In others, they are figures."""

    columns: list[str]
    rows: list[list[str]]
    prose: bool = False
    form: Literal["table"] = "table"


@dataclass(frozen=True)
class Listing(_Titled):
    """Drawings in text."""

    texts: list[str]
    form: Literal["listing"] = "listing"


@dataclass(frozen=True)
class Board(_Titled):
    """A walk on a grid. Its points are (row, column)."""

    cells: list[str]
    """Rows, in which # is blocked, G a goal and anything else free."""
    path: Annotated[list[Pair], Field(min_length=1)]
    meant: list[Pair]
    passed: bool


@dataclass(frozen=True)
class Boards(_Titled):
    boards: list[Board]
    form: Literal["boards"] = "boards"


@dataclass(frozen=True)
class Node:
    place: Pair
    """(x, y), with y growing downward and the nearest two nodes 1 apart."""
    parent: Pair | None
    label: str
    shade: float
    """From 0 to 1."""
    badge: str = ""


@dataclass(frozen=True)
class Diagram(_Titled):
    nodes: Annotated[list[Node], Field(min_length=1)]


@dataclass(frozen=True)
class Trees(_Titled):
    trees: list[Diagram]
    form: Literal["trees"] = "trees"


Picture = Curves | Bars | Scatter | Table | Listing | Boards | Trees


@dataclass(frozen=True)
class Findings:
    verdict: Verdict
    pictures: list[Annotated[Picture, Field(discriminator="form")]]


def split_of(train: Iterable[Hashable], dev: Iterable[Hashable], test: Iterable[Hashable]) -> Split:
    cases = set(test)
    learned, chosen = cases.intersection(train), cases.intersection(dev)
    if cases in (learned, chosen):
        return "train" if cases == learned else "dev"
    return "mixed" if learned or chosen else "held out"


def estimate_in(figures: dict[str, float], name: str, label: str = "difference") -> Estimate:
    """The figure `name`, with `name_low` and `name_high` as its interval if they are there."""
    interval = (figures[f"{name}_low"], figures[f"{name}_high"]) if f"{name}_low" in figures else None
    return Estimate(label, figures[name], interval)


def return_curves(percent: bool = False) -> Curves:
    lines = {"dev": "dev/return", "training": "train/return"}
    return Curves("Success" if percent else "Mean return", "", lines, percent)


def write_findings(folder: RunFolder, findings: Findings) -> None:
    write_manifest(folder.findings, "findings", asdict(findings) | {"step": folder.read().get("step")})


def read_findings(folder: RunFolder) -> Findings | None:
    """None if the run was finished by a release that stored none."""
    if not folder.findings.exists():
        return None
    fields = read_manifest(folder.findings, "findings")
    try:
        return _adapter().validate_python(fields) if fields.get("step") == folder.read().get("step") else None
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise InputError(f"{folder.findings} is damaged: {place}: {first['msg']}") from None


@cache
def _adapter() -> TypeAdapter[Any]:
    return TypeAdapter(Findings)
