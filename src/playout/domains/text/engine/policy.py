"""A Hugging Face causal language model as a policy."""

import sys
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from playout.core.backend import CPU, Backend
from playout.core.batch import take
from playout.core.episodes import sequences
from playout.core.types import Episodes, Output, Scores
from playout.domains.text.data.queries import Query
from playout.domains.text.engine.attention import common_start
from playout.domains.text.engine.layers import checkpointing
from playout.domains.text.engine.memory import token_budget
from playout.domains.text.engine.network import Group, Padded
from playout.domains.text.engine.probe import probe
from playout.domains.text.task import notes
from playout.errors import out_of_memory


class _Memory(NamedTuple):
    texts: Padded
    cache: Any
    first: Output | None
    """The output for the first token, which comes with the pass over the query."""


class _Size(NamedTuple):
    problem: int
    prompt: int
    response: int
    """Less its last token, which nothing is predicted from."""
    common: int
    """The start of the prompt that all the others have too."""


def _sizes(episodes: Episodes) -> list[_Size]:
    prompts = {problem: episodes.problems[problem].tokens for problem in episodes.problem.tolist()}
    rows = zip(episodes.problem.tolist(), episodes.lengths.tolist(), notes(episodes), strict=True)
    common = common_start([*prompts.values()])
    return [
        _Size(problem, len(prompts[problem]), length - 1 + sum(map(len, note.shown.values())), common)
        for problem, length, note in rows
    ]


class LanguagePolicy(nn.Module):
    """Scores a batch in one pass, with no padding and each prompt once.

    `begin` and `step` are the plain way to play it, and `BuiltInSampler` is the quick one.
    Without `entropy_gradient`, which only an entropy bonus needs, scoring is quicker.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        backend: Backend = CPU,
        *,
        value_head: bool = False,
        entropy_gradient: bool = True,
        max_rows: int = sys.maxsize,
        max_tokens: int | None = None,
    ) -> None:
        super().__init__()
        with out_of_memory(f"in loading {model.name_or_path}; use --dtype bfloat16, or a smaller model"):
            self.model, self.network = model, probe(model.to(backend.device), backend.dtype)
        self.entropy_gradient = entropy_gradient
        self.max_rows, self.max_tokens = max_rows, max_tokens or token_budget(model, backend.dtype)
        self.filled = 1.0
        """The share of `max_tokens` up to which texts are put together in a training pass."""
        self.value_head: nn.Linear | None = None
        if value_head:
            self.value_head = nn.Linear(self.network.head.width, 1, device=model.device)
            nn.init.zeros_(self.value_head.weight)
            nn.init.zeros_(self.value_head.bias)

    def begin(self, queries: list[Query]) -> _Memory:
        texts = Padded.of([query.tokens for query in queries], self.model.device)
        first, cache = self._next(texts, None)
        return _Memory(texts, cache, first)

    def step(self, memory: _Memory, token: Tensor) -> tuple[Output, _Memory]:
        if memory.first is not None:
            return memory.first, memory._replace(first=None)
        texts = memory.texts.extended(token[:, None])
        output, cache = self._next(texts, memory.cache)
        return output, _Memory(texts, cache, None)

    def select(self, memory: _Memory, rows: Tensor) -> _Memory:
        if memory.cache is not None:
            memory.cache.reorder_cache(rows)
        return _Memory(take(memory.texts, rows), memory.cache, take(memory.first, rows))

    def score(self, episodes: Episodes) -> Scores:
        """More than `max_tokens` are scored with activation checkpointing."""
        texts, wanted, count = [], list[int](), 0
        for note, actions in zip(notes(episodes), sequences(episodes), strict=True):
            text, places = note.spliced(actions)
            texts.append(text[:-1])
            wanted += [count + place for place in places]
            count += len(text)
        groups = [
            Group(episodes.problems[problem].tokens, [text for _, text in group])
            for problem, group in groupby(
                zip(episodes.problem.tolist(), texts, strict=True), lambda row: row[0]
            )
        ]
        network, too_large = self.network, self._cost(_sizes(episodes)) > self.max_tokens
        with network.precision(), checkpointing(too_large and torch.is_grad_enabled()):
            states, tokens = network.states(groups), episodes.flatten(episodes.actions)
            states = states if len(wanted) == count else states[tokens.new_tensor(wanted)]
            logprobs, entropy = network.head.score(
                states, tokens, episodes.temperature, self.entropy_gradient
            )
        values = self._values(states)
        return Scores(
            episodes.pad(logprobs), episodes.pad(entropy), None if values is None else episodes.pad(values)
        )

    @torch.no_grad()
    def logprobs(self, episodes: Episodes) -> Tensor:
        """[B, T], found a micro-batch at a time."""
        parts = self.micro_batches(episodes, torch.arange(len(episodes), device=episodes.valid.device))
        return torch.cat([self.score(episodes.select(rows)).logprobs for rows in parts])

    def micro_batches(self, episodes: Episodes, rows: Tensor, whole: bool = False) -> list[Tensor]:
        """Cut `rows` into runs within `max_rows` and `max_tokens`.

        A group is cut only if it is too large, and not even then if it must stay `whole`.
        """
        sizes, batches = _sizes(episodes), [list[_Size]()]
        for _, group in groupby((sizes[row] for row in rows.tolist()), lambda size: size.problem):
            for run in [[*group]] if whole else self._runs([*group]):
                if batches[-1] and not self._fits(batches[-1] + run):
                    batches.append([])
                batches[-1] += run
        return [*rows.split([*map(len, batches)])]

    def _runs(self, group: list[_Size]) -> Iterator[list[_Size]]:
        run = group[:1]
        for size in group[1:]:
            if not self._fits([*run, size]):
                yield run
                run = []
            run.append(size)
        yield run

    def _fits(self, sizes: list[_Size]) -> bool:
        """A pass with no gradient keeps no activations, so it may be larger."""
        budget = self.max_tokens * (self.filled if torch.is_grad_enabled() else 2)
        return len(sizes) <= self.max_rows and self._cost(sizes) <= budget

    def _cost(self, sizes: list[_Size]) -> int:
        """The tokens in a pass, padding included."""
        longest = max(size.prompt + size.response for size in sizes)
        if longest > self.network.packs_up_to:
            return longest * len(sizes)
        prompts = {size.problem: size.prompt - size.common for size in sizes}
        passes = 2 if longest > self.network.rope_switch else 1
        return passes * (sizes[0].common + sum(prompts.values()) + sum(size.response for size in sizes))

    def _next(self, texts: Padded, cache: Any) -> tuple[Output, Any]:
        network, lengths = self.network, texts.real.sum(1)
        shortest, longest = int(lengths.min()), int(lengths.max())
        with network.precision():
            if not network.pads or shortest <= network.rope_switch < longest:
                states, cache = network.unpadded(texts, 1), None
            else:  # on passing LongRoPE's switch, all that is cached is out of date
                cache = None if shortest == network.rope_switch + 1 else cache
                states, cache = network.padded(texts, 1, cache, use_cache=True)
            logits = network.head(states[:, 0])
        return Output(logits, self._values(states[:, 0])), cache

    def _values(self, states: Tensor) -> Tensor | None:
        if self.value_head is None:
            return None
        return self.value_head(states[:, : self.network.head.width].float())[:, 0]
