"""Work cut into shards, run in this process, on several, or on a Dask cluster.

A shard's seed comes from the job's seed and the shard's index, and results come back in order,
so they do not depend on where the shards ran. It is therefore safe to run a shard again when
its worker dies or seems to hang.
"""

import itertools
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from dataclasses import dataclass, field
from typing import Any, Generic, Self

from playout.errors import PlayoutError, require_extra
from playout.io.terminal import logger
from playout.parallel.executors import Executor, Processes, Result, Shard, Threads, Work
from playout.parallel.machine import seconds_from
from playout.parallel.ranks import ALONE, Ranks
from playout.seeds import derive_seed

log = logger(__name__)

_DEATHS = 3
"""Workers may die this many times running, with no shard finished in between."""
_SLOW = 10
"""A shard is overdue after this many times the longest wait so far, or `PLAYOUT_PATIENCE` seconds if more."""


@dataclass
class _Order:
    index: int
    shard: Any
    seed: int
    attempts: list[Future[Any]] = field(default_factory=list)


class Pool(Generic[Shard, Result]):
    """Workers for one `work`. They start with the first shard, and last until `close`.

    With `threads`, `work` releases the GIL and may be called by several threads at once.
    """

    def __init__(
        self,
        work: Work[Shard, Result],
        *,
        workers: int = 1,
        scheduler: str | None = None,
        threads: bool = False,
        ranks: Ranks = ALONE,
    ) -> None:
        self.work, self.workers, self.scheduler, self.threads = work, workers, scheduler, threads
        self.ranks = ranks
        self._executor: Executor | None = None
        self._longest = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        executor, self._executor = self._executor, None
        if executor is not None:
            executor.close()

    def map(self, shards: Iterable[Shard], *, seed: int) -> Iterator[Result]:
        """Yield each shard's result, in order. `shards` may be endless."""
        return (result for _, result in self.numbered(enumerate(shards), seed=seed))

    def once(self, shards: Iterable[Shard], *, seed: int) -> Iterator[Result]:
        """`map`, and then `close`."""
        with self:
            yield from self.map(shards, seed=seed)

    def numbered(self, shards: Iterable[tuple[int, Shard]], *, seed: int) -> Iterator[tuple[int, Result]]:
        """`map`, for shards that come with their indices. Ranks divide them, and each yields them all."""
        orders = (_Order(index, shard, derive_seed(seed, "shard", index)) for index, shard in shards)
        group = self.ranks
        if group.count == 1:
            yield from self._run(orders)
            return
        while turn := list(itertools.islice(orders, group.count * self.workers)):
            mine = list(self._run(turn[group.share(len(turn))]))
            yield from itertools.chain.from_iterable(group.gather(mine))

    def _run(self, orders: Iterable[_Order]) -> Iterator[tuple[int, Result]]:
        if self.workers == 1 and self.scheduler is None:
            yield from ((order.index, self.work(order.shard, order.seed)) for order in orders)
            return
        running: deque[_Order] = deque()
        for order in orders:
            running.append(order)
            self._submit(order)
            if len(running) > 4 * self._started().slots():
                yield self._oldest(running)
        while running:
            yield self._oldest(running)

    def _started(self) -> Executor:
        if self._executor is None and self.scheduler is not None:
            require_extra("distributed", "cluster")
            from playout.parallel.cluster import Cluster

            self._executor = Cluster(self.work, self.scheduler, shared=self.threads)
        self._executor = self._executor or (Threads if self.threads else Processes)(self.work, self.workers)
        return self._executor

    def _submit(self, order: _Order) -> None:
        try:
            order.attempts.append(self._started().submit(order.shard, order.seed))
        except BrokenExecutor as error:  # dealt with when the shard's turn comes
            order.attempts.append(Future())
            order.attempts[-1].set_exception(error)

    def _oldest(self, running: deque[_Order]) -> tuple[int, Result]:
        for _ in range(_DEATHS):
            try:
                result = self._await(running)
                return running.popleft().index, result
            except BrokenExecutor:
                log.warning("a worker process died; starting the workers again")
                self.close()
                for order in running:
                    order.attempts = [x for x in order.attempts if x.done() and x.exception() is None]
                    if not order.attempts:
                        self._submit(order)
        raise PlayoutError(
            f"a worker process died {_DEATHS} times running. If memory ran out, use fewer workers. A script "
            "that starts workers must do so under `if __name__ == '__main__':`."
        )

    def _await(self, running: deque[_Order]) -> Result:
        """An overdue shard goes to a second worker too, and the first answer counts."""
        order, began = running[0], time.monotonic()
        patience = max(seconds_from("PLAYOUT_PATIENCE", 300), _SLOW * self._longest)
        while not (done := wait(order.attempts, patience, FIRST_COMPLETED).done):
            stuck = self._started().suspect(order.attempts[0]) if len(order.attempts) == 1 else set()
            action = "giving it to another worker too" if stuck else "still waiting"
            log.warning(
                "shard %d has not come back in %.0f s; %s", order.index, time.monotonic() - began, action
            )
            for other in running:
                if other.attempts[-1] in stuck:
                    self._submit(other)
            patience *= 2
        if len(order.attempts) == 1:
            self._longest = max(self._longest, time.monotonic() - began)
        return done.pop().result()
