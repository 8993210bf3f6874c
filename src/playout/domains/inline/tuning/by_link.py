"""Tuning a corpus that has a link: a move reaches every stage, and the linked file judges it."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any

from playout.domains.inline import decisions
from playout.domains.inline.builds.export import Replay, replay_of
from playout.domains.inline.compiler.clang import echo
from playout.domains.inline.compiler.elf import Size
from playout.domains.inline.compiler.process import CompileError
from playout.domains.inline.config import TuneConfig
from playout.domains.inline.modules import Corpus, Program
from playout.domains.inline.moves import CostModel
from playout.domains.inline.network import Network
from playout.domains.inline.sizes import Sizes, relinked
from playout.domains.inline.tuning.builder import Build, Builder
from playout.domains.inline.tuning.search import Search, step
from playout.domains.inline.units import Advised, as_exported, unadvised
from playout.errors import InputError, PlayoutError
from playout.io.terminal import logger
from playout.parallel.pool import Pool
from playout.parallel.ranks import derive_seed

log = logger(__name__)


class LinkTuner:
    plain: Size
    search: Search[Build]

    def __init__(self, config: TuneConfig, corpus: Corpus, program: Program, out: Path) -> None:
        if config.scheduler:
            raise InputError(
                "a link needs this machine's libraries, so it takes --workers but not --scheduler"
            )
        if config.code_weight != TuneConfig.code_weight:
            raise InputError(
                "code_weight is for a corpus with no link; with one, the linked text is minimised"
            )
        self.config, self.corpus, self.out = config, corpus, out
        self.network = Network.load(config.policy, corpus.modules[0].flags)
        self.builder = Builder(corpus, program, config.timeout)
        self.pool = Pool(partial(_attempt, self.builder), workers=config.workers)
        self.stages = [(each.digest, each.label, each.key) for each in corpus.modules]
        self.stages.append((program.key, self.builder.link.output, program.key))

    def round(self, number: int, deadline: float) -> Iterator[str]:
        earlier = self.search.best if number else None
        if earlier is None:
            self._start()
        else:
            seed = derive_seed(self.config.seed, "tune", number, earlier.size.text)
            costs = CostModel(code_weight=0, sharers={})
            self.search = step(self.search, costs, seed, self._run, lambda: time.monotonic() < deadline)
        if (best := self.search.best) is not earlier and best.size.text < self.plain.text:
            self._store(best)
        yield f"linked text {best.size.text / self.plain.text - 1:+.2%}"

    @property
    def resting(self) -> bool:
        return self.search.resting

    def finish(self, show_progress: bool) -> tuple[Sizes, list[Replay]]:
        best, size, replays = self.search.best, self.plain, []
        if best.size.text < self.plain.text:
            size, asked = self.builder.build([as_exported(best.answers[sites]) for sites in best.stages])
            keys = (key for *_, key in self.stages)
            replays = [replay_of(key, x.digest, x.answers) for key, x in zip(keys, asked, strict=True)]
        level = " ".join(
            [self.corpus.modules[0].level, *filter(None, [self.builder.link.lto and "with LTO"])]
        )
        return relinked(level, Path(self.builder.link.output).name, self.plain, size), replays

    def close(self) -> None:
        self.pool.close()

    def _start(self) -> None:
        """From what is stored, or else from the better of clang's decisions and the policy's."""
        stored = [list(decisions.stored(self.out, name).values()) for name, *_ in self.stages]
        policy = Advised(self.network, self.network.with_default)
        starts = [
            methodcaller("build", [Advised(echo)] * len(self.stages)),
            methodcaller("as_launcher", policy),
        ]
        if any(stored):
            starts = [methodcaller("build", [Advised(decisions.Recorded(each, echo)) for each in stored])]
        jobs = [methodcaller("build", [unadvised] * len(self.stages)), *starts]
        built = list(self.pool.map(jobs, seed=0))
        if failure := next((each for each in built if isinstance(each, CompileError)), None):
            raise PlayoutError(
                f"{self.builder.link.output} cannot be built from {self.corpus.path}: {failure}"
            )
        self.plain = built[0][0]
        _, asked = min(built[1:], key=lambda each: each[0].text)
        self.search = Search(self.builder.named(asked), ceiling=math.inf)

    def _run(self, jobs: Iterable[Callable[[Builder], Any]]) -> Iterator[Any]:
        for result in self.pool.map(jobs, seed=0):
            if isinstance(result, CompileError):
                log.warning("a trial build failed, and the search goes on: %s", result)
            yield None if isinstance(result, CompileError) else result

    def _store(self, best: Build) -> None:
        for (name, label, key), sites in zip(self.stages, best.stages, strict=True):
            questions, answers = best.questions[sites].tolist(), best.answers[sites].tolist()
            recorded = decisions.record(best.names, questions, answers) if answers else None
            decisions.store(self.out, name, recorded, {"module": label, "source": key})


def _attempt(builder: Builder, job: Callable[[Builder], Any], seed: int) -> Any:
    try:
        return job(builder)
    except CompileError as error:
        return error
