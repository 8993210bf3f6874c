"""How good a policy is, and how sure we are."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from playout.core.intervals import mean_interval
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
