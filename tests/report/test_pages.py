"""Pages as Chromium shows them."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest

import playout
from playout.domains.custom import TaskConfig
from playout.domains.inline import evaluation as inlining
from playout.domains.maze import MazeConfig
from playout.io.folder import RunFolder
from playout.trainer.results import Evaluation, Findings, read_findings, write_findings
from tests import kinds
from tests.toys import climb

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser")]

STORED = Path(__file__).parents[1] / "stored"
TRICK = "<script>alert(1)</script><img src=x></svg>\"'&amp; $x$ \x1b[2J\u202e" + "w" * 90
SHOWN = "<script>alert(1)</script><img src=x></svg>\"'&amp; $x$ \\x1b[2J\\u202e" + "w" * 90
EXPECTED = {
    "gym": ["Held out: 100 episodes", "Baseline: untrained", "Test episodes"],
    "passfail": ["Baseline: untrained", "Phase “explore”", "Phase “search”"],
    "maze": ["Held out: 4 mazes", "Baseline: untrained", "Exact match", "test-3"],
    "text": ["Baseline: before tuning", "Reward against KL", "Responses before and after"],
    "text-reward": ["Baseline: length alone", "Accuracy by confidence"],
    "slate": ["Baseline: given order", "During training", "Phase “evaluator”", "Phase “judge”"],
    "slate-online": ["Baseline: given order", "The online loop", "claimed by the simulator"],
    "mouselab": ["On fresh draws", "Baseline: myopic", "optimal, exactly", "Beliefs on stopping"],
}

tricky = replace(climb(), show=lambda episodes, row: TRICK, metrics=lambda x: {TRICK: x.lengths})


@pytest.mark.parametrize("kind", EXPECTED)
def test_each_kind_of_run_has_its_verdict_and_its_picture(kind, cli, view):
    result = json.loads(cli(*kinds.command(kind), "--out", "run", "--json").out)
    text = view("run/report.html")
    assert [words for words in EXPECTED[kind] if words not in text] == []
    assert text.index("Baseline") < text.index("Learning") < text.index("Settings")
    verdict = read_findings(RunFolder(Path("run"))).verdict
    assert (verdict.result.value, [*verdict.result.interval]) == (result["mean_return"], result["ci95"])
    assert verdict.gain.value == pytest.approx(verdict.result.value - verdict.baseline.value, abs=1e-6)
    assert playout.write_report("run", out="again.html").read_text() == Path("run/report.html").read_text()


def test_an_inline_run_names_its_metric_for_each_module(view):
    folder = RunFolder(shutil.copytree(STORED / "0.1-inline", Path("run")))
    stored = folder.read()["result"]
    [module] = stored["modules"]
    more = [module | {"module": f"{TRICK}{n}", "default_text": 100, "text": 100 - n} for n in range(40)]
    result = Evaluation._from_dict(stored | {"modules": [module, *more]})
    write_findings(folder, Findings(inlining.verdict(result), inlining.pictures(result)))
    text = view(playout.write_report("run"))
    assert "Object text by module, against -Oz" in text
    assert "shop/part2.cc\n−22.2%" in text
    assert "The 30 largest of 41 modules" in text
    assert "linked text\t613\t452\t−26.3%" in text


def test_runs_of_earlier_releases_have_pages_alone_and_together(view):
    before = sorted(STORED.rglob("*"))
    runs = [path.parent for path in sorted(STORED.glob("*/run.json"))]
    for run in runs:
        assert "Learning" in playout.write_report(run, out="one.html").read_text()
    text = view(playout.write_report(*runs))
    assert all(run.name in text for run in runs)
    assert "each kind stands apart" in text
    text = view(playout.write_report(STORED / "0.1-slate", out="one.html"))
    for words in ("0.851", "Baseline: given order\n0.841", "−0.006 to +0.027", "An earlier release"):
        assert words in text
    assert "Held out" not in text
    assert sorted(STORED.rglob("*")) == before


def test_seeds_are_pooled_and_only_settings_that_differ_are_shown(view, browser):
    small = MazeConfig(steps=4, eval_every=2, train_mazes=8, dev_mazes=4, test_mazes=4, batch_size=8)
    runs = [playout.train(replace(small, learning_rate=x, seed=n)).path for x in (0.1, 0.5) for n in (0, 1)]
    text = view(playout.write_report(*runs))
    assert "learning_rate 0.5\n2 seeds" in text
    assert "learning_rate\t0.1\t0.5" in text
    assert "batch_size" not in text
    assert browser.evaluate("document.querySelector('.plot').querySelectorAll('polygon').length") == 2
    # One run of each pool has its mazes beside the other's, and the rest are folded away.
    assert [f"Pictures of {run.name}" in text for run in runs] == [False, True, False, True]
    left, right = browser.evaluate(
        "[...document.querySelectorAll('.abreast .boards')].map(x => x.getBoundingClientRect().toJSON())"
    )
    assert left["right"] < right["left"]
    assert left["top"] < right["bottom"]


def test_users_text_stays_text(view, cli):
    name = TRICK.replace("/", "")
    playout.train(TaskConfig(task=f"{__file__}:tricky", steps=1, batch_size=4), name)
    assert view(Path(name, "report.html")).count(SHOWN) == 6  # four episodes, a figure and a curve

    maze = json.loads((STORED / "0.1-maze/data/test.jsonl").read_text().splitlines()[0])
    Path(f"{name}.jsonl").write_text(json.dumps(maze | {"name": TRICK}))
    cli("maze", "train", "--train", f"{name}.jsonl", "--dev", f"{name}.jsonl", "--steps", 1, "--out", "maze")
    assert SHOWN in view("maze/report.html")

    command = kinds.command("text")
    Path("prompts.jsonl").write_text(json.dumps({"prompt": "<img>$x$ \x1b[2J"}))
    cli(*(word.replace("prompts.txt", "prompts.jsonl") for word in command), "--steps", 1, "--out", "text")
    text = view(playout.write_report(name, "maze", "text"))
    assert SHOWN.replace("/", "") in text
    assert "<img>$x$ \\x1b[2J" in text.partition("Responses before and after")[2]
    assert "Held out" not in text


def test_a_table_of_fits_has_a_page(view):
    decisions = {
        "pid": [1, 1, 2, 2],
        "model": [TRICK, "random"] * 2,
        "decisions": 10,
        "parameters": [1, 0] * 2,
    }
    found = {"loglik": [-10, -20, -16, -20], "bic": [22, 40, 41, 40], "r2": [0.5, 0, 0.2, 0]}
    fits = pl.DataFrame(
        decisions | found | {"cost": [1, None, 2, None], "heldout_loglik": [-12, -20, -18, -20]}
    )
    fits.write_csv("fits.csv")
    text = view(playout.write_report("fits.csv"))
    for words in ("Held out: 20 decisions by 2 people", "−1.500", "−2.000", "+0.500", "random\n17", SHOWN):
        assert words in text
    assert "Protected exceedance" in text
    fits.drop("heldout_loglik").write_parquet("fits.parquet")
    text = view(playout.write_report("fits.parquet"))
    assert "On data that it trained on" in text
    assert "−1.300" in text
    fits.head(3).write_csv("fits.csv")
    with pytest.raises(playout.InputError, match="the same decisions"):
        playout.write_report("fits.csv")


def test_a_recovery_has_a_page(view):
    people = pl.DataFrame({"pid": range(8), "true_model": "depth", "true_beta_depth": range(8)})
    right = people.with_columns(model=pl.lit("depth"), beta_depth=pl.col("pid") * 2, bic=pl.col("pid"))
    fits = pl.concat([right, people.with_columns(model=pl.lit(TRICK), bic=5.5)], how="diagonal_relaxed")
    fits.with_columns(decisions=10, parameters=1, loglik=-1, r2=0.5).write_csv("recovery.csv")
    text = view(playout.write_report("recovery.csv"))
    for words in ("8 simulated people", "75.0%", "1. depth\t6\t2", "Recovery of beta_depth"):
        assert words in text
