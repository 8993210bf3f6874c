"""The processes that carry out one command together, as under torchrun. Usually there is only this one.

Every rank runs the same code and holds the same state. They divide only the heavy parts, and
what touches the disk or the terminal is the leader's. `playout.core.backend` connects them.
No random stream depends on which process draws from it: each is named by a seed and some keys.
"""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from playout.errors import PlayoutError

T = TypeVar("T")


class LeaderError(Exception):
    """As the cause of another rank's error, this says that the leader has reported it."""


def _only(value: Any) -> list[Any]:
    return [value]


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    count: int = 1
    gather: Callable[[Any], list[Any]] = field(default=_only, repr=False)  # ranks compare reprs
    """Every rank's value, in order, on every rank. It waits for them all."""

    @property
    def leads(self) -> bool:
        return self.index == 0

    def share(self, size: int) -> slice:
        """This rank's part of `size` things in a row. It may be empty."""
        return slice(*(-(-size * index // self.count) for index in (self.index, self.index + 1)))

    def summed(self, figures: dict[str, float]) -> dict[str, float]:
        """Each figure's sum over the ranks that have it."""
        every = self.gather(dict(figures))
        return {name: sum(each.get(name, 0) for each in every) for each in every for name in each}

    def on_leader(self, work: Callable[[], T]) -> T:
        """Have the leader do `work`, which must not wait for the others. They get its result or its error."""
        if not self.leads:
            succeeded, result = self.gather(None)[0]
            if not succeeded:
                raise result from LeaderError()
            return result
        try:
            result = work()
        except Exception as error:
            self.gather((False, error if isinstance(error, PlayoutError) else PlayoutError("rank 0 failed")))
            raise
        self.gather((True, result))
        return result


ALONE = Ranks()


def launched_rank() -> int | None:
    """This process's rank, if torchrun or its like started several."""
    rank, count = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "1")
    return int(rank) if rank.isdecimal() and count != "1" and "MASTER_ADDR" in os.environ else None


def derive_seed(seed: int, *keys: str | int) -> int:
    """A 63-bit seed for the stream that `keys` name, such as `derive_seed(seed, "update", 12)`."""
    digest = hashlib.sha256(json.dumps([seed, *keys]).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1
