"""One step of the search for smaller code: try moves, and make those that gain."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from playout.domains.inline.moves import (
    CostModel,
    Effect,
    Move,
    Trace,
    attribute,
    independent,
    moves,
    shuffled,
)

Traced = TypeVar("Traced", bound=Trace)

_PROBES = 6  # compiles that try moves, before one confirms those that gained
_TRIES = 3  # a search rests once each of its moves has been tried this often
_NOISE = 2.0  # a smaller gain may come from sharing out a function that the linker folded
_LAST_CALL = 15_000  # what clang takes off the cost of the only call to a static function
_UNLIKELY = 0.1  # bytes. A move that promises less waits until no other is left, and is tried once.
_AGAIN = 0.01  # how much less a move is worth for each time that it has been tried


class Subject(Protocol[Traced]):
    """A module, or a whole program."""

    def vary(self, trace: Traced, moves: Sequence[Move]) -> Traced: ...


Run = Callable[[Iterable[Callable[[Any], Any]]], Iterator[Any]]
"""Gives the `Subject` to each function, and yields the results in order. None stands for a failure."""


@dataclass(frozen=True)
class Search(Generic[Traced]):
    best: Traced
    ceiling: float
    """The text that it must stay below."""
    tries: Counter[tuple[str, str, bool]] = field(default_factory=Counter)
    resting: bool = False


def step(
    search: Search[Traced], costs: CostModel, seed: int, run: Run, timely: Callable[[], bool] = lambda: True
) -> Search[Traced]:
    """Once it is no longer `timely`, no more moves are tried."""
    best, tries, rng = search.best, search.tries.copy(), np.random.default_rng(seed)
    estimates = best.estimates + _LAST_CALL * (best.estimates < -_LAST_CALL / 2)
    untried = {
        move: promise
        for move in moves(best, by_caller=True)
        if tries[move[:3]] < (_TRIES if (promise := _promise(move, best, estimates)) > _UNLIKELY else 1)
    }
    if not untried:
        return replace(search, resting=True)
    likely = {move: promise for move, promise in untried.items() if promise > _UNLIKELY}
    promising = likely or {move: max(promise, _AGAIN * _UNLIKELY) for move, promise in untried.items()}
    candidates, weights = list(promising), np.array(list(promising.values())) ** 2

    def probes() -> Iterator["partial[list[Effect]]"]:
        for _ in range(_PROBES):
            if not timely():
                return
            worth = weights * _AGAIN ** np.array([tries[move[:3]] for move in candidates])
            made = independent(best, shuffled(candidates, worth, rng))
            tries.update(move[:3] for move in made)
            yield partial(_probe, best, made, costs)

    effects = [effect for found in run(probes()) for effect in found or ()]
    offers = _offers(effects, room=search.ceiling - best.size.text)
    kept, accepted = best, []
    for offer, found in zip(offers, run(partial(_make, best, each) for each in offers), strict=False):
        if found and found.cost(costs) < kept.cost(costs) and found.size.text < search.ceiling:
            kept, accepted = found, offer
        if best.cost(costs) - kept.cost(costs) > sum(effect.gain for effect in offer) / 2:
            break
    for effect in effects if accepted else ():  # those that had to give way go first next time
        if effect.gain > _NOISE and effect not in accepted:
            tries.subtract(move[:3] for move in effect.moves)
    return replace(search, best=kept, tries=tries)


def _promise(move: Move, trace: Trace, estimates: NDArray[np.int64]) -> float:
    """Roughly the bytes that trying it gains on average. The figures are from trials on Lua and muparser."""
    cost = float(estimates[list(move.sites)].mean())
    callers = len({trace.calls[site].caller for site in move.sites})
    if not move.inline:  # a body that is no larger than its call is seldom worth keeping
        return 1.0 if cost <= 0 else 4 * cost**0.2 * min(callers, 3)
    if move.caller:  # the function stays for its other callers
        return 3 * math.exp(-max(cost - 30, 0) / 20)
    return 25 * math.exp(-max(cost, 0) * (callers - 1) / 100)


def _probe(trace: Traced, made: Sequence[Move], costs: CostModel, subject: Subject[Traced]) -> list[Effect]:
    return list(attribute(trace, subject.vary(trace, made), made, costs))


def _make(trace: Traced, effects: Sequence[Effect], subject: Subject[Traced]) -> Traced:
    return subject.vary(trace, [move for effect in effects for move in effect.moves])


def _offers(effects: Iterable[Effect], room: float) -> list[list[Effect]]:
    """Gains to make together, and fewer in case they interfere. Text may grow by less than `room`."""
    together: list[Effect] = []
    apart: list[Effect] = []
    touched: set[str] = set()
    moved: set[str] = set()
    for effect in sorted(effects, key=lambda effect: -effect.gain):
        callees = {move.callee for move in effect.moves}
        if effect.gain > _NOISE and effect.text < room and not callees & moved:
            together.append(effect)
            moved |= callees
            room -= effect.text
            if not effect.functions & touched:
                apart.append(effect)
                touched |= effect.functions
    fewer = apart if len(apart) < len(together) else apart[: len(apart) // 2]
    return [offer for offer in (together, fewer) if offer]
