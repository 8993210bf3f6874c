import pytest
import torch

from playout import EpsilonGreedy, Greedy, InputError, Sample
from playout.core.choose import Turn, pick

LOGITS, LEGAL = torch.tensor([9.0, 1.0, 2.0, 0.0]), torch.tensor([False, True, True, True])
N = 50_000


@pytest.mark.parametrize(
    ("choose", "chances"),
    [
        (Sample(), [0, *torch.tensor([1.0, 2, 0]).softmax(0).tolist()]),
        (Sample(0.5), [0, *torch.tensor([2.0, 4, 0]).softmax(0).tolist()]),
        (Sample(0), [0, 0, 1, 0]),
        (Sample(1e-30), [0, 0, 1, 0]),
        (Greedy(), [0, 0, 1, 0]),
        (EpsilonGreedy(0.3), [0, 0.1, 0.8, 0.1]),
    ],
)
def test_frequencies_and_logprobs_match_the_distribution(rng, choose, chances):
    action, logprob = choose(Turn(LOGITS.expand(N, 4), LEGAL.expand(N, 4), torch.arange(N), 0), rng)
    assert (action.bincount(minlength=4) / N).tolist() == pytest.approx(chances, abs=0.007)
    assert action.min() > 0
    assert torch.allclose(logprob.exp(), torch.tensor(chances, dtype=torch.float)[action], atol=1e-6)


@pytest.mark.parametrize(("uniform", "expected"), [(0.0, 3), (1 - 2**-53, 1)])
def test_a_zero_weight_is_not_drawn_even_at_the_ends_of_the_range(uniform, expected):
    weights = torch.tensor([[0, 0.3, 0, 0.7, 0]])
    assert pick(weights, torch.tensor([uniform], dtype=torch.float64)).item() == expected


def test_picking_from_a_vocabulary_by_blocks_inverts_the_same_sum(rng):
    weights = torch.randint(4, (1, 5001), generator=rng).float()
    weights[:, :300] = weights[:, -30:] = 0
    uniform = torch.rand(500, generator=rng, dtype=torch.float64)
    uniform[:2] = uniform.new_tensor([0, 1 - 2**-53])
    expected = torch.searchsorted(weights[0].double().cumsum(0), (1 - uniform) * weights.sum())
    assert pick(weights.expand(500, -1), uniform).equal(expected)


def test_half_precision_logits_give_single_precision_logprobs(rng):
    logits = torch.tensor([[60000.0, 59968.0]], dtype=torch.float16)
    _, logprob = Sample(0.01)(Turn(logits, None, torch.arange(1), 0), rng)
    assert (logprob.dtype, logprob.item()) == (torch.float32, 0)


@pytest.mark.parametrize(("kind", "value"), [(Sample, -1), (Sample, float("nan")), (EpsilonGreedy, 1.5)])
def test_impossible_settings_are_refused(kind, value):
    with pytest.raises(InputError, match=f"found {value}"):
        kind(value)
