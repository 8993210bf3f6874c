"""`playout demo` on five seeds: its held-out success, and the wall time of the whole command."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from _timing import print_table


def demo(seed: int) -> list[object]:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--seed", str(seed), "--out", str(Path(folder, "run")), "--json"]
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-m", "playout", "demo", *flags], capture_output=True, check=True
        )
        seconds = time.perf_counter() - start
    result = json.loads(done.stdout)
    return [seed, f"{result['success']:.1%}", f"{result['exact_match']:.1%}", f"{seconds:.1f}"]


if __name__ == "__main__":
    print_table(
        "The demo, 1,000 test mazes", ["Seed", "Success", "Exact path", "Seconds"], map(demo, range(5))
    )
