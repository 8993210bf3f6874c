"""Compiling a corpus's modules, with a record of each decision.

A compile is a shard that carries its bitcode, so any machine with clang can do it.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from playout.domains.inline.compiler.calls import Call, Choose, ask_by_name, in_turn
from playout.domains.inline.compiler.clang import Advisor, Clang, Transcript, echo, find_clang, replay
from playout.domains.inline.compiler.flags import back_end
from playout.domains.inline.compiler.objects import read_object
from playout.domains.inline.compiler.process import CompileError, run
from playout.domains.inline.modules import Corpus, Module
from playout.domains.inline.moves import Move, Trace, Variation
from playout.io.terminal import logger
from playout.parallel.pool import Pool
from playout.parallel.ranks import ALONE, Ranks

log = logger(__name__)

T = TypeVar("T")
_SECTIONS = ("-ffunction-sections", "-fdata-sections", "-funique-section-names")


class Asked(NamedTuple):
    """What passed between clang and whoever decided for it."""

    names: list[str]
    questions: NDArray[np.int64]
    answers: NDArray[np.bool_]
    calls: list[Call]
    digest: str

    @classmethod
    def of(cls, transcript: Transcript, calls: Sequence[Call] = ()) -> Self:
        names, questions, answers, digest = transcript
        table = np.array(questions, np.int64).reshape(len(questions), len(names))
        return cls(names, table, np.array(answers, bool), list(calls), digest)


class Way(Protocol):
    """Who makes the decisions of one compile or link."""

    def __call__(self, clang: Clang, arguments: list[str], timeout: float, **where: Any) -> Asked: ...


def unadvised(clang: Clang, arguments: list[str], timeout: float, **where: Any) -> Asked:
    run([clang.path, *arguments], timeout, folder=where["folder"])
    return Asked.of(Transcript([], [], []))


@dataclass(frozen=True)
class Advised:
    advisor: Advisor
    with_default: bool = True

    def __call__(self, clang: Clang, arguments: list[str], timeout: float, **where: Any) -> Asked:
        return Asked.of(
            clang.advise(arguments, self.advisor, timeout, with_default=self.with_default, **where)
        )


@dataclass(frozen=True)
class ByName:
    choose: Choose

    def __call__(self, clang: Clang, arguments: list[str], timeout: float, **where: Any) -> Asked:
        return Asked.of(*ask_by_name(clang, arguments, self.choose, timeout, **where))


def as_exported(answers: NDArray[np.bool_]) -> Way:
    """These answers, to the very questions that an exported launcher is sent."""
    return Advised(replay(answers.tolist()), with_default=False)


class Unit(NamedTuple):
    """A module, ready to compile."""

    bitcode: bytes
    flags: list[str]
    clang: Clang | str
    """The compiler, or the major version of the one to find wherever this is compiled."""
    timeout: float

    def compile(self, way: Way = unadvised, flags: Sequence[str] = ()) -> tuple[bytes, Asked]:
        with tempfile.TemporaryDirectory(prefix="playout-") as folder:
            source, made = Path(folder, "module.bc"), Path(folder, "module.o")
            source.write_bytes(self.bitcode)
            line = [*self.flags, *flags, "-w", "-fno-crash-diagnostics", "-c", source.name, "-o", made.name]
            asked = way(self._clang(), line, self.timeout, folder=folder)
            return made.read_bytes(), asked

    def trace(self, way: Way) -> Trace:
        """Each function gets a section, which moves the size by a few bytes."""
        made, asked = self.compile(way, _SECTIONS)
        found = read_object(made)
        return Trace(asked.names, asked.questions, asked.answers, asked.calls, found.parts(), found.size())

    def default_trace(self, *, with_default: bool = True) -> Trace:
        """Of clang's own decisions. A faulty clang is run again for the feature that they overwrite."""
        trace = self.trace(Advised(echo))
        return trace if with_default or not self._clang().faulty else self.trace(as_exported(trace.answers))

    def named(self, trace: Trace) -> Trace:
        """With its calls, which takes another compile."""
        return replace(trace, calls=self.compile(ByName(in_turn(trace.answers.tolist())))[1].calls)

    def vary(self, trace: Trace, moves: Sequence[Move]) -> Trace:
        return self.trace(ByName(Variation(trace, moves)))

    def _clang(self) -> Clang:
        return find_clang(self.clang) if isinstance(self.clang, str) else self.clang


class CompilePool:
    """Compiles a corpus's modules on workers that last. A module that fails is reported once."""

    def __init__(
        self, corpus: Corpus, timeout: float, workers: int, scheduler: str | None, ranks: Ranks = ALONE
    ) -> None:
        self.corpus, self.timeout, self.major = corpus, timeout, corpus.clang().major
        self.pool = Pool(_attempt, workers=workers, scheduler=scheduler, ranks=ranks)
        self.reported: set[Module] = set()

    def map(self, jobs: Iterable[tuple[Module, Callable[[Unit], T]]]) -> Iterator[T | None]:
        """What each picklable function makes of its module, in order. None stands for a failure."""
        modules: list[Module] = []

        def shards() -> Iterator[tuple[Unit | CompileError, Callable[[Unit], T]]]:
            for module, function in jobs:
                modules.append(module)
                yield self._unit(module), function

        for index, result in enumerate(self.pool.map(shards(), seed=0)):
            if isinstance(result, CompileError) and modules[index] not in self.reported:
                self.reported.add(modules[index])
                log.warning("%s failed, and the other modules go on: %s", modules[index].label, result)
            yield None if isinstance(result, CompileError) else result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.pool.close()

    def _unit(self, module: Module) -> Unit | CompileError:
        try:
            return Unit(self.corpus.bitcode(module), back_end(module.flags), self.major, self.timeout)
        except CompileError as error:
            return error


def _attempt(shard: tuple[Unit | CompileError, Callable[[Unit], Any]], seed: int) -> Any:
    unit, function = shard
    try:
        return unit if isinstance(unit, CompileError) else function(unit)
    except CompileError as error:
        return error
