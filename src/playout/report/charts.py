"""The elements of a page: figures, charts with axes, tables, boards and trees.

Pages are built as trees of elements and never from strings, so users' text cannot become markup.
Places in a chart are percentages of its box, which is as wide as the page allows.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias
from xml.etree.ElementTree import Element

from playout.errors import printable
from playout.io.terminal import decimals
from playout.trainer.results import Board, Diagram, Estimate, Pair

Content: TypeAlias = "Element | str | Iterable[Content] | None"
Format = Callable[[float], str]
COLOURS = 8
_LARGEST = 1e150  # a value beyond this is left out, as infinity is
_NODE_PIXELS = 56


def tag(name: str, /, *content: Content, **attributes: object) -> Element:
    """`name` may end in classes, as in "p.note". An underscore in an attribute stands for a hyphen."""
    name, *classes = name.split(".")
    attributes |= {"class": " ".join(classes).strip() or None}
    known = {key.replace("_", "-"): printable(str(x)) for key, x in attributes.items() if x is not None}
    _fill(element := Element(name, known), content)
    return element


def _fill(element: Element, content: Content) -> None:
    if isinstance(content, Element):
        element.append(content)
    elif isinstance(content, str):
        if len(element):
            element[-1].tail = (element[-1].tail or "") + printable(content)
        else:
            element.text = (element.text or "") + printable(content)
    elif content is not None:
        for part in content:
            _fill(element, part)


def figure(title: str, caption: str, *content: Content, wide: bool = False) -> Element:
    heading = tag("figcaption", tag("h3", title), tag("p", caption) if caption else None)
    return tag("figure" + ".wide" * wide, heading, content)


def section(title: str, *content: Content) -> Element:
    return tag("section", tag("h2", title), content)


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def format_for(values: Iterable[float], percent: bool = False, *, signed: bool = False) -> Format:
    """One way to write all of `values`, which gives the largest four digits."""
    top = max((abs(x) for x in values if math.isfinite(x)), default=0) or 1
    places = min(max(3 - math.floor(math.log10(top)), 0), 3 if top >= 0.1 else 9)
    form = decimals(top, percent) if percent else f",.{places}f" if 1e-6 < top < 1e12 else ".3g"
    return lambda x: f"{x:{'+' * signed}z{form}}".replace("-", "−")


def plain(value: float) -> str:
    """A figure on its own."""
    whole = abs(value) < 1e12 and (value == round(value) or abs(value) >= 1000)
    return f"{value:z{',.0f' if whole else '.4g'}}".replace("-", "−")


class Axis:
    """A range with round ticks. One that is `tight` ends with its values, and not at a tick."""

    def __init__(
        self, values: Iterable[float], percent: bool = False, *, tight: bool = False, whole: bool = False
    ) -> None:
        known = [x for x in values if abs(x) < _LARGEST] or [0.0]
        low, high = min(known), max(known)
        if high - low <= max(abs(high) * 1e-9, 1 / _LARGEST):
            low, high = (
                (0, 1) if percent and 0 <= low <= 1 else sorted((0, 2 * low if abs(low) > 1e-9 else 1))
            )
        power = 10.0 ** math.floor(math.log10((high - low) / 5))
        step = max(next(power * k for k in (1, 2, 5, 10, 20) if power * k * 5.001 >= high - low), whole)
        first, last = math.floor(low / step + 1e-6), math.ceil(high / step - 1e-6)
        self.low, self.high = (low, high) if tight else (first * step, last * step)
        if not tight:  # a value just beyond a tick does not earn a whole step
            self.low = low if low - self.low > 0.75 * step else self.low
            self.high = high if self.high - high > 0.75 * step else self.high
        self.ticks = [k * step for k in range(first, last + 1) if -0.01 <= self.at(k * step) <= 100.01]
        places = max(-math.floor(math.log10(step) + 1e-9) - 2 * percent, 0)
        digits = math.floor(math.log10(max(-low, high, step) / step)) + 2
        short = places <= 4 and max(-low, high) < 1e6
        self._form = f"z,.{places}{'%' if percent else 'f'}" if short else f"z.{digits}g"

    def at(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    def label(self, tick: float) -> str:
        return format(tick, self._form).replace("-", "−").replace("e+0", "e").replace("e−0", "e−")

    @property
    def spaced(self) -> list[float]:
        """The ticks whose labels fit side by side on a phone."""
        return self.ticks[:: math.ceil(sum(len(self.label(x)) for x in self.ticks) / 24)]


class Series(NamedTuple):
    label: str
    points: Sequence[Pair]
    colour: str
    """A class of the style sheet."""
    band: Sequence[Pair] = ()
    """The outline of an area around the line."""
    joined: bool = True


def colour(index: int) -> str:
    return f"c{index % COLOURS}" + ".dashed" * (index // COLOURS % 2)


def legend(entries: Iterable[tuple[str, str]]) -> Element:
    return tag("ul.legend", (tag("li", tag(f"i.{look}"), label) for label, look in entries))


def plot(
    series: Sequence[Series],
    x_label: str,
    *,
    y_label: str = "",
    percent: bool = False,
    kept: float | None = None,
    keyed: bool = True,
) -> Content:
    """`kept` marks the update whose weights were selected."""
    series = [s._replace(points=_drawable(s.points), band=_drawable(s.band)) for s in series]
    points = [point for each in series for point in (*each.points, *each.band)]
    counts = x_label == "update"
    across = Axis([x for x, _ in points] + [0] * counts, tight=counts, whole=counts)
    up = Axis((y for _, y in points), percent)

    def trace(points: Sequence[Pair]) -> str:
        return " ".join(f"{across.at(x):g},{100 - up.at(y):.4g}" for x, y in points)

    marks: list[Content] = []
    for tick in up.ticks:
        y = f"{100 - up.at(tick):.4g}%"
        marks += [tag("line.rule", x2="100%", y1=y, y2=y), tag("text.y", up.label(tick), x=-8, y=y, dy=4)]
    marks += [tag("text", across.label(x), x=f"{across.at(x)}%", y="100%", dy=18) for x in across.spaced]
    marks.append(tag("text", x_label, x="50%", y="100%", dy=36))
    entries = [(each.label, each.colour) for each in series if each.label]
    if kept is not None and 0 <= across.at(kept) <= 100:
        marks.append(tag("line.kept", x1=f"{across.at(kept)}%", x2=f"{across.at(kept)}%", y2="100%"))
        entries.append(("weights kept", "kept"))
    shapes = [tag(f"polygon.{each.colour}", points=trace(each.band)) for each in series if each.band]
    shapes += [tag(f"polyline.{s.colour}", points=trace(s.points)) for s in reversed(series) if s.joined]
    marks.append(tag("svg", shapes, viewBox="0 0 100 100", preserveAspectRatio="none"))
    marks += [
        tag(
            f"circle.{s.colour}" + ".loose" * (not s.joined),
            cx=f"{across.at(x)}%",
            cy=f"{100 - up.at(y):.4g}%",
            r=3,
        )
        for s in reversed(series)
        if not s.joined or len(s.points) <= 12
        for x, y in s.points
    ]
    described = f"{y_label or ', '.join(each.label for each in series)} against {x_label}"
    margin = max(len(up.label(tick)) for tick in up.ticks) * 8 + 10
    return [
        legend(entries) if keyed and entries else None,
        tag("p.axis", y_label) if y_label else None,
        tag(
            "div.plot", tag("svg", marks, role="img", aria_label=described), style=f"padding-left:{margin}px"
        ),
    ]


def _drawable(points: Sequence[Pair]) -> list[Pair]:
    return [(x, y) for x, y in points if abs(x) < _LARGEST and abs(y) < _LARGEST]


class Row(NamedTuple):
    estimate: Estimate
    colour: str = "c0"
    members: Sequence[float] = ()
    """The values that it pools."""
    note: str = ""


def span(interval: Pair, form: Format) -> str:
    return f"{form(interval[0])} to {form(interval[1])}"


def rows(entries: Sequence[Row], percent: bool = False, *, bars: bool = False) -> Element:
    """Each as a dot on its interval, or as a bar from zero, beside its label and its figures."""
    estimates = [row.estimate for row in entries]
    values = [x for row in entries for x in (row.estimate.value, *row.members)]
    ends = [x for each in estimates for x in each.interval or ()]
    axis, form = Axis(values + ends + [0] * bars, percent), format_for(values, percent)
    if not percent and not ends and all(float(x).is_integer() for x in values):
        axis, form = Axis(values + [0] * bars, whole=True), lambda x: f"{x:,.0f}".replace("-", "−")

    def at(x: float) -> float:
        return min(max(axis.at(x), 0), 100)

    def stretch(name: str, ends: Pair) -> Element:
        low, high = sorted(map(at, ends))
        return tag(name, style=f"left:{low}%;width:{high - low:.2f}%")

    def line(row: Row) -> Element:
        each = row.estimate
        marks = [
            [tag("i.tick", style=f"left:{at(x)}%") for x in axis.ticks],
            stretch("i.bar", (0, each.value)) if bars else None,
            stretch("i.whisker", each.interval) if each.interval else None,
            [tag("i.member", style=f"left:{at(x)}%") for x in row.members],
            None if bars else tag("i.point", style=f"left:{at(each.value)}%"),
        ]
        return tag(
            f"div.row.{row.colour}",
            tag("span.name", each.label, tag("small", row.note) if row.note else None),
            tag("span.track", marks),
            tag("span.value", form(each.value), each.interval and tag("small", span(each.interval, form))),
        )

    scale = tag("span.track", (tag("span", axis.label(x), style=f"left:{at(x)}%") for x in axis.spaced))
    return tag(
        "div.rows" + ".bars" * bars, map(line, entries), tag("div.row.scale", scale, aria_hidden="true")
    )


def table(columns: Sequence[Content], body: Sequence[Sequence[str]], look: str) -> Element:
    labels = [column if isinstance(column, str) else None for column in columns]
    lines = (
        tag("tr", (tag("td", cell, data_label=label) for label, cell in zip(labels, row, strict=False)))
        for row in body
    )
    head = tag("thead", tag("tr", (tag("th", column, scope="col") for column in columns)))
    return tag("div.scroll", tag(f"table.{look}", head, tag("tbody", lines)))


def board_figure(board: Board) -> Element:
    height, width = len(board.cells), max(map(len, board.cells), default=0)

    def squares(mark: str) -> str:
        found = ((r, c) for r, row in enumerate(board.cells) for c, cell in enumerate(row) if cell == mark)
        return "".join(f"M{c} {r}h1v1h-1z" for r, c in found)

    def through(path: Sequence[Pair]) -> str:
        return " ".join(f"{column + 0.5:g},{row + 0.5:g}" for row, column in path)

    (first_row, first_column), (row, column) = board.path[0], board.path[-1]
    lattice = [f"M0 {r}h{width}" for r in range(height)] + [f"M{c} 0v{height}" for c in range(width)]
    cross = f"M{column + 0.25:g} {row + 0.25:g}l.5 .5m0 -.5l-.5 .5"
    drawing = tag(
        "svg",
        tag("path.lattice", d="".join(lattice)),
        tag("path.blocked", d=squares("#")),
        tag("path.goal", d=squares("G")),
        tag("polyline.meant", points=through(board.meant)) if board.meant else None,
        tag("polyline.walk", points=through(board.path)),
        tag("circle", cx=first_column + 0.5, cy=first_row + 0.5, r=0.28),
        None if board.passed else tag("path.walk", d=cross),
        viewBox=f"0 0 {width} {height}",
        role="img",
        aria_label=f"{board.title}: {board.caption}",
    )
    words = tag("p", tag("b", board.title), tag("small", board.caption))
    return tag("div.board" + (".c0" if board.passed else ".failed"), drawing, words)


def tree_figure(tree: Diagram) -> Element:
    xs, ys = zip(*(node.place for node in tree.nodes), strict=True)
    width, height = max(xs) - min(xs) + 1.1, max(ys) - min(ys) + 1.1

    def at(place: Pair) -> Pair:
        return round(100 * (place[0] - min(xs) + 0.55), 1), round(100 * (place[1] - min(ys) + 0.55), 1)

    edges = "".join("M{} {}L{} {}".format(*at(n.place), *at(n.parent)) for n in tree.nodes if n.parent)
    nodes = [
        tag(
            "g",
            tag("circle.disc", r=38),
            tag("circle.shade", r=38, fill_opacity=f"{node.shade:.2f}"),
            tag("text" + ".light" * (node.shade > 0.75), node.label, y=8),
            [tag("circle.badge", cx=31, cy=-31, r=16), tag("text.badge", node.badge, x=31, y=-24)]
            if node.badge
            else None,
            transform="translate({} {})".format(*at(node.place)),
        )
        for node in tree.nodes
    ]
    drawing = tag(
        "svg",
        tag("path", d=edges),
        nodes,
        viewBox=f"0 0 {100 * width:.0f} {100 * height:.0f}",
        style=f"max-width:{_NODE_PIXELS * width:.0f}px;min-width:{0.55 * _NODE_PIXELS * width:.0f}px",
        role="img",
        aria_label=f"{tree.title}: {tree.caption}",
    )
    words = tag("p", tag("b", tree.title), tag("small", tree.caption))
    return tag("div.tree", tag("div.scroll", drawing), words)
