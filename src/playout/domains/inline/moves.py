"""Measuring what decisions are worth, dozens in one compile.

A move changes the answer at some calls to one function. Moves that reach different functions
of the object are made together, and each is charged with the change in the functions that it
reached. Both `tune` and the training's search are built on this.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from playout.domains.inline.compiler.calls import Call
from playout.domains.inline.compiler.clang import COST, THRESHOLD
from playout.domains.inline.compiler.elf import Part, Size


class CostModel(NamedTuple):
    """What a module is taken to add to the linked file."""

    code_weight: float
    """What a byte of machine code costs, on top of the 1 that each byte of text does."""
    sharers: Mapping[str, int]
    """How many modules split the cost of each function that the linker merges."""

    def of(self, name: str, part: Part | None) -> float:
        if part is None:
            return 0.0
        return (part.text + self.code_weight * part.code) / (self.sharers.get(name, 1) if part.shared else 1)

    def total(self, parts: Mapping[str, Part]) -> float:
        return sum(self.of(name, part) for name, part in parts.items())


@dataclass(frozen=True)
class Trace:
    """A compile, decision by decision."""

    names: list[str]
    questions: NDArray[np.int64]
    """[decisions, features]"""
    answers: NDArray[np.bool_]
    calls: list[Call]
    """Empty, unless clang was asked by name."""
    parts: dict[str, Part]
    size: Size

    @property
    def estimates(self) -> NDArray[np.int64]:
        """[decisions]: what clang takes each call to cost if it is inlined."""
        return self.questions[:, self.names.index(COST)] if len(self.questions) else np.zeros(0, np.int64)

    def cost(self, model: CostModel) -> float:
        return model.total(self.parts)


class Move(NamedTuple):
    callee: str
    caller: str
    """Empty for every caller."""
    inline: bool
    sites: tuple[int, ...]
    """The decisions that it changes."""


class Effect(NamedTuple):
    """What came of moves that could not be told apart. Mostly there is one."""

    moves: list[Move]
    functions: set[str]
    gain: float
    text: int
    """The change in the object's own text."""


def moves(trace: Trace, *, by_caller: bool) -> list[Move]:
    """For each callee, to inline every call or none; and `by_caller`, the same within each caller.

    Calls in code that is thrown away are left alone.
    """
    bits, hosts = _hosts(trace)
    kept = sum(bit for name, bit in bits.items() if name in trace.parts)
    sites: dict[tuple[str, str, bool], list[int]] = defaultdict(list)
    for site, ((caller, callee), answer) in enumerate(zip(trace.calls, trace.answers.tolist(), strict=True)):
        if callee and hosts[caller] & kept:
            for scope in ("", caller)[: 1 + by_caller]:
                sites[callee, scope, not answer].append(site)
    return [
        Move(callee, caller, inline, tuple(found))
        for (callee, caller, inline), found in sites.items()
        if not caller or found != sites[callee, "", inline]
    ]


def independent(trace: Trace, candidates: Iterable[Move]) -> list[Move]:
    """Each candidate in turn that reaches no function which an earlier one does."""
    bits, hosts = _hosts(trace)
    chosen, taken = [], 0
    for move in candidates:
        reach = bits[move.callee]
        for site in move.sites:
            reach |= hosts[trace.calls[site].caller]
        if not reach & taken:
            chosen.append(move)
            taken |= reach
    return chosen


def _hosts(trace: Trace) -> tuple[dict[str, int], dict[str, int]]:
    """A bit for each function, and the bits of itself and of all that its body is inlined into."""
    bits = {name: 1 << n for n, name in enumerate(dict.fromkeys(f for call in trace.calls for f in call))}
    hosts = dict(bits)
    for site in np.flatnonzero(trace.answers)[::-1].tolist():
        caller, callee = trace.calls[site]
        hosts[callee] |= hosts[caller]
    return bits, hosts


