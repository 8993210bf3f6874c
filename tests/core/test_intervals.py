import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks.calibration import WORLDS, rates
from playout.core.intervals import (
    correlation_interval,
    gain_interval,
    mean_interval,
    student_interval,
    with_doubt,
)


@pytest.mark.parametrize("world", WORLDS, ids=lambda world: f"{world.figure}: {world.name}")
def test_it_holds_the_truth_and_claims_no_gain_that_is_not_there(world):
    """The limits are the benchmark's, less the noise of so few trials."""
    for problems in world.sizes[:2]:
        covered, claimed = rates(world, problems, trials=150, seed=0)
        assert covered >= 0.9
        assert world.truth or claimed <= 0.06


def test_student_fails_where_the_interval_does_not():
    samples = np.random.default_rng(0).lognormal(size=(400, 10))
    covered = [np.mean([f(x)[1] > np.exp(0.5) for x in samples]) for f in (student_interval, mean_interval)]
    assert covered[0] < 0.88 < 0.95 < covered[1]


@pytest.mark.parametrize("wins", [0, 7, 20])
def test_passes_and_failures_get_clopper_and_pearsons_interval(wins):
    expected = stats.binomtest(wins, 20).proportion_ci(method="exact")
    assert mean_interval(1.0 * (np.arange(20) < wins)) == pytest.approx(expected)


def test_an_end_is_the_quantile_of_a_weighted_mean_with_one_more_value():
    rng = np.random.default_rng(0)
    values = rng.beta(0.5, 3, 40)
    weights = rng.dirichlet(np.ones(41), 100_000)
    ends = [np.quantile(weights @ [*values, unseen], level) for unseen, level in ((0, 0.025), (1, 0.975))]
    assert mean_interval(values, within=(0, 1)) == pytest.approx(ends, abs=0.002)


def test_many_normal_values_get_nearly_students_interval():
    values = np.random.default_rng(0).normal(size=5000)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert student_interval(values) == pytest.approx(expected)
    assert mean_interval(values) == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize("worth", [1, 0.3, 10])
@pytest.mark.parametrize(("flips", "shown"), [(0, False), (1, False), (4, False), (7, True)])
def test_a_few_flipped_answers_in_a_hundred_are_no_gain(flips, shown, worth):
    before, after = (worth * 1.0 * (np.arange(100) < 50 + more) for more in (0, flips))
    low, high = gain_interval(after, before)
    assert (low > 0) == shown
    assert low < worth * flips / 100 < high


def test_values_that_are_all_alike_leave_room_for_one_that_is_not():
    share = 0.025 ** (1 / 100)
    assert mean_interval(np.full(100, 500.0)) == pytest.approx((500 * share, 500))
    assert mean_interval(np.full(100, -0.1)) == pytest.approx((-0.1, -0.1 * share))


@pytest.mark.parametrize("values", [[3.0, 1, 4, 1], [0.0, 1, 1, 1], [1.0, 1, 1, 1], [0.1] * 4])
def test_repeating_the_problems_does_not_narrow_it(values):
    once = mean_interval(np.array(values), np.arange(4))
    assert mean_interval(np.tile(values, 50), np.tile(np.arange(4), 50)) == pytest.approx(once)
    assert mean_interval(np.array(values), np.zeros(4, int)) == pytest.approx(once)


@given(st.lists(st.tuples(st.floats(-1e6, 1e6), st.integers(-3, 3), st.integers(0, 4)), min_size=2))
def test_an_interval_holds_its_estimate_and_turns_with_the_comparison(rows):
    ours, theirs, groups = (np.array(column) for column in zip(*rows, strict=True))
    low, high = mean_interval(ours, groups)
    assert low - 1e-6 <= ours.mean() <= high + 1e-6
    low, high = gain_interval(ours, 1.0 * theirs, groups)
    assert low - 1e-6 <= (ours - theirs).mean() <= high + 1e-6
    assert gain_interval(1.0 * theirs, ours, groups) == pytest.approx((-high, -low))


def test_too_few_values_have_none():
    assert mean_interval(np.ones(1)) is gain_interval(np.ones(1), np.zeros(1)) is None
    assert correlation_interval(np.arange(4.0), np.arange(4.0)) is None


def test_many_normal_pairs_get_nearly_fishers_interval():
    x, noise = np.random.default_rng(0).normal(size=(2, 5000))
    expected = stats.pearsonr(x, x + noise).confidence_interval()
    assert correlation_interval(x, x + noise) == pytest.approx(expected, abs=0.003)


def test_models_that_disagree_widen_it():
    assert with_doubt((2, 2), np.array([1.0, 2, 3])) == pytest.approx((2 - 4.3027, 2 + 4.3027), abs=1e-3)
