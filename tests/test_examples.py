"""Every script in examples/ runs, at a small size, and says what it should."""

import runpy
import sys

import pytest

from tests.toys import ROOT

EXAMPLES = ROOT / "examples"
SAYS = {
    "arithmetic": "sums.jsonl: 465 rows",
    "brevity": "response",
    "cartpole": "es: mean return",
    "coins": "success",
    "maze": "11 by 11",
    "mouselab": "satisficer",
    "programs": "success",
    "rerank": "clicks a list, where the log had",
}
ELSEWHERE = {"inline", "slate"}  # in their domains' tests


def test_none_is_left_out():
    assert {path.stem for path in EXAMPLES.glob("*.py")} == {*SAYS, *ELSEWHERE}


@pytest.mark.parametrize("name", SAYS)
def test_the_example_runs(name, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name, "2"])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert SAYS[name] in capsys.readouterr().out
