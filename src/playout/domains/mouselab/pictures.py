"""Trees with a colour for each node: as picture files, and for the report."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from playout.domains.mouselab.env import HIDDEN, NEARLY_BEST, Array, Env, Tree
from playout.errors import InputError, printable, require_extra
from playout.io.files import atomic, make_folder
from playout.io.terminal import counted
from playout.trainer.results import Diagram, Node, Picture, Trees

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.cm import ScalarMappable

_FORMATS = (".png", ".svg", ".pdf")
_RADIUS, _INCHES_APART, _MOST_INCHES = 0.36, 0.85, 40
_INK, _FAINT, _BEST = "#1f2328", "#8c959f", "#e16f24"

_PEOPLE = "#2171b5"
_AXES = {
    "depth": ("depth", "clicks a trial"),
    "clicks": ("number of clicks", "share of trials"),
    "value": ("expected value of the best path", "chance of stopping"),
}
_EPISODES = 3
_MOST_NODES = 200


def check_destination(path: Path | None) -> None:
    if path is not None and (path.suffix.lower() not in _FORMATS or path.is_dir()):
        raise InputError(f"{path}: expected the name of a picture, ending in {', '.join(_FORMATS)}")
    if path is not None:
        require_extra("matplotlib", "mouselab")


def draw_belief(path: Path, env: Env, belief: Array, q: Array) -> None:
    """A shown node has its value, a hidden one the Q of clicking it, and the root the Q of stopping."""
    best, clicks = np.nanmax(q), q[:-1][~np.isnan(q[:-1])]
    least = min(clicks.min(initial=best), best - 10 * NEARLY_BEST)
    shades = np.array([q[-1], *q[1:-1]])
    rewards = env.rewards(belief[:-1])
    labels = [f"stop\n{q[-1]:.2f}"]
    for node in range(1, env.stop):
        hidden = "?" if np.isnan(q[node]) else f"{q[node]:.2f}"
        labels.append(hidden if belief[node] == HIDDEN else f"{rewards[node]:+.4g}")
    with _panels(path, env.tree, 1, (least, best), "Q* of the click") as ([axes], colours, _):
        _draw(axes, env.tree, colours, shades, labels, ringed=shades >= best - NEARLY_BEST)
        axes.set_title(f"V* = {best:.2f}. The best actions are ringed.", fontsize=11)


def draw_comparison(path: Path, env: Env, title: str, tables: dict[str, pl.DataFrame]) -> None:
    """The tables of `compare`: a tree each for people and the policy, over a chart for each other table."""
    legend, order = "share of trials with a click", env.tree.numbers[1:-1]
    order = order.argsort().argsort()  # the table has no row for the root, wherever that is listed
    with _panels(path, env.tree, 2, (0, 1), legend, len(_AXES)) as (panels, colours, charts):
        for axes, name, column in zip(panels, ("People", title), ("people", "policy"), strict=True):
            clicks = tables["node"][column].to_numpy()[order]
            labels = ["start", *(f"{value:.0%}" for value in clicks)]
            _draw(axes, env.tree, colours, np.array([np.nan, *clicks]), labels, np.zeros(env.stop, bool))
            axes.set_title(
                f"{printable(name)}\n{clicks.sum():.2f} clicks a trial", fontsize=11, parse_math=False
            )
        for axes, (name, (across, up)) in zip(charts, _AXES.items(), strict=True):
            x, people, low, high, policy = tables[name].to_numpy().T
            axes.vlines(x, low, high, color=_PEOPLE, alpha=0.5)
            axes.plot(x, people, "o", color=_PEOPLE, label="people, 95% interval")
            axes.plot(x, policy, ".-", color=_BEST, label=title.partition(":")[0].lower())
            axes.set(xlabel=across, ylabel=up, ylim=(0, None))
            axes.locator_params("x", integer=True)
            axes.spines[["top", "right"]].set_visible(False)
        charts[1].legend(frameon=False, fontsize=9)


@contextmanager
def _panels(
    path: Path, tree: Tree, count: int, limits: tuple[float, float], legend: str, charts: int = 0
) -> Iterator[tuple[list["Axes"], "ScalarMappable", list["Axes"]]]:
    """Room for `count` trees, their colours, and a row of `charts` below them."""
    from matplotlib.cm import ScalarMappable  # matplotlib is slow to import
    from matplotlib.colors import Normalize
    from matplotlib.figure import Figure

    width, height = np.minimum((np.ptp(places_of(tree), axis=0) + 1.2) * _INCHES_APART, _MOST_INCHES)
    width, heights = count * max(width, 3.5) + 1.1, [max(height, 2.5) + 0.6, *[2.8] * bool(charts)]
    figure = Figure(figsize=(max(width, 3.2 * charts), sum(heights)), layout="constrained")
    top, *rest = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0]
    panels = list(top.subplots(1, count, squeeze=False)[0])
    colours = ScalarMappable(Normalize(*limits), "Blues")
    yield panels, colours, [axes for row in rest for axes in row.subplots(1, charts)]
    top.colorbar(colours, ax=panels, label=legend, shrink=0.7)
    make_folder(path.parent, path)
    with atomic(path) as scratch:
        figure.savefig(scratch, format=path.suffix.lower()[1:], dpi=150)


def _draw(
    axes: "Axes", tree: Tree, colours: "ScalarMappable", shades: Array, labels: list[str], ringed: Array
) -> None:
    """A node whose shade is NaN is a plain square."""
    from matplotlib.patches import Circle, Rectangle

    places = places_of(tree)
    for node, (x, y) in enumerate(places):
        if node:
            axes.plot(*places[[tree.parents[node], node]].T, color=_FAINT, linewidth=1.2, zorder=0)
        if np.isnan(shades[node]):
            side, dark = 1.7 * _RADIUS, False
            axes.add_patch(Rectangle((x - side / 2, y - side / 2), side, side, fc="#eaeef2", ec=_FAINT))
        else:
            level = float(np.asarray(colours.norm(shades[node])))
            fill, dark = colours.cmap(level), level > 0.6
            edge, line = (_BEST, 3) if ringed[node] else (_FAINT, 1)
            axes.add_patch(Circle((x, y), _RADIUS, fc=fill, ec=edge, linewidth=line))
        axes.text(x, y, labels[node], ha="center", va="center", fontsize=9, color="white" if dark else _INK)
        corner = x + 0.95 * _RADIUS, y - 0.95 * _RADIUS
        axes.text(*corner, printable(tree.names[node]), fontsize=7, color=_FAINT, parse_math=False)
    low, high = places.min(0) - 0.6, places.max(0) + 0.6
    axes.set(xlim=(low[0], high[0]), ylim=(high[1], low[1]), aspect="equal")
    axes.set_axis_off()


def places_of(tree: Tree) -> Array:
    """[n, 2], with the nearest two nodes 1 apart: the screen's layout, or else the leaves in a row."""
    if tree.layout is not None:
        places = np.array(tree.layout)
        gaps = np.linalg.norm(places[:, None] - places, axis=2)[np.triu_indices(len(tree), 1)]
        if gaps.min() > 0:
            return places / gaps.min()
    across = {path[-1]: float(column) for column, path in enumerate(tree.paths)}
    for node in reversed(range(len(tree))):
        across.setdefault(node, np.mean([across[child] for child in tree.children[node]] or [0]).item())
    return np.array([(across[node], depth * 1.1) for node, depth in enumerate(tree.depths)])


