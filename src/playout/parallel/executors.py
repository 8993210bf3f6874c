"""Where shards run on this machine: on threads, or on processes that never outlive us."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.connection import Connection, wait
from typing import Any, Protocol, TypeVar

Shard = TypeVar("Shard")
Result = TypeVar("Result")
Work = Callable[[Shard, int], Result]
"""Computes one shard from its description and its seed. It is pickled once for each worker."""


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


class Processes:
    """Each worker exits when its lifeline closes, which the system sees to if we die."""

    def __init__(self, work: Work[Any, Any], count: int) -> None:
        context = multiprocessing.get_context("spawn")  # forking a process that has threads can deadlock
        self.count, self.ends = count, context.Pipe(duplex=False)
        self.pool = ProcessPoolExecutor(count, context, _start_worker, (work, self.ends[0]))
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
            for process in list((self.pool._processes or {}).values()):
                process.kill()
        self.pool.shutdown()
        for end in self.ends:
            end.close()


_work: Work[Any, Any]


def _start_worker(work: Work[Any, Any], lifeline: Connection) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    logging.getLogger("playout").setLevel(logging.ERROR)  # and the parent has said what there is to say

    def follow_parent() -> None:
        wait([lifeline])
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def _in_worker(shard: Any, seed: int) -> Any:
    return _work(shard, seed)
