"""From a `PassFail` to the `Setup` that the engine runs."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from playout.core.batch import fingerprint
from playout.core.buffers import Solution
from playout.core.episodes import sequences
from playout.core.types import Episodes, Setup
from playout.domains.custom.cases import Case, Rules
from playout.domains.custom.passfail import PassFail
from playout.domains.custom.problems import read_like
from playout.domains.custom.writing import Cases, WritingPolicy, WritingTask
from playout.errors import InputError, brief
from playout.io.tables import read_table

_UNKNOWN = 1
"""The number of every word that no training problem has."""


def verified_setup(given: PassFail[Any], width: int) -> Setup:
    rules = Rules(given)
    train, dev, test = (
        _cases(rules, problems, label)
        for problems, label in ((given.train, "training"), (given.dev, "dev"), (given.test, "test"))
    )
    words = sorted({word for case in train for word in case.words})
    batch = partial(_batch, {word: number for number, word in enumerate(words, _UNKNOWN + 1)})
    read = given.read or partial(_read, given.test[0])
    lexicon = fingerprint([words, rules.vocabulary])
    return Setup(
        task=WritingTask(rules),
        policy=WritingPolicy(_UNKNOWN + len(words), len(rules.vocabulary), width, lexicon),
        train=batch(train),
        dev=batch(dev),
        test=batch(test),
        solutions=[case.solutions() for case in train] if given.solutions else None,
        dev_solutions=[case.solutions() for case in dev] if given.solutions else None,
        context=lambda problems: problems.context,
        features=_features if given.features else None,
        show=_show,
        metrics=_metrics,
        columns=_columns,
        read=lambda path: batch(_cases(rules, read(path), f"{path}'s")),
    )


def search(tries: int, problem: Cases) -> Iterator[Solution]:
    return problem.cases[0].search(tries)


def _cases(rules: Rules, problems: Sequence[Any], label: str) -> list[Case]:
    if not isinstance(problems, Sequence) or isinstance(problems, str) or not problems:
        raise InputError(f"the {label} problems should be a list with at least one, found {brief(problems)}")
    return [Case(rules, problem, f"{label} problem {row}") for row, problem in enumerate(problems)]


def _batch(numbers: dict[str, int], cases: list[Case]) -> Cases:
    rows = [torch.tensor([numbers.get(word, _UNKNOWN) for word in case.words]) for case in cases]
    return Cases(pad_sequence(rows, batch_first=True), cases, [fingerprint([case.problem]) for case in cases])


def _read(like: Any, path: Path) -> Sequence[Any]:
    """Problems that are dicts may leave out keys, such as that of the gold sequence."""
    if isinstance(like, dict):
        table = read_table(path, expect=[*like])
        table.find(*like)
        like = {key: value for key, value in like.items() if key in table}
    return read_like([like], path)


def _written(episodes: Episodes) -> list[tuple[Case, Solution]]:
    cases = [episodes.problems.cases[problem] for problem in episodes.problem.tolist()]
    return [*zip(cases, sequences(episodes), strict=True)]


def _features(episodes: Episodes) -> Tensor:
    rows = [case.features(written) for case, written in _written(episodes)]
    if len(sizes := {*map(len, rows)}) > 1:
        raise InputError(f"features should give the same count of numbers each time, found {sorted(sizes)}")
    return episodes.rewards.new_tensor(rows)


def _metrics(episodes: Episodes) -> dict[str, Tensor]:
    exact = [case.gold == written if case.gold else torch.nan for case, written in _written(episodes)]
    return {"exact_match": episodes.rewards.new_tensor(exact)}


def _columns(episodes: Episodes) -> dict[str, list[list[str]]]:
    return {"sequence": [[*case.rules.decode(written)] for case, written in _written(episodes)]}


def _show(episodes: Episodes, row: int) -> str:
    [(case, written)] = _written(episodes.select(episodes.problem.new_tensor([row])))
    verdict = "pass" if episodes.returns[row] > 0 else "fail"
    meant = "" if case.gold in ((), written) else f" (meant: {' '.join(case.rules.decode(case.gold))})"
    return f"{verdict}: {' '.join(case.words)} → {' '.join(case.rules.decode(written))}{meant}"
