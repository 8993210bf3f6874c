"""What a run of `playout text loop` reports: the blind comparison, its reward model, and its labellers."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from playout.core.intervals import mean_interval
from playout.domains.text.labelling.answers import Answer
from playout.domains.text.labelling.learned import LearnedReward
from playout.domains.text.labelling.summary import COLUMNS, summarize, win_rate
from playout.io.terminal import counted, interval_words
from playout.trainer.results import Bars, Curves, Estimate, Evaluation, Picture, Table, Verdict, estimate_in

_OWN_OPINION = "The reward is that of the run's own reward model, which the policy was trained to please."


def with_win_rate(result: Evaluation, answers: Sequence[Answer]) -> Evaluation:
    if not (wins := win_rate(answers)):
        return result
    found = {"win_rate": wins.value, "comparisons": wins.cases}
    found |= dict(zip(("win_rate_low", "win_rate_high"), wins.interval or (), strict=False))
    return replace(result, metrics=found | result.metrics)


def in_words(result: Evaluation, by_model: bool) -> str:
    """The lines that come before those of any text run."""
    if "win_rate" not in result.metrics:
        return f"no blind comparison. {_OWN_OPINION}\n"
    wins = estimate_in(result.metrics, "win_rate")
    share = f"{wins.value:.1%}{interval_words(wins.interval, '.1%')}"
    return f"win rate {share} against the initial model, over {_cases(result, by_model)}\n{_OWN_OPINION}\n"


def verdict(result: Evaluation, usual: Verdict, labeller: str | None) -> Verdict:
    """`usual` goes by the learned reward, on whose word no gain is claimed."""
    if "win_rate" not in result.metrics:
        return replace(usual, doubt=f"Every blind comparison was skipped. {_OWN_OPINION}")
    wins = estimate_in(result.metrics, "win_rate", "tuned model")
    lead = wins.interval and (wins.interval[0] - 0.5, wins.interval[1] - 0.5)
    whose = [f"The labels and the comparisons are model-labelled, by {labeller}."] * bool(labeller)
    return Verdict(
        measure="win rate",
        percent=True,
        cases=_cases(result, bool(labeller)),
        result=wins,
        baseline=Estimate("no preference", 0.5),
        gain=Estimate("difference", wins.value - 0.5, lead),
        notes=("The tuned model met the initial one, and a tie is half a win.", *whose, *usual.notes),
    )


def _cases(result: Evaluation, by_model: bool) -> str:
    return counted(
        int(result.metrics["comparisons"]), f"{'model-labelled' if by_model else 'blind'} comparison"
    )


def pictures(answers: Sequence[Answer], reward: LearnedReward) -> list[Picture]:
    labels, summary = [answer for answer in answers if answer.verdict != "skip"], summarize(answers)
    accuracy = Curves(
        "Reward accuracy against labels spent",
        "Each fit, cross-validated on the labels until then. Questions get harder as the policy improves.",
        {"reward model": "reward/accuracy", "chance": "reward/chance"},
        percent=True,
        against=("labels", "labels"),
    )
    table = Table("The labellers", summary.in_brief() + ".", COLUMNS, summary.rows())
    return [accuracy, *_worth_of_labels(labels, reward), table]


def _worth_of_labels(labels: Sequence[Answer], reward: LearnedReward) -> list[Picture]:
    bars = []
    for count in sorted({-(-len(labels) // part) for part in (8, 4, 2, 1)}):
        chosen, hits = reward.hits(labels, count)
        if not chosen:
            return []
        prompts = np.unique([repr(label.question.prompt) for label in chosen], return_inverse=True)[1]
        interval = mean_interval(hits.numpy(), prompts, within=(0, 1))
        bars.append(Estimate(f"first {count:,}", float(hits.mean()), interval))
    chance = Estimate("chance", fmean(1 / len(label.ranked[0]) for label in chosen))
    caption = (
        "A reward model's accuracy by the labels that it has, cross-validated on all the run's questions."
    )
    return [Bars("What more labels bought", caption, bars, percent=True, references=(chance,))]
