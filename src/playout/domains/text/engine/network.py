"""The ways to run a model: over packed tokens if it can, and otherwise over padded rows."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from playout.domains.text.engine.attention import Layout, Packed, Span, lay_out
from playout.domains.text.engine.head import Head
from playout.domains.text.engine.layers import ROW_STEP


class Group(NamedTuple):
    prompt: list[int]
    continuations: list[list[int]]


class Padded(NamedTuple):
    """Texts padded on the left."""

    tokens: Tensor
    """[B, L]"""
    real: Tensor
    """Bool [B, L]: False on padding. No token id is set aside to mean padding."""

    @classmethod
    def of(cls, texts: Sequence[list[int]], device: torch.device) -> "Padded":
        longest = max(map(len, texts))
        tokens = torch.tensor([[-1] * (longest - len(text)) + text for text in texts], device=device)
        return cls(tokens.clamp(min=0), tokens >= 0)

    def extended(self, tokens: Tensor) -> "Padded":
        real = torch.cat([self.real, torch.ones_like(tokens, dtype=torch.bool)], 1)
        return Padded(torch.cat([self.tokens, tokens], 1), real)


@dataclass(frozen=True)
class Network:
    """A model with what `probe` found out about it. Its passes give states, which `head` makes logits of."""

    model: PreTrainedModel
    head: Head
    trunk: str = ""
    """The name of the part whose output the head takes, if there is one."""
    dtype: torch.dtype = torch.float32
    """Of the products."""
    packs_up_to: float = 0
    """The longest text that a packed pass gets right."""
    pads: bool = False
    """Whether padded rows, and decoding from the model's own cache, come out right."""
    rope_switch: float = math.inf
    """LongRoPE turns every position otherwise in a text that is longer than this."""

    @property
    def device(self) -> torch.device:
        return self.model.device

    def precision(self) -> torch.autocast:
        """The context for passes and for the head."""
        half = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if half else None, half, cache_enabled=False)

    def packed(self, tokens: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        """[N] to [N, H]"""
        # transformers builds no mask if it is given one of four dimensions.
        inputs = {"position_ids": positions[:, None], "attention_mask": tokens.new_empty(0, 0, 0, 0)}
        found = self._part(input_ids=tokens[:, None], **inputs, use_cache=False, layout=layout)
        return found.last_hidden_state[:, 0]

    def padded(
        self, texts: Padded, keep: int, cache: Any = None, use_cache: bool = False
    ) -> tuple[Tensor, Any]:
        """The states [B, keep, H] at the last positions, and a cache. One that is given covers the others."""
        new = slice(None) if cache is None else slice(-keep, None)
        offered = {
            "attention_mask": texts.real.long(),
            "position_ids": (texts.real.cumsum(1) - 1).clamp(min=0)[:, new],
            "cache": cache,
            "use_cache": use_cache,
            "logits_to_keep": keep,
        }
        accepted = offered.keys() & inspect.signature(self._part.forward).parameters
        options = {name: offered[name] for name in accepted} | {"output_hidden_states": not self.trunk}
        found = self._part(input_ids=texts.tokens[:, new], **options)
        parts = [found.last_hidden_state] if self.trunk else [found.hidden_states[-1], found.logits]
        return torch.cat([x[:, -keep:] for x in parts], 2), found.cache if use_cache else None

    def unpadded(self, texts: Padded, keep: int) -> Tensor:
        """The plain twin of `padded`: each length of text on its own."""
        lengths = texts.real.sum(1)
        groups = {n: (lengths == n).nonzero()[:, 0] for n in lengths.unique().tolist()}
        parts = [self.padded(Padded(*(x[rows, -n:] for x in texts)), keep)[0] for n, rows in groups.items()]
        return torch.cat(parts)[torch.cat([*groups.values()]).argsort()]

    def states(self, groups: Sequence[Group]) -> Tensor:
        """[N, H]: for each continuation in turn, the states after its prompt and after each of its tokens.

        Each is what the text up to there would give alone, which for LongRoPE takes two passes.
        """
        if _longest(groups) <= self.rope_switch:
            return self._states(groups)
        short, long, early, late = [], [], [], []
        for prompt, continuations in groups:
            room = int(self.rope_switch) - len(prompt)
            short.append(Group(prompt, [tokens[:room] for tokens in continuations if room >= 0]))
            long.append(Group(prompt, [tokens for tokens in continuations if len(tokens) > room]))
            early += [n <= room for tokens in continuations for n in range(len(tokens) + 1)]
            late += [n > room for tokens in long[-1].continuations for n in range(len(tokens) + 1)]
        found = self._states(long)[torch.tensor(late, device=self.device)]
        if not any(early):
            return found
        order = torch.tensor(early, device=self.device).logical_not().argsort(stable=True)
        return torch.cat([self._states(short), found])[order.argsort()]

    def _states(self, groups: Sequence[Group]) -> Tensor:
        groups = [group for group in groups if group.continuations]
        if _longest(groups) > self.packs_up_to:
            return self._padded_states(groups)
        (tokens, spans), wanted = lay_out([group.prompt for group in groups]), []
        for group, prompt in zip(groups, spans[1:], strict=True):
            for continuation in group.continuations:
                own = range(len(tokens), len(tokens) + len(continuation))
                spans.append(Span(own, prompt.parts))
                tokens += continuation
                wanted += [prompt.own[-1], *own]
        spare = -len(tokens) % ROW_STEP if self.device.type == "cpu" else 0  # oneDNN compiles for each size
        layout = Packed(spans, self.device, spare)
        found = self.packed(torch.tensor(tokens + [0] * spare, device=self.device), layout.positions, layout)
        return found.index_select(0, torch.tensor(wanted, device=self.device))

    def _padded_states(self, groups: Sequence[Group]) -> Tensor:
        """These are padded on the right, which is harmless to any causal model."""
        rows = [(len(prompt) - 1, prompt + x) for prompt, continuations in groups for x in continuations]
        longest, skipped = _longest(groups), min(first for first, _ in rows)
        tokens = torch.tensor([text + [0] * (longest - len(text)) for _, text in rows], device=self.device)
        found, _ = self.padded(Padded(tokens, torch.ones_like(tokens, dtype=torch.bool)), longest - skipped)
        parts = zip(found, rows, strict=True)
        return torch.cat([row[first - skipped : len(text) - skipped] for row, (first, text) in parts])

    @property
    def _part(self) -> nn.Module:
        return self.model.get_submodule(self.trunk)


def _longest(groups: Sequence[Group]) -> int:
    return max(len(prompt) + len(x) for prompt, continuations in groups for x in continuations)
