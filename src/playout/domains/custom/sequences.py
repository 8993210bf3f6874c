"""From a `PassFail` to a `Setup`: a task of writing sequences, and a policy for it."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from playout.core.batch import fingerprint, take
from playout.core.buffers import Solution
from playout.core.episodes import sequences
from playout.core.types import Episodes, Output, Scores, Setup, Step
from playout.domains.custom.passfail import PassFail, Tokens
from playout.domains.custom.problems import read_like
from playout.errors import FAILURES, InputError, RewardError, brief, describe
from playout.io.tables import read_table
from playout.nn.seq2seq import Memory, Seq2Seq

T = TypeVar("T")

_UNKNOWN = 1
"""The number of every word that no training problem has."""


class Rules:
    """A checked `PassFail`, in terms of action numbers."""

    def __init__(self, given: PassFail[Any]) -> None:
        self.given, self.vocabulary = given, list(given.vocabulary)
        if not self.vocabulary or not all(isinstance(token, str) for token in self.vocabulary):
            raise InputError(f"the vocabulary should be a list of strings, found {brief(given.vocabulary)}")
        self.actions = {token: action for action, token in enumerate(self.vocabulary)}
        if repeated := [
            token for action, token in enumerate(self.vocabulary) if self.actions[token] != action
        ]:
            raise InputError(f"the vocabulary has {repeated[0]!r} more than once")
        if not isinstance(given.max_length, int) or given.max_length < 1:
            raise InputError(
                f"max_length should be a whole number from 1 up, found {brief(given.max_length)}"
            )
        self.everything = tuple(range(len(self.vocabulary)))
        self.stops = frozenset(
            self.encode([given.stop] if isinstance(given.stop, str) else given.stop, "stop")
        )

    def encode(self, tokens: Iterable[str], source: str) -> Solution:
        try:
            return tuple(self.actions[token] for token in tokens)
        except KeyError as error:
            raise InputError(f"{source} has the token {error}, which is not in the vocabulary") from None

    def decode(self, actions: Solution) -> Tokens:
        return tuple(map(self.vocabulary.__getitem__, actions))


class Case:
    """A problem. It asks each of the user's functions once, and names what they do wrong."""

    def __init__(self, rules: Rules, problem: Any, name: str) -> None:
        self.rules, self.problem, self.name = rules, problem, name
        self._verdicts: dict[Solution, bool] = {}
        self._legal: dict[Solution, Solution] = {}
        self._features: dict[Solution, list[float]] = {}
        self.words = self._ask("context", _words)
        self.gold = self._ask("gold", lambda found: self._sequence(found or ())) if rules.given.gold else ()
        """Empty if it is not known."""

    def __deepcopy__(self, memo: object) -> Self:
        return self  # nothing in it changes but its caches

    def following(self, written: Solution) -> Solution:
        """The actions that may come next: none once the sequence is over."""
        rules, left = self.rules, self.rules.given.max_length - len(written)
        if not left or (written and written[-1] in rules.stops):
            return ()
        allowed = rules.everything
        if rules.given.legal:
            if written not in self._legal:
                self._legal[written] = tuple(sorted({*self._ask("legal", self._sequence, written)}))
            allowed = self._legal[written]
        if left == 1 and rules.stops:
            allowed = tuple(action for action in allowed if action in rules.stops)
        if not written and not allowed:
            raise InputError(f"no token may begin a sequence for {self}")
        return allowed

    def passes(self, written: Solution) -> bool:
        """The verdict on a sequence that is over. One that ran out of legal tokens before its stop fails."""
        if self.rules.stops and written[-1] not in self.rules.stops:
            return False
        if written not in self._verdicts:
            self._verdicts[written] = self._ask("verify", _verdict, written)
        return self._verdicts[written]

    def features(self, written: Solution) -> list[float]:
        if written not in self._features:
            self._features[written] = self._ask("features", _numbers, written)
        return self._features[written]

    def solutions(self) -> list[Solution]:
        return self._ask("solutions", lambda found: [*map(self._sequence, found)])

    def search(self, tries: int) -> Iterator[Solution]:
        """The solutions among the `tries` shortest sequences. It extends at most as many prefixes."""
        unfinished = deque[Solution]([()])
        for _ in range(tries):
            if not unfinished:
                return
            prefix = unfinished.popleft()
            for action in self.following(prefix):
                if self.following(written := (*prefix, action)):
                    unfinished.append(written)
                    continue
                if self.passes(written):
                    yield written
                if not (tries := tries - 1):
                    return

    def _sequence(self, tokens: str | Iterable[str]) -> Solution:
        return self.rules.encode(tokens.split() if isinstance(tokens, str) else tokens, "its result")

    def _ask(self, name: str, read: Callable[[Any], T], written: Solution | None = None) -> T:
        """Call the user's function `name`, and `read` its result."""
        arguments = [] if written is None else [self.rules.decode(written)]
        try:
            return read(getattr(self.rules.given, name)(self.problem, *arguments))
        except FAILURES as error:
            sequence = "".join(f" and the sequence {list(tokens)}" for tokens in arguments)
            if isinstance(error, InputError | RewardError):
                raise type(error)(f"{name} failed on {self}{sequence}: {error}") from error
            kind = RewardError if name == "verify" else InputError
            raise kind(f"{name} failed on {self}{sequence}: {describe(error)}") from error

    def __str__(self) -> str:
        return f"{self.name} ({brief(self.problem)})"


