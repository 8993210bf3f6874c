"""A build as its log tells it: the link that makes a program, and the compiles that lead to that link."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from playout.domains.inline.builds import log
from playout.domains.inline.builds.caches import own_folder
from playout.domains.inline.builds.keys import key
from playout.domains.inline.compiler.clang import Clang
from playout.domains.inline.compiler.flags import is_clang, parse
from playout.domains.inline.compiler.link import Link
from playout.domains.inline.config import CorpusConfig
from playout.domains.inline.entries import Entry, read_records
from playout.domains.inline.modules import Corpus, Module, Program, digest, object_path
from playout.errors import InputError
from playout.io.files import atomic, write_text


class LoggedBuild:
    """Among other sources, or with no link, it is only its compiles."""

    def __init__(self, path: Path, config: CorpusConfig, flags: Sequence[str]) -> None:
        records = log.read(path)
        compiles = [each for each in records if each["file"]]
        links = [each for each in records if not each["file"]] if len(config.sources) == 1 else []
        self.record = _choose(links, config.program, path)
        self.link = self.record and Link.parse(self.record["arguments"][1:], self.record["directory"])
        if not (self.record and self.link):
            self.entries = read_records(compiles, path, flags)
            return
        if flags:
            raise InputError("flags would make the corpus differ from the build that its log tells of")
        self.compiler = _compiler(self.record, self.link, config.timeout)
        self.inputs = list(self.link.inputs())
        self.entries, self.made = [], {}
        linked = {digest(data) for *_, objects in self.inputs for _, data in objects}
        for record in compiles:
            made = Path(record["directory"], record["output"])
            if _is_served(record) and made.is_file() and (found := digest(made.read_bytes())) in linked:
                [entry] = read_records([record], path, flags, linked=True)
                self.entries.append(entry)
                self.made[id(entry)] = found
        if not self.entries:
            raise InputError(
                f"{path} has no compile by clang at -Oz or -Os whose object is an input of "
                f"{self.link.output}. Build from clean, with playout-cc before both the compiler and the "
                "linker, and keep the objects."
            )

    def store(self, compiled: Sequence[tuple[Entry, Module]], clang: Clang, out: Path) -> Program | None:
        """Keep the link's other objects in the corpus, so that tuning does not need the build's."""
        if not (self.record and self.link):
            return None
        modules = {self.made[id(entry)]: module.digest for entry, module in compiled}
        inputs = []
        for place, path, objects in self.inputs:
            found = [(name, digest(data), data) for name, data in objects]
            if any(name in modules for _, name, _ in found) or not path.is_absolute():
                for _, name, data in (each for each in found if each[1] not in modules):
                    with atomic(object_path(out, name)) as scratch:
                        scratch.write_bytes(data)
                inputs.append((place, str(path), tuple((name, modules.get(x, x)) for name, x, _ in found)))
        arguments = tuple(self.record["arguments"][1:])
        program = Program(
            compiler=self.compiler,
            folder=self.link.folder,
            arguments=arguments,
            inputs=tuple(inputs),
            key=key(clang.version, arguments, "", os.fsencode(Path(self.link.output).name)),
        )
        write_text(_receipt(program), "")
        return program


def check_trust(corpus: Corpus, program: Program) -> None:
    """A link can run any program, so a corpus's is run unasked only for the user who made that corpus."""
    if not _receipt(program).exists():
        raise InputError(
            f"{corpus.path} has a link, and was made by another user or on another machine. Tuning would run "
            f"{program.compiler} in {program.folder}. If you trust its corpus.json, add --trust-code."
        )


def _receipt(program: Program) -> Path:
    return own_folder() / "links" / program.identity


def _is_served(record: dict[str, Any]) -> bool:
    compiler, *arguments = record["arguments"]
    return is_clang(compiler) and not parse(arguments, record["directory"]).obstacle()


def _choose(links: Sequence[dict[str, Any]], name: str | None, path: Path) -> dict[str, Any] | None:
    chosen = [each for each in links if not name or Path(each["directory"], each["output"]).match(name)]
    if links and len(chosen) != 1:
        outputs = ", ".join(each["output"] for each in links)
        raise InputError(f"{path} has the links of {outputs}. Name one of them with --program.")
    return chosen[0] if chosen else None


def _compiler(record: dict[str, Any], link: Link, timeout: float) -> str:
    name = record["arguments"][0]
    found = shutil.which(str(Path(link.folder, name)) if "/" in name else name)
    if not (found and is_clang(found)):
        raise InputError(f"{link.output} was linked by {name}; expected a clang that is on this machine")
    if reason := link.obstacle():
        raise InputError(f"the link of {link.output} cannot be run again: {reason}")
    if link.lto and not link.uses_lld(found, timeout):
        raise InputError(f"{link.output} is not linked by lld, which tuning LTO needs. Add -fuse-ld=lld.")
    return str(Path(found).absolute())
