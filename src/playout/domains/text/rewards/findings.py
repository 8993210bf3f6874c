"""What the report shows of a reward model."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from playout.core.intervals import mean_interval
from playout.domains.text.data.chat import plain
from playout.domains.text.data.labels import Kind, Label
from playout.domains.text.findings import SHOWN, ending, opening
from playout.domains.text.rewards import metrics
from playout.io.terminal import counted
from playout.trainer.results import (
    Bars,
    Curves,
    Estimate,
    Picture,
    Scatter,
    Table,
    Verdict,
)

_MARGINS = ("least sure third", "middle third", "surest third")


def reward_verdict(
    kind: Kind, labels: Sequence[Label], rewards: Tensor, trained_on: Sequence[Label]
) -> Verdict:
    """The baseline is length alone, or chance if that does better."""

    def estimate(label: str, opinions: Tensor) -> Estimate:
        found = metrics.agreement(kind, labels, opinions, trained_on)
        return Estimate(label, found.mean_return, None if label == "chance" else found.ci95)

    lengths = metrics.by_length(kind, labels, trained_on)
    rivals = {"length alone": lengths, "chance": 0 * lengths}
    ours, chooses, seen = estimate("reward model", rewards), kind == "best", labels == trained_on
    best, other = sorted((estimate(*rival) for rival in rivals.items()), key=lambda rival: -rival.value)
    interval = metrics.lead(kind, labels, rewards, rivals[best.label])
    return Verdict(
        measure="accuracy" if chooses else "Pearson's r",
        percent=chooses,
        cases=counted(len(labels), "label"),
        result=ours,
        baseline=best,
        gain=None if seen else Estimate("difference", ours.value - best.value, interval),
        doubt="A fitted model always does well on its own labels. Test it on others." * seen,
        others=(other,),
    )


def reward_pictures(kind: Kind, labels: Sequence[Label], rewards: Tensor) -> list[Picture]:
    """`rewards` are those of all the labels' responses in a row."""
    table = metrics.by_label(labels, rewards.cpu().double())
    curves: list[Picture] = [
        Curves("Loss", "", {"dev": "dev/loss", "training": "train/loss"}),
        Curves("Accuracy", "", {"dev": "dev/accuracy", "length alone": "dev/length_accuracy"}, percent=True),
        Curves("Pearson's r", "", {"dev": "dev/pearson", "length alone": "dev/length_pearson"}),
    ]
    among = f"Among {counted(len(labels), 'test label')}."
    if kind != "best":
        guesses = metrics.predicted(kind, table).tolist()
        points = [(label.value, guess) for label, guess in zip(labels, guesses, strict=True)]
        worst = sorted(zip(labels, guesses, strict=True), key=lambda x: -abs(x[0].value - x[1]))[:SHOWN]
        rows = [
            [ending(plain(x.prompt)), "\n—\n".join(map(opening, x.texts)), f"{x.value:g}, and {guess:.3g}"]
            for x, guess in worst
        ]
        return [
            *curves,
            Scatter("Predictions against labels", among, f"labelled {kind}", f"predicted {kind}", points),
            Table(
                "Its largest errors", among, ["Prompt", "Response", "Label, and prediction"], rows, prose=True
            ),
        ]
    top, hits = table.topk(2), metrics.hits(labels, rewards.cpu().double())
    order, picks = (
        (top.values[:, 0] - top.values[:, 1]).argsort(stable=True).numpy(),
        top.indices[:, 0].tolist(),
    )
    bars = [
        Estimate(name, float(hits[part].mean()), mean_interval(hits[part], within=(0, 1)))
        for name, part in zip(_MARGINS, np.array_split(order, len(_MARGINS)), strict=True)
        if len(part)
    ]
    wrong = [(labels[row], picks[row]) for row in order[::-1] if not hits[row]][:SHOWN]
    rows = [[ending(plain(x.prompt)), opening(x.texts[int(x.value)]), opening(x.texts[n])] for x, n in wrong]
    columns = ["Prompt", "The label prefers", "The model prefers"]
    return [
        *curves,
        Bars("Accuracy by confidence", f"By the lead of its favourite response. {among}", bars, percent=True),
        *[Table("Its surest mistakes", among, columns, rows, prose=True)] * bool(rows),
    ]
