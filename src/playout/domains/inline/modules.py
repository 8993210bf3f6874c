"""A corpus: modules as they are before inlining, and perhaps the link that makes a program of them."""

import hashlib
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from playout.domains.inline.compiler.clang import Clang, find_clang
from playout.domains.inline.compiler.process import CompileError
from playout.errors import InputError
from playout.io.files import atomic, read_manifest, write_manifest
from playout.io.settings import Natural, check_values

MANIFEST = "corpus.json"
Split = Literal["train", "dev", "test"]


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
    lto: Literal["", "full", "thin"] = ""
    """How the corpus's link takes it."""
    key: str = ""
    """What a launcher knows its source, flags and compiler by."""

    @property
    def label(self) -> str:
        return f"{self.project}/{self.name}"

    @property
    def level(self) -> str:
        return "-Os" if "-Os" in self.flags else "-Oz"

    def row(self) -> dict[str, Any]:
        figures = {"decisions": self.decisions, "text": self.text, "code": self.code}
        return {"project": self.project, "module": self.name, "split": self.split, **figures}


@dataclass(frozen=True, kw_only=True)
class Program:
    """A link as the build ran it."""

    compiler: str
    folder: str
    arguments: tuple[str, ...]
    inputs: tuple[tuple[Natural, str, tuple[tuple[str, str], ...]], ...]
    """As `Link.inputs` gives them, with a digest for each object: a module's, or that of a stored object."""
    key: str

    @property
    def identity(self) -> str:
        return digest(repr(self).encode(errors="backslashreplace"))


@dataclass(frozen=True)
class Corpus:
    path: Path
    version: str
    """Of the clang that made it."""
    modules: tuple[Module, ...]
    program: Program | None = None

    @classmethod
    def open(cls, path: Path) -> Self:
        manifest = path if path.name == MANIFEST else path / MANIFEST
        if not manifest.is_file():
            reason = f"it has no {MANIFEST}" if path.exists() else "there is no such folder"
            raise InputError(f"{path} is not a corpus: {reason}. Make one with: playout inline corpus")
        fields = read_manifest(manifest, "corpus")
        try:
            modules = tuple(Module(**check_values(Module, each, manifest)) for each in fields["modules"])
            stored = fields.get("program")
            program = Program(**check_values(Program, stored, manifest)) if stored else None
            # These become parts of file names.
            names = [each.digest + each.key for each in modules]
            names += (
                [x + program.key for *_, objects in program.inputs for _, x in objects] if program else []
            )
            plain = all(re.fullmatch("[0-9a-f]+", name) for name in names)
            if not (modules and plain and re.fullmatch("[0-9][0-9.]*", fields["clang"])):
                raise TypeError
            return cls(manifest.parent, fields["clang"], modules, program)
        except (KeyError, TypeError, AttributeError):
            raise InputError(
                f"{manifest} is damaged: expected a clang version and a list of modules"
            ) from None

    def save(self) -> None:
        fields = {"clang": self.version, "modules": [vars(module) for module in self.modules]}
        write_manifest(
            self.path / MANIFEST, "corpus", fields | {"program": self.program and vars(self.program)}
        )

    def clang(self) -> Clang:
        """A compiler that can read the bitcode. The corpus names only a version, never a program."""
        try:
            return find_clang(self.version.partition(".")[0])
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None

    def bitcode(self, module: Module) -> bytes:
        return self._read(bitcode_path(self.path, module.digest))

    def object(self, name: str) -> bytes:
        """An input of the link that is no module, such as start-up code in assembly."""
        return self._read(object_path(self.path, name))

    def _read(self, path: Path) -> bytes:
        data = path.read_bytes() if path.is_file() else b""
        if digest(data) != path.stem:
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


def object_path(corpus: Path, name: str) -> Path:
    return corpus / "modules" / f"{name}.o"


def by_project(modules: Iterable[Module]) -> dict[str, list[Module]]:
    projects = defaultdict(list)
    for module in modules:
        projects[module.project].append(module)
    return dict(projects)
