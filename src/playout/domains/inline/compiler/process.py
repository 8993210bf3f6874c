"""Child processes that cannot outlive us or run for ever."""

import errno
import fcntl
import os
import re
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from playout.runtime.errors import PlayoutError

_TICK = 0.25


class CompileError(PlayoutError):
    """One compile failed or hung. Others may go on."""


@contextmanager
def tethered(command: Sequence[str], *, apart: bool, **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """Start `command`. The kernel ends it when the block does, or when we die, even of SIGKILL.

    The child holds one end of a pipe, which is set to signal it once the other end, ours, closes.
    With `apart` it leads a process group, all of which is killed, and Ctrl-C does not reach it.
    Otherwise it is asked to end, so that it can remove its temporary files.
    """
    theirs, ours = os.pipe()
    with os.fdopen(theirs, "rb", 0), os.fdopen(ours, "wb", 0) as lifeline:
        os.set_inheritable(theirs, not apart)
        inherited: dict[str, Any] = (
            {"pass_fds": [theirs], "process_group": 0} if apart else {"close_fds": False}
        )
        with subprocess.Popen(command, **inherited, **options) as child, lifeline:
            fcntl.fcntl(theirs, fcntl.F_SETOWN, -child.pid if apart else child.pid)
            fcntl.fcntl(theirs, fcntl.F_SETSIG, signal.SIGKILL if apart else signal.SIGTERM)
            fcntl.fcntl(theirs, fcntl.F_SETFL, os.O_ASYNC)
            try:
                yield child
            finally:
                if child.poll() is None:  # some sandboxes do not deliver a pipe's signal
                    with suppress(ProcessLookupError):
                        os.killpg(child.pid, signal.SIGKILL) if apart else child.terminate()


def run(
    command: Sequence[str],
    timeout: float,
    *,
    folder: str | None = None,
    readers: Mapping[int, Callable[[bytes], None]] | None = None,
) -> str:
    """Run `command` in `folder` and return what it printed. A failure is a `CompileError`.

    Meanwhile, what arrives on each file descriptor in `readers` goes to its function.
    Time for which we are suspended does not count toward `timeout`.
    """
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    printed = bytearray()
    try:
        with tethered(command, apart=True, cwd=folder, **streams) as child:
            assert child.stdout is not None
            _listen({**(readers or {}), child.stdout.fileno(): printed.extend}, timeout)
            status = child.wait(timeout)
    except subprocess.TimeoutExpired:
        raise CompileError(f"{command[0]} did not finish in {timeout:g} s") from None
    except (FileNotFoundError, PermissionError, NotADirectoryError) as error:
        raise CompileError(f"{error.filename}: {str(error.strerror).lower()}") from None
    text = printed.decode(errors="replace")
    if status:
        _check_room(status, text)
        lines = text.strip().splitlines()
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
        raise CompileError(next((line for line in lines if "error: " in line), f"{command[0]} {ending}"))
    return text


def _check_room(status: int, printed: str) -> None:
    """A full disk is no fault of one module, and going on without that module would change the result."""
    if status in (-signal.SIGXFSZ, 128 + signal.SIGXFSZ) or "File size limit exceeded" in printed:
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG), tempfile.gettempdir())
    for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        if re.search(rf"(?:error|ERROR|ld)\b.*: '?{os.strerror(number)}", printed):
            raise OSError(number, os.strerror(number), tempfile.gettempdir())


def _listen(readers: Mapping[int, Callable[[bytes], None]], timeout: float) -> None:
    """Pass on what arrives until one of the streams ends."""
    poller = select.poll()
    for descriptor in readers:
        poller.register(descriptor, select.POLLIN)
    left, last = timeout, time.monotonic()
    while left > 0:
        for descriptor, _ in poller.poll(1000 * min(left, _TICK)):
            if not (data := os.read(descriptor, 1 << 16)):
                return
            readers[descriptor](data)
        now = time.monotonic()
        left, last = left - min(now - last, 2 * _TICK), now
    raise subprocess.TimeoutExpired("", timeout)
