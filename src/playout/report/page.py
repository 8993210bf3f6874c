"""The page of one run: its verdict, its learning curves, its pictures and its settings."""

from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

import numpy as np
from numpy.typing import NDArray

from playout.io.terminal import counted
from playout.report.charts import (
    Content,
    Format,
    Row,
    Series,
    board_figure,
    capital,
    colour,
    figure,
    format_for,
    plain,
    plot,
    rows,
    section,
    span,
    table,
    tag,
    tree_figure,
)
from playout.report.records import History, Record
from playout.trainer.results import (
    SPLITS,
    Bars,
    Boards,
    Curves,
    Estimate,
    Listing,
    Picture,
    Scatter,
    Table,
    Trees,
    Verdict,
    return_curves,
)

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_MOST_POINTS = 250


def document(title: str, *content: Content) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"Playout: {title}"),
        tag("link", rel="icon", href="data:,"),  # or a browser asks the server for one
        tag("style", files("playout.report").joinpath("style.css").read_text("utf-8")),
    )
    html = tag("html", head, tag("body", tag("main", content)), lang="en")
    return f"<!doctype html>\n{tostring(html, 'unicode', method='html')}\n"


def run_page(record: Record) -> str:
    about = [record.kind, record.settings.get("env_id"), record.settings.get("learner")]
    return document(record.name, heading(record.name, filter(None, about)), contents(record))


def heading(title: str, about: Iterable[str]) -> Element:
    return tag("header", tag("p", " · ".join(["Playout", *about])), tag("h1", title))


def contents(record: Record) -> Content:
    drawn, withheld = gallery(record), record.verdict.withheld if record.verdict else ()
    figures = {name: plain(x) for name, x in record.figures.items() if name not in withheld}
    return [
        _verdict(record.verdict) if record.verdict else None,
        notice(record),
        _learning(record),
        None if drawn is None else tag("section", drawn),
        section("Figures", pairs(figures)) if figures else None,
        section("Settings", pairs(record.settings)) if record.settings else None,
        tag("footer", record.versions) if record.versions else None,
    ]


def gallery(record: Record) -> Element | None:
    grid = tag("div.grid", (draw(picture, record.history) for picture in record.pictures))
    return grid if len(grid) else None


def notice(record: Record, *lead: Content) -> Element | None:
    if record.notice is None:
        return None
    return tag("p.notice", lead, record.notice.words, " ", tag("code", record.notice.command))


def pairs(values: Mapping[str, str]) -> Element:
    return tag("dl.pairs", (tag("div", tag("dt", key), tag("dd", value)) for key, value in values.items()))


def scope(verdict: Verdict) -> str:
    return f"{SPLITS[verdict.split]}: {verdict.cases}" if verdict.split else verdict.cases


def conclusion(verdict: Verdict) -> tuple[str, str]:
    """What may be said of the gain, and the class that colours it."""
    if verdict.baseline is None:
        return "No gain can be shown" if verdict.doubt else "No baseline was measured", "unsure"
    if verdict.gain is None or verdict.gain.interval is None:
        return "Not tested against the baseline", "unsure"
    low, high = verdict.gain.interval
    if verdict.doubt or not (low > 0 or high < 0):
        return "No clear difference from the baseline", "unsure"
    return ("Better than the baseline", "good") if low > 0 else ("Worse than the baseline", "bad")


def _verdict(verdict: Verdict) -> Element:
    result, baseline, gain, percent = verdict.result, verdict.baseline, verdict.gain, verdict.percent
    compared = [each for each in (baseline, *verdict.others) if each]
    values = [each.value for each in (result, *compared)]
    form, signed = format_for(values, percent), format_for(values, percent, signed=True)
    words, look = conclusion(verdict)

    def points(x: float) -> str:
        return signed(x).removesuffix("%")

    figures = [
        _stat("lead", capital(verdict.measure), result, form),
        _stat("", f"Baseline: {baseline.label}", baseline, form) if baseline else None,
        _stat("", "Difference" + ", in points" * percent, gain, points) if gain else None,
    ]
    chart = rows([Row(result), *(Row(each, "faint") for each in compared)], percent) if compared else None
    return tag(
        "section.verdict",
        tag("div.claim", tag(f"h2.{look}", words), tag("p", scope(verdict))),
        tag("dl.stats", figures),
        chart,
        (tag("p.note", note) for note in (verdict.doubt, *verdict.notes) if note),
    )


def _stat(look: str, label: str, estimate: Estimate, form: Format) -> Element:
    bounds = estimate.interval
    interval = (
        tag("small", "95% interval ", tag("span", span(bounds, form)))
        if bounds and bounds[0] < bounds[1]
        else None
    )
    return tag(f"div.{look}", tag("dt", label), tag("dd", tag("b", form(estimate.value)), interval))


def _learning(record: Record) -> Element | None:
    history = record.history
    own = tag("div.grid", (draw_curves(x, history) for x in curves_of(record) if x.by_update))
    earlier = [
        draw_curves(curves, phase, phase_title(name, curves))
        for name, phase in record.phases.items()
        for curves in suggested(phase)
    ]
    phases = tag("div.grid.phases", earlier)
    if not len(own) + len(phases):
        return None
    words = ""
    if history.rows:
        last = history.rows[-1]
        words = f"{counted(last['step'], 'update')} in {_duration(last.get('seconds', 0))}."
    if history.kept is not None:
        words += f" The weights kept are those of update {history.kept:,}. None did better in validation."
    return section(
        "Learning", tag("p.note", words), (grid for grid in (own, phases) if len(grid)), every_metric(history)
    )


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"


def curves_of(record: Record) -> list[Curves]:
    """Those that the recipe asked for, or else those that its metrics suggest."""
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


def draw(picture: Picture, history: History) -> Element | None:
    title, caption = picture.title, picture.caption
    match picture:
        case Curves():
            return None if picture.by_update else draw_curves(picture, history)
        case Bars():
            bars = [*map(Row, picture.bars), *(Row(each, "faint") for each in picture.references)]
            return figure(title, caption, rows(bars, picture.percent, bars=True))
        case Scatter():
            series = [Series("", picture.points, colour(0), joined=False)]
            return figure(title, caption, plot(series, picture.x, y_label=picture.y))
        case Table():
            body = table(picture.columns, picture.rows, "prose" if picture.prose else "figures")
            return figure(title, caption, body, wide=picture.prose or len(picture.columns) > 4)
        case Listing():
            lines = all("\n" not in text for text in picture.texts)
            return figure(
                title,
                caption,
                tag("div.listing" + ".lines" * lines, (tag("pre", x) for x in picture.texts)),
                wide=not lines,
            )
        case Boards():
            return figure(title, caption, tag("div.boards", map(board_figure, picture.boards)), wide=True)
        case Trees():
            trees = tag("div.trees", map(tree_figure, picture.trees))
            return figure(title, caption, trees, wide=len(picture.trees) > 1)
