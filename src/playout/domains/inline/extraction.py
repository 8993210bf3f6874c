"""Extracting a corpus from the entries of a compile_commands.json, or from source files."""

import json
import os
import shlex
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from playout.domains.inline.compiler.clang import Clang, echo, find_clang, probe
from playout.domains.inline.compiler.elf import MAGIC, Elf
from playout.domains.inline.compiler.flags import Command, Source, back_end, is_clang, parse, words
from playout.domains.inline.compiler.process import CompileError, run
from playout.domains.inline.config import CorpusConfig
from playout.domains.inline.modules import (
    MANIFEST,
    Corpus,
    Module,
    Split,
    Unit,
    bitcode_path,
    by_project,
    digest,
)
from playout.errors import InputError, brief, printable
from playout.io import limits
from playout.io.files import LOCK, atomic, exclusive, file_hash, make_folder, read_manifest, write_manifest
from playout.io.terminal import logger, progress
from playout.io.text import read_text
from playout.parallel.pool import Pool
from playout.parallel.ranks import derive_seed

log = logger(__name__)

_UNFINISHED = "unfinished"
_PROJECTS_TO_SPLIT = 5
_BITCODE = ["-Xclang", "-disable-llvm-passes", "-Xclang", "-emit-llvm-uselists", "-emit-llvm", "-c"]

DATABASE = "compile_commands.json"
_LAUNCHERS = {"playout-cc", "ccache", "sccache", "distcc", "icecc"}


class Entry(NamedTuple):
    source: Path
    folder: str
    """Where the compile runs."""
    compiler: str
    """As the build names it, or empty. It is never run unless it is a clang."""
    arguments: list[str]
    """The source and the flags that lead to its bitcode."""


def make_corpus(config: CorpusConfig, out: Path, show_progress: bool = False) -> Corpus:
    projects, corpora = _gather(config)
    entries = [(project, entry) for project, found in projects.items() for entry in found]
    clang = _choose_clang(config, [entry for _, entry in entries], corpora)
    _refuse_if_taken(out)
    existed = out.exists()
    make_folder(out / _UNFINISHED, out)
    with exclusive(out):
        modules = list(_compile(entries, clang, config, out, show_progress))
        for corpus in corpora:
            corpus.copy_bitcode(out)
            modules += [replace(each, project=config.project or each.project) for each in corpus.modules]
        if modules:
            corpus = Corpus(out, clang.version, _split(_distinct(modules), config))
            corpus.save()
        shutil.rmtree(out / _UNFINISHED)
    (out / LOCK).unlink(missing_ok=True)
    if not modules:
        shutil.rmtree(out / "modules", ignore_errors=True)
        if not existed:
            out.rmdir()
        raise InputError(f"none of the {len(entries)} sources compiled, so there is no corpus")
    return corpus


def _gather(config: CorpusConfig) -> tuple[dict[str, list[Entry]], list[Corpus]]:
    """The entries of each project, and the corpora to merge."""
    try:
        flags = shlex.split(config.flags)
    except ValueError as error:
        raise InputError(f"flags cannot be split into words ({str(error).lower()}): {config.flags}") from None
    if config.dev_share + config.test_share >= 1:
        raise InputError("dev_share and test_share leave nothing to train on; their sum should be below 1")
    found, corpora, loose = [], [], []
    for path in config.sources:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        if path.name == MANIFEST or (path / MANIFEST).exists():
            corpora.append(Corpus.open(path))
        elif path.is_dir() and not (path / DATABASE).exists():
            raise InputError(
                f"{path} has no {DATABASE}; CMake writes one with -DCMAKE_EXPORT_COMPILE_COMMANDS=ON"
            )
        elif path.is_dir() or ".json" in path.suffixes:
            found.append(read_database(path / DATABASE if path.is_dir() else path, flags))
        else:
            loose.append(path)
    projects: dict[str, list[Entry]] = {}
    excluded = [pattern for pattern in config.exclude if pattern]
    for entries in [*found, read_sources(loose, flags)]:
        if kept := [each for each in entries if not any(map(each.source.match, excluded))]:
            home = _home(kept)
            name = (home.parent if home.name in ("src", "source", "lib") else home).name or "project"
            name = config.project or (f"{name}-{len(projects) + 1}" if name in projects else name)
            projects.setdefault(printable(name), []).extend(kept)
    if not projects and not corpora:
        raise InputError("there is nothing to compile; expected source files, or a compile_commands.json")
    return projects, corpora


