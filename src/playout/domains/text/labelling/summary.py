"""What the answers say about those who gave them, and about two models that were compared blind."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr, bdtrc

from playout.core.intervals import Interval, mean_interval
from playout.domains.text.labelling.answers import Answer
from playout.io.terminal import aligned, counted, interval_words

_PLACES = ("first", "second", "third", "fourth")
_VERDICTS = {
    "best": "chosen",
    "edited": "edited",
    "same": "about the same",
    "bad": "all bad",
    "skip": "skipped",
}


class Share(NamedTuple):
    """How often something happened, beside how often it would by chance."""

    name: str
    value: float
    interval: Interval | None
    chance: float
    cases: int
    lean: int
    """1 if it is clearly above chance, -1 if clearly below, and otherwise 0."""

    def __str__(self) -> str:
        return f"{self.value:.1%}{interval_words(self.interval, '.1%')}"

    @property
    def reading(self) -> str:
        return ("no clear difference", "above chance", "below chance")[self.lean]


class Labeller(NamedTuple):
    name: str
    by_model: bool
    labels: int
    seconds: float
    """The median time over a question."""
    agreement: Share | None
    """With the others."""
    leans: list[str]


class Summary(NamedTuple):
    verdicts: dict[str, int]
    agreement: list[Share]
    biases: list[Share]
    labellers: list[Labeller]

    def as_dict(self) -> dict[str, object]:
        return {name: _plain(value) for name, value in self._asdict().items()}

    def rows(self) -> list[list[str]]:
        """Of a table whose columns are `COLUMNS`."""
        shares = self.agreement + self.biases
        return [[x.name, str(x), f"{x.chance:.1%}", f"{x.cases:,}", x.reading] for x in shares]

    @property
    def labels(self) -> int:
        return sum(labeller.labels for labeller in self.labellers)

    def in_brief(self) -> str:
        given = ", ".join(f"{count:,} {verdict}" for verdict, count in self.verdicts.items() if count)
        who = ", ".join(f"{x.name} ({x.labels:,}{', model-labelled' * x.by_model})" for x in self.labellers)
        return counted(self.labels, "label") + f" by {who}: {given}" * bool(given)

    def __str__(self) -> str:
        return self.in_brief() + (f"\n{aligned([COLUMNS, *self.rows()], '<<>><')}" if self.rows() else "")


COLUMNS = ["", "Share", "By chance", "Cases", ""]


def summarize(answers: Sequence[Answer]) -> Summary:
    """Agreement and bias are those of the answers that chose a response, or edited one."""
    choices = [answer for answer in answers if answer.choice is not None]
    pairs = [pair for same in _grouped(choices, lambda x: x.number) for pair in combinations(same, 2)]
    between = [(a, b) for a, b in pairs if a.labeller != b.labeller]
    agreement = [
        _agreement("Two labellers agree", between),
        _agreement(
            "A labeller agrees with themselves", [(a, b) for a, b in pairs if a.labeller == b.labeller]
        ),
    ]

    def labeller(own: list[Answer]) -> Labeller:
        name, biases = own[0].labeller, _biases([answer for answer in own if answer.choice is not None])
        return Labeller(
            name,
            own[0].by_model,
            sum(answer.verdict != "skip" for answer in own),
            statistics.median(answer.seconds for answer in own),
            _agreement(name, [(a, b) for a, b in between if name in (a.labeller, b.labeller)]),
            [f"{bias.name} {'more' if bias.lean > 0 else 'less'} often" for bias in biases if bias.lean],
        )

    given = Counter(answer.verdict for answer in answers)
    return Summary(
        {words: given[verdict] for verdict, words in _VERDICTS.items()},  # type: ignore[index]
        list(filter(None, agreement)),
        _biases(choices),
        sorted(map(labeller, _grouped(answers, lambda x: x.labeller)), key=lambda x: -x.labels),
    )


def win_rate(answers: Sequence[Answer]) -> Share | None:
    """Of the first response over the second, with half a win where neither was chosen.

    The answers on one prompt count as one observation.
    """
    given = [answer for answer in answers if answer.verdict != "skip"]
    wins = [0.5 if answer.choice is None else float(answer.choice == 0) for answer in given]
    return _share("Win rate", wins, [0.5] * len(wins), [repr(answer.question.prompt) for answer in given])


def _agreement(name: str, pairs: Sequence[tuple[Answer, Answer]]) -> Share | None:
    agreed, chance = [a.choice == b.choice for a, b in pairs], [1 / len(a.shown) for a, _ in pairs]
    return _share(name, agreed, chance, [a.number for a, _ in pairs])


def _biases(choices: Sequence[Answer]) -> list[Share]:
    seen = [answer for answer in choices if not answer.by_model]
    places = max((len(answer.shown) for answer in seen), default=0)
    found = [_position(seen, place, places) for place in range(places if places > 2 else places // 2)]
    return list(filter(None, [*found, _length(choices)]))


def _position(choices: Sequence[Answer], place: int, places: int) -> Share | None:
    """The order is random, so any lean is a bias. It must pass an exact test at 5% over all the `places`."""
    offered = [answer for answer in choices if place < len(answer.shown)]
    chosen = [answer.shown[place] == answer.choice for answer in offered]
    share = _share(f"Picks the {_PLACES[place]} shown", chosen, [1 / len(answer.shown) for answer in offered])
    assert share is not None
    hits, level = sum(chosen), 0.025 / (places if places > 2 else 1)
    above, below = bdtrc(hits - 1, share.cases, share.chance), bdtr(hits, share.cases, share.chance)
    return share._replace(lean=int(above < level) - int(below < level))


def _length(choices: Sequence[Answer]) -> Share | None:
    """In characters, among the questions whose responses are not all of one length."""
    chosen, chance, numbers = [], [], []
    for answer in choices:
        lengths = [len(response) for response in answer.question.responses]
        if min(lengths) < (longest := max(lengths)):
            chosen.append(lengths[answer.choice or 0] == longest)
            chance.append(lengths.count(longest) / len(lengths))
            numbers.append(answer.number)
    return _share("Picks the longest", chosen, chance, numbers)


def _share(
    name: str, values: Sequence[float], chance: Sequence[float], groups: Sequence[int | str] | None = None
) -> Share | None:
    if not values:
        return None
    found, expected = np.array(values, float), statistics.fmean(chance)
    index = None if groups is None else np.unique(groups, return_inverse=True)[1]
    interval = mean_interval(found, index, within=(0, 1))
    lean = int(interval[0] > expected) - int(interval[1] < expected) if interval else 0
    return Share(name, float(found.mean()), interval, expected, len(found), lean)


def _grouped(answers: Iterable[Answer], key: Callable[[Answer], object]) -> list[list[Answer]]:
    groups = defaultdict(list)
    for answer in answers:
        groups[key(answer)].append(answer)
    return list(groups.values())


def _plain(value: object) -> object:
    if isinstance(value, Share | Labeller):
        return {name: _plain(part) for name, part in value._asdict().items()}
    return [_plain(part) for part in value] if isinstance(value, list) else value
