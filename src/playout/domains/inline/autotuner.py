"""Searching the decisions of particular modules, for the smallest linked file."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from playout.domains.inline import decisions
from playout.domains.inline.compiler.clang import Advisor
from playout.domains.inline.config import TuneConfig
from playout.domains.inline.modules import CompilePool, Corpus, Module, Trace, Unit, digest
from playout.domains.inline.moves import (
    CostModel,
    Effect,
    Variation,
    attribute,
    independent,
    moves,
    priorities,
    shuffled,
)
from playout.domains.inline.network import Network
from playout.domains.inline.sizes import Sizes, measure
from playout.errors import InputError
from playout.io.files import LOCK, exclusive, make_folder, read_manifest, write_manifest
from playout.io.terminal import logger, progress
from playout.parallel.ranks import derive_seed

log = logger(__name__)

_PROBES = 3  # compiles that try moves, for each one that confirms those that gained
_TRIES = 3  # a module rests once each of its moves has been tried this often


class _Search(NamedTuple):
    """The state of one module's search."""

    default: Trace
    best: Trace
    tries: Counter[tuple[str, str, bool]]
    resting: bool = False


def autotune(config: TuneConfig, out: Path, show_progress: bool = False) -> Sizes:
    corpus, network = Corpus.open(config.corpus), Network.load(config.policy)
    compiler = CompilePool(corpus, config.timeout, config.workers, config.scheduler)
    _refuse_if_taken(out, corpus)
    make_folder(out, out)
    with compiler, exclusive(out):
        write_manifest(
            out / decisions.MANIFEST, "decisions", {"clang": corpus.version, "corpus": _identity(corpus)}
        )
        _Tuner(config, compiler, network, out).search(show_progress)

        def stored(module: Module) -> Advisor:
            """As the launcher would choose: of modules that are asked the same, the first's answers hold."""
            keys = [path.name.partition("-")[0] for path in _files(out, module)]
            return decisions.Recorded([steps for key in keys for steps in tuned.records(key)], network)

        tuned = decisions.Tuned(out, network)
        return measure(
            compiler, corpus.modules, stored, with_default=network.with_default, show_progress=show_progress
        )


def _identity(corpus: Corpus) -> str:
    return digest(" ".join(sorted(module.digest for module in corpus.modules)).encode())


def _refuse_if_taken(out: Path, corpus: Corpus) -> None:
    if (out / decisions.MANIFEST).exists():
        if read_manifest(out / decisions.MANIFEST, "decisions").get("corpus") != _identity(corpus):
            raise InputError(
                f"{out} holds the decisions of another corpus. Choose another --out, or delete it."
            )
        log.info("going on from the decisions in %s", out)
    elif out.is_file() or any(entry.name != LOCK and entry.suffix != ".partial" for entry in out.glob("*")):
        raise InputError(f"{out} exists and is not an empty folder. Choose another --out.")


def _files(out: Path, module: Module) -> list[Path]:
    return sorted((out / decisions.FOLDER).glob(f"*-{module.digest}.json"))


