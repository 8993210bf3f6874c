"""SIGKILL at random moments, ten times for each kind of job. Is the result that of an unbroken one?

The jobs are the tests' tiny ones, in processes that have done their imports, so a large share
of their time goes to writing files. A kill that comes after the job has ended does not count.
"""

import os
import random
import signal
import sys
import tempfile
import time
from contextlib import chdir, suppress
from pathlib import Path

from _timing import print_table

from tests import kinds
from tests.forked import Forked

KILLS = 10


def training(kind):
    train = kinds.command(kind)

    def command(out):
        return ["resume", out, "--trust-code"] if Path(out, "run.json").exists() else [*train, "--out", out]

    return command, kinds.outcome, ""


def table(prepare, *arguments):
    prepare()
    return (lambda out: [*arguments, "--out", out]), lambda out: Path(out).read_bytes(), ".csv"


JOBS = {kind: (training, kind) for kind in kinds.KINDS} | {
    "sample --workers 2": (
        table,
        lambda: Forked(*kinds.command("gym"), "--out", "policy").wait(0),
        *["sample", "policy", "--nsamples", 20_000, "--workers", 2],
    ),
    "mouselab simulate": (
        table,
        lambda: None,
        "mouselab",
        "simulate",
        "--policy",
        "myopic",
        "--repeats",
        10**6,
    ),
}


def stragglers():
    """Other processes that still work in this folder, after a moment to notice their parent's end."""
    for _ in range(200):
        found = 0
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                found += int(process.name) != os.getpid() and (process / "cwd").readlink() == Path.cwd()
        if not found:
            break
        time.sleep(0.05)
    return found


def row(name):
    command, outcome, suffix = JOBS[name][0](*JOBS[name][1:])
    luck, kills, jobs, same, left = random.Random(name), 0, 0, 0, 0
    for out in (f"first{suffix}", f"whole{suffix}"):  # the first may have to compile
        began = time.perf_counter()
        Forked(*command(out)).wait(0)
        seconds = time.perf_counter() - began
    while kills < KILLS:
        out, jobs = f"killed-{jobs}{suffix}", jobs + 1
        while True:
            job = Forked(*command(out))
            job.process.join(luck.uniform(0, seconds) if kills < KILLS else None)
            job.process.kill()
            if (ending := job.wait()).status != -signal.SIGKILL:
                break
            kills, left = kills + 1, left + stragglers()
        same += ending.status == 0 and outcome(out) == outcome(f"whole{suffix}")
    return name, kills, jobs, same, left


def rows():
    failed = []
    for name in sys.argv[1:] or JOBS:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            _, _, jobs, same, left = found = row(name)
        if same < jobs or left:
            failed.append(name)
        yield found
    if failed:
        sys.exit(f"A kill changed the result, or left a process: {', '.join(failed)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home, chdir(home):
        Forked("--version").wait(0)  # so that the server does not live in a job's folder
        print_table("Kills", ["Job", "Kills", "Jobs", "Same as unbroken", "Processes left"], rows())
