import itertools
import multiprocessing
import os
import random
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

from playout import InputError, PlayoutError
from playout.parallel.pool import Pool
from playout.parallel.shards import write_shards

OUT = Path("out.csv")


def noisy(shard, seed):
    if Path(f"fail-{shard}").exists():
        raise InputError(f"shard {shard} is bad")
    with Path("done").open("a") as log:
        log.write(f"{shard}\n")
    return pl.DataFrame({"shard": [shard], "x": [random.Random(seed).random()]})


def dies(shard, seed):
    os._exit(1)


def test_results_do_not_depend_on_the_number_of_workers():
    one, three = (pl.concat(Pool(noisy, workers=n).once(range(9), seed=1)) for n in (1, 3))
    assert one.equals(three)
    assert one.equals(pl.concat(Pool(noisy, workers=3, threads=True).once(range(9), seed=1)))
    assert one["shard"].to_list() == list(range(9))
    assert pl.concat([one, *Pool(noisy).once(range(9), seed=2)])["x"].n_unique() == 18


def test_finished_shards_are_not_redone_and_belong_to_one_job():
    Path("fail-3").touch()
    with pytest.raises(InputError, match="shard 3 is bad"):
        write_shards(Pool(noisy), range(5), OUT, job={"size": 1}, seed=0)
    assert not OUT.exists()
    Path("fail-3").unlink()
    with pytest.raises(InputError, match="unfinished work with another seed, size"):
        write_shards(Pool(noisy), range(5), OUT, job={"size": 2}, seed=1)

    write_shards(Pool(noisy, workers=2), range(5), OUT, job={"size": 1}, seed=0)
    assert sorted(Path("done").read_text().split()) == list("01234")
    assert pl.read_csv(OUT).equals(pl.concat(Pool(noisy).once(range(5), seed=0)))
    assert not Path("out.csv.shards").exists()


def test_a_folder_that_is_not_ours_is_left_alone():
    Path("out.csv.shards").mkdir()
    Path("out.csv.shards/notes.txt").write_text("mine")
    with pytest.raises(InputError, match="in the way"):
        write_shards(Pool(noisy), range(2), OUT, job={}, seed=0)
    assert Path("out.csv.shards/notes.txt").read_text() == "mine"


def test_errors_come_back_and_no_worker_stays():
    Path("fail-2").touch()
    with pytest.raises(InputError, match="shard 2 is bad"):
        list(Pool(noisy, workers=2).once(itertools.count(), seed=0))
    with pytest.raises(PlayoutError, match="a worker process died"):
        list(Pool(dies, workers=2).once(range(4), seed=0))
    assert not multiprocessing.active_children()


SLEEPER = """
import time
from playout.parallel.pool import Pool

def sleep(shard, seed):
    print("busy", flush=True)
    time.sleep(120)

if __name__ == "__main__":
    list(Pool(sleep, workers=2).once(range(2), seed=0))
"""


def test_workers_end_when_their_parent_is_killed():
    Path("sleeper.py").write_text(SLEEPER)
    with subprocess.Popen(
        [sys.executable, "sleeper.py"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as parent:
        assert parent.stdout.read(4) == b"busy"
        parent.kill()
        parent.communicate(timeout=30)  # the pipe closes only when every worker has let go of it
