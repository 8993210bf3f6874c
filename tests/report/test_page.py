from pathlib import Path

import playout
from playout.domains.custom import TaskConfig

SOURCE = """
from dataclasses import replace
from tests.toys import climb

setup = replace(climb(), show=lambda episodes, row: "<script>alert(1)</script>")
"""


def test_the_report_gives_the_result_and_keeps_text_as_text():
    Path("mine.py").write_text(SOURCE)
    run = playout.train(TaskConfig(task="mine.py:setup", steps=2), "<b>&")
    page = (run.path / "report.html").read_text()
    assert str(run.evaluate()).partition("\n")[0] in page
    assert ">dev</text>" in page
    assert page.count("&lt;script&gt;") == 4
    assert "<script" not in page
    assert "<b>" not in page
