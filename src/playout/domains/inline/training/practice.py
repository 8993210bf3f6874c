"""The compiles that training asks for. Workers import this module, so it keeps clear of torch."""

import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from playout.domains.inline.compiler.channel import columns
from playout.domains.inline.compiler.elf import Size
from playout.domains.inline.compiling import Compiler, Trace, Unit
from playout.domains.inline.modules import Module
from playout.domains.inline.network import Network
from playout.domains.inline.probing import Price, Variation, doubt, independent, judge, moves, shuffled
from playout.errors import PlayoutError
from playout.seeds import derive_seed

_SURVEYED = 200_000  # decisions kept for the quantiles and for cloning
_REMEMBERED = 1_000_000  # decisions in the cache of compiles
_PROBES = 3
_SITES = 4  # of a move's decisions that become lessons
_LARGEST_GAIN = 400.0  # bytes


class Lessons(NamedTuple):
    values: NDArray[np.int64]
    """[N, F]: the network's features."""
    advantages: NDArray[np.float64]
    """[N]: positive where inlining beat keeping the call, and larger the more it mattered."""

    def last(self, count: int) -> "Lessons":
        start = max(len(self.values) - count, 0)
        return Lessons(self.values[start:], self.advantages[start:])


class Outcome(NamedTuple):
    cost: float
    """By the module's `Price`."""
    size: Size
    decisions: int


class _Memory(NamedTuple):
    values: NDArray[np.int64]
    answers: NDArray[np.bool_]
    outcome: Outcome


class Practice:
    """Modules, what each costs with clang's heuristic, and what it costs with a network."""

    def __init__(
        self, compiler: Compiler, modules: Sequence[Module], blank: Network, code_weight: float, seed: int
    ) -> None:
        """Compile each module once. `blank` is only asked which features it takes."""
        self.compiler = compiler
        self.cache: OrderedDict[Module, list[_Memory]] = OrderedDict()
        most = max(_SURVEYED // len(modules), 50)
        jobs = (
            (each, partial(_survey, blank, most, derive_seed(seed, "survey", each.digest)))
            for each in modules
        )
        found = {module: result for module, result in zip(modules, compiler.map(jobs), strict=True) if result}
        # Modules that call the same template have the same policy decide whether it survives,
        # so each is charged an equal part of it.
        users: dict[str, Counter[str]] = defaultdict(Counter)
        for module, (_, functions, _) in found.items():
            users[module.project].update(functions)
        self.prices = {
            module: Price(code_weight, {name: users[module.project][name] for name in functions})
            for module, (_, functions, _) in found.items()
        }
        self.defaults = {
            module: Outcome(self.prices[module].total(trace.parts), trace.size, module.decisions)
            for module, (trace, _, _) in found.items()
        }
        self.train = [module for module in found if module.split == "train"]
        if not self.train:
            raise PlayoutError("none of the training modules compiled")
        self.dev = [module for module in found if module.split == "dev"] or self.train
        values, advantages = join([found[module][2] for module in self.train])
        order = np.random.default_rng(seed).permutation(len(values))
        self.heuristic = Lessons(values[order], advantages[order])
        """A sample of clang's own decisions, each with an advantage of ±1."""

    def lessons(self, modules: Sequence[Module], network: Network, seed: int) -> list[Lessons]:
        jobs = [
            (module, partial(_search, network, self.prices[module], derive_seed(seed, "search", number)))
            for number, module in enumerate(modules)
        ]
        jobs.sort(key=lambda job: -job[0].text)  # so that workers finish together
        return [found for found in self.compiler.map(jobs) if found is not None]

    def outcomes(self, trials: Sequence[tuple[Module, Network]]) -> list[Outcome | None]:
        """Of the object that the launcher would keep. None stands for a failure.

        A network that gives the answers of an earlier compile would make the same object, so it is not run.
        """
        found = [self._recall(module, network) for module, network in trials]
        fresh = sorted(
            (n for n, outcome in enumerate(found) if outcome is None), key=lambda n: -trials[n][0].text
        )
        jobs = ((trials[n][0], partial(_try, trials[n][1], self.prices[trials[n][0]])) for n in fresh)
        for n, memory in zip(fresh, self.compiler.map(jobs), strict=True):
            if memory is not None:
                found[n] = memory.outcome
                self._remember(trials[n][0], memory)
        defaults = [self.defaults[module] for module, _ in trials]
        return [
            default if outcome and outcome.size.text >= default.size.text else outcome
            for outcome, default in zip(found, defaults, strict=True)
        ]

    def _recall(self, module: Module, network: Network) -> Outcome | None:
        for values, answers, outcome in self.cache.get(module, ()):
            if np.array_equal(network.logits(network.features, values) > 0, answers):
                return outcome
        return None

    def _remember(self, module: Module, memory: _Memory) -> None:
        self.cache[module] = [memory, *self.cache.pop(module, [])[:3]]
        while sum(len(each.answers) for memories in self.cache.values() for each in memories) > _REMEMBERED:
            self.cache.popitem(last=False)


def join(parts: Sequence[Lessons]) -> Lessons:
    return Lessons(*map(np.concatenate, zip(*parts, strict=True)))


def _values(trace: Trace, network: Network) -> NDArray[np.int64]:
    return trace.questions[:, columns(trace.names, network.features)]


def _survey(blank: Network, most: int, seed: int, unit: Unit) -> tuple[Trace, set[str], Lessons]:
    """Clang's own object, the functions that the module calls or defines, and a sample of the decisions."""
    trace = unit.default_trace(with_default=blank.with_default)
    rows = np.random.default_rng(seed).permutation(len(trace.answers))[:most]
    sample = Lessons(_values(trace, blank)[rows], np.where(trace.answers[rows], 1.0, -1.0))
    functions = {name for call in trace.calls for name in call} | trace.parts.keys()
    return trace._replace(questions=trace.questions[:0].copy(), calls=[]), functions, sample


def _try(network: Network, price: Price, unit: Unit) -> _Memory:
    trace = unit.trace(network, with_default=network.with_default, named=False)
    outcome = Outcome(price.total(trace.parts), trace.size, len(trace.answers))
    return _Memory(_values(trace, network), trace.answers, outcome)


def _search(network: Network, price: Price, seed: int, unit: Unit) -> Lessons:
    """Depart from the network's decisions, and note what each departure was worth."""
    compile_with, rng = partial(unit.trace, with_default=network.with_default), np.random.default_rng(seed)
    trace = compile_with(network)
    candidates = moves(trace, by_caller=False)
    waiting = shuffled(candidates, doubt(candidates, network.logits(trace.names, trace.questions)), rng)
    sites: list[int] = []
    advantages: list[float] = []
    for _ in range(_PROBES):
        if not (made := independent(trace, waiting)):
            break
        tried = set(made)
        waiting = [move for move in waiting if move not in tried]
        for verdict in judge(trace, compile_with(Variation(trace, made, network)), made, price):
            if len(verdict.moves) == 1 and verdict.gain:
                [move] = verdict.moves
                chosen = rng.permutation(move.sites)[:_SITES].tolist()
                # The root keeps a few large functions from drowning the rest.
                gain = math.copysign(min(abs(verdict.gain), _LARGEST_GAIN) ** 0.5, verdict.gain)
                sites += chosen
                advantages += [(gain if move.inline else -gain) / len(chosen)] * len(chosen)
    return Lessons(_values(trace, network)[sites], np.array(advantages))
