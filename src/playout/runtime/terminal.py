"""Progress on stderr, and users' text made safe to print."""

import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SECONDS_BETWEEN_LINES = 10.0

Advance = Callable[[int, str], None]
"""Called with the amount done so far and a short status."""


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey instead of showing. Newlines and tabs stay."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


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
    from playout.runtime.ranks import ranks  # which imports this module

    if not shown or not ranks().leads:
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
