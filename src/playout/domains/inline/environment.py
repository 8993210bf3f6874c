"""The compiles that training asks for. Workers import this module, so it keeps clear of torch."""

import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from playout.domains.inline.compiler.clang import columns
from playout.domains.inline.compiler.elf import Size
from playout.domains.inline.modules import Module
from playout.domains.inline.moves import (
    CostModel,
    Trace,
    attribute,
    independent,
    moves,
    priorities,
    shuffled,
)
from playout.domains.inline.network import Network
from playout.domains.inline.units import Advised, CompilePool, Unit
from playout.errors import PlayoutError
from playout.parallel.ranks import derive_seed

_SAMPLED = 200_000  # decisions kept for the quantiles and for cloning
_CACHED = 1_000_000  # decisions in the cache of compiles
_PROBES = 3
_SITES = 4  # of a move's decisions that become examples
_LARGEST_GAIN = 400.0  # bytes


class Examples(NamedTuple):
    values: NDArray[np.int64]
    """[N, F]: the network's features."""
    advantages: NDArray[np.float64]
    """[N]: positive where inlining beat keeping the call, and larger the more it mattered."""

    def last(self, count: int) -> "Examples":
        start = max(len(self.values) - count, 0)
        return Examples(self.values[start:], self.advantages[start:])


class Outcome(NamedTuple):
    cost: float
    """By the module's `CostModel`."""
    size: Size
    decisions: int


class _Compiled(NamedTuple):
    values: NDArray[np.int64]
    answers: NDArray[np.bool_]
    outcome: Outcome


class InliningEnv:
    """Modules, what each costs with clang's heuristic, and what it costs with a network."""

    def __init__(
        self, compiler: CompilePool, modules: Sequence[Module], blank: Network, code_weight: float, seed: int
    ) -> None:
        """Compile each module once. `blank` is only asked which features it takes."""
        self.compiler = compiler
        self.cache: OrderedDict[Module, list[_Compiled]] = OrderedDict()
        most = max(_SAMPLED // len(modules), 50)
        jobs = ((m, partial(_baseline, blank, most, derive_seed(seed, "survey", m.digest))) for m in modules)
        found = {module: result for module, result in zip(modules, compiler.map(jobs), strict=True) if result}
        # Modules that call the same template have the same policy decide whether it survives,
        # so each is charged an equal part of it.
        users: dict[str, Counter[str]] = defaultdict(Counter)
        for module, (_, functions, _) in found.items():
            users[module.project].update(functions)
        self.costs = {
            module: CostModel(code_weight, {name: users[module.project][name] for name in functions})
            for module, (_, functions, _) in found.items()
        }
        self.defaults = {
            module: Outcome(self.costs[module].total(trace.parts), trace.size, module.decisions)
            for module, (trace, _, _) in found.items()
        }
        self.train = [module for module in found if module.split == "train"]
        if not self.train:
            raise PlayoutError("none of the training modules compiled")
        self.dev = [module for module in found if module.split == "dev"] or self.train
        values, advantages = join([found[module][2] for module in self.train])
        order = np.random.default_rng(seed).permutation(len(values))
        self.heuristic = Examples(values[order], advantages[order])
        """A sample of clang's own decisions, each with an advantage of ±1."""

    def examples(self, modules: Sequence[Module], network: Network, seed: int) -> list[Examples]:
        jobs = [
            (module, partial(_search, network, self.costs[module], derive_seed(seed, "search", number)))
            for number, module in enumerate(modules)
        ]
        jobs.sort(key=lambda job: -job[0].text)  # so that workers finish together
        return [found for found in self.compiler.map(jobs) if found is not None]

    def outcomes(self, trials: Sequence[tuple[Module, Network]]) -> list[Outcome | None]:
        """Of the object that the launcher would keep. None stands for a failure.

        A network that gives the answers of an earlier compile would make the same object, so it is not run.
        """
        found = [self._look_up(module, network) for module, network in trials]
        fresh = [n for n, outcome in enumerate(found) if outcome is None]
        fresh.sort(key=lambda n: -trials[n][0].text)
        jobs = ((trials[n][0], partial(_try, trials[n][1], self.costs[trials[n][0]])) for n in fresh)
        for n, compiled in zip(fresh, self.compiler.map(jobs), strict=True):
            if compiled is not None:
                found[n] = compiled.outcome
                self._store(trials[n][0], compiled)
        defaults = [self.defaults[module] for module, _ in trials]
        return [
            default if outcome and outcome.size.text >= default.size.text else outcome
            for outcome, default in zip(found, defaults, strict=True)
        ]

    def _look_up(self, module: Module, network: Network) -> Outcome | None:
        for values, answers, outcome in self.cache.get(module, ()):
            if np.array_equal(network.logits(network.features, values) > 0, answers):
                return outcome
        return None

    def _store(self, module: Module, compiled: _Compiled) -> None:
        self.cache[module] = [compiled, *self.cache.pop(module, [])[:3]]
        while sum(len(each.answers) for compiles in self.cache.values() for each in compiles) > _CACHED:
            self.cache.popitem(last=False)


def join(parts: Sequence[Examples]) -> Examples:
    return Examples(*map(np.concatenate, zip(*parts, strict=True)))


def _values(trace: Trace, network: Network) -> NDArray[np.int64]:
    return trace.questions[:, columns(trace.names, network.features)]


def _baseline(blank: Network, most: int, seed: int, unit: Unit) -> tuple[Trace, set[str], Examples]:
    """Clang's own object, the functions that the module calls or defines, and a sample of the decisions."""
    trace = unit.named(unit.default_trace(with_default=blank.with_default))
    rows = np.random.default_rng(seed).permutation(len(trace.answers))[:most]
    sample = Examples(_values(trace, blank)[rows], np.where(trace.answers[rows], 1.0, -1.0))
    functions = {name for call in trace.calls for name in call} | trace.parts.keys()
    return replace(trace, questions=trace.questions[:0].copy(), calls=[]), functions, sample


def _try(network: Network, costs: CostModel, unit: Unit) -> _Compiled:
    trace = unit.trace(Advised(network, network.with_default))
    outcome = Outcome(costs.total(trace.parts), trace.size, len(trace.answers))
    return _Compiled(_values(trace, network), trace.answers, outcome)


def _search(network: Network, costs: CostModel, seed: int, unit: Unit) -> Examples:
    """Depart from the network's decisions, and note what each departure was worth."""
    trace, rng = unit.named(unit.trace(Advised(network, network.with_default))), np.random.default_rng(seed)
    candidates = moves(trace, by_caller=False)
    waiting = shuffled(candidates, priorities(candidates, network.logits(trace.names, trace.questions)), rng)
    sites: list[int] = []
    advantages: list[float] = []
    for _ in range(_PROBES):
        if not (made := independent(trace, waiting)):
            break
        tried = set(made)
        waiting = [move for move in waiting if move not in tried]
        for effect in attribute(trace, unit.vary(trace, made), made, costs):
            if len(effect.moves) == 1 and effect.gain:
                [move] = effect.moves
                chosen = rng.permutation(move.sites)[:_SITES].tolist()
                # The root keeps a few large functions from drowning the rest.
                gain = math.copysign(min(abs(effect.gain), _LARGEST_GAIN) ** 0.5, effect.gain)
                sites += chosen
                advantages += [(gain if move.inline else -gain) / len(chosen)] * len(chosen)
    return Examples(_values(trace, network)[sites], np.array(advantages))
