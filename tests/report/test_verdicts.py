"""What a report claims is true."""

import signal
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import playout
from playout.core.batch import row_keys
from playout.core.intervals import mean_interval
from playout.domains.custom import TaskConfig
from playout.domains.text.data.labels import Label
from playout.domains.text.rewards.findings import reward_pictures, reward_verdict
from playout.report.charts import Axis
from playout.report.comparison import pools, seeds_row
from playout.report.page import conclusion, pooled
from playout.report.records import History, Record
from playout.trainer.config import EvalConfig
from playout.trainer.results import Estimate, Verdict, read_findings, split_of
from tests import kinds
from tests.forked import Forked, at_change
from tests.toys import climb, named

apart = replace(climb(), train=torch.tensor([2, 3]), dev=torch.tensor([4]), test=torch.tensor([5, 6]))
reused = replace(apart, test=apart.dev)


def test_the_baseline_is_the_untrained_policy_and_the_run_keeps_the_trained_one():
    run = playout.train(TaskConfig(task=named("climb"), steps=8, batch_size=32), "run")
    untrained = run._workspace.untrained().evaluate(EvalConfig())
    verdict = read_findings(run._workspace.folder).verdict
    assert verdict.baseline == Estimate("untrained", untrained.mean_return, untrained.ci95)
    assert verdict.result.value == run.evaluate().mean_return > untrained.mean_return
    assert "baseline" not in run.evaluate()._as_dict()

    saved = read_findings(run.save("saved")._workspace.folder).verdict
    assert (saved.baseline, saved.result) == (verdict.baseline, verdict.result)
    assert "saved from Python" in saved.notes[0]


@pytest.mark.parametrize(("task", "words"), [("apart", "Held out: "), ("reused", "On the validation data")])
def test_held_out_is_said_only_of_what_was(task, words, cli):
    printed = cli("task", "train", f"{__file__}:{task}", "--steps", 1, "--out", "run").out
    for text in (printed, Path("run/report.html").read_text()):
        assert words in text
        assert ("Held out" in text) == (task == "apart")


@pytest.mark.parametrize(
    ("test", "split"), [("ef", "held out"), ("ae", "mixed"), ("ac", "mixed"), ("dc", "dev"), ("a", "train")]
)
def test_splits(test, split):
    assert split_of("ab", "cd", test) == split


def test_rows_are_the_same_whatever_their_padding():
    short = {"tokens": torch.tensor([[1, 2], [2, 0]]), "names": ["a", "b"], "shared": 3}
    long = {"tokens": torch.tensor([[2, 0, 0], [1, 2, 0], [0, 2, 0]]), "names": ["b", "c", "b"], "shared": 3}
    assert [key in set(row_keys(short)) for key in row_keys(long)] == [True, False, False]


def test_the_dev_problems_give_no_estimate_and_no_gain(cli):
    printed = cli("task", "train", f"{__file__}:reused", "--steps", 1, "--out", "run").out
    for text in (printed, Path("run/report.html").read_text()):
        assert "flatters" in text
        assert "Difference" not in text
    assert "95% interval" not in printed


@pytest.mark.parametrize(
    ("interval", "doubt", "look"),
    [
        ((1, 3), "", "good"),
        ((0, 3), "", "unsure"),
        ((-3, -1), "", "bad"),
        ((1, 3), "?", "unsure"),
        (None, "", "unsure"),
    ],
)
def test_a_gain_is_claimed_only_if_its_interval_and_the_domain_allow(interval, doubt, look):
    any_figure, gain = Estimate("", 0), Estimate("", 2, interval)
    verdict = Verdict(measure="", cases="", result=any_figure, baseline=any_figure, gain=gain, doubt=doubt)
    assert conclusion(verdict)[1] == look


@pytest.mark.parametrize(("liked", "baseline"), [("longer", "length alone"), ("a", "chance")])
def test_a_reward_model_meets_the_stronger_baseline_label_by_label(liked, baseline):
    train, rewards = [Label("", ("longer", "short"), 0)], torch.tensor([1.0, 0] * 30)
    test = [Label(str(n), (liked, "short"), 0) for n in range(30)]
    verdict = reward_verdict("best", test, rewards, train)
    assert (verdict.baseline.label, verdict.gain.interval[0] > 0) == (baseline, baseline == "chance")
    assert reward_verdict("best", test, rewards, test).gain is None


