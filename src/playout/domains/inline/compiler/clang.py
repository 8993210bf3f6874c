"""Finding a clang, and finding out by a trial compile what its channel does."""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from playout.domains.inline.compiler.channel import DEFAULT, Advisor, Transcript, converse, replay
from playout.domains.inline.compiler.process import CompileError, run
from playout.errors import InputError

BLOCKS = "callee_basic_block_count"
_PROBE_SECONDS = 30
_INSTALL = "install clang 19 or later (on Debian: apt install clang-22), or name one in PLAYOUT_CLANG"

# Two calls. Clang's heuristic inlines the first callee and not the second, and each has one block.
_PROBE = """
void out(int);
void small(int x) { out(x); }
void large(void) { out(1); out(2); out(3); out(4); out(5); out(6); out(7); out(8); out(9); }
void caller(int x) { small(x); large(); }
"""


class Clang(NamedTuple):
    path: str
    version: str
    target: str
    default_in: str
    """The feature that carries the heuristic's answer. Clang 19 writes it over the callee's block count."""

    @property
    def major(self) -> str:
        return self.version.partition(".")[0]

    @property
    def faulty(self) -> bool:
        return self.default_in != DEFAULT

    def advise(
        self,
        arguments: Sequence[str],
        advisor: Advisor,
        timeout: float,
        *,
        with_default: bool = True,
        folder: str | None = None,
    ) -> Transcript:
        """Compile as `advisor` says. A faulty clang sends the block count only if not `with_default`."""
        default_in = self.default_in if with_default or not self.faulty else None
        return converse([self.path, *arguments], advisor, timeout, default_in=default_in, folder=folder)


def probe(compiler: str) -> Clang:
    """What `compiler` is, or an `InputError` that says why it cannot be used."""
    if sys.platform != "linux":
        raise InputError(f"inlining policies work on Linux only, and this is {sys.platform}")
    if (path := shutil.which(compiler)) is None:
        raise InputError(f"there is no compiler {compiler}; {_INSTALL}")
    return _probe(str(Path(path).absolute()))


@cache
def _probe(path: str) -> Clang:
    with tempfile.TemporaryDirectory(prefix="playout-") as folder:
        Path(folder, "probe.c").write_text(_PROBE)
        command = [
            path,
            "-Oz",
            "-S",
            "-emit-llvm",
            "-x",
            "c",
            f"{folder}/probe.c",
            "-o",
            f"{folder}/probe.ll",
        ]
        try:
            names, questions, _ = converse(command, replay([]), _PROBE_SECONDS)
            if not questions:
                raise CompileError("it asked nothing")
        except CompileError as error:
            raise InputError(
                f"{path} ({_identity(path)}) has no inlining channel: {error}; {_INSTALL}"
            ) from None
        made = Path(folder, "probe.ll").read_text(errors="replace")
    carriers = [name for name in (DEFAULT, BLOCKS) if name in names]
    carriers = [name for name in carriers if [each[names.index(name)] for each in questions] == [1, 0]]
    if not carriers:
        raise InputError(f"{path} does not send its own inlining decisions; {_INSTALL}")
    version, target = re.search(r"clang version ([\d.]+)", made), re.search(r'target triple = "(.*)"', made)
    return Clang(path, version[1] if version else "0", target[1] if target else "", carriers[0])


def _identity(path: str) -> str:
    try:
        return run([path, "--version"], _PROBE_SECONDS).partition("\n")[0] or "no version"
    except CompileError:
        return "no version"


def find_clang(major: str | None = None) -> Clang:
    """The clang that PLAYOUT_CLANG names, or else the newest on PATH. With `major`, one of that version."""
    if named := os.environ.get("PLAYOUT_CLANG"):
        candidates = [named]
    else:
        found = (path.name for folder in os.get_exec_path() for path in Path(folder).glob("clang-[1-9][0-9]"))
        names = [f"clang-{major}"] if major else sorted(found, reverse=True)[:1]
        candidates = [name for name in (*names, "clang") if shutil.which(name)]
    clang = probe(candidates[0]) if candidates else None
    if major and (clang is None or clang.major != major):
        found_instead = f"{clang.path} is clang {clang.version}" if clang else "there is none on PATH"
        raise InputError(
            f"the bitcode is from clang {major}, but {found_instead}. Install clang-{major}, "
            "name it in PLAYOUT_CLANG, or make the corpus again."
        )
    if clang is None:
        raise InputError(f"there is no clang on PATH; {_INSTALL}")
    return clang


def describe_channel(compiler: str | None = None) -> str:
    """One line on whether `compiler`, by default the clang that the commands would use, takes a policy."""
    try:
        clang = probe(compiler) if compiler else find_clang()
    except InputError as error:
        return str(error)
    fault = f" (it sends its own decision as {BLOCKS}, which is handled)" * clang.faulty
    return f"{clang.path} is clang {clang.version}, and its inlining channel works{fault}"
