"""What the report shows of a tuned model."""

from itertools import groupby
from statistics import fmean
from typing import Any

import numpy as np
import polars as pl

from playout.domains.text import metrics
from playout.domains.text.journal import MANY_CUT_OFF, MOSTLY_FLAT, no_variance_words, read_completions
from playout.io.folder import RunFolder, read_metrics
from playout.io.terminal import counted
from playout.trainer.results import (
    Curves,
    Estimate,
    Evaluation,
    Picture,
    Table,
    Verdict,
    estimate_in,
)

SHOWN = 6
_LONGEST = 600  # characters of a text


def remarks(result: Evaluation, folder: RunFolder, conversations: bool) -> tuple[str, ...]:
    """What may have held a run back."""
    found, said = result.metrics, []
    if conversations and found.get("cut_off", 0) >= MANY_CUT_OFF:
        said.append(
            f"{found['cut_off']:.0%} of the replies were cut off; --response-length gives them more room."
        )
    rows = [row for row in read_metrics(folder) if row.get("train/no_variance") is not None]
    if rows and found.get("gain_low", 0) <= 0:
        share, reward = (fmean(row[f"train/{name}"] for row in rows) for name in ("no_variance", "return"))
        said += [no_variance_words(share, reward, "training")] * (share >= MOSTLY_FLAT)
    return tuple(said)


def tuning_verdict(result: Evaluation, remarks: tuple[str, ...] = ()) -> Verdict:
    found = result.metrics
    return Verdict(
        measure="mean reward",
        cases=counted(result.episodes, "response"),
        result=Estimate("after tuning", result.mean_return, result.ci95),
        baseline=Estimate("before tuning", found["initial_reward"]),
        gain=estimate_in(found, "gain"),
        notes=(
            f"The tuned model is {found['kl']:z.2f} nats of KL from the reference, for each response.",
            *remarks,
        ),
    )


def tuning_pictures(
    result: Evaluation, tuned: pl.DataFrame, initial: pl.DataFrame, folder: RunFolder
) -> list[Picture]:
    """`tuned` and `initial` are samples of the two models on the same prompts."""
    rewards, kls = (
        {"dev": "dev/reward", "training": "train/return"},
        {"dev": "dev/kl", "training": "train/kl"},
    )
    parts = {name.partition("/")[2]: f"train/{name}" for name in result.metrics if name.startswith("reward/")}
    shares = {"cut off": "train/cut_off", "groups with equal rewards": "train/no_variance"}
    return [
        Curves("Reward", "", rewards),
        Curves("Each reward", "In training, before the weights.", parts),
        Curves("KL from the reference model", "", kls),
        Curves("Responses that teach little", "", shares, percent=True),
        Curves(
            "Reward against KL",
            "What each nat bought, as training went on.",
            rewards,
            against=("KL, in nats", "kl"),
        ),
        Table(
            "Is the reward earned?",
            "A model that games its reward tends to grow repetitive, blank or unlikely.",
            ["", "Before", "After"],
            [[label, before, after] for label, after, before in metrics.compared(result)],
        ),
        before_and_after(tuned, initial),
        *_during_training(folder),
    ]


def before_and_after(tuned: pl.DataFrame, initial: pl.DataFrame) -> Table:
    rows = [
        [ending(before["query"]), _scored(before["response"], before), _scored(after["response"], after)]
        for before, after in zip(initial.to_dicts(), tuned.to_dicts(), strict=True)
    ]
    caption = "The first test prompts. ⏎ stands for a line break."
    return Table("Responses before and after", caption, ["Prompt", "Before", "After"], rows, prose=True)


def _during_training(folder: RunFolder) -> list[Table]:
    last, rows = folder.read().get("step", 0), []
    steps = {round(step) for step in np.linspace(1, last, SHOWN)}
    for step, update in groupby(read_completions(folder.completions), lambda row: row["step"]):
        if step in steps:
            group = sorted(
                next(groupby(update, lambda row: row["prompt"]))[1], key=lambda row: -row["reward"]
            )
            ends = [_scored(row["completion"], row) for row in (group[0], group[-1])]
            rows.append([f"Update {step}: {ending(group[0]['prompt'])}", *ends])
    caption = f"For the first prompt of some updates. The run's {folder.completions.name} has more."
    columns = ["Prompt", "Best response", "Worst response"]
    return [Table("Responses during training", caption, columns, rows, prose=True)] * bool(rows)


def _scored(response: str, sample: dict[str, Any]) -> str:
    return opening(response).replace("\n", "⏎") + (
        f"\n[reward {sample['reward']:z.3f}]" if "reward" in sample else ""
    )


def opening(text: str) -> str:
    return text[:_LONGEST].strip(" ") + "…" * (len(text) > _LONGEST)


def ending(text: str) -> str:
    return "…" * (len(text) > _LONGEST) + text[-_LONGEST:].strip(" ")