def _words(context: Any) -> list[str]:
    words = context.split() if isinstance(context, str) else [*map(str, context)]
    if not words:
        raise InputError("it should give at least one word")
    return words


def _verdict(found: Any) -> bool:
    if not isinstance(found, Real | np.bool_) or found not in (0, 1):
        raise InputError(f"it should return True or False, found {brief(found)}")
    return bool(found)


def _numbers(found: Any) -> list[float]:
    numbers = [*map(float, found)]
    if not numbers or not all(map(math.isfinite, numbers)):
        raise InputError(f"it should return finite numbers, found {brief(found)}")
    return numbers


class Cases(NamedTuple):
    """A batch of problems."""

    context: Tensor
    """[P, L], the numbers of their words, padded with 0."""
    cases: list[Case]
    digests: list[str]
    """A hash of each, by which a run knows its own problems."""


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


class Seq2SeqPolicy(nn.Module):
    """An autoregressive encoder-decoder.

    `lexicon` is a hash of the words and tokens that its numbers stand for. It is stored with the
    weights, which would be nonsense under any other.
    """

    def __init__(self, words: int, actions: int, width: int, lexicon: str) -> None:
        super().__init__()
        self.network = Seq2Seq(words, actions, width, autoregressive=True)
        self.lexicon = bytes.fromhex(lexicon)

    def begin(self, problems: Cases) -> Memory:
        return self.network.encode(problems.context[:, : int((problems.context > 0).sum(1).max())])

    def step(self, memory: Memory, last: Tensor) -> tuple[Output, Memory]:
        logits, memory = self.network.decode(memory, last[:, None])
        return Output(logits[:, 0]), memory

    def score(self, episodes: Episodes) -> Scores:
        memory = take(self.begin(episodes.problems), episodes.problem)
        return Scores.from_logits(self.network.decode(memory, episodes.obs)[0], episodes)

    def get_extra_state(self) -> Tensor:
        return torch.tensor([*self.lexicon], dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        if state.tolist() != [*self.lexicon]:
            raise RuntimeError("the vocabulary, or the words of the training problems, have changed")


def sequence_setup(given: PassFail[Any], width: int) -> Setup:
    rules = Rules(given)
    train, dev, test = (
        _cases(rules, problems, label)
        for problems, label in ((given.train, "training"), (given.dev, "dev"), (given.test, "test"))
    )
    words = sorted({word for case in train for word in case.words})
    batch = partial(_batch, {word: number for number, word in enumerate(words, _UNKNOWN + 1)})
    read = given.read or partial(_read, given.test)
    lexicon = fingerprint([words, rules.vocabulary])
    return Setup(
        task=SequenceTask(rules),
        policy=Seq2SeqPolicy(_UNKNOWN + len(words), len(rules.vocabulary), width, lexicon),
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
