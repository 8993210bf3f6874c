"""Waiting for many things at once: requests, tools, and users' coroutines."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Sequence
from functools import cache
from multiprocessing.pool import AsyncResult, ThreadPool
from operator import call
from typing import Any

from playout.errors import describe

AT_ONCE = 256
_STARTING = threading.Lock()


def at_once(calls: Sequence[Callable[[], Any]], most: int = AT_ONCE) -> "AsyncResult[list[Any]]":
    """Unlike those of `concurrent.futures`, these threads do not hold up a process that is exiting."""
    pool = ThreadPool(min(len(calls), most) or 1)
    results = pool.map_async(call, calls, chunksize=1)
    pool.close()
    return results


def awaited(found: Any) -> Any:
    """The result of a call that may have been of an `async` function.

    All share one event loop, which their clients may be bound to. It has its own thread, since a
    notebook is already running one.
    """
    if not inspect.isawaitable(found):
        return found

    async def wait() -> Any:
        try:
            return await found
        except SystemExit as error:  # which would stop the loop
            raise RuntimeError(describe(error)) from error

    with _STARTING:  # or two first callers would each start a loop
        future = asyncio.run_coroutine_threadsafe(wait(), _loop())
    try:
        return future.result()
    finally:
        future.cancel()


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="playout-async", daemon=True).start()
    return loop
