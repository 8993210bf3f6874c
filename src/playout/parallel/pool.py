"""Work cut into shards, run in this process, on several, or on a Dask cluster.

A shard's seed comes from the job's seed and the shard's index, and results come back in order,
so they do not depend on where the shards ran. It is therefore safe to run a shard again when
its worker dies or seems to hang.
"""

import itertools
import logging
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
    wait,
)
from dataclasses import dataclass, field
from multiprocessing import connection
from multiprocessing.context import SpawnContext, SpawnProcess
from typing import Any, Generic, Protocol, Self, TypeVar

from playout.errors import PlayoutError, require_extra
from playout.io.limits import seconds_from
from playout.io.terminal import logger
from playout.parallel.ranks import ALONE, Ranks, derive_seed

log = logger(__name__)

Shard = TypeVar("Shard")
Result = TypeVar("Result")
Work = Callable[[Shard, int], Result]
"""Computes one shard from its description and its seed. It is pickled once for each worker."""
_DEATHS = 3
"""Workers may die this many times running, with no shard finished in between."""
_SLOW = 10
"""A shard is overdue after this many times the longest wait so far, or `PLAYOUT_PATIENCE` seconds if more."""


class Executor(Protocol):
    """Runs one `Work`. If it loses a worker, it either recovers or fails futures with `BrokenExecutor`."""

    def slots(self) -> int:
        """How many shards it can run at once."""

    def submit(self, shard: Any, seed: int) -> Future[Any]: ...

    def suspect(self, overdue: Future[Any]) -> set[Future[Any]]:
        """Take the worker that has `overdue` to be hung. Return the futures to try elsewhere."""

    def close(self) -> None: ...


class Threads:
    """For work that releases the GIL."""

    def __init__(self, work: Work[Any, Any], count: int) -> None:
        self.work, self.count, self.pool = work, count, ThreadPoolExecutor(count)

    def slots(self) -> int:
        return self.count

    def submit(self, shard: Any, seed: int) -> Future[Any]:
        return self.pool.submit(self.work, shard, seed)

    def suspect(self, overdue: Future[Any]) -> set[Future[Any]]:
        return set()  # closing would wait for the thread anyway

    def close(self) -> None:
        self.pool.shutdown(cancel_futures=True)


class _Spawner(SpawnContext):
    """Remembers the processes that it starts. Forking one that has threads can deadlock."""

    def __init__(self) -> None:
        self.processes: list[SpawnProcess] = []

    def Process(self, **options: Any) -> SpawnProcess:  # type: ignore[override]
        self.processes.append(SpawnProcess(**options))
        return self.processes[-1]


class Processes:
    """Each worker exits when its lifeline closes, which the system sees to if we die."""

    def __init__(self, work: Work[Any, Any], count: int) -> None:
        self.count, self.spawner = count, _Spawner()
        self.ends = self.spawner.Pipe(duplex=False)
        self.pool = ProcessPoolExecutor(count, self.spawner, _start_worker, (work, self.ends[0]))
        self.unfinished: set[Future[Any]] = set()

    def slots(self) -> int:
        return self.count

    def submit(self, shard: Any, seed: int) -> Future[Any]:
        future = self.pool.submit(_in_worker, shard, seed)
        self.unfinished.add(future)
        future.add_done_callback(self.unfinished.discard)
        return future

    def suspect(self, overdue: Future[Any]) -> set[Future[Any]]:
        return {overdue}

    def close(self) -> None:
        if self.unfinished:  # nobody wants them now, and one may be hung
            for process in filter(SpawnProcess.is_alive, self.spawner.processes):
                process.kill()
        self.pool.shutdown()
        for end in self.ends:
            end.close()


_work: Work[Any, Any]


def _start_worker(work: Work[Any, Any], lifeline: connection.Connection) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    logging.getLogger("playout").setLevel(logging.ERROR)  # and the parent has said what there is to say

    def follow_parent() -> None:
        connection.wait([lifeline])
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def _in_worker(shard: Any, seed: int) -> Any:
    return _work(shard, seed)


@dataclass
class _Task:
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
        tasks = (_Task(index, shard, derive_seed(seed, "shard", index)) for index, shard in shards)
        group = self.ranks
        if group.count == 1:
            yield from self._run(tasks)
            return
        while turn := list(itertools.islice(tasks, group.count * self.workers)):
            mine = list(self._run(turn[group.share(len(turn))]))
            yield from itertools.chain.from_iterable(group.gather(mine))

    def _run(self, tasks: Iterable[_Task]) -> Iterator[tuple[int, Result]]:
        if self.workers == 1 and self.scheduler is None:
            yield from ((task.index, self.work(task.shard, task.seed)) for task in tasks)
            return
        running: deque[_Task] = deque()
        for task in tasks:
            running.append(task)
            self._submit(task)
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

    def _submit(self, task: _Task) -> None:
        try:
            task.attempts.append(self._started().submit(task.shard, task.seed))
        except BrokenExecutor as error:  # dealt with when the shard's turn comes
            task.attempts.append(Future())
            task.attempts[-1].set_exception(error)

    def _oldest(self, running: deque[_Task]) -> tuple[int, Result]:
        for _ in range(_DEATHS):
            try:
                result = self._await(running)
                return running.popleft().index, result
            except BrokenExecutor:
                log.warning("a worker process died; starting the workers again")
                self.close()
                for task in running:
                    task.attempts = [x for x in task.attempts if x.done() and x.exception() is None]
                    if not task.attempts:
                        self._submit(task)
        raise PlayoutError(
            f"a worker process died {_DEATHS} times running. If memory ran out, use fewer workers. A script "
            "that starts workers must do so under `if __name__ == '__main__':`."
        )

    def _await(self, running: deque[_Task]) -> Result:
        """An overdue shard goes to a second worker too, and the first answer counts."""
        task, began = running[0], time.monotonic()
        patience = max(seconds_from("PLAYOUT_PATIENCE", 300), _SLOW * self._longest)
        while not (done := wait(task.attempts, patience, FIRST_COMPLETED).done):
            stuck = self._started().suspect(task.attempts[0]) if len(task.attempts) == 1 else set()
            action = "giving it to another worker too" if stuck else "still waiting"
            log.warning(
                "batch %d has not come back in %.0f s; %s", task.index, time.monotonic() - began, action
            )
            for other in running:
                if other.attempts[-1] in stuck:
                    self._submit(other)
            patience *= 2
        if len(task.attempts) == 1:
            self._longest = max(self._longest, time.monotonic() - began)
        return done.pop().result()
