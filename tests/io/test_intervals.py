import numpy as np
import pytest
from scipy import stats

from playout.core.intervals import bootstrap_interval, mean_interval


def test_independent_returns_get_students_interval():
    values = np.array([3.0, 1, 4, 1, 5])
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert mean_interval(values, np.arange(5)) == pytest.approx(expected)
    assert mean_interval(values, np.zeros(5, int)) == pytest.approx(expected)


@pytest.mark.parametrize("wins", [0, 7, 20])
def test_passes_and_failures_get_wilsons_interval(wins):
    expected = stats.binomtest(wins, 20).proportion_ci(method="wilson")
    assert mean_interval(1.0 * (np.arange(20) < wins), np.arange(20)) == pytest.approx(expected)


@pytest.mark.parametrize("values", [[3.0, 1, 4, 1], [0.0, 1, 1, 1], [1.0, 1, 1, 1]])
def test_repeating_the_problems_does_not_narrow_it(values):
    once = mean_interval(np.array(values), np.arange(4))
    assert mean_interval(np.tile(values, 50), np.tile(np.arange(4), 50)) == pytest.approx(once)


def test_it_covers_the_truth_nineteen_times_in_twenty():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(12), 4)
    intervals = [
        mean_interval(rng.normal(size=12)[groups] + rng.normal(size=48), groups) for _ in range(2000)
    ]
    assert np.mean([low < 0 < high for low, high in intervals]) == pytest.approx(0.95, abs=0.015)


def test_one_episode_has_none():
    assert mean_interval(np.ones(1), np.arange(1)) is None


def test_the_bootstrap_agrees_with_student_and_is_not_narrowed_by_repeats():
    values, groups = np.random.default_rng(0).normal(size=400), np.arange(400)
    once = bootstrap_interval(values[:, None], groups, seed=0)
    assert once == pytest.approx(mean_interval(values, groups), abs=0.01)
    assert bootstrap_interval(values.repeat(5)[:, None], groups.repeat(5), seed=0) == pytest.approx(once)
    assert bootstrap_interval(values[:, None], groups * 0, seed=0) is None


def test_models_that_disagree_widen_the_bootstrap_interval():
    opinions = np.tile([1.0, 2.0, 3.0], (50, 1))
    assert bootstrap_interval(opinions, np.arange(50), seed=0) == pytest.approx(
        (2 - 4.3027, 2 + 4.3027), abs=1e-3
    )
