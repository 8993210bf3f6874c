"""Commands in processes of their own, forked from a server that has done the slow imports once."""

import errno
import multiprocessing
import os
import resource
import signal
import sys
from pathlib import Path
from typing import NamedTuple

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *("playout.cli.main", "playout.api.run"),
        *("gymnasium", "distributed", "numba", "optuna", "peft", "pydantic", "scipy.stats", "torch._dynamo"),
        *("transformers.models.gpt2.modeling_gpt2", "playout.core.sharding"),
    ]
)


class Ending(NamedTuple):
    status: int
    out: str
    err: str


class Forked:
    """Calls `function`, by default the command `playout`, with the variables `env` and after `before()`."""

    def __init__(self, *arguments, function=None, before=None, **env):
        self.logs = Path(f"process-{os.urandom(4).hex()}").absolute()
        for stream in (".1", ".2"):
            self.logs.with_suffix(stream).touch()
        env = os.environ | {name: str(value) for name, value in env.items()}
        self.process = _CONTEXT.Process(target=_child, args=(function, arguments, before, env, self.logs))
        self.process.start()

    def wait(self, status=None):
        self.process.join(240)
        self.process.kill()
        self.process.join()
        ending = Ending(self.process.exitcode, *(self.logs.with_suffix(x).read_text() for x in (".1", ".2")))
        assert status in (None, ending.status), ending
        return ending


def _child(function, arguments, before, env, logs):
    from playout.cli.main import main

    os.environ.update(env)
    for stream in (1, 2):
        os.dup2(os.open(logs.with_suffix(f".{stream}"), os.O_WRONLY), stream)
    if before:
        before()
    sys.exit(function(*arguments) if function else main([str(argument) for argument in arguments]))


def at_change(number, fault, containing=""):
    """Bring about `fault` at the given change to a file whose path has `containing`, counting from 1."""
    count = 0

    def hook(event, arguments):
        nonlocal count
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in ("os.rename", "os.remove")) and containing in str(arguments[0]):
            count += 1
            if count >= number and fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if count >= number and writes:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(arguments[0]))

    sys.addaudithook(hook)


def with_files_up_to(size):
    """A full disk for libraries in any language: a write stops short, and then fails."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