def trees(env: Env, truths: Array, played: pl.DataFrame) -> list[Picture]:
    """From a table of episodes on the trials `truths`."""
    if env.stop > _MOST_NODES:
        return []
    places = [(x, y) for x, y in places_of(env.tree).tolist()]
    clicks = [[env.tree.listed[action] for action in actions[:-1]] for actions in played["actions"].to_list()]

    def diagram(title: str, caption: str, looks: dict[int, tuple[str, float, str]]) -> Diagram:
        nodes = [Node(places[0], None, "start", 0)] + [
            Node(places[node], places[env.tree.parents[node]], *looks.get(node, ("?", 0, "")))
            for node in range(1, env.stop)
        ]
        return Diagram(title, caption, nodes)

    shares = np.bincount([node for row in clicks for node in row], minlength=env.stop) / len(clicks)
    looks = {node: (f"{share:.0%}", share, "") for node, share in enumerate(shares.tolist())}
    overall = diagram(f"{shares.sum():.2f} clicks a trial", f"over {counted(len(clicks), 'trial')}", looks)
    beliefs = []
    for row, nodes in enumerate(clicks[:_EPISODES]):
        values = env.rewards(truths[played["problem"][row]])
        seen = {x: (f"{values[x]:+.3g}".replace("-", "−"), 1.0, str(n)) for n, x in enumerate(nodes, 1)}
        words = f"{counted(len(nodes), 'click')}, return {played['reward'][row]:.4g}"
        beliefs.append(diagram(f"Trial {row + 1}", words, seen))
    return [
        Trees("Where it looks", "The share of trials in which each node is clicked.", [overall]),
        Trees("Beliefs on stopping", "The rewards that it uncovered, numbered in order.", beliefs),
    ]
