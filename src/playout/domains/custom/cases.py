"""The problems of a `PassFail`, each with the answers that the user's functions have given about it."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from numbers import Real
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from playout.core.buffers import Solution
from playout.domains.custom.passfail import PassFail, Tokens
from playout.errors import FAILURES, InputError, RewardError, brief, describe

T = TypeVar("T")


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
        if given.context is None and given.numbers is None:
            raise InputError("the policy is told nothing of a problem; give `context`, `numbers` or both")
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

    def finished(self, written: Solution) -> bool:
        return not self.stops or written[-1] in self.stops


class Case:
    """A problem. It asks each of the user's functions once, and names what they do wrong."""

    def __init__(self, rules: Rules, problem: Any, name: str) -> None:
        self.rules, self.problem, self.name = rules, problem, name
        self._verdicts: dict[Solution, bool] = {}
        self._checks: dict[Solution, bool | None] = {}
        self._legal: dict[Solution, Solution] = {}
        self._features: dict[Solution, list[float]] = {}
        self.words = self._ask("context", _words) if rules.given.context else []
        self.numbers = self._ask("numbers", _vector) if rules.given.numbers else torch.empty(0)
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
        if not self.rules.finished(written):
            return False
        if written not in self._verdicts:
            self._verdicts[written] = self._ask("verify", _verdict, written)
        return self._verdicts[written]

    def holds(self, written: Solution) -> bool | None:
        """The same by the held-out check, or None if this problem has none."""
        if self.rules.given.check is None:
            return None
        if not self.rules.finished(written):
            return False
        if written not in self._checks:
            self._checks[written] = self._ask("check", _any_verdict, written)
        return self._checks[written]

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
            kind = RewardError if name in ("verify", "check") else InputError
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


def _any_verdict(found: Any) -> bool | None:
    return None if found is None else _verdict(found)


def _vector(found: Any) -> Tensor:
    vector = torch.tensor(_numbers(found))
    if not vector.isfinite().all():
        raise InputError(f"it should return numbers that float32 can hold, found {brief(found)}")
    return vector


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

    def words(self) -> Tensor:
        """`context`, padded no further than these problems need."""
        return self.context[:, : int((self.context > 0).sum(1).max())]

    def numbers(self) -> Tensor:
        """[P, D]"""
        return torch.stack([case.numbers for case in self.cases]).to(self.context.device)
