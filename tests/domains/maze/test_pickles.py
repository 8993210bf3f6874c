import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from playout import InputError
from playout.domains.maze.files import read_mazes
from playout.domains.maze.generate import generate

MAZES = generate(12, "train", seed=0).mazes


def entry(maze, order="C", **changes):
    state = {"grid": np.array(maze.grid, np.float32, order=order), "goal_id": np.int64(1), "seed": 7}
    trajs = [{"actions": [*map(np.int64, path)], "rewards": np.ones(len(path))} for path in maze.paths]
    return {"env_state": state, "trajs": trajs} | changes


def read(content, seed=0):
    Path("a.pkl").write_bytes(content if isinstance(content, bytes) else pickle.dumps(content))
    return read_mazes(Path("a.pkl"), 4, seed)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_a_pickle_gives_its_mazes_by_name_with_an_instruction_drawn_for_each(protocol, order, caplog):
    stored = {maze.name: entry(maze, order) for maze in MAZES} | {"lost": entry(MAZES[0], trajs=[])}
    found = read(pickle.dumps(stored, protocol))
    expected = sorted(MAZES, key=lambda maze: maze.name)
    assert [maze.name for maze in found[:3]] == ["train-0", "train-1", "train-10"]
    assert [(m.grid, m.paths, m.start, m.limit) for m in found] == [
        (m.grid, m.paths, (3, 3), 16) for m in expected
    ]
    assert all(m.gold in m.paths and m.instruction == [a + 1 for a in m.gold[::-1]] for m in found)
    assert found == read(stored) != read(stored, seed=1)
    assert "left out 1 unsolvable" in caplog.text


def test_python_2_wrote_an_arrays_bytes_as_text():
    maze = MAZES[0]
    raw, modern = np.array(maze.grid, np.float32).tobytes(), pickle.dumps({"a": entry(maze)}, 3)
    size = len(raw).to_bytes(4, "little")
    old = modern.replace(pickle.BINBYTES + size + raw, pickle.BINSTRING + size + raw)
    assert old != modern
    assert read(old.replace(b"numpy._core", b"numpy.core"))[0].grid == maze.grid


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"a": MakesAFolder()}, "mkdir', which is not plain data"),
        ({"a": np.array([1j])}, "where numbers were expected"),
        (pickle.dumps({"a": entry(MAZES[0])})[:200], "is not a pickle of plain data"),
        ([1], "should hold a dict"),
        ({}, "holds no maze"),
        ({"a": {"trajs": []}}, "maze 'a': env_state: Field required"),
        ({"a": entry(MAZES[0], env_state={"grid": np.zeros((9, 9))})}, "maze 'a': the grid should include"),
        ({"a": entry(MAZES[0], trajs=[{"actions": [0]}])}, r"maze 'a': the path \[0\] does not end"),
        ({"a": entry(MAZES[0], trajs=[{"actions": [4]}])}, "maze 'a': trajs.0.actions.0"),
    ],
    ids=range(9),
)
def test_a_pickle_of_anything_else_is_refused_and_runs_nothing(content, message):
    with pytest.raises(InputError, match=message):
        read(content)
    assert not Path("made").exists()
