"""The processes that carry out one command together, as under torchrun. Usually there is only this one.

Every rank runs the same code and holds the same state. They divide only the heavy parts, and
what touches the disk or the terminal is the leader's. `playout.core.distributed` connects them.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from playout.errors import PlayoutError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    count: int = 1
    gather: Callable[[Any], list[Any]] = lambda value: [value]
    """Every rank's value, in order, on every rank. It waits for them all."""

    @property
    def leads(self) -> bool:
        return self.index == 0

    def share(self, size: int) -> slice:
        """This rank's part of `size` things in a row. It may be empty."""
        return slice(*(-(-size * index // self.count) for index in (self.index, self.index + 1)))


class LeaderError(Exception):
    """As the cause of another rank's error, this says that the leader has reported it."""


_ALONE = Ranks()
_current = ContextVar("ranks", default=_ALONE)


def launched_rank() -> int | None:
    """This process's rank, if torchrun or its like started several."""
    rank, count = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "1")
    return int(rank) if rank.isdecimal() and count != "1" and "MASTER_ADDR" in os.environ else None


def ranks() -> Ranks:
    return _current.get()


@contextmanager
def among(group: Ranks = _ALONE) -> Iterator[None]:
    """Work with `group` inside the block, or by default alone."""
    token = _current.set(group)
    try:
        yield
    finally:
        _current.reset(token)


def on_leader(work: Callable[[], T]) -> T:
    """Have the leader do `work` alone. Every rank gets its result, or stops if it raises."""
    group = ranks()
    if group.count == 1:
        return work()
    if not group.leads:
        succeeded, result = group.gather(None)[0]
        if not succeeded:
            raise result from LeaderError()
        return result
    try:
        with among():
            result = work()
    except Exception as error:
        group.gather((False, error if isinstance(error, PlayoutError) else PlayoutError("rank 0 failed")))
        raise
    group.gather((True, result))
    return result
