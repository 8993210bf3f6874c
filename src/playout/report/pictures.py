"""Drawing each form in which a job may offer a picture, apart from learning curves."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from playout.report.charts import Row, Series, colour, plot, rows
from playout.report.learning import draw_curves
from playout.report.markup import Content, figure, tag
from playout.report.records import History
from playout.trainer.findings import (
    Bars,
    Board,
    Boards,
    Curves,
    Diagram,
    Listing,
    Pair,
    Picture,
    Scatter,
    Table,
    Trees,
)

_NODE_PIXELS = 56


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
            return figure(title, caption, tag("div.boards", map(_board, picture.boards)), wide=True)
        case Trees():
            trees = tag("div.trees", map(_tree, picture.trees))
            return figure(title, caption, trees, wide=len(picture.trees) > 1)


def table(columns: Sequence[Content], body: Sequence[Sequence[str]], look: str) -> Element:
    labels = [column if isinstance(column, str) else None for column in columns]
    lines = (
        tag("tr", (tag("td", cell, data_label=label) for label, cell in zip(labels, row, strict=False)))
        for row in body
    )
    head = tag("thead", tag("tr", (tag("th", column, scope="col") for column in columns)))
    return tag("div.scroll", tag(f"table.{look}", head, tag("tbody", lines)))


def _board(board: Board) -> Element:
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


def _tree(tree: Diagram) -> Element:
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
