"""A corpus of modules as they are before inlining, and their compiles.

A compile is a shard that carries its bitcode, so any machine with clang can do it.
"""

import hashlib
import os
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from playout.domains.inline.compiler.clang import Advisor, Clang, Transcript, echo, find_clang, replay
from playout.domains.inline.compiler.elf import Elf, Part, Size
from playout.domains.inline.compiler.flags import back_end
from playout.domains.inline.compiler.process import CompileError, run
from playout.errors import InputError
from playout.io.files import atomic, read_manifest, write_manifest
from playout.io.settings import Natural, check_values
from playout.io.terminal import logger
from playout.parallel.pool import Pool
from playout.parallel.ranks import ALONE, Ranks

log = logger(__name__)

MANIFEST = "corpus.json"
Split = Literal["train", "dev", "test"]


T = TypeVar("T")

# Clang's remark on each decision names the two functions, which the channel does not.
_REMARK = re.compile(
    rb"^Function: +['\"]?(.*?)['\"]?\nArgs:\n  - Callee: +['\"]?(.*?)['\"]?\n"
    rb"(?:.*\n)*?  - cost_estimate: +'(-?\d+)'",
    re.MULTILINE,
)
_UNKNOWN = ("", "")


@dataclass(frozen=True, kw_only=True)
class Module:
    project: str
    name: str
    digest: str
    """Of its bitcode, which is stored under this name."""
    flags: tuple[str, ...]
    """From bitcode to object."""
    text: Natural
    code: Natural
    decisions: Natural
    """These three are with clang's own heuristic."""
    split: Split = "train"

    @property
    def label(self) -> str:
        return f"{self.project}/{self.name}"

    @property
    def level(self) -> str:
        return "-Os" if "-Os" in self.flags else "-Oz"

    def row(self) -> dict[str, Any]:
        figures = {"decisions": self.decisions, "text": self.text, "code": self.code}
        return {"project": self.project, "module": self.name, "split": self.split, **figures}


@dataclass(frozen=True)
class Corpus:
    path: Path
    version: str
    """Of the clang that made it."""
    modules: tuple[Module, ...]

    @classmethod
    def open(cls, path: Path) -> Self:
        manifest = path if path.name == MANIFEST else path / MANIFEST
        if not manifest.is_file():
            reason = f"it has no {MANIFEST}" if path.exists() else "there is no such folder"
            raise InputError(f"{path} is not a corpus: {reason}. Make one with: playout inline corpus")
        fields = read_manifest(manifest, "corpus")
        try:
            modules = tuple(Module(**check_values(Module, each, manifest)) for each in fields["modules"])
            # Both become parts of file names.
            plain = all(re.fullmatch("[0-9a-f]+", each.digest) for each in modules)
            if not (modules and plain and re.fullmatch("[0-9][0-9.]*", fields["clang"])):
                raise TypeError
            return cls(manifest.parent, fields["clang"], modules)
        except (KeyError, TypeError, AttributeError):
            raise InputError(
                f"{manifest} is damaged: expected a clang version and a list of modules"
            ) from None

    def save(self) -> None:
        fields = {"clang": self.version, "modules": [vars(module) for module in self.modules]}
        write_manifest(self.path / MANIFEST, "corpus", fields)

    def clang(self) -> Clang:
        """A compiler that can read the bitcode. The corpus names only a version, never a program."""
        try:
            return find_clang(self.version.partition(".")[0])
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None

    def bitcode(self, module: Module) -> bytes:
        path = bitcode_path(self.path, module.digest)
        data = path.read_bytes() if path.is_file() else b""
        if digest(data) != module.digest:
            raise CompileError(f"{path} is missing or has changed; make the corpus again")
        return data

    def copy_bitcode(self, folder: Path) -> None:
        """Give the corpus in `folder` these modules too, by hard links where that can be done."""
        for module in self.modules:
            source, target = (bitcode_path(each, module.digest) for each in (self.path, folder))
            if source.is_file() and not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                try:
                    os.link(source, target)
                except OSError:
                    with atomic(target) as scratch:
                        shutil.copyfile(source, scratch)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def bitcode_path(corpus: Path, name: str) -> Path:
    return corpus / "modules" / f"{name}.bc"


def by_project(modules: Iterable[Module]) -> dict[str, list[Module]]:
    projects = defaultdict(list)
    for module in modules:
        projects[module.project].append(module)
    return dict(projects)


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
            if named:
                flags += ["-foptimization-record-passes=inline-ml", f"-foptimization-record-file={record}"]
            made, (names, asked, answers) = self._compile(Path(folder), flags, advisor, with_default)
            remarks = _REMARK.findall(record.read_bytes()) if record.exists() else []
        questions = np.array(asked, np.int64).reshape(len(asked), len(names))
        costs = questions[:, names.index("cost_estimate")].tolist() if asked else []
        elf, calls = Elf(made), _calls(costs, remarks)
        return Trace(names, questions, np.array(answers, bool), calls, elf.parts(), elf.size())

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
