import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import playout
from playout.io.folder import RunFolder

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def run():
    return RunFolder(shutil.copytree(STORED / "0.1-maze", Path("run")))


def test_where_the_page_goes(run, cli):
    assert json.loads(cli("report", "run", "./run/", "--json").out) == {"out": "run/report.html"}
    shutil.copytree("run", "other/run")
    assert cli("report", "run", "other/run").out == "Wrote report.html; open it in a browser.\n"
    assert "other/run" in Path("report.html").read_text()
    cli("report", "run", "--out", "new/page.html")
    assert Path("new/page.html").read_text() == run.report.read_text()


def test_it_imports_no_torch_and_none_of_the_runs_code():
    runs = [str(path.parent) for path in STORED.glob("*/run.json")]
    program = (
        "import sys; from playout.cli.main import main; assert main(['report', *sys.argv[1:]]) == 0; "
        "print([x for x in sys.modules if x in ('torch', 'numba', 'matplotlib') or 'toys' in x])"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, *runs], text=True)
    assert printed == "Wrote report.html; open it in a browser.\n[]\n"


@pytest.mark.parametrize(
    ("status", "words"),
    [("running", "still training"), ("interrupted", "was interrupted"), ("failed", "failed (no &lt;room)")],
)
def test_an_unfinished_run_has_its_curves_and_no_result(run, status, words):
    run.update(status=status, result=None, error="no <room" if status == "failed" else None)
    run.metrics.write_text(run.metrics.read_text() + '[]\n{"step": 31, "dev/return": null}\n{"step": 32, "de')
    page = playout.write_report("run").read_text()
    assert words in page
    assert "31 updates" in page
    assert "Baseline" not in page
    run.metrics.unlink()
    run.update(step=None, selected=None)
    assert "playout resume run" in playout.write_report("run", STORED / "0.1-maze").read_text()


def test_the_command_that_an_old_runs_page_gives_adds_its_pictures(run, cli):
    assert "<code>playout resume run --steps 30</code>" in playout.write_report("run").read_text()
    weights = run.policy.read_bytes()
    cli("resume", "run", "--steps", 30)
    assert "Test mazes" in run.report.read_text()
    assert run.policy.read_bytes() == weights

    run.update(step=40)  # as an earlier release would leave it, having trained it further
    assert "Test mazes" not in playout.write_report("run").read_text()


@pytest.mark.parametrize("stored", sorted(STORED.glob("*-findings/*.json")), ids=lambda path: path.stem)
def test_findings_that_a_release_stored_are_drawn(run, stored):
    findings = json.loads(shutil.copy(stored, run.findings).read_text())
    run.update(step=findings["step"])
    page = playout.write_report("run").read_text()
    assert f"Baseline: {findings['verdict']['baseline']['label']}" in page
    assert all(each["title"] in page for each in findings["pictures"] if each["form"] != "curves")


@pytest.mark.parametrize(
    ("arguments", "name", "content", "message"),
    [
        ([], None, None, "expected at least one run"),
        (["run", "lost"], None, None, "lost: no such file or folder"),
        (["run", "--out", "run/run.json"], None, None, "ends in .html"),
        (["run", "--out", "run/run.json/page.html"], None, None, "cannot write to"),
        (["run/run.json"], None, None, "neither a run folder nor a table"),
        (["run/metrics.jsonl"], None, None, "neither a run folder nor a table"),
        (["run/a.csv"], "a.csv", "model,bic\nx,1\n", "expected a column named 'decisions'"),
        (["run/a.csv"], "a.csv", "model,decisions,parameters,loglik,bic,r2\nx,1,1,-1,low,0\n", "line 2: bic"),
        (["run"], "findings.json", '{"format": 9}', "Upgrade Playout"),
        (["run"], "findings.json", '{"format": 1, "step": 30}', "findings.json is damaged: verdict"),
        (["run"], "findings.json", "{", "findings.json is damaged"),
        (["run"], "config.toml", "seed = ", "not valid TOML"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(run, cli, arguments, name, content, message):
    if name:
        (run.path / name).write_text(content)
    assert message in cli("report", *arguments, status=2).err
    assert not [*Path().rglob("*.html")]


def test_a_damaged_result_is_named(run, cli):
    run.update(result={"mean_return": "high"})
    assert "run.json is damaged" in cli("report", "run", status=2).err
