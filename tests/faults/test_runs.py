"""What can happen to a run, for every kind of run."""

import json
import os
import pickle
import random
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import pytest

import playout
from playout import InputError
from playout.cli.main import main
from playout.io.files import exclusive
from tests import kinds
from tests.forked import Forked, at_change, with_files_up_to
from tests.kinds import outcome

RESUME = ["resume", "run", "--trust-code"]


@pytest.fixture(
    scope="module", params=[pytest.param(x, marks=pytest.mark.xdist_group(x)) for x in kinds.KINDS]
)
def unbroken(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home := tmp_path_factory.mktemp(request.param))
        command = kinds.command(request.param)
        assert main([*command, "--out", "whole"]) == 0
    return request.param, home, [*command, "--out", "run"]


@pytest.fixture
def train(unbroken):
    """The command that trains `run`, beside its inputs and the run `whole` that it should equal."""
    shutil.copytree(unbroken[1], ".", dirs_exist_ok=True)
    return unbroken[2]


def go_on(train):
    return RESUME if Path("run/run.json").exists() else train


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


@pytest.mark.slow
def test_kills_lose_nothing_and_leave_nothing(train, unbroken, cli):
    luck = random.Random(unbroken[0])
    moments = [(1, "run.json"), (3 * luck.randint(1, 2), "run/checkpoints"), (luck.randint(1, 12), "run/")]
    for number, containing in moments:  # in the draft; with a checkpoint written but not named; anywhere
        Forked(*go_on(train), before=partial(at_change, number, "kill", containing)).wait(-signal.SIGKILL)
    cli(*RESUME)
    assert outcome("run") == outcome("whole")
    assert not [*Path().rglob("*.partial"), *Path().glob(".playout-draft*")]


@pytest.mark.slow
def test_a_run_that_is_stopped_after_every_update_ends_the_same(train):
    """Whatever a checkpoint leaves out must be made again before its first use."""
    Forked(*train, before=partial(at_change, 1, "kill", "run/checkpoints")).wait(-signal.SIGKILL)
    stops = 0
    while stops < 100:
        try:
            playout.resume("run", trust_code=True, callbacks=[lambda *_: signal.raise_signal(signal.SIGINT)])
            break
        except KeyboardInterrupt:
            stops += 1
    assert 4 <= stops < 100
    assert outcome("run") == outcome("whole")


@pytest.mark.slow
def test_a_full_disk_stops_the_run_and_loses_nothing(train, unbroken, cli):
    room = max(path.stat().st_size for path in Path("whole").glob("checkpoints/*")) // 2
    for fault in (
        partial(at_change, 4, "full", "run/checkpoints"),
        partial(with_files_up_to, max(room, 700)),
    ):
        ending = Forked(*go_on(train), before=fault).wait(1)
        assert "Traceback" not in ending.err
        assert "No space left" in ending.err or "File too large" in ending.err
    cli(*RESUME)
    assert outcome("run") == outcome("whole")


@pytest.mark.parametrize(
    "damage",
    [lambda x: x[: len(x) // 2], lambda x: x[:-9] + bytes([x[-9] ^ 1]) + x[-8:]],
    ids=["cut", "flipped"],
)
def test_a_moved_run_falls_back_from_a_damaged_checkpoint(train, damage, cli):
    shutil.copytree("whole", moved := Path("elsewhere/dépôt 2"))
    newest = max(moved.glob("checkpoints/*"))
    newest.write_bytes(damage(newest.read_bytes()))
    os.rename("whole", "hidden")  # noqa: PTH104
    said = cli("resume", moved, "--steps", 5, "--trust-code").err
    assert f"{newest} is damaged" in said
    assert "falling back" in said
    assert outcome(moved) == outcome("hidden")


def test_a_second_process_is_turned_away(train):
    Path("whole").rename("run")
    before = files("run")
    with exclusive(Path("run")):
        assert "another process is writing run" in Forked(*RESUME, "--steps", 6).wait(2).err
        assert "already holds a run" in Forked(*train).wait(2).err
    assert files("run") == before


def test_a_run_keeps_its_own_inputs_and_refuses_other_ones(train, cli):
    shutil.copytree("whole", "run")
    max(Path("run/checkpoints").iterdir()).unlink()
    for given in Path().glob("*.*"):
        given.write_text("changed")
    cli(*RESUME, "--steps", 5)
    assert outcome("run") == outcome("whole")

    manifest = json.loads(Path("run/run.json").read_text())
    name = next(iter(manifest["inputs"]))
    Path("run/run.json").write_text(json.dumps(manifest | {"inputs": manifest["inputs"] | {name: "other"}}))
    before = files("run")
    assert f"the {name} are not those" in cli(*RESUME, "--steps", 6, status=2).err
    assert files("run") == before


@pytest.mark.parametrize("name", ["run.json", "config.toml", "checkpoints/step-00000005.safetensors"])
def test_a_newer_format_is_refused_and_left_alone(train, name, cli):
    Path("whole").rename("run")
    content = Path("run", name).read_bytes()
    for version in (b'"format": 1', b"format = 1", b'\\"format\\": 2'):
        content = content.replace(version, version[:-1] + b"9", 1)
    Path("run", name).write_bytes(content)
    before = files("run")
    assert "Upgrade Playout" in cli(*RESUME, "--steps", 6, status=2).err
    assert files("run") == before


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


def _open_watching_for_pickles():
    sys.addaudithook(lambda event, arguments: event == "pickle.find_class" and print(arguments))
    playout.load("whole", trust_code=True)


def test_opening_a_run_unpickles_nothing(train):
    assert not Forked(function=_open_watching_for_pickles).wait(0).out
    Path("whole/policy/weights.safetensors").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(InputError, match="damaged"):
        playout.load("whole", trust_code=True)
    assert not Path("sprung").exists()
