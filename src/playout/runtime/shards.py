"""Work cut into shards, run in this process or on several, or on threads if it releases the GIL.

A shard's seed comes from the job's seed and the shard's index, and results come back in
order, so they do not depend on the number of workers. With a store, a finished shard is
never computed twice.
"""

import logging
import multiprocessing
import os
import shutil
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

import polars as pl

from playout.runtime.errors import InputError, PlayoutError
from playout.runtime.files import LOCK, exclusive, make_folder, read_manifest, write_manifest
from playout.runtime.seeds import derive_seed
from playout.runtime.tables import write_table

log = logging.getLogger(__name__)

Shard = TypeVar("Shard")
Result = TypeVar("Result")
Work = Callable[[Shard, int], Result]
"""Computes one shard from its description and its seed. It is pickled once for each worker process."""


def map_shards(
    work: Work[Shard, Result], shards: Iterable[Shard], *, seed: int, workers: int = 1, threads: bool = False
) -> Iterator[Result]:
    """Yield each shard's result, in order. `shards` may be endless."""
    return (result for _, result in _run(work, enumerate(shards), seed, workers, threads))


def write_shards(
    work: Work[Shard, pl.DataFrame],
    shards: Iterable[Shard],
    out: Path,
    *,
    job: dict[str, Any],
    seed: int,
    workers: int = 1,
    threads: bool = False,
    on_done: Callable[[int], None] = lambda count: None,
) -> None:
    """Write the shards' rows, in order, to the table `out`.

    Until all are done they wait in the folder `OUT.shards`, where a later call for the same
    job finds them. `job` holds, as JSON values, everything besides `seed` that decides the rows.
    """
    folder = out.with_name(f"{out.name}.shards")
    make_folder(folder, out)
    with exclusive(folder):
        _claim(folder, {**job, "seed": seed})
        parts: list[Path] = []

        def unfinished() -> Iterator[tuple[int, Shard]]:
            for index, shard in enumerate(shards):
                parts.append(folder / f"{index:08d}.parquet")
                if not parts[index].exists():
                    yield index, shard

        try:
            for index, frame in _run(work, unfinished(), seed, workers, threads):
                write_table(parts[index], frame)
                on_done(index + 1)
        except BaseException:
            if not any(folder.glob("*.parquet")):
                shutil.rmtree(folder)
            raise
        write_table(out, pl.scan_parquet(parts, glob=False))
        for part in parts:  # before the manifest, so that the folder is ours for as long as it has any
            part.unlink()
        shutil.rmtree(folder)


def _claim(folder: Path, job: dict[str, Any]) -> None:
    manifest = folder / "shards.json"
    if manifest.exists():
        earlier = read_manifest(manifest, "shards").get("job", {})
        if differing := sorted(key for key in {*job, *earlier} if job.get(key) != earlier.get(key)):
            raise InputError(
                f"{folder} holds unfinished work with another {', '.join(differing)}. "
                "Repeat the earlier command to finish it, or delete the folder."
            )
        log.info("going on from the %d finished shards in %s", len(list(folder.glob("*.parquet"))), folder)
    elif any(entry.name != LOCK for entry in folder.iterdir()):
        raise InputError(f"{folder} is in the way: Playout keeps unfinished shards under that name")
    else:
        write_manifest(manifest, "shards", {"job": job})


def _run(
    work: Work[Shard, Result], shards: Iterable[tuple[int, Shard]], seed: int, workers: int, threads: bool
) -> Iterator[tuple[int, Result]]:
    seeded = ((index, shard, derive_seed(seed, "shard", index)) for index, shard in shards)
    if workers == 1:
        yield from ((index, work(shard, shard_seed)) for index, shard, shard_seed in seeded)
        return
    with (_threads if threads else _processes)(work, workers) as submit:
        running: deque[tuple[int, Future[Result]]] = deque()

        def oldest() -> tuple[int, Result]:
            index, future = running.popleft()
            return index, future.result()

        for index, shard, shard_seed in seeded:
            running.append((index, submit(shard, shard_seed)))
            if len(running) > 2 * workers:
                yield oldest()
        while running:
            yield oldest()


_Submit = Callable[[Any, int], Future[Any]]


@contextmanager
def _threads(work: Work[Any, Any], workers: int) -> Iterator[_Submit]:
    pool = ThreadPoolExecutor(workers)
    try:
        yield lambda shard, seed: pool.submit(work, shard, seed)
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _processes(work: Work[Any, Any], workers: int) -> Iterator[_Submit]:
    """Worker processes that exit when their lifeline closes: at the end of the block, or when we die."""
    context = multiprocessing.get_context("spawn")  # forking a process that has threads can deadlock
    their_end, lifeline = context.Pipe(duplex=False)
    with their_end, ProcessPoolExecutor(workers, context, _start_worker, (work, their_end)) as pool, lifeline:
        try:
            yield lambda shard, seed: pool.submit(_in_worker, shard, seed)
        except BrokenProcessPool:
            raise PlayoutError(
                "a worker process died. If memory ran out, use fewer workers. A script that starts "
                "workers must do so under `if __name__ == '__main__':`."
            ) from None
        pool.shutdown()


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
