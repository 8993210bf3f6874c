"""Extracting a corpus from a project's compiles, and its link if that is known."""

import json
import os
import shlex
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from playout.domains.inline.builds.keys import key
from playout.domains.inline.builds.log import is_log
from playout.domains.inline.compiler.clang import Clang, echo, find_clang, probe
from playout.domains.inline.compiler.flags import back_end, is_clang, parse
from playout.domains.inline.compiler.objects import is_measurable, read_object
from playout.domains.inline.compiler.process import CompileError, run
from playout.domains.inline.config import CorpusConfig
from playout.domains.inline.entries import DATABASE, Entry, read_database, read_sources
from playout.domains.inline.logged import LoggedBuild
from playout.domains.inline.modules import MANIFEST, Corpus, Module, Split, bitcode_path, by_project, digest
from playout.domains.inline.units import Advised, Unit
from playout.errors import InputError, printable
from playout.io.files import LOCK, atomic, exclusive, file_hash, make_folder, read_manifest, write_manifest
from playout.io.terminal import logger, progress
from playout.parallel.pool import Pool
from playout.parallel.ranks import derive_seed

log = logger(__name__)

_UNFINISHED = "unfinished"
_PROJECTS_TO_SPLIT = 5
_NO_LINK = (
    "the build uses LTO, but its link is not known, so this corpus is without LTO. To tune the program as it "
    "is linked, build through playout-cc with PLAYOUT_LOG set, and make the corpus from that log."
)
_BITCODE = ["-Xclang", "-disable-llvm-passes", "-Xclang", "-emit-llvm-uselists", "-emit-llvm", "-c"]


def make_corpus(config: CorpusConfig, out: Path, show_progress: bool = False) -> Corpus:
    projects, corpora, build = _gather(config)
    entries = [(project, entry) for project, found in projects.items() for entry in found]
    clang = _choose_clang(config, [entry for _, entry in entries], corpora)
    _refuse_if_taken(out)
    existed = out.exists()
    make_folder(out / _UNFINISHED, out)
    with exclusive(out):
        made = list(_compile(entries, clang, config, out, show_progress))
        modules = [module for _, module in made]
        for corpus in corpora:
            corpus.copy_bitcode(out)
            modules += [replace(each, project=config.project or each.project) for each in corpus.modules]
        if modules:
            program = build.store(made, clang, out) if build else None
            corpus = Corpus(out, clang.version, _split(_distinct(modules), config), program)
            corpus.save()
        shutil.rmtree(out / _UNFINISHED)
    (out / LOCK).unlink(missing_ok=True)
    if not modules:
        shutil.rmtree(out / "modules", ignore_errors=True)
        if not existed:
            out.rmdir()
        raise InputError(f"none of the {len(entries)} sources compiled, so there is no corpus")
    return corpus


def _gather(config: CorpusConfig) -> tuple[dict[str, list[Entry]], list[Corpus], LoggedBuild | None]:
    """The entries of each project, the corpora to merge, and the build if the one source is its log."""
    try:
        flags = shlex.split(config.flags)
    except ValueError as error:
        raise InputError(f"flags cannot be split into words ({str(error).lower()}): {config.flags}") from None
    if config.dev_share + config.test_share >= 1:
        raise InputError("dev_share and test_share leave nothing to train on; their sum should be below 1")
    found, corpora, loose, build = [], [], [], None
    for path in config.sources:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        if path.name == MANIFEST or (path / MANIFEST).exists():
            corpora.append(Corpus.open(path))
        elif path.is_dir() and not (path / DATABASE).exists():
            raise InputError(
                f"{path} has no {DATABASE}; CMake writes one with -DCMAKE_EXPORT_COMPILE_COMMANDS=ON"
            )
        elif path.is_file() and is_log(path):
            build = LoggedBuild(path, config, flags)
            found.append(build.entries)
        elif path.is_dir() or ".json" in path.suffixes:
            found.append(read_database(path / DATABASE if path.is_dir() else path, flags))
        else:
            loose.append(path)
    if config.program and not (build and build.link):
        raise InputError(
            "program picks a link, so the one source should be a log from PLAYOUT_LOG that has one"
        )
    if any(parse(each.given).lto and not each.linked for entries in found for each in entries):
        log.warning(_NO_LINK)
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
    return projects, corpora, build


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
) -> Iterator[tuple[Entry, Module]]:
    homes = {project: _home([each for name, each in entries if name == project]) for project in dict(entries)}
    work = partial(_module, clang, config.timeout, out.absolute())
    made = Pool(work, workers=config.workers).once([entry for _, entry in entries], seed=0)
    with progress("compiling", len(entries), shown=shown) as advance:
        for done, (fields, (project, entry)) in enumerate(zip(made, entries, strict=True), 1):
            name = printable(str(entry.source.relative_to(homes[project])))
            if isinstance(fields, CompileError):
                log.warning("%s is left out: %s", entry.source, fields)
            else:
                yield entry, Module(project=project, name=name, flags=tuple(fields.pop("flags")), **fields)
            advance(done, "")


def _module(
    clang: Clang, timeout: float, out: Path, entry: Entry, seed: int
) -> dict[str, Any] | CompileError:
    """Store an entry's bitcode and return its module's figures, unless a stopped command has done so."""
    content = file_hash(entry.source) if entry.source.is_file() else None
    work = json.dumps([clang.version, content, entry.folder, entry.arguments])
    receipt = out / _UNFINISHED / f"{digest(work.encode())}.json"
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
        compiled, asked = Unit(bitcode, flags, clang, timeout).compile(Advised(echo))
    except CompileError as error:
        return error
    if not is_measurable(compiled):
        return CompileError("its target's objects are neither ELF nor WebAssembly")
    with atomic(bitcode_path(out, digest(bitcode))) as scratch:
        scratch.write_bytes(bitcode)
    sizes, used = read_object(compiled).size()._asdict(), parse(entry.arguments)
    fields = {"digest": digest(bitcode), "flags": flags, **sizes, "decisions": len(asked.answers)}
    fields |= {"lto": used.lto, "key": key(clang.version, entry.given, used.level, entry.source.read_bytes())}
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
    units = [(module.project if whole else module.digest, module) for module in modules]
    labels = {unit: unit if whole else module.label for unit, module in units}
    active = {unit for unit, module in units if module.decisions}
    left = sorted(active, key=lambda unit: derive_seed(config.seed, "split", labels[unit]))
    held: dict[str, Split] = {}
    shares: dict[Split, float] = {"test": config.test_share, "dev": config.dev_share}
    for split, share in shares.items():
        for _ in range(min(max(round(share * len(active)), share > 0), len(left) - 1)):
            held[left.pop()] = split
    return tuple(replace(each, split=held.get(unit, "train")) for unit, each in units)
