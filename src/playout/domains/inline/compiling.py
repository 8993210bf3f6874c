"""One compile of a corpus module, as a shard: it carries its bitcode, so any machine with clang can do it."""

import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from playout.domains.inline.compiler.channel import Advisor, Transcript, echo, replay
from playout.domains.inline.compiler.clang import Clang, find_clang
from playout.domains.inline.compiler.elf import Elf, Part, Size
from playout.domains.inline.compiler.flags import back_end
from playout.domains.inline.compiler.process import CompileError, run
from playout.domains.inline.modules import Corpus, Module
from playout.io.terminal import logger
from playout.parallel.pool import Pool
from playout.parallel.ranks import ALONE, Ranks

log = logger(__name__)

T = TypeVar("T")

# Clang's remark on each decision names the two functions, which the channel does not.
_REMARK = re.compile(
    rb"^Function: +['\"]?(.*?)['\"]?\nArgs:\n  - Callee: +['\"]?(.*?)['\"]?\n"
    rb"(?:.*\n)*?  - cost_estimate: +'(-?\d+)'",
    re.MULTILINE,
)
_UNKNOWN = ("", "")


class Trace(NamedTuple):
    """A compile, decision by decision."""

    names: list[str]
    questions: NDArray[np.int64]
    """[decisions, features]"""
    answers: NDArray[np.bool_]
    calls: list[tuple[str, str]]
    """Each decision's caller and callee."""
    parts: dict[str, Part]
    size: Size


class Unit(NamedTuple):
    """A module, ready to compile."""

    bitcode: bytes
    flags: list[str]
    clang: Clang | str
    """The compiler, or the major version of the one to find wherever this is compiled."""
    timeout: float

    def object(self, advisor: Advisor | None = None, *, with_default: bool = True) -> bytes:
        """With no `advisor`, clang decides for itself."""
        return self.advised(advisor, with_default=with_default)[0]

    def advised(self, advisor: Advisor | None, *, with_default: bool = True) -> tuple[bytes, Transcript]:
        with tempfile.TemporaryDirectory(prefix="playout-") as folder:
            return self._compile(Path(folder), [], advisor, with_default)

    def trace(self, advisor: Advisor, *, with_default: bool = True, named: bool = True) -> Trace:
        """Each function gets a section, which moves the size by a few bytes. Naming calls takes time."""
        with tempfile.TemporaryDirectory(prefix="playout-") as folder:
            record = Path(folder, "remarks.yaml")
            flags = ["-ffunction-sections", "-fdata-sections", "-funique-section-names"]
            flags += [
                "-foptimization-record-passes=inline-ml",
                f"-foptimization-record-file={record}",
            ] * named
            made, (names, asked, answers) = self._compile(Path(folder), flags, advisor, with_default)
            remarks = _REMARK.findall(record.read_bytes()) if record.exists() else []
        questions = np.array(asked, np.int64).reshape(len(asked), len(names))
        costs = questions[:, names.index("cost_estimate")].tolist() if asked else []
        elf = Elf(made)
        return Trace(
            names, questions, np.array(answers, bool), _calls(costs, remarks), elf.parts(), elf.size()
        )

    def default_trace(self, *, with_default: bool = True) -> Trace:
        """Of clang's own decisions. A faulty clang is run again for the feature that they overwrite."""
        trace = self.trace(echo)
        if with_default or not self._clang().faulty:
            return trace
        return self.trace(replay(trace.answers.tolist()), with_default=False)

    def _clang(self) -> Clang:
        return find_clang(self.clang) if isinstance(self.clang, str) else self.clang

    def _compile(
        self, folder: Path, flags: list[str], advisor: Advisor | None, with_default: bool
    ) -> tuple[bytes, Transcript]:
        clang, source, made = self._clang(), folder / "module.bc", folder / "module.o"
        source.write_bytes(self.bitcode)
        arguments = [*self.flags, *flags, "-w", "-fno-crash-diagnostics", "-c", str(source), "-o", str(made)]
        if advisor is None:
            run([clang.path, *arguments], self.timeout, folder=str(folder))
            transcript = Transcript([], [], [])
        else:
            transcript = clang.advise(
                arguments, advisor, self.timeout, with_default=with_default, folder=str(folder)
            )
        return made.read_bytes(), transcript


def _calls(costs: list[int], remarks: list[tuple[bytes, bytes, bytes]]) -> list[tuple[str, str]]:
    """A forced inlining gets a remark but no question, and repeats the cost in the remark before it."""
    calls: list[tuple[str, str]] = []
    for caller, callee, cost in remarks:
        if len(calls) < len(costs) and int(cost) == costs[len(calls)]:
            calls.append((caller.decode(errors="replace"), callee.decode(errors="replace")))
    return calls + [_UNKNOWN] * (len(costs) - len(calls))


class Compiler:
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
