"""A whole command in a process of its own. Peak memory is read from /proc, so this needs Linux."""

import os
import subprocess
import sys
import time
from pathlib import Path

_MEASURED = """
import sys
from playout.cli.main import main
assert main(sys.argv[1:]) == 0
print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
"""


def measure(*arguments: object, cwd: Path | None = None, **variables: str) -> tuple[float, float]:
    """The wall seconds and the peak megabytes of `playout ARGUMENTS`."""
    line, start = [sys.executable, "-c", _MEASURED, *map(str, arguments)], time.perf_counter()
    done = subprocess.run(line, cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return time.perf_counter() - start, int(done.stdout.split()[-1]) * 1024 / 1e6
