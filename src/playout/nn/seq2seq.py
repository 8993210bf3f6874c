"""A GRU encoder-decoder with attention, from one sequence of tokens to another.

Shapes: B sequences, L source tokens, T target steps, H units, A target tokens.
Source tokens count from 1, and 0 pads them.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from playout.nn.gru import GRU


class Reading(NamedTuple):
    """What the decoder knows: the encoded source, and its own state."""

    keys: Tensor
    """[B, L, H]"""
    votes: Tensor
    """[B, L, A], the logits that attending to each token gives."""
    padding: Tensor
    """[B, L, 1], minus infinity after the source's end and zero before it."""
    state: Tensor
    """[B, H]"""


class Seq2Seq(nn.Module):
    """A two-way encoder, and a decoder that starts from both its final states and attends by dot product.

    The logits are linear in the attended states and embeddings. An `autoregressive` decoder is
    fed the token it last wrote, and its state adds to the logits. Otherwise it has no input, so
    one pass gives the probability of every target.
    """

    def __init__(self, sources: int, targets: int, width: int, *, autoregressive: bool) -> None:
        super().__init__()
        embedding = max(width // 3, 1)
        self.embed = nn.Embedding(sources + 1, embedding)
        self.encoder = GRU(embedding, width, directions=2)
        self.bridge = nn.Linear(2 * width, width)
        self.key_and_vote = nn.Linear(2 * width + embedding, width + targets)
        self.decoder = GRU(embedding if autoregressive else 0, width)
        self.feed = nn.Embedding(targets + 1, embedding) if autoregressive else None
        self.own_vote = nn.Linear(width, targets, bias=False) if autoregressive else None

    def encode(self, source: Tensor) -> Reading:
        """`source` is [B, L]."""
        valid, width = source.T > 0, self.bridge.out_features
        embedded = _look_up(self.embed, source)
        start = embedded.new_zeros(2, width, len(source))
        both = self.encoder(_both_ways(embedded), start, _both_ways(valid))
        forward, backward = both.unbind(1)
        known = torch.cat([forward, backward.flip(0), embedded], 1).permute(2, 0, 1)
        keys, votes = self.key_and_vote(known).tensor_split([width], 2)
        padding = torch.where(valid.T, 0, -torch.inf).to(keys.dtype)[..., None]
        return Reading(keys, votes, padding, self.bridge(both[-1].flatten(0, 1).T).tanh())

    def decode(self, reading: Reading, previous: Tensor) -> tuple[Tensor, Reading]:
        """The logits of the next T steps, [B, T, A], and the reading after them.

        `previous` [B, T] holds the token before each step, and -1 before the first.
        A decoder that is not autoregressive uses only its shape.
        """
        nothing = reading.state.new_empty(previous.shape[1], 0, len(previous))
        inputs = nothing if self.feed is None else _look_up(self.feed, previous + 1)
        states = self.decoder(inputs[:, None], reading.state.T[None]).squeeze(1).permute(2, 0, 1).contiguous()
        attention = torch.baddbmm(reading.padding, reading.keys, states.mT).softmax(1)
        logits = attention.mT @ reading.votes
        if self.own_vote is not None:
            logits = logits + self.own_vote(states)
        return logits, reading._replace(state=states[:, -1])


def shifted(targets: Tensor) -> Tensor:
    """The token before each of `targets` [B, T], as `decode` takes them."""
    return nn.functional.pad(targets[:, :-1], (1, 0), value=-1)


def _look_up(table: nn.Embedding, tokens: Tensor) -> Tensor:
    """[B, T] to [T, E, B]. Along this axis the gradient is several times faster than `nn.Embedding`'s."""
    return table.weight.T.index_select(1, tokens.T.flatten()).unflatten(1, tokens.T.shape).transpose(0, 1)


def _both_ways(steps: Tensor) -> Tensor:
    return torch.stack([steps, steps.flip(0)], 1)
