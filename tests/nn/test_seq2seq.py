import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from playout.core.backend import seeded_globals
from playout.nn.seq2seq import GRU, Seq2Seq, shifted


@given(lengths=st.lists(st.integers(1, 5), min_size=1, max_size=4), directions=st.integers(1, 2))
def test_the_gru_equals_torchs_on_packed_sequences(lengths, directions):
    with seeded_globals(0):
        ours, plain = GRU(3, 2, directions), torch.nn.GRU(3, 2, bidirectional=directions == 2)
        inputs, first = torch.randn(len(lengths), 5, 3), torch.randn(directions, len(lengths), 2)
    weights = {}
    for way, gates, recall, drive in zip(["", "_reverse"], ours.gates, ours.recall, ours.drive, strict=False):
        weights[f"weight_hh_l0{way}"] = torch.cat([gates[:, :2], recall[:, :-1]])
        weights[f"weight_ih_l0{way}"] = torch.cat([gates[:, 2:-1], drive[:, :-1]])
        weights[f"bias_hh_l0{way}"] = torch.cat([0 * gates[:, -1], recall[:, -1]])
        weights[f"bias_ih_l0{way}"] = torch.cat([gates[:, -1], drive[:, -1]])
    plain.load_state_dict(weights)
    packed, last = plain(pack_padded_sequence(inputs, lengths, batch_first=True, enforce_sorted=False), first)
    expected = pad_packed_sequence(packed, batch_first=True, total_length=5)[0]
    valid = torch.arange(5) < torch.tensor(lengths)[:, None]
    states, found = ours(inputs, first, valid)
    torch.testing.assert_close((states[valid], found), (expected[valid], last))


@pytest.mark.parametrize("autoregressive", [False, True])
def test_decoding_a_step_at_a_time_without_padding_equals_one_padded_pass(autoregressive):
    network = Seq2Seq(5, 3, 6, autoregressive=autoregressive)
    previous = shifted(torch.tensor([[2, 0, 1, 1], [0, 0, 0, 0]]))
    whole, _ = network.decode(network.encode(torch.tensor([[4, 1, 0, 0], [1, 2, 3, 5]])), previous)
    memory = network.encode(torch.tensor([[4, 1]]))
    for t in range(4):
        logits, memory = network.decode(memory, previous[:1, t : t + 1])
        torch.testing.assert_close(logits[0, 0], whole[0, t])
