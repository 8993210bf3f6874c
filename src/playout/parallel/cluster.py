"""Shards on a Dask cluster. Dask itself gives the shards of a worker that dies to another.

A worker cannot see our disk, so its work is a pickle that carries the files which it names. Two kinds of
object name files. One is a `RunFolder`. The other is a config, whose `_files()` lists the fields that may
hold a path or the name of code. What describes this machine has `_reduce_for_cluster()`, like `__reduce__`.
"""

import io
import itertools
import logging
import math
import pickle
import secrets
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import cloudpickle
import distributed
from distributed.client import ClosedClientError

from playout.errors import InputError, PlayoutError
from playout.io.folder import RunFolder
from playout.io.objects import Given, names_object
from playout.io.terminal import logger
from playout.io.version import __version__

log = logger(__name__)

Work = Callable[[Any, int], Any]

_RECOUNT = 5.0
"""Seconds between counts of the workers, which come and go."""
_KEPT = 2
"""How many jobs a worker keeps unpacked."""
_home: ContextVar[Path] = ContextVar("home")


class Cluster:
    """With `shared`, a worker's threads use one copy of `work`; otherwise each unpacks its own."""

    def __init__(self, work: Work, address: str, *, shared: bool) -> None:
        self.address, self.shared, self.job, self.packed = address, shared, _key(), pack(work)
        try:
            self.client = distributed.Client(address, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from None
        except TypeError:  # which is how Dask says that it has no certificates
            raise InputError(
                f"{address} needs TLS certificates. Name them in Dask's settings: "
                "distributed.comm.tls.ca-file, client.cert and client.key"
            ) from None
        self.executor, self.turns = self.client.get_executor(), itertools.count()
        self.keys: dict[Future[Any], str] = {}
        self.suspects: set[str] = set()
        self.threads: dict[str, int] = {}
        self.counted = -math.inf
        if not self._workers():
            log.info("%s has no workers yet; waiting for some", address)
        self._send_work()

    def slots(self) -> int:
        return max(sum(self._workers().values()), 1)

    def submit(self, shard: Any, seed: int) -> Future[Any]:
        future: Future[Any] = Future()

        def deliver(task: Future[Any]) -> None:
            del self.keys[future]
            if task.cancelled() or self.client.status != "running":
                future.set_exception(self._lost())
            elif isinstance(error := task.exception(), distributed.KilledWorker):
                future.set_exception(
                    PlayoutError("one batch has killed several workers; they may need more memory")
                )
            elif error:
                future.set_exception(error)
            else:
                future.set_result(task.result())

        # The shard is packed so that Dask does not search it for tasks of its own.
        arguments = (__version__, self.job, self.shared, self.sent, pack(shard), seed)
        self.keys[future] = key = _key()
        with self._connected():
            options = {"key": key, "priority": -next(self.turns), **self._placement()}
            self.executor.submit(run_shard, *arguments, **options).add_done_callback(deliver)
        return future

    def suspect(self, overdue: Future[Any]) -> set[Future[Any]]:
        keys = dict(self.keys)
        with self._connected():
            running, held = self.client.processing(), self.client.has_what()
            places = {
                worker: {*running.get(worker, ()), *held.get(worker, ())} for worker in {*running, *held}
            }
            hung = {worker for worker, tasks in places.items() if keys.get(overdue) in tasks}
            self.suspects |= hung
            self._send_work()  # the hung worker may have the only copy
        stuck = {key for worker in hung for key in places[worker]}
        return {overdue} | {future for future, key in keys.items() if key in stuck}

    def close(self) -> None:
        with suppress(OSError):
            self.client.close()

    def _send_work(self) -> None:
        """As a task, because the scheduler would lose scattered data with the worker that held it."""
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that it is large
            self.sent = self.client.submit(bytes, self.packed, key=_key(), **self._placement())

    def _placement(self) -> dict[str, Any]:
        sound = self._workers().keys() - self.suspects
        return {"workers": [*sound], "allow_other_workers": True} if self.suspects and sound else {}

    def _workers(self) -> dict[str, int]:
        if time.monotonic() - self.counted > _RECOUNT:
            with self._connected():
                self.threads, self.counted = self.client.nthreads(), time.monotonic()
        return self.threads

    @contextmanager
    def _connected(self) -> Iterator[None]:
        if self.client.status != "running":
            raise self._lost()
        try:
            yield
        except (OSError, ClosedClientError, distributed.CancelledError):
            raise self._lost() from None

    def _lost(self) -> PlayoutError:
        return PlayoutError(
            f"lost the scheduler at {self.address}. What a run or an --out table has finished is kept."
        )


def _key() -> str:
    return f"playout-{secrets.token_hex(8)}"


_unpacked: dict[str, tuple[TemporaryDirectory[str], dict[int, Work]]] = {}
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


class _Parcel(NamedTuple):
    name: str
    files: dict[str, bytes]
    """By their paths from the folder that holds `name`."""

    @classmethod
    def of(cls, path: Path) -> "_Parcel":
        path, run = path.absolute(), RunFolder(path.absolute())
        found = run.essentials() if run.manifest.exists() else [path, *path.rglob("*")]
        files = {file.relative_to(path.parent): file for file in found if file.is_file()}
        return cls(
            path.name,
            {at.as_posix(): file.read_bytes() for at, file in files.items() if ".git" not in at.parts},
        )

    def unpack(self) -> Path:
        place = Path(tempfile.mkdtemp(dir=_home.get()))
        for name, content in self.files.items():
            (place / name).parent.mkdir(parents=True, exist_ok=True)
            (place / name).write_bytes(content)
        return place / self.name


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, RunFolder):
            return _folder, (_Parcel.of(thing.path),)
        if is_dataclass(thing) and not isinstance(thing, type) and hasattr(thing, "_files"):
            local = {key: _local(getattr(thing, key)) for key in thing._files()}
            return _config, (type(thing), vars(thing) | local)
        if hasattr(type(thing), "_reduce_for_cluster"):
            return thing._reduce_for_cluster()
        return super().reducer_override(thing)


def _local(value: Any) -> Any:
    """A setting, with a `_Sent` for each file or folder that it names here."""
    if isinstance(value, tuple):
        return tuple(map(_local, value))
    if isinstance(value, Given) or not value:
        return value
    if Path(value).exists():
        return _Sent(_Parcel.of(Path(value)), "", type(value))
    if isinstance(value, str) and names_object(value):
        source, _, name = value.rpartition(":")
        if (file := Path(source.removesuffix(".py") + ".py")).is_file():
            return _Sent(_Parcel.of(file), f":{name}", str)
    return value


@dataclass
class _Sent:
    """It is unpickled as the name of the parcel's new place, followed by the `rest`."""

    parcel: _Parcel
    rest: str
    kind: type

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, (self.parcel, self.rest, self.kind)


def _arrived(parcel: _Parcel, rest: str, kind: type) -> Any:
    return kind(f"{parcel.unpack()}{rest}")


def _folder(parcel: _Parcel) -> RunFolder:
    return RunFolder(parcel.unpack())


def _config(kind: type, values: dict[str, Any]) -> Any:
    return kind(**values)


def pack(thing: object) -> bytes:
    buffer = io.BytesIO()
    _Packer(buffer).dump(thing)
    return buffer.getvalue()


def unpack(packed: bytes, home: Path) -> Any:
    """Its files are written under `home`. Like any pickle, it must come from someone who is trusted."""
    token = _home.set(home)
    try:
        return pickle.loads(packed)
    finally:
        _home.reset(token)
