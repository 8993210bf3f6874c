"""A KV cache that is allocated once, and stores a prompt once however many rows continue it."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from playout.domains.text.engine.attention import Packed, Rule, lay_out


class Capacity(NamedTuple):
    prompts: int
    prompt_length: int
    group: int
    """The most rows that continue one prompt."""
    rows: int
    response_length: int


class Seat(NamedTuple):
    """A row's prompt, by its slot in the cache, and the row's number in that prompt's group."""

    prompt: int
    number: int


class _Layer(NamedTuple):
    """Each is [slots, heads, length, D]."""

    prompt_keys: Tensor
    prompt_values: Tensor
    keys: Tensor
    values: Tensor


class KVCache:
    """A row's own span starts with its prompt's last token, so that its first step is like any other.

    No tensor here ever moves, which lets a CUDA graph read them.
    """

    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self.capacity, self.device = capacity, device
        self.layers: list[_Layer] = []
        self.by_row = torch.zeros(4, capacity.rows, dtype=torch.long, device=device)
        self.prompt, self.number, self.shared, self.written = self.by_row
        """Each row's seat, and how many tokens it has in its prompt's span and in its own."""
        self.seated = self.prompt.new_zeros(capacity.prompts, capacity.group)
        """The row in each seat."""

    def layer(self, index: int, key: Tensor, value: Tensor) -> _Layer:
        """Allocated on first use, when its shapes are known."""
        if index == len(self.layers):
            prompts, prompt_length, _, rows, length = self.capacity
            spans = ((prompts, prompt_length), (rows, length))
            parts = (x.new_zeros(n, x.shape[1], size, x.shape[2]) for n, size in spans for x in (key, value))
            self.layers.append(_Layer(*parts))
        return self.layers[index]

    def seat(self, seats: Sequence[Seat], prompt_lengths: Sequence[int], written: Sequence[int]) -> None:
        """Describe the first rows. The others idle at position 0, and what they compute is ignored."""
        table = torch.tensor(
            [*zip(*seats, strict=True), [n - 1 for n in prompt_lengths], written], device="cpu"
        )
        self.by_row.copy_(torch.nn.functional.pad(table, (0, self.capacity.rows - len(seats))))
        rows = torch.arange(len(seats), device=self.device)
        self.seated.zero_()[self.prompt[rows], self.number[rows]] = rows

    def move(self, source: int, target: int, length: int) -> None:
        """Close the gap that a finished row leaves when none is waiting."""
        for layer in self.layers:
            for spans in (layer.keys, layer.values):
                spans[target, :, :length] = spans[source, :, :length]


class Prefill(Packed):
    """The layout of a pass over prompts, given by their slots, which stores their keys and values there."""

    def __init__(self, cache: KVCache, prompts: Mapping[int, list[int]]) -> None:
        tokens, spans = lay_out([*prompts.values()])
        super().__init__(spans, cache.device)
        self.cache, self.calls, self.tokens = cache, count(), cache.prompt.new_tensor(tokens)
        owners = cache.prompt.new_tensor([slot for slot, prompt in prompts.items() for _ in prompt])
        self.sources = self._joined([part for span in spans[1:] for part in span.parts])
        self.places = (owners, slice(None), self.positions[self.sources])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        layer, sources = self.cache.layer(next(self.calls), key, value), self.sources
        layer.prompt_keys[self.places], layer.prompt_values[self.places] = key[sources], value[sources]
        return super().attend(query, key, value, rule)


class Decode:
    """The layout of one more token in each of the first `rows`, whose own spans stay within `length`.

    The queries of a group are multiplied by its prompt's keys together, so those are read once.
    """

    def __init__(self, cache: KVCache, rows: int, length: int) -> None:
        self.cache, self.rows, self.length, self.calls = cache, rows, length, count()
        shared, written = cache.shared[:rows, None], cache.written[:rows, None]
        self.positions = (shared + written)[:, 0]
        self.places = (torch.arange(rows, device=cache.device), slice(None), written[:, 0])
        before, own = (torch.arange(n, device=cache.device) for n in (cache.capacity.prompt_length, length))
        distances = torch.where(before < shared, shared + written - before, -1), written - own
        self.distances = torch.cat(distances, 1)[:, None]
        self.biases: dict[int | None, Tensor] = {}
        self.orders: dict[int, tuple[Tensor, Tensor]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        layer = self.cache.layer(next(self.calls), key, value)
        layer.keys[self.places], layer.values[self.places] = key, value
        keys, values = (x[: self.rows, :, : self.length].flatten(0, 1) for x in (layer.keys, layer.values))
        if rule.window not in self.biases:
            self.biases[rule.window] = rule.bias(self.distances, torch.float32)

        query = query.reshape(len(keys), -1, query.shape[2])
        products = self._with_prompts(query, layer.prompt_keys.mT), _product(query, keys.mT)
        scores = rule.scores(torch.cat(products, 2)).view(self.rows, -1, self.distances.shape[2])
        weights = scores.add_(self.biases[rule.window]).softmax(2).to(value.dtype)
        shared, own = weights.view(len(keys), -1, weights.shape[2]).tensor_split([-self.length], 2)
        mixed = self._with_prompts(shared, layer.prompt_values).add_(_product(own, values))
        return mixed.to(value.dtype).view(self.rows, -1, value.shape[2])

    def _with_prompts(self, x: Tensor, matrices: Tensor) -> Tensor:
        """Each row's `x` [rows·heads, n, I] times its prompt's `matrices` [prompts, heads, I, O]."""
        cache, heads = self.cache, matrices.shape[1]
        if heads not in self.orders:
            head = torch.arange(heads, device=cache.device)
            prompt, number = cache.prompt[: self.rows, None], cache.number[: self.rows, None]
            by_seat = cache.seated[:, None] * heads + head[:, None]
            by_row = (prompt * heads + head) * cache.capacity.group + number
            self.orders[heads] = by_seat.flatten(), by_row.flatten()
        (by_seat, by_row), matrices = self.orders[heads], matrices.flatten(0, 1)
        found = _product(x.index_select(0, by_seat).view(len(matrices), -1, x.shape[2]), matrices)
        return found.view(len(by_seat), x.shape[1], -1).index_select(0, by_row)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """In float32. A GPU can skip the rounding to half precision."""
    if a.is_cuda and a.dtype != torch.float32:
        return torch.bmm(a, b, out_dtype=torch.float32)
    return torch.bmm(a, b).float()
