"""Child processes that cannot outlive us or run for ever."""

import errno
import fcntl
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from playout.errors import PlayoutError

_TICK = 0.25
Reader = Callable[[bytes], None]


class CompileError(PlayoutError):
    """One compile failed or hung. Others may go on."""


def call(command: Sequence[str]) -> int:
    """Run `command` on our own streams and terminal. It gets SIGTERM if we die. Not for use with threads."""
    with pipe() as (theirs, _):
        os.set_inheritable(theirs, True)
        return subprocess.call(
            command, close_fds=False, preexec_fn=lambda: _arm(theirs, os.getpid(), signal.SIGTERM)
        )


@contextmanager
def _apart(command: Sequence[str], **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """Start `command` in a new process group, all of which is killed when the block ends or we die."""
    # The group has to exist first, or we might die between starting the command and arming its lifeline.
    # A process that does nothing founds it, and keeps it in being until it is waited for.
    nothing = [shutil.which("true") or sys.executable, "-V"]
    with (
        subprocess.Popen(nothing, stdout=subprocess.DEVNULL, process_group=0) as founder,
        pipe() as (theirs, _),
    ):
        _arm(theirs, -founder.pid, signal.SIGKILL)
        with subprocess.Popen(command, pass_fds=[theirs], process_group=founder.pid, **options) as child:
            try:
                yield child
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(founder.pid, signal.SIGKILL)


@contextmanager
def pipe() -> Iterator[tuple[int, int]]:
    """The reading and the writing end of a pipe, for the length of the block."""
    read, write = os.pipe()
    with os.fdopen(write, "wb", 0), os.fdopen(read, "rb", 0):
        yield read, write


def _arm(lifeline: int, owner: int, number: int) -> None:
    """Have the kernel signal `owner` once this pipe's other end closes, as it does even on SIGKILL."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, owner)
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, number)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def run(
    command: Sequence[str],
    timeout: float,
    *,
    folder: str | None = None,
    readers: Mapping[int, Reader] | None = None,
    overhear: Reader = lambda data: None,
) -> str:
    """Run `command` in `folder` and return what it printed. A failure is a `CompileError`.

    Meanwhile, what arrives on each file descriptor in `readers` goes to its function. What the command
    printed before that has by then gone to `overhear`.
    Time for which we are suspended does not count toward `timeout`.
    """
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    printed = bytearray()

    def hear(data: bytes) -> None:
        printed.extend(data)
        overhear(data)

    try:
        with _apart(command, cwd=folder, **streams) as child:
            assert child.stdout is not None
            _listen(readers or {}, child.stdout.fileno(), hear, timeout)
            status = child.wait(timeout)
    except subprocess.TimeoutExpired:
        raise CompileError(f"{command[0]} did not finish in {timeout:g} s") from None
    except (FileNotFoundError, PermissionError, NotADirectoryError) as error:
        raise CompileError(f"{error.filename}: {str(error.strerror).lower()}") from None
    text = printed.decode(errors="replace")
    if status:
        _check_room(status, text)
        causes = re.findall(r"(?m)^.*(?:error: |undefined reference|ld: (?!warning|.*in function)).*", text)
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
        raise CompileError(causes[0] if causes else f"{command[0]} {ending}")
    return text


def _check_room(status: int, printed: str) -> None:
    """A full disk is no fault of one module, and going on without that module would change the result."""
    if status in (-signal.SIGXFSZ, 128 + signal.SIGXFSZ) or "File size limit exceeded" in printed:
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG), tempfile.gettempdir())
    for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        if re.search(rf"(?:error|ERROR|ld)\b.*: '?{os.strerror(number)}", printed):
            raise OSError(number, os.strerror(number), tempfile.gettempdir())


def _listen(readers: Mapping[int, Reader], output: int, hear: Reader, timeout: float) -> None:
    """Pass on what arrives until one of the streams ends."""
    every, printing = select.poll(), select.poll()
    for descriptor in (*readers, output):
        every.register(descriptor, select.POLLIN)
    printing.register(output, select.POLLIN)
    left, last = timeout, time.monotonic()
    while left > 0:
        for descriptor, _ in every.poll(1000 * min(left, _TICK))[:1]:
            if not (data := os.read(descriptor, 1 << 16)):
                return
            # Only now, since the read may have got more than the poll saw, and more may have been printed.
            while descriptor != output and printing.poll(0) and (earlier := os.read(output, 1 << 16)):
                hear(earlier)
            readers.get(descriptor, hear)(data)
        now = time.monotonic()
        left, last = left - min(now - last, 2 * _TICK), now
    raise subprocess.TimeoutExpired("", timeout)
