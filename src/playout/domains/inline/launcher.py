"""playout-cc COMPILER ARGUMENTS...: compile or link as asked, then again with a policy, and keep the smaller.

The first run is the command exactly as given, so its messages, dependency files and exit status are
the compiler's own. A build starts this once for each file, so it imports little, and late.
"""

import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from playout.domains.inline.builds import caches, log
from playout.domains.inline.builds.log import Outcome
from playout.domains.inline.compiler.flags import Command, Source, is_clang, parse
from playout.domains.inline.compiler.responses import expanded
from playout.errors import PlayoutError, describe, printable
from playout.io.limits import seconds_from
from playout.io.version import __version__

_USAGE = """usage: playout-cc [ccache | sccache] COMPILER ARGUMENTS...

Make the objects and LTO links of clang -Oz or -Os smaller, with a learned inlining policy.

  make CXX="playout-cc clang++-22" CXXFLAGS=-Oz
  cmake -DCMAKE_CXX_COMPILER=clang++-22 -DCMAKE_CXX_FLAGS=-Oz \\
        -DCMAKE_CXX_COMPILER_LAUNCHER=playout-cc -DCMAKE_CXX_LINKER_LAUNCHER=playout-cc

PLAYOUT_POLICY   a run of `playout inline train` or the folder from `playout inline tune`, or one of
                 each with a colon between. By default, a policy that comes with Playout.
PLAYOUT_LOG      a file to which each command is added, for `playout inline summary` and `corpus`.
PLAYOUT_VERBOSE  1 to be told what was done with each command, and why.
PLAYOUT_TIMEOUT  seconds after which the policy's compile counts as hung. By default 60, plus ten times
                 what the plain compile took."""


def main() -> int:
    line, above = sys.argv[1:], caches.cache_above()
    if (not line or line[0].startswith("-")) and not above:
        asked = line in (["-h"], ["--help"], ["--version"])
        said = f"playout-cc {__version__}" if line == ["--version"] else _USAGE
        print(said, file=sys.stdout if asked else sys.stderr)
        return 0 if asked else 2
    _undo_python()
    try:
        return _launch(_below(above, line) if above else line)
    except PlayoutError as error:
        _say(f"error: {error}")
        return 2
    except OSError as error:
        _say(f"error: cannot run {error.filename or line[0]}: {str(error.strerror).lower()}")
        return 127 if isinstance(error, FileNotFoundError) else 126


def _below(cache: Path, line: list[str]) -> list[str]:
    """What to run, when `cache` has taken the launcher for the compiler."""
    if line[0].startswith("-"):  # sccache asks what kind of compiler this is
        from playout.domains.inline.compiler.clang import find_clang

        return [find_clang().path, *line]
    if cache.name == "sccache":  # it has taken the compiler for a second source, and given up
        return [str(cache), *line]
    if "playout-cc" in os.environ.get("CCACHE_PREFIX", ""):
        _say("warning: with CCACHE_PREFIX, a new policy gets old objects. Use: playout-cc ccache COMPILER")
    if "-E" in line and all(source.is_c_family for source in parse(line[1:]).sources):
        return [*line, "-include", caches.marker(line[0])]
    return line


def _launch(given: list[str]) -> int:
    cached = Path(given[0]).name in caches.NAMES and len(given) > 1
    line = given[cached:]
    try:
        command = parse(line[1:])
        known = [line[0], *expanded(line[1:])]  # a build may delete its response files
    except (OSError, ValueError) as error:
        _note(f"passing through: a response file cannot be read ({error})")
        _become(given)
    if reason := _obstacle(line[0], command):
        _note(f"passing through: {reason}")
        _record_all(known, command, reason)
        _become(given)
    if cached and not command.links:
        _record_all(known, command, f"served by {Path(given[0]).name}")  # a miss adds a later line
        _become([given[0], caches.stand_in(line[0]), *line[1:]])
    return _run_twice(line, known, command)


def _run_twice(line: list[str], known: list[str], command: Command) -> int:
    from playout.domains.inline.builds import compiles, links
    from playout.domains.inline.compiler.process import call

    began = time.time()
    status = call(line)
    if status < 0:
        _die_of(-status)
    patience = 60 + 10 * (time.time() - began)
    os.environ["CCACHE_DISABLE"] = "1"  # the compiler may be ccache under another name
    for source in _sources(command) if status == 0 else ():
        name = source.path if source else command.output or "a.out"
        again = (
            partial(compiles.improve, line, command, source, began)
            if source
            else partial(links.improve, line)
        )
        _record(known, command, source, _attempt(name, again, patience))
    return status


def _attempt(name: str, improve: Callable[[float], Outcome], patience: float) -> Outcome:
    try:
        outcome = improve(seconds_from("PLAYOUT_TIMEOUT", patience))
    except Exception as error:  # nothing that goes wrong here may fail the build
        cause = str(error) if isinstance(error, PlayoutError | OSError) else describe(error)
        _say(f"warning: {name} is built without a policy: {cause}")
        return Outcome(cause)
    _note(f"{name}: {outcome.detail or f'passed through: {outcome.result}'}")
    return outcome


def _obstacle(compiler: str, command: Command) -> str | None:
    if sys.platform != "linux":
        return "this is not Linux"
    if not is_clang(compiler):
        return f"{compiler} is not clang"
    if command.links:
        return None if command.lto else "there is no -flto, so the link has nothing to decide"
    return command.obstacle()


def _sources(command: Command) -> list[Source | None]:
    """One for each file that the command makes. None stands for a link."""
    return [None] if command.links else [*command.sources] if command.makes_code else []


def _record_all(line: list[str], command: Command, result: str) -> None:
    for source in _sources(command):
        _record(line, command, source, Outcome(result))


def _record(line: list[str], command: Command, source: Source | None, outcome: Outcome) -> None:
    output = command.object_of(source) if source else Path(command.output or "a.out")
    try:
        log.append(line, source.path if source else "", output, outcome)
    except OSError as error:
        _say(f"warning: cannot write to PLAYOUT_LOG: {error}")


def _become(line: list[str]) -> NoReturn:
    for name in {"SIGPIPE", "SIGXFSZ"} & vars(signal).keys():  # Python ignores these, and that is inherited
        signal.signal(getattr(signal, name), signal.SIG_DFL)
    os.execvp(line[0], line)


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
