"""The page of one run: its verdict, its curves, its pictures and its settings."""

from collections.abc import Iterable, Mapping
from xml.etree.ElementTree import Element

from playout.io.terminal import counted
from playout.report.charts import Row, rows, span
from playout.report.learning import curves_of, draw_curves, every_metric, phase_title, suggested
from playout.report.markup import Content, Format, capital, format_for, plain, section, tag
from playout.report.pictures import draw
from playout.report.records import Record
from playout.trainer.findings import SPLITS, Estimate, Verdict


def single(record: Record) -> Content:
    about = [record.kind, record.settings.get("env_id"), record.settings.get("learner")]
    return [heading(record.name, filter(None, about)), contents(record)]


def heading(title: str, about: Iterable[str]) -> Element:
    return tag("header", tag("p", " · ".join(["Playout", *about])), tag("h1", title))


def contents(record: Record) -> Content:
    drawn, figures = gallery(record), {name: plain(x) for name, x in record.figures.items()}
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


def judgement(verdict: Verdict) -> tuple[str, str]:
    """What may be said of the gain, and the class that colours it."""
    if verdict.baseline is None:
        return "No baseline was measured", "unsure"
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
    words, look = judgement(verdict)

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
        words += f" The weights kept are those of update {history.kept:,}. None did better on the dev data."
    return section(
        "Learning", tag("p.note", words), (grid for grid in (own, phases) if len(grid)), every_metric(history)
    )


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"
