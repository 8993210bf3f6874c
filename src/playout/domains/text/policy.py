"""A Hugging Face causal language model as a policy, run through its own `forward`."""

import inspect
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from playout.core.batch import take
from playout.core.types import Episodes, Output, Scores
from playout.domains.text.packing import FastLayers
from playout.domains.text.prompts import Query
from playout.runtime.errors import InputError

log = logging.getLogger(__name__)

_LOGITS_AT_ONCE = 2**25  # 128 MB of them


class _Context(NamedTuple):
    """The text so far, padded on the left."""

    tokens: Tensor
    """[B, L]"""
    real: Tensor
    """Bool [B, L]: False on padding. No token id is set aside to mean padding."""

    def extended(self, tokens: Tensor) -> "_Context":
        real = torch.cat([self.real, torch.ones_like(tokens, dtype=torch.bool)], 1)
        return _Context(torch.cat([self.tokens, tokens], 1), real)


class _Memory(NamedTuple):
    context: _Context
    cache: Any
    first: Output | None
    """The output for the first token, which comes with the pass over the query."""


class LanguagePolicy(nn.Module):
    """Decodes from a key-value cache over left-padded queries.

    A model that gives other answers that way (one with no such cache, or that ignores
    positions or masks) is noticed at the start, and run without cache or padding.
    """

    def __init__(self, model: PreTrainedModel, *, value_head: bool = False) -> None:
        super().__init__()
        self.model = model.eval()
        self.accepts = set(inspect.signature(model.forward).parameters)
        self.vocabulary: int = model.config.get_text_config().vocab_size
        self.fast_layers = FastLayers()
        self.value_head: nn.Linear | None = None
        self.cached = self._cache_is_exact()
        if value_head:
            self.value_head = nn.Linear(model.config.get_text_config().hidden_size, 1, device=model.device)
            nn.init.zeros_(self.value_head.weight)
            nn.init.zeros_(self.value_head.bias)

    def begin(self, queries: list[Query]) -> _Memory:
        self.fast_layers.refresh(self.model)
        context = self._pad([query.tokens for query in queries])
        first, cache = self._next(context, None)
        return _Memory(context, cache, first)

    def step(self, memory: _Memory, token: Tensor) -> tuple[Output, _Memory]:
        if memory.first is not None:
            return memory.first, memory._replace(first=None)
        context = memory.context.extended(token[:, None])
        output, cache = self._next(context, memory.cache)
        return output, _Memory(context, cache, None)

    def select(self, memory: _Memory, rows: Tensor) -> _Memory:
        if memory.cache is not None:
            memory.cache.reorder_cache(rows)
        return _Memory(take(memory.context, rows), memory.cache, take(memory.first, rows))

    def score(self, episodes: Episodes) -> Scores:
        """A few episodes at a time, recomputed in the backward pass, so their logits never exist together."""
        rows = torch.arange(len(episodes), device=episodes.valid.device)
        chunks = rows.split(max(_LOGITS_AT_ONCE // (episodes.valid.shape[1] * self.vocabulary), 1))
        if len(chunks) == 1:
            return self._score(episodes)
        parts = [checkpoint(self._score, episodes.select(chunk), use_reentrant=False) for chunk in chunks]
        return Scores(*(None if field[0] is None else torch.cat(field) for field in zip(*parts, strict=True)))  # type: ignore[arg-type]

    def _score(self, episodes: Episodes) -> Scores:
        queries = self._pad([query.tokens for query in take(episodes.problems, episodes.problem)])
        context, steps = queries.extended(episodes.actions[:, :-1]), episodes.valid.shape[1]
        output = self._run(context, steps)[0] if self.cached else self._run_unpadded(context, steps)
        return Scores.from_logits(output.logits, episodes, output.value)

    def _next(self, context: _Context, cache: Any) -> tuple[Output, Any]:
        with self.fast_layers.installed():
            if self.cached:
                output, cache = self._run(context, 1, cache, use_cache=True)
            else:
                output = self._run_unpadded(context, 1)
        return Output(output.logits[:, 0], None if output.value is None else output.value[:, 0]), cache

    def _run(
        self, context: _Context, keep: int, cache: Any = None, use_cache: bool = False
    ) -> tuple[Output, Any]:
        """Outputs [B, keep, ...] at the last `keep` positions. A `cache` covers all tokens but the last."""
        new = slice(None) if cache is None else slice(-1, None)
        offered = {
            "attention_mask": context.real.long(),
            "position_ids": (context.real.cumsum(1) - 1).clamp(min=0)[:, new],
            "cache": cache,
            "use_cache": use_cache,
            "logits_to_keep": keep,
        }
        result = self.model(
            input_ids=context.tokens[:, new],
            output_hidden_states=self.value_head is not None,
            **{name: value for name, value in offered.items() if name in self.accepts},
        )
        value = self.value_head(result.hidden_states[-1][:, -keep:])[..., 0] if self.value_head else None
        return Output(result.logits[:, -keep:], value), result.cache if use_cache else None

    def _run_unpadded(self, context: _Context, keep: int) -> Output:
        """The plain twin of `_run`: each length of text on its own."""
        lengths = context.real.sum(1)
        groups = {n: (lengths == n).nonzero()[:, 0] for n in lengths.unique().tolist()}
        parts = [self._run(_Context(*(x[rows, -n:] for x in context)), keep)[0] for n, rows in groups.items()]
        values = [part.value for part in parts if part.value is not None]
        joined = Output(torch.cat([part.logits for part in parts]), torch.cat(values) if values else None)
        return take(joined, torch.cat([*groups.values()]).argsort())

    def _pad(self, texts: Sequence[list[int]]) -> _Context:
        longest, device = max(map(len, texts)), self.model.device
        tokens = torch.tensor([[-1] * (longest - len(text)) + text for text in texts], device=device)
        return _Context(tokens.clamp(min=0), tokens >= 0)

    @torch.no_grad()
    def _cache_is_exact(self) -> bool:
        a, b, c = (self.vocabulary * n // 4 for n in (1, 2, 3))
        context = self._pad([[a, b, c, a, b], [c, b]])
        swap = torch.tensor([1, 0], device=self.model.device)
        longer, other = (take(context, swap).extended(swap[:, None] + token) for token in (a, c - 1))
        plain = self._run_unpadded(longer, 2).logits
        tolerance = 1e-3 * float(plain.std())
        if (self._run_unpadded(other, 2).logits[:, 0] - plain[:, 0]).abs().max() > tolerance:
            raise InputError(f"{self.model.name_or_path} is not a causal model: it looks at later tokens")
        try:
            _, cache = self._run(context, 1, use_cache=True)
            cache.reorder_cache(swap)
            fast = self._run(longer, 1, cache, use_cache=True)[0].logits
            if (fast[:, 0] - plain[:, 1]).abs().max() <= tolerance:
                return True
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            log.debug("decoding from a cache failed", exc_info=True)
        log.warning(
            "%s cannot decode padded texts from a cache; sampling will be slow", type(self.model).__name__
        )
        return False
