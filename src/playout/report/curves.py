"""Learning curves as inline SVG."""

import io
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_LINES = {"train/return": ("training", "#9aa5b1"), "dev/return": ("dev", "#1f6feb")}


def learning_curve(rows: list[dict[str, Any]], selected_step: int) -> str:
    figure = Figure(figsize=(6.4, 3))
    figure.subplots_adjust(left=0.12, right=0.98, bottom=0.16, top=0.88)
    axes = figure.add_subplot(xlabel="update", ylabel="mean return")
    for name, (label, colour) in _LINES.items():
        if points := [(row["step"], row[name]) for row in rows if row.get(name) is not None]:
            axes.plot(*zip(*points, strict=True), label=label, color=colour)
    axes.axvline(selected_step, color="#1a7f37", linestyle=":", label="selected policy")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=3, loc="lower left", bbox_to_anchor=(0, 1))
    svg = io.StringIO()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return "<svg" + svg.getvalue().partition("<svg")[2]
