"""Shards on a Dask cluster. Dask itself gives the shards of a worker that dies to another."""

import logging
import secrets
import threading
import time
import warnings
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import distributed

from playout.runtime.errors import InputError, PlayoutError
from playout.runtime.executors import Work
from playout.runtime.parcels import pack, unpack
from playout.runtime.version import __version__

log = logging.getLogger(__name__)

_RECOUNT = 5.0
"""Seconds between counts of the workers, which come and go."""
_KEPT = 2
"""How many jobs a worker keeps unpacked."""


class Cluster:
    """With `shared`, a worker's threads use one copy of `work`; otherwise each unpacks its own."""

    def __init__(self, work: Work[Any, Any], address: str, *, shared: bool) -> None:
        self.address, self.shared, self.job = address, shared, secrets.token_hex(8)
        packed = pack(work)
        try:
            self.client = distributed.Client(address, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from None
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that it is large
            # A task, because the scheduler would lose scattered data with the worker that held it.
            self.packed = self.client.submit(bytes, packed, key=f"playout-work-{self.job}")
        self.tasks: set[distributed.Future[Any]] = set()
        self.threads, self.counted = 0, -_RECOUNT
        if not self._count():
            log.info("%s has no workers yet; waiting for some", address)

    def slots(self) -> int:
        return max(self._count(), 1)

    def submit(self, shard: Any, seed: int) -> Future[Any]:
        future: Future[Any] = Future()

        def deliver(task: "distributed.Future[Any]") -> None:
            try:
                future.set_result(task.result())
            except BaseException as error:
                future.set_exception(self._explained(error))
            self.tasks.discard(task)

        try:
            # The shard is packed so that Dask does not search it for tasks of its own.
            arguments = (__version__, self.job, self.shared, self.packed, pack(shard), seed)
            task = self.client.submit(run_shard, *arguments, key=f"playout-{secrets.token_hex(8)}")
        except Exception as error:
            raise self._explained(error) from None
        self.tasks.add(task)
        task.add_done_callback(deliver)
        return future

    def close(self) -> None:
        with suppress(OSError):
            self.client.close()

    def _count(self) -> int:
        if time.monotonic() - self.counted > _RECOUNT and self.client.status == "running":
            with suppress(OSError):  # the shards will say that it is lost
                self.threads, self.counted = sum(self.client.nthreads().values()), time.monotonic()
        return self.threads

    def _explained(self, error: BaseException) -> BaseException:
        if isinstance(error, distributed.KilledWorker):
            return PlayoutError(
                "one shard has killed several workers of the cluster; they may need more memory"
            )
        if self.client.status != "running" or isinstance(error, distributed.CancelledError):
            return PlayoutError(
                f"lost the scheduler at {self.address}. What a run or an --out table has finished is kept."
            )
        return error


_unpacked: dict[str, tuple[TemporaryDirectory[str], dict[int, Work[Any, Any]]]] = {}
_unpacking = threading.Lock()  # building a policy seeds the global generators


def run_shard(version: str, job: str, shared: bool, packed: bytes, shard: bytes, seed: int) -> Any:
    """What a worker of the cluster runs."""
    if version != __version__:
        raise InputError(f"a worker of the cluster has Playout {__version__}; it needs {version}")
    with _unpacking:
        logging.getLogger("playout").setLevel(logging.ERROR)
        if job not in _unpacked:
            _unpacked[job] = TemporaryDirectory(dir=distributed.get_worker().local_directory), {}
        _unpacked[job] = home, copies = _unpacked.pop(job)  # so that the latest comes last
        for old in list(_unpacked)[:-_KEPT]:
            del _unpacked[old]  # its folder goes once no shard is using it
        if (thread := 0 if shared else threading.get_ident()) not in copies:
            copies[thread] = unpack(packed, Path(home.name))
    return copies[thread](unpack(shard, Path(home.name)), seed)
