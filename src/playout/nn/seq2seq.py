"""A GRU encoder-decoder with attention, from one sequence of tokens to another.

Shapes: B sequences, L source tokens, T target steps, H units, A target tokens.
Source tokens count from 1, and 0 pads them.
"""

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

_SHUT = 1e4
"""Added to the update gate's logit, this carries the state over unchanged."""
_OPTIONS: dict[str, Any] = {"has_biases": True, "num_layers": 1, "dropout": 0.0, "train": True}
_OPTIONS |= {"bidirectional": False, "batch_first": True}


class GRU(nn.Module):
    """Torch's GRU, under the names and in the order that runs store its weights. `inputs` may be 0."""

    def __init__(self, inputs: int, width: int, directions: int = 1) -> None:
        super().__init__()

        def uniform(rows: int, columns: int) -> nn.Parameter:
            return nn.Parameter((2 * torch.rand(directions, rows, columns) - 1) / width**0.5)

        # The columns are for the state, then for the input, and last the bias.
        self.gates = uniform(2 * width, width + inputs + 1)
        self.recall = uniform(width, width + 1)
        self.drive = uniform(width, inputs + 1)

    def forward(self, inputs: Tensor, state: Tensor, valid: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The states [B, T, D·H] and the last ones [D, B, H], from `inputs` [B, T, E] and `state` [D, B, H].

        A step that is not `valid` [B, T] leaves the state as it was, which is quicker than packing.
        Two directions run as one GRU of twice the width, which halves the number of operations.
        """
        directions = len(state)
        inputs = pad(inputs, (1, 0)) if valid is None else torch.cat([~valid[..., None], inputs], 2)
        if directions == 2:
            inputs = torch.cat([inputs, inputs.flip(1)], 2)
        # cuDNN wants the weights in a layout of its own.
        with torch.backends.cudnn.flags(enabled=False) if inputs.is_cuda else nullcontext():
            states, last = torch.gru(inputs, torch.cat([*state], 1)[None], self._weights(), **_OPTIONS)
        if directions == 1:
            return states, last
        forward, backward = states.chunk(2, 2)
        return torch.cat([forward, backward.flip(1)], 2), torch.stack(last[0].chunk(2, 1))

    def _weights(self) -> list[Tensor]:
        """As `nn.GRU` has them. Each gate's matrix is block diagonal, with a block for each direction."""
        directions, width, _ = self.recall.shape
        shut = pad(self.gates.new_full((directions, width, 1), _SHUT), (0, 0, width, width))
        given = torch.cat([shut, torch.cat([self.gates[..., width:], self.drive], 1)], 2)
        kept = torch.cat([pad(self.gates[..., :width], (0, 1)), self.recall], 1)
        if directions == 1:
            return [given[0, :, :-1], kept[0, :, :-1], given[0, :, -1], kept[0, :, -1]]
        by_gate = [each.unflatten(1, (3, width)).transpose(0, 1) for each in (given, kept)]
        blocks = torch.eye(directions).to(shut)[:, None, :, None]
        matrices = [(each[..., None, :-1] * blocks).flatten(3).flatten(0, 2) for each in by_gate]
        return matrices + [each[..., -1].flatten() for each in by_gate]


class Memory(NamedTuple):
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

    def encode(self, source: Tensor) -> Memory:
        """`source` is [B, L]."""
        valid, width, embedded = source > 0, self.bridge.out_features, self.embed(source)
        states, last = self.encoder(embedded, embedded.new_zeros(2, len(source), width), valid)
        keys, votes = self.key_and_vote(torch.cat([states, embedded], 2)).tensor_split([width], 2)
        padding = torch.where(valid, 0, -torch.inf).to(keys.dtype)[..., None]
        return Memory(keys, votes, padding, self.bridge(torch.cat([*last], 1)).tanh())

    def decode(self, memory: Memory, previous: Tensor) -> tuple[Tensor, Memory]:
        """The logits of the next T steps, [B, T, A], and the memory after them.

        `previous` [B, T] holds the token before each step, and -1 before the first.
        A decoder that is not autoregressive uses only its shape.
        """
        inputs = memory.state.new_empty(*previous.shape, 0) if self.feed is None else self.feed(previous + 1)
        states, _ = self.decoder(inputs, memory.state[None])
        attention = torch.baddbmm(memory.padding, memory.keys, states.mT).softmax(1)
        logits = attention.mT @ memory.votes
        if self.own_vote is not None:
            logits = logits + self.own_vote(states)
        return logits, memory._replace(state=states[:, -1])


def shifted(targets: Tensor) -> Tensor:
    """The token before each of `targets` [B, T], as `decode` takes them."""
    return pad(targets[:, :-1], (1, 0), value=-1)
