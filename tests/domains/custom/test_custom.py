import json
from pathlib import Path

import pytest
import torch

from playout import InputError
from playout.domains.custom.problems import read_like
from tests.toys import ROOT

LIKE = {"size": torch.tensor([1]), "point": torch.zeros(1, 2), "name": ["a"], "shared": 7}


def test_the_example_learns_and_takes_a_file_of_problems(cli):
    example = f"{ROOT}/examples/coins.py:setup"
    result = json.loads(cli("task", "train", example, "--steps", 40, "--out", "run", "--json").out)
    assert result["success"] > 0.9
    Path("amounts.csv").write_text("problem\n1\n3\n")
    assert (
        cli("sample", "run", "--code", example, "--problems", "amounts.csv", "--greedy").out
        == "1 = 1\n3 = 1 + 1 + 1\n"
    )


def test_a_table_is_read_into_the_shape_of_the_test_problems():
    Path("a.csv").write_text('Name,size,point\n007,3,"[1, 2.5]"\n')
    found = read_like(LIKE, Path("a.csv"))
    assert (found["size"].tolist(), found["point"].tolist(), found["name"], found["shared"]) == (
        [3],
        [[1, 2.5]],
        ["007"],
        7,
    )
    assert read_like([{"size": 0, "point": [0]}], Path("a.csv")) == [{"size": 3, "point": [1, 2.5]}]


def test_a_problem_of_the_wrong_shape_is_named():
    Path("a.csv").write_text('name,size,point\na,3,"[1, 2]"\nb,3,[1]\n')
    with pytest.raises(InputError, match=r"line 3: point should be float32 of shape \[2\], found \[1.0\]"):
        read_like(LIKE, Path("a.csv"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("dev=[]", "has no dev problems"),
        ("policy=object()", "should be a torch.nn.Module"),
        ("task=type('T', (Climb,), {'horizon': 1})()", "still running after task.horizon"),
        ("reward=lambda episodes: 1", "a reward should be a tensor"),
        ("test=1 / 0", "raised ZeroDivisionError: division by zero (%s, line 3)"),
    ],
)
def test_a_faulty_setup_is_refused_before_anything_is_written(cli, change, message):
    source = Path("mine.py").resolve()
    source.write_text(
        f"from dataclasses import *\nfrom tests.toys import *\ndef mine(): return replace(climb(), {change})"
    )
    assert (
        message.replace("%s", str(source))
        in cli("task", "train", "mine.py:mine", "--learner", "rloo", status=2).err
    )
    assert not Path("runs").exists()


def test_problems_whose_values_are_of_mixed_types_keep_them():
    problems = [{"answer": "four"}, {"answer": 4}, {"answer": "4"}]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, problems)))
    assert read_like(problems, Path("a.jsonl")) == problems
