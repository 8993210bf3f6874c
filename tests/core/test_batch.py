from dataclasses import dataclass

import numpy as np
import pytest
import torch

from playout import InputError
from playout.core.batch import count_rows, fingerprint, take


@dataclass(frozen=True)
class Parts:
    names: list
    pair: tuple
    shared: int


def batch(last=2):
    return {
        "parts": Parts(["a", "b", "c"], (torch.tensor([0, 1, last]), np.array([5, 6, 7])), 9),
        "none": None,
    }


def test_rows_are_taken_from_every_kind_of_part():
    parts = take(batch(), torch.tensor([2, 2, 0]))["parts"]
    assert (parts.names, parts.shared) == (["c", "c", "a"], 9)
    assert [x.tolist() for x in parts.pair] == [[2, 2, 0], [7, 7, 5]]


def test_rows_are_counted_only_when_the_parts_agree():
    assert count_rows(batch()) == 3
    with pytest.raises(InputError, match=r"found \[1, 2\]"):
        count_rows(([1], [1, 2]))
    with pytest.raises(InputError, match="should be a tensor, a list"):
        count_rows(range(3))


def test_a_fingerprint_follows_the_content_and_not_the_address():
    assert fingerprint(batch()) == fingerprint(batch()) != fingerprint(batch(last=3))
    assert fingerprint([object()]) == fingerprint([object()])
