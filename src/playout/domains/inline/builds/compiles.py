"""Compiling a source again with a policy, once the command as given has made its object."""

import os
import re
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from playout.domains.inline.builds.advice import Advice
from playout.domains.inline.builds.keys import key
from playout.domains.inline.builds.log import NO_GAIN, PAIRED, SMALLER, TUNED, Outcome
from playout.domains.inline.compiler.clang import probe
from playout.domains.inline.compiler.flags import Command, Source, parse, words
from playout.domains.inline.compiler.objects import BITCODE, is_measurable, paired, read_object
from playout.domains.inline.compiler.process import CompileError, run
from playout.domains.inline.compiler.responses import expanded
from playout.domains.inline.decisions import Tuned
from playout.io.files import atomic
from playout.io.terminal import counted


def improve(line: Sequence[str], command: Command, source: Source, began: float, timeout: float) -> Outcome:
    """Replace the plain object if the policy makes a better one. The first compile `began` at that time."""
    target = command.object_of(source)
    if not (target.is_file() and Path(source.path).is_file()):
        return Outcome("the source or the object is not a regular file")
    if not (is_measurable(plain := target.read_bytes()) or plain.startswith(BITCODE)):
        return Outcome("the target's objects are neither ELF nor WebAssembly")
    clang = probe(line[0])
    advice, tuned = Advice([f"--target={clang.target}", *words(command.flags)]), None
    if advice.tuned:
        own = key(clang.version, expanded(line[1:]), command.level, Path(source.path).read_bytes())
        tuned = Tuned(advice.tuned, advice, own)
    with tempfile.TemporaryDirectory(prefix="playout-") as folder:
        made, headers = Path(folder, target.name), Path(folder, "headers")
        arguments = [*_alone(line, command, source, timeout), *_redirection(command, made, headers)]
        with_default = not clang.faulty or advice.network.with_default
        answers = clang.advise(arguments, tuned or advice, timeout, with_default=with_default).answers
        advised = made.read_bytes()
        read = [source.path, *map(os.fsdecode, headers.read_bytes().splitlines() if headers.exists() else ())]
    if parse(line[1:]) != command or any(_changed_since(began, path) for path in read):
        raise CompileError("an input changed between the two compiles")
    how = counted(len(answers), "decision") + (f", {tuned.followed:,} tuned" if tuned else "")
    if plain.startswith(BITCODE):
        replace(target, paired(plain, advised))
        return Outcome(PAIRED, detail=f"{PAIRED} ({how})")
    before, after = (read_object(each).size().text for each in (plain, advised))
    # What was tuned against a link may make its own object larger, and the program smaller.
    trusted = tuned is not None and tuned.linked and tuned.followed == len(answers) > 0
    if after >= before and not trusted:
        kept = (
            f"kept the {command.level} object: text {before:,} bytes, and {after:,} with the policy ({how})"
        )
        return Outcome(NO_GAIN, before, before, kept)
    replace(target, advised)
    detail = f"text {before:,} bytes at {command.level}, now {after:,} ({how})"
    return Outcome(TUNED if trusted else SMALLER, before, after, detail)


def _alone(line: Sequence[str], command: Command, source: Source, timeout: float) -> list[str]:
    """Arguments that compile just `source`, write no report, and can be added to: the build's own if they do.

    If they have to be rewritten, clang is asked whether it reads both versions the same way.
    """
    if len(command.sources) == 1 and not command.reports and "--" not in expanded(line[1:]):
        return list(line[1:])
    arguments = [*words(command.flags + command.dependencies), *source.words]
    output = ["-o", command.output] if command.output else []
    given = run([line[0], "-###", *line[1:]], timeout)
    rewritten = run([line[0], "-###", *words(command.reports), *arguments, *output], timeout)
    jobs = [re.findall(r'(?m)^ ".*', printed) for printed in (given, rewritten)]
    if not jobs[1] or not set(jobs[1]) <= set(jobs[0]):
        raise CompileError("clang would not compile the same input a second time")
    return arguments


def _redirection(command: Command, made: Path, headers: Path) -> list[str]:
    """Flags that send all output to the folder of `made`, and list the files that are read in `headers`."""
    flags = ["-fno-crash-diagnostics", "-Qunused-arguments", "-o", str(made)]
    flags += ["-MF", str(made.with_name("dependencies"))] * bool(command.dependencies)
    flags += ["-Xclang", "-header-include-file", "-Xclang", str(headers)]
    # Warnings have been given, and take time. A limit on stack frames must hold for this object too.
    limited = any(re.search("frame-larger-than|stack-usage", word) for word in words(command.flags))
    return flags if limited else [*flags, "-w"]


def _changed_since(began: float, path: str) -> bool:
    """A time in the future is a file server's clock, and no change."""
    return Path(path).exists() and began < Path(path).stat().st_ctime <= time.time()


def replace(path: Path, data: bytes) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(data)
        scratch.chmod(path.stat().st_mode)
