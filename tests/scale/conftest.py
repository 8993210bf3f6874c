import asyncio
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.forked import Forked

LOOPBACK = {"host": "127.0.0.1", "protocol": "tcp", "dashboard": False, "dashboard_address": "127.0.0.1:0"}


def _serve(home, address=None):
    """A scheduler, or given its address a worker, which may open nothing in a test's folder but `notes`."""
    import distributed

    def keep_out(event, arguments):
        path = str(arguments[0]) if event == "open" else ""
        if path.startswith(str(home.parent)) and not path.startswith(str(home)) and "/notes" not in path:
            raise PermissionError(f"a worker read {path}")

    def come_to_harm(event, arguments):
        """The first worker to unpack a job sends itself the signal that the file `harm` holds."""
        if event == "tempfile.mkdtemp" and "worker-" in str(arguments[0]):
            with suppress(FileNotFoundError):
                os.kill(os.getpid(), int((home / "harm").rename(home / "harmed").read_text()))

    async def serve():
        own = {"nthreads": 1, "memory_limit": 0, "local_directory": str(home)}
        server = (
            distributed.Worker(address, **own, **LOOPBACK)
            if address
            else distributed.Scheduler(port=0, **LOOPBACK)
        )
        async with server:
            (home / "partial").with_suffix(f".{os.getpid()}").write_text(server.address)
            (home / "partial").with_suffix(f".{os.getpid()}").rename(home / str(os.getpid()))
            await server.finished()

    os.chdir(home)
    sys.path[:] = [entry for entry in sys.path if not entry.startswith(str(home.parent))]
    sys.addaudithook(keep_out)
    sys.addaudithook(come_to_harm)
    asyncio.run(serve())


class Cluster:
    def __init__(self, home):
        self.home, self.processes = home, []

    def __enter__(self):
        try:
            self.address = self._start()
            for _ in range(2):
                self._start(self.address)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        for process in self.processes:
            process.kill()
            process.join()

    def _start(self, *address):
        self.processes.append(process := Forked(self.home, *address, function=_serve).process)
        while not (ready := Path(self.home, str(process.pid))).exists():
            assert process.is_alive()
            time.sleep(0.02)
        return ready.read_text()


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home := tmp_path_factory.mktemp("cluster"))
        with Cluster(home) as cluster:
            patch.undo()
            yield cluster.address


@pytest.fixture
def doomed(tmp_path_factory):
    """A cluster for one test to harm. Its first process is the scheduler."""
    with Cluster(tmp_path_factory.mktemp("doomed")) as cluster:
        yield cluster