def _home(entries: list[Entry]) -> Path:
    return Path(os.path.commonpath([entry.source.parent for entry in entries]))


def _choose_clang(config: CorpusConfig, entries: list[Entry], corpora: list[Corpus]) -> Clang:
    own = next((each.compiler for each in entries if each.compiler and is_clang(each.compiler)), "")
    if config.clang:
        clang = probe(config.clang)
    elif corpora:
        clang = corpora[0].clang()
    else:
        clang = probe(own) if shutil.which(own) and not os.environ.get("PLAYOUT_CLANG") else find_clang()
    for corpus in corpora:
        if corpus.version.partition(".")[0] != clang.major:
            raise InputError(
                f"{corpus.path} has bitcode from clang {corpus.version}, and the rest is from "
                f"{clang.version}; a corpus takes one major version"
            )
    return clang


def _refuse_if_taken(out: Path) -> None:
    if (out / MANIFEST).exists():
        raise InputError(f"{out} already holds a corpus. Choose another --out, or delete it.")
    names = {entry.name for entry in out.glob("*")}
    if out.is_file() or (names and not (_UNFINISHED in names and names <= {_UNFINISHED, "modules", LOCK})):
        raise InputError(f"{out} exists and is not an empty folder. Choose another --out.")


def _compile(
    entries: list[tuple[str, Entry]], clang: Clang, config: CorpusConfig, out: Path, shown: bool
) -> Iterator[Module]:
    homes = {project: _home([each for name, each in entries if name == project]) for project in dict(entries)}
    work = partial(_module, clang, config.timeout, out.absolute())
    made = Pool(work, workers=config.workers).once([entry for _, entry in entries], seed=0)
    with progress("compiling", len(entries), shown=shown) as advance:
        for done, (fields, (project, entry)) in enumerate(zip(made, entries, strict=True), 1):
            name = printable(str(entry.source.relative_to(homes[project])))
            if isinstance(fields, CompileError):
                log.warning("%s is left out: %s", entry.source, fields)
            else:
                yield Module(project=project, name=name, flags=tuple(fields.pop("flags")), **fields)
            advance(done, "")


def _module(
    clang: Clang, timeout: float, out: Path, entry: Entry, seed: int
) -> dict[str, Any] | CompileError:
    """Store an entry's bitcode and return its module's figures, unless a stopped command has done so."""
    content = file_hash(entry.source) if entry.source.is_file() else None
    key = json.dumps([clang.version, content, entry.folder, entry.arguments])
    receipt = out / _UNFINISHED / f"{digest(key.encode())}.json"
    if receipt.exists():
        return read_manifest(receipt, "corpus")["module"]
    flags = back_end([f"--target={clang.target}", *entry.arguments])
    try:
        with tempfile.TemporaryDirectory(prefix="playout-") as folder:
            made = Path(folder, "module.bc")
            quiet = ["-w", "-fno-crash-diagnostics", "-fno-color-diagnostics"]
            command = [clang.path, *entry.arguments, *_BITCODE, *quiet, "-o", str(made)]
            run(command, timeout, folder=entry.folder)
            bitcode = made.read_bytes()
        compiled, transcript = Unit(bitcode, flags, clang, timeout).advised(echo)
    except CompileError as error:
        return error
    if not compiled.startswith(MAGIC):
        return CompileError("its target's objects are not ELF files")
    with atomic(bitcode_path(out, digest(bitcode))) as scratch:
        scratch.write_bytes(bitcode)
    sizes = Elf(compiled).size()._asdict()
    fields = {"digest": digest(bitcode), "flags": flags, **sizes, "decisions": len(transcript.answers)}
    write_manifest(receipt, "corpus", {"module": fields})
    return fields


def _distinct(modules: list[Module]) -> list[Module]:
    """A source that is built twice counts once if the bitcode is the same, and is numbered if not."""
    seen: Counter[str] = Counter()
    named = []
    for module in {(each.project, each.digest): each for each in modules}.values():
        seen[module.label] += 1
        count = seen[module.label]
        named.append(replace(module, name=f"{module.name} ({count})") if count > 1 else module)
    return named


