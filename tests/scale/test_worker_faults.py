import multiprocessing
import signal
from functools import partial
from pathlib import Path

import dask
import polars as pl
import pytest

from playout import PlayoutError
from playout.parallel.pool import Pool
from playout.parallel.shards import write_shards
from tests.scale.shards import noted


@pytest.fixture
def notes(tmp_path):
    (folder := tmp_path / "notes").mkdir()
    return folder


def expected():
    return pl.concat(Pool(partial(noted, None, None)).once(range(12), seed=3))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "hung"])
@pytest.mark.parametrize("where", ["processes", "cluster"])
def test_a_job_outlasts_a_worker(fault, where, notes, request, monkeypatch, caplog):
    if fault == signal.SIGSTOP:
        monkeypatch.setenv("PLAYOUT_PATIENCE", "0.3")
    place = (
        {"workers": 2} if where == "processes" else {"scheduler": request.getfixturevalue("doomed").address}
    )
    others = set(multiprocessing.active_children())
    found = pl.concat(Pool(partial(noted, notes, (fault, None)), **place).once(range(12), seed=3))
    assert found.equals(expected())
    assert (notes / "harmed").exists()
    assert set(multiprocessing.active_children()) <= others
    if fault == signal.SIGSTOP:
        assert "giving it to another worker too" in caplog.text


def test_a_lost_scheduler_stops_the_job_and_finished_shards_are_not_redone(doomed, notes):
    out, harm = Path("out.csv"), (signal.SIGKILL, doomed.processes[0].pid)
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "1s"}),
        pytest.raises(PlayoutError, match="lost the scheduler"),
    ):
        write_shards(
            Pool(partial(noted, notes, harm), scheduler=doomed.address), range(12), out, job={}, seed=3
        )
    kept = {int(part.stem) for part in Path("out.csv.shards").glob("*.parquet")}
    assert kept
    assert not out.exists()

    (again := notes / "again").mkdir()
    write_shards(Pool(partial(noted, again, None)), range(12), out, job={}, seed=3)
    assert {int(note.name) for note in again.iterdir()} == set(range(12)) - kept
    assert pl.read_csv(out).equals(expected())


def test_a_damaged_shard_is_computed_again(notes):
    def failing(shard, seed):
        if shard == 3:
            raise PlayoutError("stop")
        return noted(None, None, shard, seed)

    with pytest.raises(PlayoutError, match="stop"):
        write_shards(Pool(failing), range(12), Path("out.csv"), job={}, seed=3)
    Path("out.csv.shards/00000001.parquet").write_bytes(b"PAR1")
    write_shards(Pool(partial(noted, notes, None)), range(12), Path("out.csv"), job={}, seed=3)
    assert sorted(int(note.name) for note in notes.iterdir()) == [1, *range(3, 12)]
    assert pl.read_csv("out.csv").equals(expected())
