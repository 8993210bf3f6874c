"""How well rewards agree with labels: the loss that is minimised, and the figures that are reported."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from playout.core.intervals import (
    Interval,
    correlation_gain_interval,
    correlation_interval,
    gain_interval,
    mean_interval,
    pearson,
)
from playout.domains.text.data.chat import plain
from playout.domains.text.data.labels import Kind, Label
from playout.io.terminal import counted, interval_words
from playout.trainer.results import Evaluation

Values = NDArray[np.float64]


def losses(kind: Kind, labels: Sequence[Label], rewards: Tensor) -> Tensor:
    """One for each label, given the `rewards` of all their responses in a row."""
    table, values = by_label(labels, rewards), rewards.new_tensor([label.value for label in labels])
    if kind == "best":
        return torch.nn.functional.cross_entropy(table, values.long(), reduction="none")
    return (values - predicted(kind, table)).square()


def agreement(
    kind: Kind, labels: Sequence[Label], rewards: Tensor, trained_on: Sequence[Label]
) -> Evaluation:
    """Accuracy or Pearson's r, beside that of judging by length in the direction that suits `trained_on`."""
    rewards = rewards.cpu().double()
    baseline = _figure(kind, labels, by_length(kind, labels, trained_on))
    figure, loss = _figure(kind, labels, rewards), float(losses(kind, labels, rewards).mean())
    if kind == "best":
        interval = mean_interval(hits(labels, rewards), _prompts(labels), within=(0, 1))
        chance = float(np.mean([1 / len(label.responses) for label in labels]))
        metrics = {"accuracy": figure, "length_accuracy": baseline, "chance": chance, "loss": loss}
    else:
        interval = correlation_interval(*_pairs(kind, labels, rewards), _prompts(labels))
        metrics = {"pearson": figure, "length_pearson": baseline, "loss": loss}
    return Evaluation(len(labels), figure, interval, float(_lengths(labels).mean()), metrics)


def lead(kind: Kind, labels: Sequence[Label], ours: Tensor, theirs: Tensor) -> Interval | None:
    """For how much better one set of rewards agrees with the labels than another."""
    ours, prompts = ours.cpu().double(), _prompts(labels)
    if kind == "best" and not theirs.any():  # chance, which no further label could make better or worse
        chance = hits(labels, theirs)
        return mean_interval(hits(labels, ours) - chance, prompts, within=(-chance.max(), 1 - chance.min()))
    if kind == "best":
        return gain_interval(hits(labels, ours), hits(labels, theirs), prompts, within=(0, 1))
    return correlation_gain_interval(_pairs(kind, labels, ours)[0], *_pairs(kind, labels, theirs), prompts)


def by_length(kind: Kind, labels: Sequence[Label], trained_on: Sequence[Label]) -> Tensor:
    """Rewards that know nothing but each response's length."""
    longer, shorter = (_figure(kind, trained_on, sign * _lengths(trained_on)) for sign in (1, -1))
    return (1 if longer >= shorter else -1) * _lengths(labels)


def in_words(result: Evaluation) -> str:
    found = result.metrics
    key, name, form = (
        ("accuracy", "accuracy", ".1%") if "accuracy" in found else ("pearson", "Pearson's r", ".3f")
    )
    interval = interval_words(result.ci95, form)
    rest = f"chance {found['chance']:.1%}, log loss" if "chance" in found else "mean squared error"
    return (
        f"{name} {found[key]:{form}}{interval} over {counted(result.episodes, 'label')}\n"
        f"length alone {found[f'length_{key}']:{form}}, {rest} {found['loss']:.3f}"
    )


def by_label(labels: Sequence[Label], rewards: Tensor) -> Tensor:
    """[labels, responses], with minus infinity where a label has fewer."""
    rows = rewards.split([len(label.responses) for label in labels])
    return pad_sequence(list(rows), batch_first=True, padding_value=-torch.inf)


def predicted(kind: Kind, table: Tensor) -> Tensor:
    return table[:, 1] - table[:, 0] if kind == "difference" else table[:, 0]


def _lengths(labels: Sequence[Label]) -> Tensor:
    return torch.tensor([len(text) for label in labels for text in label.texts], dtype=torch.float64)


def hits(labels: Sequence[Label], rewards: Tensor) -> Values:
    """The chance of picking the best response, with ties broken at random."""
    table = by_label(labels, rewards).numpy()
    top = table == table.max(1, keepdims=True)
    return top[np.arange(len(labels)), [int(label.value) for label in labels]] / top.sum(1)


def _figure(kind: Kind, labels: Sequence[Label], rewards: Tensor) -> float:
    if kind == "best":
        return float(hits(labels, rewards).mean())
    return pearson(*_pairs(kind, labels, rewards))


def _pairs(kind: Kind, labels: Sequence[Label], rewards: Tensor) -> tuple[Values, Values]:
    return predicted(kind, by_label(labels, rewards)).numpy(), np.array([x.value for x in labels], float)


def _prompts(labels: Sequence[Label]) -> NDArray[np.int64]:
    """A number for each label's prompt. Labels with no prompt are unrelated."""
    return np.unique([plain(x.prompt) or str(n) for n, x in enumerate(labels)], return_inverse=True)[1]