class _Tuner:
    def __init__(self, config: TuneConfig, compiler: CompilePool, network: Network, out: Path) -> None:
        self.config, self.compiler, self.network, self.out = config, compiler, network, out
        self.searches: dict[Module, _Search] = {}
        self.began = time.monotonic()

    def search(self, show_progress: bool) -> None:
        """In a round, each module takes one step against the others as they stood when the round began."""
        config, budget = self.config, round(self.config.minutes * 60)
        # The largest first, so that workers end a round together.
        modules = [each for each in self.compiler.corpus.modules if each.decisions]
        modules.sort(key=lambda module: -module.text)
        with progress("tuning, in seconds", budget, shown=show_progress) as advance:
            for number in count() if config.rounds is None else range(config.rounds + 1):
                jobs = self._steps(number) if number else ((each, self._start(each)) for each in modules)
                timely = takewhile(lambda job: time.monotonic() - self.began < config.minutes * 60, jobs)
                for module, search in zip(modules, self.compiler.map(timely), strict=False):
                    self._keep(module, search)
                    advance(min(int(time.monotonic() - self.began), budget - 1), self._status(number))
                modules = [each for each, search in self.searches.items() if not search.resting]
                if not modules or time.monotonic() - self.began >= config.minutes * 60:
                    break
            advance(budget, self._status(number))

    def _start(self, module: Module) -> "partial[_Search]":
        stored = [decisions.read_steps(path) for path in _files(self.out, module)]
        return partial(_start, decisions.Recorded(stored, self.network), self.network.with_default)

    def _steps(self, number: int) -> "Iterator[tuple[Module, partial[_Search]]]":
        searches, copies = dict(self.searches), self._copies()
        for module, search in searches.items():
            if not search.resting:
                own, counts = search.best.parts, copies[module.project]
                names = {name for call in search.best.calls for name in call} | own.keys()
                sharers = {name: 1 + counts[name] - (name in own) for name in names}
                seed = derive_seed(self.config.seed, "tune", number, module.digest, search.best.size.text)
                costs = CostModel(self.config.code_weight, sharers)
                yield module, partial(_step, search, self.network, costs, seed)

    def _keep(self, module: Module, search: _Search | None) -> None:
        earlier = self.searches.get(module)
        if search is not None:
            self.searches[module] = search
        elif earlier is not None:
            self.searches[module] = earlier._replace(resting=True)
        if search is None or not len((best := search.best).answers):
            return
        if earlier is None or not np.array_equal(best.answers, earlier.best.answers):
            key, steps = decisions.record(best.names, best.questions.tolist(), best.answers.tolist())
            path = self.out / decisions.FOLDER / f"{key}-{module.digest}.json"
            write_manifest(path, "decisions", {"module": module.label, "steps": steps.hex()})

    def _copies(self) -> dict[str, Counter[str]]:
        """In each project, how many objects have each function."""
        copies: dict[str, Counter[str]] = defaultdict(Counter)
        for module, search in self.searches.items():
            copies[module.project].update(search.best.parts.keys())
        return copies

    def _status(self, number: int) -> str:
        before = sum(search.default.size.text for search in self.searches.values())
        after = sum(search.best.size.text for search in self.searches.values())
        return f"round {number}, object text {after / before - 1:+.1%}" if before else ""


def _start(advisor: Advisor, with_default: bool, unit: Unit) -> _Search:
    default = unit.default_trace(with_default=with_default)
    advised = unit.trace(advisor, with_default=with_default)
    return _Search(default, advised if advised.size.text < default.size.text else default, Counter())


def _step(search: _Search, network: Network, costs: CostModel, seed: int, unit: Unit) -> _Search:
    """Try moves, the least tried first, and make those that gain."""
    best, tries, rng = search.best, search.tries.copy(), np.random.default_rng(seed)
    candidates = [move for move in moves(best, by_caller=True) if tries[move[:3]] < _TRIES]
    if not candidates:
        return search._replace(resting=True)
    trace = partial(unit.trace, with_default=network.with_default)
    weights = priorities(candidates, network.logits(best.names, best.questions))
    effects: list[Effect] = []
    for _ in range(_PROBES):
        worth = weights * 0.02 ** np.array([tries[move[:3]] for move in candidates])
        made = independent(best, shuffled(candidates, worth, rng))
        tries.update(move[:3] for move in made)
        effects += attribute(best, trace(Variation(best, made, network)), made, costs)
    gainful = _gainful(effects, room=search.default.size.text - best.size.text)
    for chosen in (gainful, gainful[: len(gainful) // 2]):  # an effect can be misattributed
        if chosen:
            found = trace(Variation(best, [move for effect in chosen for move in effect.moves], network))
            cheaper = costs.total(found.parts) < costs.total(best.parts)
            if cheaper and found.size.text < search.default.size.text:
                return _Search(search.default, found, tries)
    return _Search(search.default, best, tries)


def _gainful(effects: Iterable[Effect], room: int) -> list[Effect]:
    """The best that touch no function twice. An object that grew by `room` would lose to clang's own."""
    chosen: list[Effect] = []
    touched: set[str] = set()
    for effect in sorted(effects, key=lambda effect: -effect.gain):
        if effect.gain > 0 and effect.text < room and not effect.functions & touched:
            chosen.append(effect)
            touched |= effect.functions
            room -= effect.text
    return chosen
