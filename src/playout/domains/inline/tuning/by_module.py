"""Tuning a corpus that has no link: each module by itself, charged its share of what a linker would merge."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path

import numpy as np

from playout.domains.inline import decisions
from playout.domains.inline.builds.export import Replay, replay_of
from playout.domains.inline.compiler.clang import Advisor
from playout.domains.inline.compiler.objects import read_object
from playout.domains.inline.config import TuneConfig
from playout.domains.inline.modules import Corpus, Module
from playout.domains.inline.moves import CostModel, Trace
from playout.domains.inline.network import Network
from playout.domains.inline.sizes import Sizes, measure
from playout.domains.inline.tuning.search import Search, step
from playout.domains.inline.units import Advised, CompilePool, Unit, as_exported
from playout.parallel.ranks import derive_seed


class ModuleTuner:
    def __init__(self, config: TuneConfig, corpus: Corpus, out: Path) -> None:
        self.config, self.out = config, out
        self.network = Network.load(config.policy, corpus.modules[0].flags)
        self.compiler = CompilePool(corpus, config.timeout, config.workers, config.scheduler)
        self.searches: dict[Module, Search[Trace]] = {}

    def round(self, number: int, deadline: float) -> Iterator[str]:
        """Each module takes one step against the others as they stood when the round began."""
        if number:
            modules = [each for each, search in self.searches.items() if not search.resting]
            jobs = self._steps(modules, number)
        else:  # the largest first, so that workers end a round together
            modules = sorted((x for x in self.compiler.corpus.modules if x.decisions), key=lambda x: -x.text)
            jobs = ((each, self._start(each)) for each in modules)
        timely = takewhile(lambda job: time.monotonic() < deadline, jobs)
        for module, search in zip(modules, self.compiler.map(timely), strict=False):
            self._keep(module, search)
            before = sum(search.ceiling for search in self.searches.values())
            after = sum(search.best.size.text for search in self.searches.values())
            yield f"object text {after / before - 1 if before else 0:+.1%}"

    @property
    def resting(self) -> bool:
        return all(search.resting for search in self.searches.values())

    def finish(self, show_progress: bool) -> tuple[Sizes, list[Replay]]:
        modules, with_default = self.compiler.corpus.modules, self.network.with_default
        sizes = measure(
            self.compiler, modules, self._stored, with_default=with_default, show_progress=show_progress
        )
        jobs = (
            (each, partial(_replay, each, Advised(self._stored(each), with_default)))
            for each in modules
            if each.key and decisions.stored(self.out, each.digest)
        )
        return sizes, [found for found in self.compiler.map(jobs) if found]

    def close(self) -> None:
        self.compiler.pool.close()

    def _stored(self, module: Module) -> Advisor:
        """As the launcher would choose."""
        tuned = decisions.Tuned(self.out, self.network, module.key)
        keys = decisions.stored(self.out, module.digest)
        return decisions.Recorded([steps for key in keys for steps in tuned.records(key)], self.network)

    def _start(self, module: Module) -> "partial[Search[Trace]]":
        stored = list(decisions.stored(self.out, module.digest).values())
        return partial(_start, Advised(decisions.Recorded(stored, self.network), self.network.with_default))

    def _steps(self, modules: list[Module], number: int) -> "Iterator[tuple[Module, partial[Search[Trace]]]]":
        searches = dict(self.searches)
        copies: dict[str, Counter[str]] = defaultdict(Counter)  # how many objects have each function
        for module, search in searches.items():
            copies[module.project].update(search.best.parts.keys())
        for module in modules:
            best, counts = searches[module].best, copies[module.project]
            names = {name for call in best.calls for name in call} | best.parts.keys()
            sharers = {name: 1 + counts[name] - (name in best.parts) for name in names}
            seed = derive_seed(self.config.seed, "tune", number, module.digest, best.size.text)
            yield module, partial(_step, searches[module], CostModel(self.config.code_weight, sharers), seed)

    def _keep(self, module: Module, search: Search[Trace] | None) -> None:
        earlier = self.searches.get(module)
        if search is not None:
            self.searches[module] = search
        elif earlier is not None:
            self.searches[module] = replace(earlier, resting=True)
        if search is None or not len((best := search.best).answers):
            return
        if earlier is None or not np.array_equal(best.answers, earlier.best.answers):
            recorded = decisions.record(best.names, best.questions.tolist(), best.answers.tolist())
            decisions.store(self.out, module.digest, recorded, {"module": module.label, "source": module.key})


def _start(way: Advised, unit: Unit) -> Search[Trace]:
    default, advised = unit.default_trace(), unit.trace(way)
    return Search(
        unit.named(advised if advised.size.text < default.size.text else default), default.size.text
    )


def _step(search: Search[Trace], costs: CostModel, seed: int, unit: Unit) -> Search[Trace]:
    return step(search, costs, seed, lambda jobs: (job(unit) for job in jobs))


def _replay(module: Module, way: Advised, unit: Unit) -> Replay | None:
    made, asked = unit.compile(way)
    if read_object(made).size().text >= module.text:
        return None
    return replay_of(module.key, unit.compile(as_exported(asked.answers))[1].digest, asked.answers)
