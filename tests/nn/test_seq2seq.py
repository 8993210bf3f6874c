import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_padded_sequence

from playout.core.backend import seeded_globals
from playout.nn.gru import GRU
from playout.nn.seq2seq import Seq2Seq, shifted


@given(lengths=st.lists(st.integers(1, 5), min_size=1, max_size=4), width=st.integers(1, 4))
def test_the_gru_and_its_gradient_equal_torchs(lengths, width):
    with seeded_globals(0):
        ours, plain = GRU(3, width).double(), torch.nn.GRU(3, width).double()
        inputs = torch.randn(5, 3, len(lengths), dtype=torch.double, requires_grad=True)
        first = torch.randn(1, width, len(lengths), dtype=torch.double, requires_grad=True)
    gates, recall, drive = ours.gates[0], ours.recall[0], ours.drive[0]
    weights = {
        "weight_hh_l0": torch.cat([gates[:, :width], recall[:, :-1]]),
        "weight_ih_l0": torch.cat([gates[:, width:-1], drive[:, :-1]]),
        "bias_hh_l0": torch.cat([0 * gates[:, -1], recall[:, -1]]),
        "bias_ih_l0": torch.cat([gates[:, -1], drive[:, -1]]),
    }
    packed = pack_padded_sequence(inputs.mT, lengths, enforce_sorted=False)
    expected = torch.func.functional_call(plain, weights, (packed, first.mT))[1].mT
    valid = torch.arange(5)[:, None, None] < torch.tensor(lengths)
    found = ours(inputs[:, None], first, valid)[-1]

    sources = [inputs, first, *ours.parameters()]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sin().sum(), sources) for x in (found, expected)))


def test_the_gradient_through_every_step_of_both_directions_equals_finite_differences(rng):
    gru = GRU(2, 3, directions=2).double()
    inputs, first = (torch.randn(*s, dtype=torch.double, generator=rng) for s in [(4, 2, 2, 3), (2, 3, 3)])
    assert torch.autograd.gradcheck(gru, (inputs.requires_grad_(), first.requires_grad_()))


@pytest.mark.parametrize("autoregressive", [False, True])
def test_decoding_a_step_at_a_time_without_padding_equals_one_padded_pass(autoregressive):
    network = Seq2Seq(5, 3, 6, autoregressive=autoregressive)
    previous = shifted(torch.tensor([[2, 0, 1, 1], [0, 0, 0, 0]]))
    whole, _ = network.decode(network.encode(torch.tensor([[4, 1, 0, 0], [1, 2, 3, 5]])), previous)
    reading = network.encode(torch.tensor([[4, 1]]))
    for t in range(4):
        logits, reading = network.decode(reading, previous[:1, t : t + 1])
        torch.testing.assert_close(logits[0, 0], whole[0, t])
