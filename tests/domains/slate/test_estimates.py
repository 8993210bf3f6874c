from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from playout.domains.slate.estimates import conclude
from playout.domains.slate.findings import Words, in_words
from playout.domains.slate.metrics import (
    agreement,
    auc,
    click_metrics,
    importance_weights,
    ndcg,
    off_policy_estimates,
)


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans()), max_size=12))
def test_auc_counts_the_pairs(rows):
    rows = [*rows, (1, True), (2, False)]
    pairs = [(a > b) + (a == b) / 2 for a, hit in rows if hit for b, other in rows if not other]
    assert auc(*map(np.array, zip(*rows, strict=True))) == pytest.approx(np.mean(pairs))


def test_click_metrics_on_a_worked_example():
    found = click_metrics(np.array([0.5, 0.25, 0.25]), np.array([1.0, 1, 0]), np.array([0, 0, 1]), top=1)
    loss, rmse = -np.log(0.5 * 0.25 * 0.75) / 3, np.sqrt((1.25**2 + 0.25**2) / 2)
    assert found == pytest.approx({"auc": 0.75, "log_loss": loss, "list_correlation": 1, "list_rmse": rmse})


def test_ndcg_on_a_worked_example():
    picked, available = torch.tensor([[1.0, 2], [0, 0]]), torch.tensor([[1.0, 0, 2], [0, 0, 0]])
    found = ndcg(picked, available, torch.ones(2, 2, dtype=torch.bool))
    assert found[0] == pytest.approx((1 + 3 / np.log2(3)) / (3 + 1 / np.log2(3)))
    assert found[1].isnan()


@given(target=st.permutations(range(3)), model=st.floats(0, 1))
def test_over_every_logged_list_each_estimator_gives_the_true_value(target, model):
    """The log draws two of three items, weighted 1, 1 and 2. A response depends on the last item."""

    def responses(first, second):
        return [0.1 + 0.2 * first, 0.1 * second + 0.05 * first]

    weight, logged, chances = [1, 1, 2], [], []
    for first, second in permutations(range(3), 2):
        steps = [weight[first] / 4, weight[second] / (4 - weight[first])]
        logged += [[first, second]] * round(12 * np.prod(steps))
        chances += [steps] * round(12 * np.prod(steps))
    clicks = np.array([responses(*pair) for pair in logged])
    weights = importance_weights(
        torch.tensor([target[:2]]), torch.tensor(logged), torch.tensor(chances), torch.tensor(True)
    )
    claims = np.full(clicks.shape, model)
    found = off_policy_estimates(weights.numpy(), clicks, claims, claims, clicks >= 0, False)
    assert found.pop("effective_sample_size") == pytest.approx(logged.count(target[:2]))
    assert found.pop("mean_weight") == pytest.approx(1)
    assert found == pytest.approx(dict.fromkeys(found, sum(responses(*target[:2]))), abs=1e-6)


def test_agreement_is_one_for_fixed_positions_and_zero_for_shuffled_ones():
    fixed = np.tile(np.arange(4), (500, 1))
    assert agreement(fixed.ravel(), fixed.ravel()) == 1
    assert agreement(
        np.random.default_rng(0).permuted(fixed, axis=1).ravel(), fixed.ravel()
    ) == pytest.approx(0, abs=0.01)
    assert np.isnan(agreement(np.arange(2000), fixed.ravel()))


def test_a_short_list_keeps_its_last_weight():
    same, valid = torch.zeros(1, 3), torch.tensor([[True, True, False]])
    assert importance_weights(same, same, torch.full((1, 3), 0.5), valid).tolist() == [[2, 4, 4]]


@pytest.mark.parametrize(
    ("gains", "shown"), [([0.2, 0.21, 0.22], True), ([0.0, 0.2, 0.4], False), ([0, 0, 0], False)]
)
def test_a_lift_is_shown_only_if_the_judges_agree_on_it(gains, shown):
    baseline = np.random.default_rng(0).uniform(size=(50, 1)).repeat(3, 1)
    result = conclude(baseline + gains, baseline, np.arange(50), np.ones(50), {})
    assert result.metrics["lift_shown"] is shown
    assert ("No lift can be shown" in in_words(result, Words())) is not shown
