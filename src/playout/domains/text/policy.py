"""A Hugging Face causal language model as a policy, run through its own `forward`."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from playout.core.batch import take
from playout.core.types import Episodes, Output, Scores
from playout.domains.text.head import score_tokens
from playout.domains.text.packing import FastLayers, standing_in
from playout.domains.text.queries import Query
from playout.errors import InputError
from playout.io.terminal import logger

log = logger(__name__)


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
    """Decodes from a key-value cache over left-padded queries, and passes over each query once.

    A model that gives other answers that way (one with no such cache, or that ignores
    positions or masks) is noticed at the start, and run without cache or padding.
    Without `entropy_gradient`, which only an entropy bonus needs, scoring is quicker.
    """

    def __init__(
        self, model: PreTrainedModel, *, value_head: bool = False, entropy_gradient: bool = True
    ) -> None:
        super().__init__()
        self.model = model.eval()
        self.accepts = set(inspect.signature(model.forward).parameters)
        self.vocabulary: int = model.config.get_text_config().vocab_size
        self.entropy_gradient = entropy_gradient
        self.fast_layers = FastLayers(model, pack=True)
        self.value_head: nn.Linear | None = None
        self.linear_head = self._head_is_linear()
        self.cached, self.forks = self._try_cache()
        if value_head:
            self.value_head = nn.Linear(self._output_layer.weight.shape[1], 1, device=model.device)
            nn.init.zeros_(self.value_head.weight)
            nn.init.zeros_(self.value_head.bias)

    def begin(self, queries: list[Query]) -> _Memory:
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
        hidden, matrix = episodes.flatten(self._states(episodes)), self._output_layer.weight
        quick = self.linear_head and not (self.entropy_gradient or matrix.requires_grad)
        tokens, frozen = episodes.flatten(episodes.actions), matrix if quick else None
        found = score_tokens(self._logits, hidden, tokens, episodes.temperature, self.vocabulary, frozen)
        values = episodes.pad(self.value_head(hidden)[:, 0]) if self.value_head else None
        return Scores(episodes.pad(found[0]), episodes.pad(found[1]), values)

    def _states(self, episodes: Episodes) -> Tensor:
        """[B, T, H], the hidden state from which each token was predicted."""
        problems, owner = episodes.problem.unique(return_inverse=True)
        queries = self._pad([query.tokens for query in take(episodes.problems, problems)])
        context, steps = take(queries, owner).extended(episodes.actions[:, :-1]), episodes.valid.shape[1]
        if not self.cached:
            return self._run_unpadded(context, steps)
        if not self.forks or len(problems) == len(episodes) or steps == 1:
            return self._run(context, steps)[0]
        first, cache = self._run(queries, 1, use_cache=True)
        cache.reorder_cache(owner)
        return torch.cat([first[owner], self._run(context, steps - 1, cache, use_cache=True)[0]], 1)

    def _next(self, context: _Context, cache: Any) -> tuple[Output, Any]:
        if self.cached:
            hidden, cache = self._run(context, 1, cache, use_cache=True)
        else:
            hidden = self._run_unpadded(context, 1)
        value = self.value_head(hidden[:, 0])[:, 0] if self.value_head else None
        return Output(self._logits(hidden[:, 0]), value), cache

    def _run(
        self, context: _Context, keep: int, cache: Any = None, use_cache: bool = False
    ) -> tuple[Tensor, Any]:
        """What the output layer would be given at the last `keep` positions. A `cache` covers the others."""
        new = slice(None) if cache is None else slice(-keep, None)
        offered = {
            "attention_mask": context.real.long(),
            "position_ids": (context.real.cumsum(1) - 1).clamp(min=0)[:, new],
            "cache": cache,
            "use_cache": use_cache,
            "logits_to_keep": keep,
        }
        states: list[Tensor] = []

        def intercept(hidden: Tensor) -> Tensor:
            states.append(hidden[:, -keep:])
            return hidden[..., :1]

        with standing_in({self._output_layer: intercept}), self.fast_layers.installed():
            accepted = {name: value for name, value in offered.items() if name in self.accepts}
            result = self.model(input_ids=context.tokens[:, new], **accepted)
        return states[0], result.cache if use_cache else None

    def _run_unpadded(self, context: _Context, keep: int) -> Tensor:
        """The plain twin of `_run`: each length of text on its own."""
        lengths = context.real.sum(1)
        groups = {n: (lengths == n).nonzero()[:, 0] for n in lengths.unique().tolist()}
        parts = [self._run(_Context(*(x[rows, -n:] for x in context)), keep)[0] for n, rows in groups.items()]
        return torch.cat(parts)[torch.cat([*groups.values()]).argsort()]

    def _logits(self, hidden: Tensor) -> Tensor:
        """[N, H] to [N, V]. What a model does after its output layer, such as capping, is left to it."""
        with self.fast_layers.installed():
            logits = self._output_layer(hidden)
        if self.linear_head:
            return logits
        with standing_in({self._output_layer: lambda _: logits[None]}):
            return self.model(input_ids=self._pad([[0]]).tokens).logits[0]

    @property
    def _output_layer(self) -> nn.Linear:
        return self.model.get_output_embeddings()

    def _pad(self, texts: Sequence[list[int]]) -> _Context:
        longest, device = max(map(len, texts)), self.model.device
        tokens = torch.tensor([[-1] * (longest - len(text)) + text for text in texts], device=device)
        return _Context(tokens.clamp(min=0), tokens >= 0)

    @torch.no_grad()
    def _head_is_linear(self) -> bool:
        probe = torch.linspace(-100, 100, self.vocabulary, device=self.model.device)[None, None]
        with standing_in({self._output_layer: lambda _: probe.clone()}):
            logits = self.model(input_ids=self._pad([[0]]).tokens).logits
        return type(self._output_layer) is nn.Linear and torch.equal(logits, probe)

    @torch.no_grad()
    def _try_cache(self) -> tuple[bool, bool]:
        """Whether decoding from a cache is exact, and whether gradients can flow back through one too."""
        a, b, c = (self.vocabulary * n // 4 for n in (1, 2, 3))
        context = self._pad([[a, b, c, a, b], [c, b]])
        swap = torch.tensor([1, 0], device=self.model.device)
        longer, other = (take(context, swap).extended(swap[:, None] + token) for token in (a, c - 1))
        plain = self._run_unpadded(longer, 2)
        tolerance = 1e-3 * float(plain.std())
        if (self._run_unpadded(other, 2)[:, 0] - plain[:, 0]).abs().max() > tolerance:
            raise InputError(f"{self.model.name_or_path} is not a causal model: it looks at later tokens")
        try:
            _, cache = self._run(context, 1, use_cache=True)
            cache.reorder_cache(swap)
            if (self._run(longer, 1, cache, use_cache=True)[0][:, 0] - plain[:, 1]).abs().max() <= tolerance:
                # These grow by concatenation; other kinds are written in place.
                return True, all(type(x) in (DynamicLayer, DynamicSlidingWindowLayer) for x in cache.layers)
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            log.debug("decoding from a cache failed", exc_info=True)
        log.warning(
            "%s cannot decode padded texts from a cache; sampling will be slow", type(self.model).__name__
        )
        return False, False