def _split(modules: list[Module], config: CorpusConfig) -> tuple[Module, ...]:
    """Hold out whole projects or whole modules, of those in which there is anything to decide."""
    projects = len(by_project(modules))
    if config.split == "project" and projects == 1:
        log.warning("there is only one project, so modules are held out instead")
    whole = projects >= {"auto": _PROJECTS_TO_SPLIT, "project": 2, "module": projects + 1}[config.split]
    keys = [module.project if whole else module.digest for module in modules]
    labels = {key: key if whole else module.label for key, module in zip(keys, modules, strict=True)}
    active = {key for key, module in zip(keys, modules, strict=True) if module.decisions}
    left = sorted(active, key=lambda key: derive_seed(config.seed, "split", labels[key]))
    held: dict[str, Split] = {}
    shares: dict[Split, float] = {"test": config.test_share, "dev": config.dev_share}
    for split, share in shares.items():
        for _ in range(min(max(round(share * len(active)), share > 0), len(left) - 1)):
            held[left.pop()] = split
    return tuple(replace(each, split=held.get(key, "train")) for key, each in zip(keys, modules, strict=True))


def read_database(path: Path, flags: Sequence[str]) -> list[Entry]:
    """Its C and C++ entries, with `flags` added."""
    text = read_text(path)
    limits.check_lists(text, path)
    try:
        records = json.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(records, list):
        raise InputError(f"{path}: expected a list of compile commands, found {brief(records)}")
    entries: list[Entry] = []
    for number, record in enumerate(records, 1):
        try:
            entries += _entries(record, path.absolute().parent, flags)
        except ValueError as error:
            raise InputError(f"{path}, entry {number}: {error}") from None
    if not entries:
        raise InputError(f"{path} has no command that compiles C or C++")
    return entries


def read_sources(paths: Sequence[Path], flags: Sequence[str]) -> list[Entry]:
    entries = []
    for path in paths:
        command = parse(
            [*flags, str(path) if path.is_absolute() or str(path)[0] not in "-@" else f"./{path}"]
        )
        *others, source = command.sources or [Source(str(path), "none")]
        if others:
            raise InputError(f"flags should hold only options, found {others[0].path!r}")
        if not source.is_c_family:
            raise InputError(
                f"{path}: expected a C or C++ source file, a {DATABASE} or a corpus. "
                'If it is source under another name, add --flags="-x c" or --flags="-x c++".'
            )
        entries.append(Entry(_normal(path.absolute()), str(Path.cwd()), "", _arguments("", command, source)))
    return entries


def _entries(record: Any, home: Path, flags: Sequence[str]) -> Iterator[Entry]:
    if not isinstance(record, dict):
        raise ValueError(f"expected an object, found {brief(record)}")
    for key in ("directory", "file"):
        if not isinstance(record.get(key), str):
            raise ValueError(f"expected a path as {key}, found {brief(record.get(key))}")
    line = record.get("arguments") or record.get("command")
    line = shlex.split(line) if isinstance(line, str) else line
    if not (isinstance(line, list) and line and all(isinstance(word, str) for word in line)):
        raise ValueError(f"expected a command, or a list of strings as arguments, found {brief(line)}")
    try:
        if b"\0" in os.fsencode("".join([record["directory"], record["file"], *line])):
            raise ValueError("expected text, found a null character")
    except UnicodeEncodeError as error:
        letter = error.object[error.start]
        raise ValueError(f"a command cannot hold {letter!a} in this locale's {error.encoding}") from None
    while len(line) > 1 and Path(line[0]).name in _LAUNCHERS:
        line = line[1:]
    folder = home / record["directory"]
    command, file = parse([*line[1:], *flags], str(folder)), _normal(folder / record["file"])
    named = [each for each in command.sources if _normal(folder / each.path) == file] or command.sources
    if named and named[0].is_c_family:
        compiler = str(folder / line[0]) if "/" in line[0] else line[0]
        yield Entry(file, str(folder), compiler, _arguments(compiler, command, named[0]))
    elif Source(record["file"], "none").is_c_family:
        log.warning("left out %s: its command does not compile it as C or C++", file)


def _arguments(compiler: str, command: Command, source: Source) -> list[str]:
    """One clang serves all entries, so it is told whether to read a .c file as clang++ would."""
    mode = "g++" if "++" in Path(compiler).name else "gcc"
    return [f"--driver-mode={mode}", *words(command.for_bitcode()), *source.words]


def _normal(path: Path) -> Path:
    return Path(os.path.normpath(path))
