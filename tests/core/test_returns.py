import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from playout.core.estimators import (
    RunningMoments,
    discounted_returns,
    gae,
    leave_one_out,
    standardize_groups,
    whiten,
)

LENGTHS = st.lists(st.integers(1, 19), min_size=1, max_size=4)


def ragged(lengths):
    """Random rewards and values, with rubbish on the padding, and a bootstrap."""
    rng = torch.Generator().manual_seed(sum(lengths))
    rewards, values = torch.randn(2, len(lengths), max(lengths), generator=rng, dtype=torch.float64)
    valid = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return rewards, values, valid, torch.randn(len(lengths), generator=rng, dtype=torch.float64)


def test_returns_by_hand():
    rewards, valid = torch.tensor([[1.0, 2, 4], [1, 2, 99]]), torch.tensor([[1, 1, 1], [1, 1, 0]]).bool()
    found = discounted_returns(rewards, valid, gamma=0.5, bootstrap=torch.tensor([0, 8.0]))
    assert found.tolist() == [[3, 4, 4], [4, 6, 0]]


@given(LENGTHS, st.floats(0, 1), st.floats(0, 1))
def test_gae_equals_its_recursion(lengths, gamma, lam):
    rewards, values, valid, bootstrap = ragged(lengths)
    expected = torch.zeros_like(rewards)
    for row, length in enumerate(lengths):
        advantage, following = 0, bootstrap[row]
        for t in reversed(range(length)):
            advantage = rewards[row, t] + gamma * following - values[row, t] + gamma * lam * advantage
            expected[row, t], following = advantage, values[row, t]
    assert torch.allclose(gae(rewards, values, valid, gamma=gamma, lam=lam, bootstrap=bootstrap), expected)


@given(LENGTHS, st.floats(0, 1))
def test_gae_at_lambda_one_is_the_return_less_the_value(lengths, gamma):
    rewards, values, valid, bootstrap = ragged(lengths)
    returns = discounted_returns(rewards, valid, gamma=gamma, bootstrap=bootstrap)
    assert torch.allclose(
        gae(rewards, values, valid, gamma=gamma, lam=1, bootstrap=bootstrap), returns - values * valid
    )


def test_whitening_ignores_padding_and_can_keep_the_mean():
    x, valid = torch.tensor([[1.0, 5, torch.nan]]), torch.tensor([[True, True, False]])
    assert whiten(x, valid).tolist() == [[-1, 1, 0]]
    assert whiten(x, valid, keep_mean=True).tolist() == [[2, 4, 0]]
    assert whiten(torch.ones(1, 3), valid).tolist() == [[0, 0, 0]]


def test_group_baselines_by_hand():
    scores = torch.tensor([[1.0, 2, 3], [4, 4, 4]])
    assert leave_one_out(scores).tolist() == [[-1.5, 0, 1.5], [0, 0, 0]]
    assert standardize_groups(scores).flatten().tolist() == pytest.approx(
        [-1 / 1.0001, 0, 1 / 1.0001, 0, 0, 0]
    )


def test_running_moments_equal_those_of_all_rows(rng):
    rows, moments = torch.randn(50, 3, generator=rng) * 4 + 9, RunningMoments(3)
    for part in rows.split([1, 30, 19]):
        moments.update(part)
    assert torch.allclose(moments.mean, rows.mean(0))
    assert torch.allclose(moments.variance, rows.var(0, correction=0))
