"""Attention over texts laid end to end, with no padding, and with each prompt and their common start once.

It is the one part of a model that is replaced. The model is given N tokens as N texts of one token,
with their positions and a `Layout`, which transformers hands on to the function registered here.
Only the layout knows which token may see which. Without one, the model attends as usual.
"""

import inspect
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from playout.domains.text.data.template import shared_length

try:
    from torch.nn.attention.varlen import varlen_attn

    _VARLEN = "enable_gqa" in inspect.signature(varlen_attn).parameters
except ImportError:  # before torch 2.10
    _VARLEN = False

NAME = "playout"
_PADDING = {"cpu": 2**13, "other": 2**20}
"""The padded pairs of a query and a key that cost about as much as one more call."""


class Rule(NamedTuple):
    """How a layer attends."""

    scale: float
    window: int | None = None
    """How many tokens each one sees, counting itself."""
    cap: float | None = None
    """Scores become cap·tanh(score / cap)."""

    def scores(self, products: Tensor) -> Tensor:
        return (
            products * self.scale
            if self.cap is None
            else (products * (self.scale / self.cap)).tanh() * self.cap
        )

    def bias(self, distance: Tensor, dtype: torch.dtype) -> Tensor:
        """Zero for a key that is seen from `distance` tokens after it, and otherwise minus infinity."""
        unseen = distance < 0 if self.window is None else (distance < 0) | (distance >= self.window)
        return torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, -torch.inf)


class Layout(Protocol):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        """Each is [N, heads, D], as is the result. Layers call this in their order."""


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Layout | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    rule = Rule(scale, options.get("sliding_window"), options.get("softcap"))
    if layout is not None:
        if extra := [name for name, x in options.items() if isinstance(x, Tensor) and name != "position_ids"]:
            raise NotImplementedError(f"attention with {extra[0]}")
        query, key = query.to(value.dtype), key.to(value.dtype)
        return layout.attend(query.squeeze(2), key.squeeze(2), value.squeeze(2), rule)[:, None], None
    if rule.cap is None:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    if attention_mask is None:
        places = torch.arange(key.shape[2], device=key.device)
        attention_mask = places <= places[-query.shape[2] :, None]
    bias = torch.where(attention_mask, 0, torch.finfo(torch.float32).min)  # padding may see nothing
    return _dense(query, key, value, bias, rule).transpose(1, 2).contiguous(), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])


def _dense(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, rule: Rule) -> Tensor:
    """[B, heads, L, D]"""
    if not query.is_cpu or rule.cap:  # no kernel there takes both a mask and shared heads
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    if rule.cap:
        return (rule.scores((query @ key.mT).float()) + bias).softmax(-1).to(value.dtype) @ value
    return nn.functional.scaled_dot_product_attention(
        query, key, value, bias, scale=rule.scale, enable_gqa=query.shape[1] != key.shape[1]
    )


class Span(NamedTuple):
    """The places of some consecutive tokens in a pass, and of the earlier parts of their text."""

    own: range
    earlier: tuple[range, ...] = ()

    @property
    def parts(self) -> tuple[range, ...]:
        """The places of its text so far, in order."""
        return (*self.earlier, self.own)

    @property
    def position(self) -> int:
        """Of its first token, within its text."""
        return sum(map(len, self.earlier))

    @property
    def keys(self) -> int:
        return self.position + len(self.own)


def common_start(prompts: Sequence[list[int]]) -> int:
    """How many tokens they all begin with, such as a system message. Each keeps one of its own."""
    first, last = min(prompts), max(prompts)
    return min(shared_length(first, last), min(map(len, prompts)) - 1) if len(prompts) > 1 else 0


def lay_out(prompts: Sequence[list[int]]) -> tuple[list[int], list[Span]]:
    """Their tokens end to end, with their common start once. Its span comes first, and then one for each."""
    start = range(common_start(prompts))
    tokens, spans = prompts[0][: len(start)], [Span(start)]
    for prompt in prompts:
        spans.append(Span(range(len(tokens), len(tokens) + len(prompt) - len(start)), (start,)))
        tokens += prompt[len(start) :]
    return tokens, spans