class Variation:
    """Chooses as in `trace`, but for `moves`. It serves one compile, which had the decisions at `sites`.

    A changed answer adds, removes and alters later questions, so a call is known by its names and its cost.
    """

    def __init__(self, trace: Trace, moves: Sequence[Move], sites: slice = slice(None)) -> None:
        self.moved = {Call(move.caller, move.callee): move.inline for move in moves}
        self.waiting: dict[Call, list[tuple[int, bool]]] = defaultdict(list)
        self.by_callee: dict[str, dict[int, bool]] = defaultdict(dict)
        decisions = trace.calls[sites], trace.estimates[sites].tolist(), trace.answers[sites].tolist()
        for call, cost, answer in zip(*decisions, strict=True):
            self.waiting[call].append((cost, answer))
            self.by_callee[call.callee][cost] = answer

    def __call__(self, call: Call, cost: int) -> bool:
        for scope in (call, Call("", call.callee)):
            if scope in self.moved:
                return self.moved[scope]
        cheap = cost < THRESHOLD
        if waiting := self.waiting.get(call):
            was, answer = waiting.pop(next((n for n, each in enumerate(waiting) if each[0] == cost), 0))
        elif like := self.by_callee.get(call.callee):  # a copy, which came with its caller's body
            was, answer = min(like.items(), key=lambda each: abs(each[0] - cost))
        else:
            return cheap
        return answer if (was < THRESHOLD) == cheap else cheap


def attribute(before: Trace, after: Trace, made: Sequence[Move], costs: CostModel) -> Iterator[Effect]:
    """Share out the difference between two compiles among the moves that were `made`."""
    was, now = _inlined(before), _inlined(after)
    changed = {call for call in was.keys() | now.keys() if was[call] != now[call]}
    came_or_went = before.parts.keys() ^ after.parts.keys()
    altered = {caller for caller, _ in changed}
    calls = list(dict.fromkeys([*before.calls, *after.calls]))
    groups, known = _DisjointSets(), -1
    while known < len(altered):  # callees mostly come before their callers
        known = len(altered)
        for call in calls:
            caller, callee = call
            if callee in altered and (call in was or call in now):
                altered.add(caller)
                groups.join(caller, callee)
            elif callee in came_or_went and (caller in altered or caller in came_or_went):
                groups.join(caller, callee)
    effective = [move for move in made if any(before.calls[site] in changed for site in move.sites)]
    for move in effective:
        for site in move.sites:
            groups.join(before.calls[site][0], move.callee)
    members, causes = groups.members(), defaultdict(list)
    for move in effective:
        causes[groups.find(move.callee)].append(move)
    for leader, together in causes.items():
        pairs = [(name, before.parts.get(name), after.parts.get(name)) for name in members[leader]]
        gain = sum(costs.of(name, old) - costs.of(name, new) for name, old, new in pairs)
        text = sum((new.text if new else 0) - (old.text if old else 0) for _, old, new in pairs)
        yield Effect(together, set(members[leader]), gain, text)


def shuffled(
    candidates: Sequence[Move], weights: NDArray[np.float64], rng: np.random.Generator
) -> list[Move]:
    """In the order of drawing without replacement, in proportion to `weights`."""
    return [candidates[index] for index in np.argsort(rng.exponential(size=len(candidates)) / weights)]


def priorities(candidates: Sequence[Move], logits: NDArray[np.float64]) -> NDArray[np.float64]:
    """How much each move is worth trying: most if it has few sites, and their `logits` are close calls."""
    chances = (1 + np.tanh(logits / 2)) / 2
    agreement = [chances[list(move.sites)].mean() for move in candidates]
    inline, sites = np.array([move.inline for move in candidates]), [len(move.sites) for move in candidates]
    return (np.where(inline, agreement, 1 - np.array(agreement)) + 0.02) / np.sqrt(sites)


def _inlined(trace: Trace) -> Counter[Call]:
    return Counter(call for call, answer in zip(trace.calls, trace.answers.tolist(), strict=True) if answer)


class _DisjointSets:
    """Of functions. Importing SciPy's would add half a second to the start of each worker."""

    def __init__(self) -> None:
        self.parents: dict[str, str] = {}

    def find(self, name: str) -> str:
        while (parent := self.parents.setdefault(name, name)) != name:
            self.parents[name] = name = self.parents[parent]
        return name

    def join(self, one: str, other: str) -> None:
        self.parents[self.find(one)] = self.find(other)

    def members(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name in list(self.parents):
            found[self.find(name)].append(name)
        return found