def test_a_reward_models_worst_mistakes_come_first():
    pairs = [Label(prompt, ("liked", "other"), 0) for prompt in "abc"]
    *_, bars, mistakes = reward_pictures("best", pairs, torch.tensor([0.0, 1, 5, 0, 0, 2]))
    assert [bar.value for bar in bars.bars] == [0, 0, 1]
    assert mistakes.rows == [["c", "liked", "other"], ["a", "liked", "other"]]
    scores = [Label(prompt, ("x",), 1) for prompt in "ab"]
    *_, scatter, errors = reward_pictures("score", scores, torch.tensor([1.5, -1]))
    assert (scatter.points, errors.rows[0][0]) == ([(1, 1.5), (1, -1)], "b")


def test_only_other_seeds_of_the_same_settings_are_pooled():
    def record(name, **settings):
        return Record(name=name, kind="gym", verdict=None, pictures=[], settings=settings)

    runs = [record("a", seed="0", lr="1"), record("b", seed="0", lr="2"), record("c", seed="1", lr="1")]
    assert [(x.label, len(x.records)) for x in pools(runs)] == [("lr 1", 2), ("lr 2", 1)]
    assert [x.label for x in pools([*runs, replace(runs[0], name="copy")])] == ["a and 1 more", "b", "copy"]


def test_pooled_results_have_their_interval_over_seeds():
    row = seeds_row([Estimate("", x) for x in (1.0, 2.0, 3.0)], "", "", "", percent=False)
    assert row.estimate.interval == mean_interval(np.array([1.0, 2, 3]))
    assert (
        seeds_row([Estimate("", x) for x in (0.9, 1.0)], "", "", "", percent=True).estimate.interval[1] == 1
    )


def test_a_band_spans_the_seeds_and_one_that_stopped_stays_where_it_was():
    seeds = [History([{"step": n, "a/b": x} for n, x in enumerate(xs)]) for xs in ([0, 4], [2, 2, 8])]
    [series] = pooled(seeds, "a/b", "step", "", "")
    assert series.points == [(0, 1), (1, 3), (2, 6)]
    assert series.band == [(0, 0), (1, 2), (2, 4), (2, 8), (1, 4), (0, 2)]


def test_a_long_curve_is_thinned_and_keeps_its_ends():
    [series] = pooled([History([{"step": n, "a/b": 2 * n} for n in range(9999)])], "a/b", "step", "", "")
    assert (len(series.points), series.points[0], series.points[-1]) == (250, (0, 0), (9998, 19996))
    assert all(y == pytest.approx(2 * x) for x, y in series.points)


@given(st.lists(st.floats() | st.floats(-2, 2) | st.floats(1e6, 1e6 + 1), max_size=4), st.booleans())
def test_an_axis_holds_its_values_and_its_labels_differ(values, percent):
    axis = Axis(values, percent)
    assert all(-0.01 <= axis.at(x) <= 100.01 for x in values if abs(x) < 1e100)
    assert 2 <= len({*map(axis.label, axis.ticks)}) == len(axis.ticks) <= 7


def test_a_kill_while_the_report_is_written_loses_nothing(cli):
    command = kinds.command("maze")
    cli(*command, "--out", "whole/run")
    for name in ("findings.json", "report.html"):
        go_on = ["resume", "run"] if Path("run").exists() else [*command, "--out", "run"]
        Forked(*go_on, before=partial(at_change, 2, "kill", name)).wait(-signal.SIGKILL)
        assert not Path("run", name).exists()
    cli("resume", "run")
    assert kinds.outcome("run") == kinds.outcome("whole/run")
    assert Path("run/findings.json").read_text() == Path("whole/run/findings.json").read_text()
    assert Path("run/report.html").read_text().endswith("</html>\n")
