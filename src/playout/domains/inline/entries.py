"""The compiles of a project, from a compile_commands.json, a build's log, or source files."""

import json
import os
import shlex
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from playout.domains.inline.compiler.flags import Command, Source, parse, target_of, words
from playout.domains.inline.compiler.responses import expanded
from playout.errors import InputError, brief
from playout.io import limits
from playout.io.terminal import logger
from playout.io.text import read_text

log = logger(__name__)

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
    given: list[str]
    """The build's own arguments."""
    linked: bool = False
    """Whether it is compiled as an input of a known link, with LTO if the build has that."""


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
    return read_records(records, path, flags)


def read_records(
    records: list[Any], path: Path, flags: Sequence[str], *, linked: bool = False
) -> list[Entry]:
    entries: list[Entry] = []
    for number, record in enumerate(records, 1):
        try:
            entries += _entries(record, path.absolute().parent, flags, linked)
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
        arguments = _arguments("", command, source, linked=False)
        entries.append(Entry(_normal(path.absolute()), str(Path.cwd()), "", arguments, [*expanded(flags)]))
    return entries


def _entries(record: Any, home: Path, flags: Sequence[str], linked: bool) -> Iterator[Entry]:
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
    given = list(expanded([*line[1:], *flags], str(folder)))
    command, file = parse(given, str(folder)), _normal(folder / record["file"])
    named = [each for each in command.sources if _normal(folder / each.path) == file] or command.sources
    if named and named[0].is_c_family:
        compiler = str(folder / line[0]) if "/" in line[0] else line[0]
        yield Entry(
            file, str(folder), compiler, _arguments(compiler, command, named[0], linked), given, linked
        )
    elif Source(record["file"], "none").is_c_family:
        log.warning("left out %s: its command does not compile it as C or C++", file)


def _arguments(compiler: str, command: Command, source: Source, linked: bool) -> list[str]:
    """One clang serves all entries, so it is told the language and the target in the compiler's name."""
    mode = "g++" if "++" in Path(compiler).name else "gcc"
    target = "" if command.target else target_of(compiler)
    cross = [f"--target={target}", *_headers(compiler, target, command)] if target else []
    return [f"--driver-mode={mode}", *cross, *words(command.for_bitcode(with_lto=linked)), *source.words]


def _headers(compiler: str, target: str, command: Command) -> list[str]:
    """Those of a bare-metal GCC's own C and C++ libraries, which clang does not look for. GCC is not run."""
    found = shutil.which(compiler)
    if not found or "linux" in target or any(flag[0].startswith("--sysroot") for flag in command.flags):
        return []
    prefix = Path(found).resolve().parents[1]
    roots = [root / target / "include" for root in (prefix, prefix / "lib")]
    folders = []
    for root in filter(Path.is_dir, roots):
        for library in sorted(root.glob("c++/*"))[-1:]:
            folders += ["-cxx-isystem", str(library), "-cxx-isystem", str(library / target)]
        folders += ["-idirafter", str(root)]
    return folders


def _normal(path: Path) -> Path:
    return Path(os.path.normpath(path))
