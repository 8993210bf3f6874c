"""playout-cc COMPILER ARGUMENTS...: compile as asked, then again with a policy, and keep the smaller object.

The first compile is the command exactly as given, so its messages, dependency files and exit
status are the compiler's own. A build starts this once for each file, so it imports little, and late.
"""

import os
import re
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from playout.domains.inline.compiler.flags import Command, Source, is_clang, parse, words
from playout.errors import InputError, PlayoutError, describe, printable
from playout.io.limits import seconds_from
from playout.io.terminal import counted
from playout.io.version import __version__

if TYPE_CHECKING:
    from playout.domains.inline.compiler.clang import Answer
    from playout.domains.inline.network import Network

_USAGE = """usage: playout-cc COMPILER ARGUMENTS...

Make the objects of clang -Oz or -Os smaller, with a learned inlining policy.

  make CXX="playout-cc clang++-22" CXXFLAGS=-Oz
  cmake -DCMAKE_CXX_COMPILER=clang++-22 -DCMAKE_CXX_COMPILER_LAUNCHER=playout-cc -DCMAKE_CXX_FLAGS=-Oz

PLAYOUT_POLICY   a run of `playout inline train` or the folder from `playout inline tune`, or one of
                 each with a colon between. By default, the policy that comes with Playout.
PLAYOUT_VERBOSE  1 to be told what was done with each command, and why.
PLAYOUT_TIMEOUT  seconds after which the policy's compile counts as hung. By default 60, plus ten times
                 what the plain compile took."""


def main() -> int:
    line = sys.argv[1:]
    if not line or line[0].startswith("-"):
        asked = line in (["-h"], ["--help"], ["--version"])
        said = f"playout-cc {__version__}" if line == ["--version"] else _USAGE
        print(said, file=sys.stdout if asked else sys.stderr)
        return 0 if asked else 2
    _undo_python()
    try:
        command = parse(line[1:])
        reason = _obstacle(line[0], command)
    except (OSError, ValueError) as error:
        reason = f"a response file cannot be read ({error})"
    try:
        if reason:
            _note(f"passing through: {reason}")
            _become(line)
        status, seconds = _compile_plainly(line)
    except OSError as error:
        _say(f"error: cannot run {line[0]}: {str(error.strerror).lower()}")
        return 127 if isinstance(error, FileNotFoundError) else 126
    if status < 0:
        _die_of(-status)
    for source in command.sources if status == 0 else ():
        try:
            _note(f"{source.path}: {_improve(line[0], command, source, seconds)}")
        except Exception as error:  # nothing that goes wrong here may fail the build
            cause = str(error) if isinstance(error, PlayoutError | OSError) else describe(error)
            _say(f"warning: {source.path} is compiled without a policy: {cause}")
    return status


def _obstacle(compiler: str, command: Command) -> str | None:
    if sys.platform != "linux":
        return "this is not Linux"
    return command.obstacle() if is_clang(compiler) else f"{compiler} is not clang"


def _become(line: list[str]) -> NoReturn:
    for name in {"SIGPIPE", "SIGXFSZ"} & vars(signal).keys():  # Python ignores these, and that is inherited
        signal.signal(getattr(signal, name), signal.SIG_DFL)
    os.execvp(line[0], line)


def _compile_plainly(line: list[str]) -> tuple[int, float]:
    from playout.domains.inline.compiler.process import call

    began = time.monotonic()
    return call(line), time.monotonic() - began


def _improve(compiler: str, command: Command, source: Source, seconds: float) -> str:
    """Replace the plain object if the policy makes a smaller one, and say what happened."""
    import tempfile

    from playout.domains.inline.compiler.clang import probe
    from playout.domains.inline.compiler.elf import MAGIC, Elf

    target = command.object_of(source)
    if not (target.is_file() and Path(source.path).is_file()):
        return "passed through: the source or the object is not a regular file"
    if not (plain := target.read_bytes()).startswith(MAGIC):
        return "passed through: the target's objects are not ELF files"
    policy, clang = _Policy(os.environ.get("PLAYOUT_POLICY", "")), probe(compiler)
    advisor = policy.tuned or policy
    with tempfile.TemporaryDirectory(prefix="playout-") as folder:
        made = Path(folder, target.name)
        flags = words(command.flags)
        # Warnings have been given, and take time. A limit on stack frames must hold for this object too.
        quiet = [] if any(re.search("frame-larger-than|stack-usage", flag) for flag in flags) else ["-w"]
        arguments = [*flags, *quiet, "-fno-crash-diagnostics", *source.words, "-o", str(made)]
        with_default = not clang.faulty or policy.network.with_default
        timeout = seconds_from("PLAYOUT_TIMEOUT", 60 + 10 * seconds)
        answers = clang.advise(arguments, advisor, timeout, with_default=with_default).answers
        advised = made.read_bytes()
    before, after = Elf(plain).size().text, Elf(advised).size().text
    how = counted(len(answers), "decision") + (f", {policy.tuned.followed:,} tuned" if policy.tuned else "")
    if after >= before:
        return (
            f"kept the {command.level} object: text {before:,} bytes, and {after:,} with the policy ({how})"
        )
    _replace(target, advised)
    return f"text {before:,} bytes at {command.level}, now {after:,} ({how})"


class _Policy:
    """What PLAYOUT_POLICY names. NumPy is imported only once the network is asked something."""

    def __init__(self, setting: str) -> None:
        from playout.domains.inline.decisions import MANIFEST, Tuned

        names = [setting] if Path(setting).exists() else setting.split(os.pathsep)
        self.path, self.tuned = None, None
        for path in map(Path, filter(None, names)):
            if not path.exists():
                advice = "" if path.is_absolute() else "; builds change folder, so give an absolute path"
                raise InputError(f"PLAYOUT_POLICY names {path}, which does not exist{advice}")
            if (folder := path.parent if path.name == MANIFEST else path).joinpath(MANIFEST).exists():
                self.tuned = Tuned(folder, self)
            else:
                self.path = path

    @cached_property
    def network(self) -> "Network":
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # starting its threads takes longer than they save
        from playout.domains.inline.network import Network

        return Network.load(self.path)

    def __call__(self, names: Sequence[str]) -> "Answer":
        return self.network(names)


def _replace(path: Path, data: bytes) -> None:
    scratch = path.with_name(f".playout-{os.getpid()}.partial")
    try:
        scratch.write_bytes(data)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def _undo_python() -> None:
    """Let Ctrl-C end us silently, and take back the locale that Python sets for its children."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if sys.platform == "linux":
        with suppress(OSError):
            at_start = Path("/proc/self/environ").read_bytes().split(b"\0")
            os.environb.pop(b"LC_CTYPE", None)
            for name, _, value in (each.partition(b"=") for each in at_start):
                if name == b"LC_CTYPE":
                    os.environb[name] = value


def _die_of(number: int) -> NoReturn:
    with suppress(OSError):  # SIGKILL has no handler to reset
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    sys.exit(128 + number)


def _note(message: str) -> None:
    if os.environ.get("PLAYOUT_VERBOSE", "") not in ("", "0"):
        _say(message)


def _say(message: str) -> None:
    with suppress(OSError):  # in one write, so that the lines of a parallel build do not mix
        os.write(2, f"playout-cc: {printable(message)}\n".encode(errors="backslashreplace"))


if __name__ == "__main__":
    sys.exit(main())
