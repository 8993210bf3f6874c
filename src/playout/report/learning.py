"""Curves, from the metrics of one run or of several seeds."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray

from playout.report.charts import Series, colour, plot
from playout.report.markup import capital, figure, tag
from playout.report.records import History, Record
from playout.trainer.findings import Curves, return_curves

_MOST_POINTS = 250


def curves_of(record: Record) -> list[Curves]:
    """Those that the job asked for, or else those that its metrics suggest."""
    asked = [picture for picture in record.pictures if isinstance(picture, Curves)]
    return asked or suggested(record.history, bool(record.verdict and record.verdict.percent))


def suggested(history: History, percent: bool = False) -> list[Curves]:
    names = _names(history)
    if "train/loss" in names and "train/return" not in names:
        loss = Curves("Loss", "", {"dev": "dev/loss", "training": "train/loss"})
        return [loss] if "dev/loss" in names else [Curves("Dev score", "", {"": "dev/return"}), loss]
    if {"dev/return", "train/return"} & {*names}:
        return [return_curves(percent)]
    return [Curves(capital(name.partition("/")[2].replace("_", " ")), "", {"": name}) for name in names[:1]]


def phase_title(name: str, curves: Curves) -> str:
    return f"Phase “{name}”: {curves.title.lower()}"


def draw_curves(curves: Curves, history: History, title: str | None = None) -> Element | None:
    series: list[Series] = []
    for label, metric in curves.lines.items():
        look = "faint" if label == "training" and series else colour(len(series))
        found = pooled([history], metric, curves.against[1], label, look)
        series += [each._replace(joined=curves.by_update or look != "faint") for each in found]
    if not series:
        return None
    kept = history.kept if curves.by_update else None
    chart = plot(series, curves.against[0], percent=curves.percent, kept=kept)
    return figure(title or curves.title, curves.caption, chart)


def every_metric(history: History) -> Element | None:
    charts = [
        figure(name, "", plot(pooled([history], name, "step", "", colour(0)), "update"))
        for name in _names(history)
    ]
    folded = tag("summary", f"All {len(charts)} metrics"), tag("div.small", charts)
    return tag("details", folded) if charts else None


def pooled(histories: Sequence[History], metric: str, against: str, label: str, look: str) -> list[Series]:
    """The mean line, in a band from the lowest seed to the highest. It is missing if none has `metric`.

    A seed that stopped early stays at its last value.
    """
    against = against if against == "step" or "/" in against else f"{metric.partition('/')[0]}/{against}"
    tracks = [track for history in histories if len(track := _track(history, against, metric))]
    if not tracks:
        return []
    steps = np.unique(np.concatenate([track[:, 0] for track in tracks]))
    xs, ys = (np.array([_thinned(np.interp(steps, t[:, 0], t[:, k])) for t in tracks]) for k in (1, 2))
    xs = _thinned(steps)[None] if against == "step" else xs
    x, mean, low, high = (each.tolist() for each in (xs.mean(0), ys.mean(0), ys.min(0), ys.max(0)))
    band = [*zip(x + x[::-1], low + high[::-1], strict=True)] if len(tracks) > 1 else []
    return [Series(label, [*zip(x, mean, strict=True)], look, band)]


def _track(history: History, x: str, y: str) -> NDArray[np.float64]:
    """[N, 3]: step, x and y."""
    return np.array([(row["step"], row[x], row[y]) for row in history.rows if x in row and y in row], float)


def _thinned(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """The means of neighbours, between the first value and the last, if there are too many to draw."""
    if len(values) <= _MOST_POINTS:
        return values
    means = [part.mean() for part in np.array_split(values[1:-1], _MOST_POINTS - 2)]
    return np.array([values[0], *means, values[-1]])


def _names(history: History) -> list[str]:
    return [name for name in dict.fromkeys(key for row in history.rows for key in row) if "/" in name]
