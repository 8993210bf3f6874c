"""What can happen to a table while it is written."""

import signal
from functools import partial
from pathlib import Path

import pytest

from tests import kinds
from tests.forked import Forked, at_change, with_files_up_to


@pytest.fixture(params=["sample", "mouselab"])
def command(request, cli):
    """Less its --out. It has three shards."""
    if request.param == "mouselab":
        kinds.command("mouselab")
        return ["mouselab", "simulate", "--env", "tree.json", "--repeats", 250_000, "--out"]
    cli(*kinds.command("custom"), "--out", "run")
    return ["sample", "run", "--trust-code", "--nsamples", 600, "--out"]


def test_a_killed_table_goes_on_from_its_finished_shards(command, cli):
    Forked(*command, "out.csv", before=partial(at_change, 1, "kill", "00000002")).wait(-signal.SIGKILL)
    assert not Path("out.csv").exists()
    assert "going on from the 2 finished batches" in cli(*command, "out.csv").err
    cli(*command, "whole.csv")
    assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()
    assert not Path("out.csv.shards").exists()


def test_a_full_disk_leaves_the_earlier_file_as_it_was(command):
    Path("out.parquet").write_text("earlier")
    said = Forked(*command, "out.parquet", before=partial(with_files_up_to, 2000)).wait(1).err
    assert said.splitlines()[-1].startswith("error: [Errno 27] File too large: 'out.parquet")
    assert "Traceback" not in said
    assert Path("out.parquet").read_text() == "earlier"


def test_a_full_disk_under_tensorboard_is_one_message():
    train = [*kinds.command("custom"), "--out", "run"]
    said = Forked(*train, before=partial(at_change, 1, "full", "tfevents")).wait(1).err
    assert "No space left" in said
    assert "Traceback" not in said


def test_a_full_disk_leaves_no_half_exported_model(cli):
    cli(*kinds.command("text"), "--steps", 1, "--out", "run")
    said = (
        Forked("text", "export", "run", "--out", "merged", before=partial(with_files_up_to, 4000)).wait(1).err
    )
    assert "File too large" in said
    assert "Traceback" not in said
    assert not [*Path().glob("merged"), *Path().glob(".playout-*")]
