"""From a `PassFail` to a `Setup`: a task of writing sequences, and a policy for it."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from playout.core.batch import fingerprint
from playout.core.buffers import Solution, succeeded
from playout.core.episodes import sequences
from playout.core.types import Episodes, Policy, Setup, Step
from playout.domains.custom.cases import Case, Cases, Rules
from playout.domains.custom.networks import OwnPolicy, Seq2SeqPolicy, checked_network
from playout.domains.custom.passfail import PassFail
from playout.domains.custom.problems import read_like
from playout.errors import InputError, brief
from playout.io.tables import read_table
from playout.io.terminal import logger

log = logger(__name__)

_UNKNOWN = 1
"""The number of every word that no training problem has, and the one word of a problem that has none."""
_TRIED = 3  # problems on which a user's network is checked
_SHOWN = 8  # of a problem's numbers
_DECIMAL = re.compile(r"\d\.\d")


class SequenceTask:
    """Write tokens one at a time, then ask the verifier.

    The observation is the last token written, or -1 before the first.
    """

    def __init__(self, rules: Rules) -> None:
        self.horizon, self.actions = rules.given.max_length, len(rules.vocabulary)

    def reset(self, problems: Cases, rng: torch.Generator) -> Step:
        nothing = torch.full((len(problems.cases),), -1, device=rng.device)
        return self._view([(case, ()) for case in problems.cases], nothing)

    def step(self, drafts: list[tuple[Case, Solution]], action: Tensor, rng: torch.Generator) -> Step:
        pairs = zip(drafts, action.tolist(), strict=True)
        return self._view([(case, (*written, token)) for (case, written), token in pairs], action)

    def _view(self, drafts: list[tuple[Case, Solution]], last: Tensor) -> Step:
        following = [case.following(written) for case, written in drafts]
        rows = bytearray().join(_flags(allowed, self.actions) for allowed in following)
        legal = torch.frombuffer(rows, dtype=torch.bool).view(-1, self.actions).to(last.device)
        passed = [
            not more and case.passes(written) for (case, written), more in zip(drafts, following, strict=True)
        ]
        return Step(drafts, last, legal, reward=legal.new_tensor(passed), terminated=~legal.any(1))


@lru_cache(maxsize=4096)
def _flags(allowed: Solution, actions: int) -> bytes:
    flags = bytearray(actions)
    for action in allowed:
        flags[action] = True
    return bytes(flags)


def sequence_setup(given: PassFail[Any], width: int) -> Setup:
    rules = Rules(given)
    train, dev, test = (
        _cases(rules, problems, label)
        for problems, label in ((given.train, "training"), (given.dev, "dev"), (given.test, "test"))
    )
    words = sorted({word for case in train for word in case.words})
    if 2 * len(decimals := [*filter(_DECIMAL.search, words)]) > len(words):
        log.warning(
            "most words of the context are decimals, such as %s. As words they have no size or order; "
            "give them as `numbers`.",
            decimals[0],
        )
    batch = partial(_batch, {word: number for number, word in enumerate(words, _UNKNOWN + 1)}, train[0])
    read, problems = given.read or partial(_read, given.test), batch(train)
    lexicon, last = fingerprint([words, rules.vocabulary]), _UNKNOWN + len(words)
    policy: Policy
    if given.network is None:
        policy = Seq2SeqPolicy(last, len(rules.vocabulary), width, lexicon, problems.numbers())
    else:
        policy = OwnPolicy(checked_network(given.network, last + 1, batch(train[:_TRIED])), lexicon)
    return Setup(
        task=SequenceTask(rules),
        policy=policy,
        train=problems,
        dev=batch(dev),
        test=batch(test),
        solutions=[case.solutions() for case in train] if given.solutions else None,
        dev_solutions=[case.solutions() for case in dev] if given.solutions else None,
        context=(lambda problems: problems.context) if given.context else None,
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


def _batch(lexicon: dict[str, int], first: Case, cases: list[Case]) -> Cases:
    for case in cases:
        if len(case.numbers) != len(first.numbers):
            raise InputError(
                f"numbers should give as many for each problem, but gave {len(first.numbers)} for "
                f"{first.name} and {len(case.numbers)} for {case}"
            )
    rows = [
        torch.tensor([lexicon.get(word, _UNKNOWN) for word in case.words] or [_UNKNOWN]) for case in cases
    ]
    digests = [fingerprint([case.problem, *case.numbers.tolist()]) for case in cases]
    return Cases(pad_sequence(rows, batch_first=True), cases, digests)


def _read(like: Sequence[Any], path: Path) -> Sequence[Any]:
    """Problems that are dicts may leave out keys, such as that of the gold sequence."""
    if isinstance(first := like[0], dict):
        table = read_table(path, expect=[*first])
        table.find(*first)
        like = [{key: problem.get(key) for key in first if key in table} for problem in like]
    return read_like([*like], path)


def _written(episodes: Episodes) -> list[tuple[Case, Solution]]:
    cases = [episodes.problems.cases[problem] for problem in episodes.problem.tolist()]
    return [*zip(cases, sequences(episodes), strict=True)]


def _features(episodes: Episodes) -> Tensor:
    rows = [case.features(written) for case, written in _written(episodes)]
    if len(sizes := {*map(len, rows)}) > 1:
        raise InputError(f"features should give the same count of numbers each time, found {sorted(sizes)}")
    return episodes.rewards.new_tensor(rows)


def _luck(episodes: Episodes) -> list[bool | None]:
    """Whether each sequence passes the verifier and fails the held-out check, or None if it has none."""
    pairs = zip(_written(episodes), succeeded(episodes).tolist(), strict=True)
    return [
        None if (holds := case.holds(written)) is None else passed and not holds
        for (case, written), passed in pairs
    ]


def _metrics(episodes: Episodes) -> dict[str, Tensor]:
    exact = [case.gold == written if case.gold else torch.nan for case, written in _written(episodes)]
    lucky = episodes.rewards.new_tensor([torch.nan if x is None else x for x in _luck(episodes)])
    return {
        "right": episodes.returns - lucky,
        "lucky": lucky,
        "exact_match": episodes.rewards.new_tensor(exact),
    }


def _columns(episodes: Episodes) -> dict[str, list[Any]]:
    written = _written(episodes)
    columns = {"sequence": [[*case.rules.decode(actions)] for case, actions in written]}
    return columns | {"lucky": _luck(episodes)} if written[0][0].rules.given.check else columns


def _show(episodes: Episodes, row: int) -> str:
    episode = episodes.select(episodes.problem.new_tensor([row]))
    [(case, written)], [lucky] = _written(episode), _luck(episode)
    verdict = "lucky" if lucky else "pass" if succeeded(episode) else "fail"
    numbers = [f"{x:.3g}" for x in case.numbers[:_SHOWN].tolist()] + ["..."] * (len(case.numbers) > _SHOWN)
    meant = "" if case.gold in ((), written) else f" (meant: {' '.join(case.rules.decode(case.gold))})"
    return f"{verdict}: {' '.join(case.words + numbers)} → {' '.join(case.rules.decode(written))}{meant}"
