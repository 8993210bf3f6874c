"""The terminal: progress and notes on stderr, figures in words, and Ctrl-C between steps of work."""

import logging
import math
import shlex
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from playout.errors import printable

_SECONDS_BETWEEN_LINES = 10.0

Advance = Callable[[int, str], None]
"""Called with the amount done so far and a short status."""


def logger(name: str) -> logging.Logger:
    """A logger whose messages are `printable`, whoever handles them."""
    found = logging.getLogger(name)
    found.addFilter(_spell_out)
    return found


def _spell_out(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), None
    return True


@contextmanager
def progress(label: str, total: int, *, start: int = 0, shown: bool = True) -> Iterator[Advance]:
    """A bar on a terminal, a line every few seconds elsewhere, nothing unless `shown`."""
    if not shown:
        yield lambda done, status: None
    elif sys.stderr.isatty():
        with _bar(label, total, start) as advance:
            yield advance
    else:
        yield _lines(label, total)


@contextmanager
def _bar(label: str, total: int, start: int) -> Iterator[Advance]:
    from rich import progress as rich
    from rich.console import Console

    with rich.Progress(
        rich.TextColumn("{task.fields[label]}", markup=False),
        rich.BarColumn(bar_width=20),
        rich.MofNCompleteColumn(),
        rich.TimeElapsedColumn(),
        rich.TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        redirect_stdout=False,
        refresh_per_second=4,
    ) as bar:
        task = bar.add_task("", total=total, completed=start, label=printable(label))
        yield lambda done, status: bar.update(task, completed=done, description=printable(status))


def _lines(label: str, total: int) -> Advance:
    last = time.monotonic()

    def advance(done: int, status: str) -> None:
        nonlocal last
        if done == total or time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            print(printable(f"{label} {done}/{total}  {status}".rstrip()), file=sys.stderr, flush=True)

    return advance


def shell_path(path: Path) -> str:
    """Quoted for a shell, and not to be taken for a flag."""
    return shlex.quote("./" * str(path).startswith("-") + str(path))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def decimals(value: float, percent: bool = False) -> str:
    """A format with three decimals, or one for a percentage; and more if `value` is too small to show."""
    size = abs(value) * (100 if percent else 1)
    zeros = -math.floor(math.log10(size)) if 1e-9 < size < 1 else 0
    return f".{1 + zeros}%" if percent else f".{max(2 + zeros, 3)}f"


def interval_words(interval: Sequence[float] | None, form: str) -> str:
    """What follows a figure, if its 95% interval is known."""
    return f" (95% interval {interval[0]:{form}} to {interval[1]:{form}})" if interval else ""


def aligned(rows: Sequence[Sequence[str]], sides: str) -> str:
    """A table whose columns keep to their `sides`, each < or >."""
    forms = [
        f"{side}{max(map(len, cells))}" for side, cells in zip(sides, zip(*rows, strict=True), strict=True)
    ]
    return "\n".join("  ".join(map(format, row, forms)).rstrip() for row in rows)


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C or SIGTERM into an event to poll. A second raises KeyboardInterrupt at once."""
    asked = threading.Event()

    def handle(number: int, frame: FrameType | None) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    earlier = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield asked
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