class Packed:
    """The layout of `spans`, which follow one another. Some `spare` tokens may end the pass, to no effect."""

    def __init__(self, spans: Sequence[Span], device: torch.device, spare: int = 0) -> None:
        self.spans, self.device, self.spare = [span for span in spans if span.own], device, [range(1)] * spare
        self.biases: dict[int | None, list[Tensor]] = {}

    @property
    def positions(self) -> Tensor:
        return self._joined([range(span.position, span.keys) for span in self.spans] + self.spare)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        if rule.cap is None and _has_varlen(query, value):
            return self._varlen(query, key, value, rule)
        if rule.window not in self.biases:
            self.biases[rule.window] = [
                rule.bias(_distances(x, self.device), query.dtype) for x in self._batches
            ]
        (queries, keys, places), biases, parts = self._padded, self.biases[rule.window], []
        inputs = [
            x.index_select(0, index).split([len(bias) * bias.shape[axis] for bias in biases])
            for x, index, axis in ((query, queries, 2), (key, keys, 3), (value, keys, 3))
        ]
        for bias, *each in zip(biases, *inputs, strict=True):
            q, k, v = (x.unflatten(0, (len(bias), -1)).transpose(1, 2) for x in each)
            parts.append(_dense(q, k, v, bias, rule).transpose(1, 2).flatten(0, 1))
        return torch.cat(parts).index_select(0, places)

    def _varlen(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        """FlashAttention aligns a span's last query with its last key, so the earlier keys go in front."""
        keys, *bounds = self._ragged
        key, value = key.index_select(0, keys), value.index_select(0, keys)
        window = (rule.window - 1 if rule.window else -1, 0)
        return varlen_attn(query, key, value, *bounds, scale=rule.scale, window_size=window, enable_gqa=True)  # type: ignore[return-value]

    @cached_property
    def _ragged(self) -> tuple[Any, ...]:
        """The token at each place among the keys, where each span starts, and the longest."""
        queries, keys = [len(span.own) for span in self.spans], [span.keys for span in self.spans]
        starts = ([*accumulate(x, initial=0)] for x in (queries, keys))
        query_starts, key_starts = (torch.tensor(x, dtype=torch.int32, device=self.device) for x in starts)
        places = self._joined([part for span in self.spans for part in span.parts])
        return places, query_starts, key_starts, max(queries), max(keys)

    @cached_property
    def _batches(self) -> list[list[Span]]:
        """Without such a kernel, spans of like size are padded to share a call."""
        return [*_alike(self.spans, _PADDING["cpu" if self.device.type == "cpu" else "other"])]

    @cached_property
    def _padded(self) -> tuple[Tensor, Tensor, Tensor]:
        """The token at each place among the padded queries and keys, and each token's place as a query."""
        queries, keys, places, count = [], [], {}, 0
        for batch in self._batches:
            height, width = _size(batch)
            for span in batch:
                queries += [span.own, range(height - len(span.own))]
                keys += [*span.parts, range(width - span.keys)]
                places[span], count = range(count, count + len(span.own)), count + height
        return (
            self._joined(queries),
            self._joined(keys),
            self._joined([places[span] for span in self.spans] + self.spare),
        )

    def _joined(self, parts: Sequence[range]) -> Tensor:
        return torch.cat([torch.arange(x.start, x.stop, device="cpu") for x in parts]).to(self.device)


def _size(batch: Sequence[Span]) -> tuple[int, int]:
    return max(len(span.own) for span in batch), max(span.keys for span in batch)


def _alike(spans: Sequence[Span], padding: int) -> Iterator[list[Span]]:
    batch: list[Span] = []
    used = 0
    for span in sorted(spans, key=lambda span: (span.keys, len(span.own))):
        height, width = _size([*batch, span])
        if height * width * (len(batch) + 1) > used + len(span.own) * span.keys + padding:
            yield batch
            batch, used = [], 0
        batch.append(span)
        used += len(span.own) * span.keys
    yield batch


def _distances(batch: Sequence[Span], device: torch.device) -> Tensor:
    """[spans, 1, queries, keys]: how far each key lies before each query. Padding repeats the last query."""
    queries, keys = (torch.arange(size, device=device, dtype=torch.int32) for size in _size(batch))
    first, last = queries.new_tensor([[span.position, span.keys - 1] for span in batch]).T[..., None]
    return (first + queries).minimum(last)[:, None, :, None] - keys


def _has_varlen(query: Tensor, value: Tensor) -> bool:
    width = query.shape[-1]
    suits = query.dtype == torch.bfloat16 and width == value.shape[-1] <= 256 and width % 8 == 0
    return suits and query.is_cuda and _VARLEN and torch.cuda.get_device_capability(query.device) >= (8, 0)
