"""The page of several runs. Each kind has a part, in which runs that differ only in seed are pooled."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from xml.etree.ElementTree import Element

import numpy as np

from playout.core.intervals import mean_interval
from playout.io.terminal import counted
from playout.report.charts import (
    Content,
    Row,
    capital,
    colour,
    figure,
    format_for,
    legend,
    plot,
    rows,
    section,
    table,
    tag,
)
from playout.report.page import (
    conclusion,
    contents,
    curves_of,
    document,
    draw,
    gallery,
    heading,
    notice,
    pairs,
    phase_title,
    pooled,
    scope,
    suggested,
)
from playout.report.records import History, Record
from playout.trainer.results import Curves, Estimate, Verdict

_LONGEST_LABEL = 48
_CHIEF = ("env_id", "env", "task", "model", "log", "learner")
"""The settings that name a run best. The defaults of many others follow from them."""


@dataclass(frozen=True)
class SeedGroup:
    records: list[Record]
    label: str = ""
    colour: str = ""

    @property
    def verdicts(self) -> list[Verdict]:
        return [record.verdict for record in self.records if record.verdict]

    @property
    def pictured(self) -> Record:
        """The run whose pictures stand for the pool."""
        return max(self.records, key=lambda record: bool(record.pictures))

    @property
    def key(self) -> Element:
        return tag("span.key", tag(f"i.{self.colour}"), self.label)

    @property
    def settings(self) -> dict[str, str]:
        seeds = [record.settings["seed"] for record in self.records if "seed" in record.settings]
        return self.records[0].settings | ({"seed": ", ".join(seeds)} if seeds else {})


def comparison_page(records: Sequence[Record]) -> str:
    kinds = {record.kind: [each for each in records if each.kind == record.kind] for record in records}
    title = f"{len(records)} runs"
    top = heading(f"{title} compared", kinds)
    if len(kinds) == 1:
        return document(title, top, _part(pools(records)))
    parts = [
        tag("article", tag("h2", kind), _part(pools(runs)))
        if len(runs) > 1
        else tag("article", tag("h2", f"{kind}: {runs[0].name}"), contents(runs[0]))
        for kind, runs in kinds.items()
    ]
    note = tag("p.note", "Different kinds measure different things, so each kind stands apart.")
    return document(title, top, note, parts)


def pools(records: Sequence[Record]) -> list[SeedGroup]:
    """Each is named by the settings that set it apart or, if those will not do, by its first run."""
    groups: list[list[Record]] = []
    for record in records:
        if group := next((g for g in groups if all(_twins(record, other) for other in g)), None):
            group.append(record)
        else:
            groups.append([record])
    keys = [key for key in _differing([group[0].settings for group in groups]) if key != "seed"]
    # A setting that only some runs have follows from another, such as the learner.
    keys = [key for key in keys if all(key in group[0].settings for group in groups)] or keys
    chief = [key for key in keys if key in _CHIEF]
    if len({tuple(group[0].settings.get(key) for key in chief) for group in groups}) == len(groups):
        keys = chief
    labels = [", ".join(f"{key} {group[0].settings.get(key, 'unset')}" for key in keys) for group in groups]
    if not keys or len({*labels}) < len(labels) or max(map(len, labels)) > _LONGEST_LABEL:
        labels = [group[0].name + f" and {len(group) - 1} more" * (len(group) > 1) for group in groups]
    return [SeedGroup(group, labels[n], colour(n)) for n, group in enumerate(groups)]


def _twins(one: Record, other: Record) -> bool:
    """A copy of a run is no second seed, and neither is a run that has yet to finish."""
    measures = [record.verdict and record.verdict.measure for record in (one, other)]
    return _differing([one.settings, other.settings]) == ["seed"] and measures[0] == measures[1]


def _differing(settings: Sequence[dict[str, str]]) -> list[str]:
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if len({each.get(key) for each in settings}) > 1]


def _part(pools: list[SeedGroup]) -> Content:
    records = [record for pool in pools for record in pool.records]
    measures = dict.fromkeys(verdict.measure for pool in pools for verdict in pool.verdicts)
    folds = [
        tag("details", tag("summary", f"Pictures of {record.name}"), grid)
        for pool in pools
        for record in pool.records
        if record is not pool.pictured and (grid := gallery(record)) is not None
    ]
    return [
        (_verdicts([p for p in pools if p.verdicts and p.verdicts[0].measure == x]) for x in measures),
        (notice(record, tag("b", f"{record.name}: ")) for record in records),
        _learning(pools),
        _pictures(pools),
        _settings(pools),
        section("Each run", _runs(records), folds),
    ]


def _verdicts(pools: list[SeedGroup]) -> Element:
    first, lines, baselines = pools[0].verdicts[0], [], {}
    for pool in pools:
        verdicts = pool.verdicts
        seeds = [f"{len(verdicts)} seeds"] * (len(verdicts) > 1)
        own = [] if len({*map(scope, (v for p in pools for v in p.verdicts))}) == 1 else map(scope, verdicts)
        note = " · ".join([*seeds, *dict.fromkeys(own)])
        lines.append(seeds_row([v.result for v in verdicts], pool.label, pool.colour, note, first.percent))
        if known := [verdict.baseline for verdict in verdicts if verdict.baseline]:
            label = f"baseline: {known[0].label}"
            baselines[pool.label] = seeds_row(known, label, "faint", "", first.percent)
    if len({row.estimate for row in baselines.values()}) == 1 and len(baselines) == len(pools):
        lines.append(baselines[pools[0].label])
    else:
        lines += [row._replace(note=f"of {label}") for label, row in baselines.items()]
    words = "Lines are 95% intervals."
    if any(row.members for row in lines):
        words += " For pooled runs they are for the mean over seeds, and each ring is a seed."
    scopes = {scope(verdict) for pool in pools for verdict in pool.verdicts}
    shared = tag("p", scopes) if len(scopes) == 1 else None
    claim = tag("div.claim", tag("h2", capital(first.measure)), shared)
    doubts = dict.fromkeys(verdict.doubt for pool in pools for verdict in pool.verdicts if verdict.doubt)
    return tag(
        "section.verdict", claim, rows(lines, first.percent), (tag("p.note", x) for x in (words, *doubts))
    )


def seeds_row(estimates: list[Estimate], label: str, look: str, note: str, percent: bool) -> Row:
    values = [each.value for each in estimates]
    if len({*values}) == 1:  # seeds that agree exactly leave the doubt that comes from the test data
        return Row(replace(estimates[0], label=label), look, note=note)
    interval = mean_interval(np.array(values))
    if interval and percent and 0 <= min(values) <= max(values) <= 1:  # it may overshoot what can be
        interval = max(interval[0], 0), min(interval[1], 1)
    return Row(Estimate(label, fmean(values), interval), look, values, note)


def _learning(pools: list[SeedGroup]) -> Element | None:
    if not (charts := list(_charts(pools))):
        return None
    banded = any(len(pool.records) > 1 for pool in pools)
    words = tag("p.note", "A line is the mean over seeds. Its band runs from the lowest seed to the highest.")
    key = legend((pool.label, pool.colour) for pool in pools)
    return section("Learning", words if banded else None, key, tag("div.grid", charts))


def _charts(pools: list[SeedGroup]) -> Iterator[Element]:
    """A chart for each line that the runs' own pages draw, apart from training's scatter."""
    records = sorted((record for pool in pools for record in pool.records), key=lambda x: not x.pictures)
    wanted: dict[tuple[str | None, str, str], tuple[str, Curves]] = {}
    for record in records:
        histories: dict[str | None, History] = {None: record.history}
        for phase, history in (histories | record.phases).items():
            for curves in curves_of(record) if phase is None else suggested(history):
                title = curves.title if phase is None else phase_title(phase, curves)
                for label, metric in [*curves.lines.items()][: None if curves.by_update else 1]:
                    named = f"{title}: {label}" if label else title
                    wanted.setdefault((phase, metric, curves.against[1]), (named, curves))
    for (phase, metric, against), (title, curves) in wanted.items():
        series = []
        for pool in pools:
            seeds = [x.history if phase is None else x.phases.get(phase, History()) for x in pool.records]
            series += pooled(seeds, metric, against, pool.label, pool.colour)
        if series:
            yield figure(title, "", plot(series, curves.against[0], percent=curves.percent, keyed=False))


def _pictures(pools: list[SeedGroup]) -> Element | None:
    """A row for each kind of picture, with one run of each pool in it."""
    abreast: dict[str, list[Element]] = {}
    for pool in pools:
        record = pool.pictured
        name = tag("p.note", pool.key, f" ({record.name})" * (record.name not in pool.label))
        for picture in record.pictures:
            if (drawn := draw(picture, record.history)) is not None:
                abreast.setdefault(picture.title, []).append(tag("div", name, drawn))
    return section("Pictures", (tag("div.abreast", x) for x in abreast.values())) if abreast else None


def _settings(pools: list[SeedGroup]) -> Element | None:
    settings = [pool.settings for pool in pools]
    keys = _differing(settings)
    if len(pools) == 1:
        return section("Settings that differ", pairs({"seed": settings[0]["seed"]}))
    if not keys:
        return section("Settings that differ", tag("p.note", "None."))
    columns: list[Content] = ["", *(pool.key for pool in pools)]
    body = [[key, *(each.get(key, "–") for each in settings)] for key in keys]
    return section("Settings that differ", table(columns, body, "settings"))


def _runs(records: list[Record]) -> Element:
    verdicts = [record.verdict for record in records if record.verdict]
    values = [each.value for verdict in verdicts for each in (verdict.result, verdict.baseline) if each]

    def cells(record: Record) -> list[str]:
        steps = counted(record.history.rows[-1]["step"], "update") if record.history.rows else ""
        if (verdict := record.verdict) is None:
            return [record.name, "–", "–", "Not finished", steps]
        form = format_for(values, verdict.percent)
        baseline = form(verdict.baseline.value) if verdict.baseline else "–"
        return [record.name, form(verdict.result.value), baseline, conclusion(verdict)[0], steps]

    return table(
        ["Run", "Result", "Baseline", "Verdict", "Training"], [*map(cells, records)], "settings.runs"
    )
