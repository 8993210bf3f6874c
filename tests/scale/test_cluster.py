"""A real scheduler and two worker processes, which cannot read the files that a command is given."""

import json
import shutil
import signal
from pathlib import Path

import polars as pl
import pytest

from playout import InputError
from playout.parallel.pool import Pool
from tests import kinds, toys

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "hung"])
@pytest.mark.parametrize("kind", ["gym", "maze", "text", "slate", "inline", "mouselab"])
def test_evaluation_is_the_same_on_a_cluster_that_loses_a_worker(kind, fault, doomed, cli, monkeypatch):
    cli(*kinds.command(kind), "--steps", 1, "--out", "run")
    (doomed.home / "harm").write_text(str(int(fault)))
    monkeypatch.setenv("PLAYOUT_PATIENCE", "1")
    play = [
        "eval",
        "run",
        "--trust-code",
        "--json",
        *["--batch-size", 2, "--nsamples", 12] * (kind != "inline"),
    ]
    assert cli(*play, "--scheduler", doomed.address).out == cli(*play).out
    assert (doomed.home / "harmed").exists()


def test_a_users_code_and_problems_are_sent_along(scheduler, cli):
    shutil.copy(toys.__file__, "sent_along.py")
    Path("heights.csv").write_text("problem\n6\n2\n5\n")
    cli("task", "train", "sent_along:slippery", "--steps", 1, "--out", "run")
    play = ["sample", "run", "--trust-code", "--problems", "heights.csv", "--batch-size", 1]
    cli(*play, "--out", "there.csv", "--scheduler", scheduler)
    cli(*play, "--out", "here.csv")
    assert Path("there.csv").read_text() == Path("here.csv").read_text()
    assert len(pl.read_csv("here.csv")) == 3


def test_evolution_is_the_same_here_on_processes_and_on_a_cluster(scheduler, cli):
    train = kinds.command("es")
    cli(*train, "--out", "here")
    cli(*train, "--out", "there", "--steps", 2, "--scheduler", scheduler)
    assert scheduler not in Path("there/config.toml").read_text()
    cli("resume", "there", "--trust-code", "--steps", 4, "--workers", 2)
    cli("resume", "there", "--trust-code", "--steps", 5, "--scheduler", scheduler)
    assert kinds.outcome("there") == kinds.outcome("here")


def test_compiles_are_the_same_on_a_cluster(scheduler, cli):
    train = kinds.command("inline")
    cli(*train, "--out", "here")
    cli(*train, "--out", "there", "--scheduler", scheduler)
    assert kinds.outcome("there") == kinds.outcome("here")


@pytest.mark.parametrize(
    "job",
    [
        "simulate --repeats 250000 --policy myopic",
        "q --samples 60000 --policy random",
        "fit people.csv --models optimal myopic --costs 0.5 1 2 --folds 2",
    ],
    ids=lambda job: job.split()[0],
)
def test_mouselab_is_the_same_on_a_cluster(job, scheduler, cli):
    kinds.command("mouselab")
    cli("mouselab", "simulate", "--env", "tree.json", "--record", "--repeats", 40, "--out", "people.csv")
    job = ["mouselab", *job.split(), "--env", "tree.json"]
    cli(*job, "--out", "there.parquet", "--scheduler", scheduler)
    cli(*job, "--out", "here.parquet")
    assert pl.read_parquet("there.parquet").equals(pl.read_parquet("here.parquet"))


def test_a_shards_own_error_comes_back(scheduler):
    def refuse(shard, seed):
        raise InputError(f"shard {shard} is bad")

    with pytest.raises(InputError, match="shard 0 is bad"):
        list(Pool(refuse, scheduler=scheduler).once(range(3), seed=0))


def test_a_scheduler_named_by_a_file_is_not_contacted_on_its_word(cli):
    address = "tcp://127.0.0.1:1"
    cli(*kinds.command("es"), "--steps", 1, "--out", "run")
    with Path("run/config.toml").open("a") as settings:
        settings.write(f'scheduler = "{address}"\n')
    said = cli("task", "train", "--config", "run/config.toml", "--trust-code", status=2).err
    assert f"names the scheduler {address}" in said
    assert json.loads(cli("resume", "run", "--trust-code", "--steps", 2, "--json").out)["steps"] == 2


def test_tls_without_certificates_says_what_to_set():
    with pytest.raises(InputError, match="needs TLS certificates"):
        list(Pool(max, scheduler="tls://127.0.0.1:1").once(range(3), seed=0))


def test_a_scheduler_that_does_not_answer_is_named():
    import dask

    with (
        dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}),
        pytest.raises(InputError, match=r"cannot reach a Dask scheduler at tcp://127\.0\.0\.1:1"),
    ):
        list(Pool(max, scheduler="tcp://127.0.0.1:1").once(range(3), seed=0))
