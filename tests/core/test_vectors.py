import io
import itertools

import numpy as np
import pytest
import torch
from torch import nn

from playout import get_vector, set_vector


def reference():
    sizes = itertools.pairwise([71, 64, 64, 64, 64, 2])
    return nn.Sequential(*[part for pair in sizes for part in (nn.Linear(*pair), nn.ReLU())][:-1])


def test_a_live_policy_and_a_saved_one_give_the_same_order():
    live, loaded, counting, file = reference(), reference(), torch.arange(17_218.0), io.BytesIO()
    set_vector(live, counting)
    torch.save(live.state_dict(), file)
    file.seek(0)
    loaded.load_state_dict(torch.load(file))
    assert get_vector(live).equal(counting)
    assert get_vector(loaded).equal(counting)
    assert live[0].weight[1, :2].tolist() == [71, 72]
    assert live[0].bias[0] == 71 * 64
    assert live[-1].bias.tolist() == [17_216, 17_217]


def test_a_tied_weight_comes_once_and_a_frozen_one_on_request():
    policy = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2, affine=False)).double()
    policy[1].weight = policy[0].weight
    frozen = policy[0].bias.requires_grad_(False).clone()
    set_vector(policy, np.arange(6))
    assert policy[1].weight is policy[0].weight
    assert policy[1].weight.tolist() == [[0, 1], [2, 3]]
    assert policy[0].bias.equal(frozen)
    set_vector(policy, [*range(8)], frozen=True)
    assert get_vector(policy).tolist() == [0, 1, 2, 3, 6, 7]
    assert get_vector(policy, frozen=True).tolist() == [*range(8)]
    assert get_vector(policy).dtype == torch.float32


def test_the_vector_is_a_copy():
    policy = nn.Linear(1, 1, bias=False)
    set_vector(policy, given := torch.ones(1))
    given += 1
    get_vector(policy).zero_()
    assert policy.weight.item() == 1


@pytest.mark.parametrize(
    ("vector", "message"),
    [
        ([0] * 5, "Linear takes a vector of 6 numbers, found 5"),
        ([0] * 7, "found 7"),
        (torch.zeros(2, 3), r"found the shape \[2, 3\]"),
        ([0, 0, 0, 0, 0, float("nan")], "found nan at 5"),
        ("zeros", "found 'zeros'"),
    ],
)
def test_a_wrong_vector_changes_nothing(vector, message):
    policy = nn.Linear(2, 2)
    before = get_vector(policy)
    with pytest.raises(ValueError, match=message):
        set_vector(policy, vector)
    assert get_vector(policy).equal(before)


def test_a_wrong_object_is_named():
    with pytest.raises(ValueError, match="found the str 'a policy'"):
        get_vector("a policy")
    with pytest.raises(ValueError, match=r"found the dict \{\}"):
        set_vector({}, [])
