"""Work that a worker can import by name, without torch."""

import os
import random
import time

import polars as pl


def noted(notes, harm, shard, seed):
    """Notes that it ran. The first to run shard 6 sends the signal `harm[0]` to `harm[1]`, or to itself."""
    if harm and shard == 6 and not (notes / "harmed").exists():
        (notes / "harmed").touch()
        time.sleep(0.5 if harm[1] else 0)  # for earlier shards to come back
        os.kill(harm[1] or os.getpid(), harm[0])
    if notes:
        (notes / str(shard)).touch()
    return pl.DataFrame({"shard": [shard], "x": [random.Random(seed).random()]})
