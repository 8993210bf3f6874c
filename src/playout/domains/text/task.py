"""Writing a response, as a task: each action is a token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from playout.core.episodes import sequences
from playout.core.types import Episodes, Step
from playout.domains.text.queries import Query, decode

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

_CONTEXT = 8  # tokens of the query that are decoded with a response


@dataclass(frozen=True)
class TextTask:
    """The state counts the tokens written, and the observation is the last token. There is no reward."""

    horizon: int
    stop_tokens: Sequence[int] = ()
    """Tokens that end a response, and are its last."""

    def reset(self, queries: list[Query], rng: torch.Generator) -> Step:
        return Step(0, torch.tensor([query.tokens[-1] for query in queries], device=rng.device))

    def step(self, written: int, token: Tensor, rng: torch.Generator) -> Step:
        ended = torch.isin(token, token.new_tensor(self.stop_tokens)) | (written + 1 == self.horizon)
        return Step(written + 1, token, terminated=ended)


def episodes_of(
    task: TextTask,
    queries: list[Query],
    problem: Tensor,
    tokens: Tensor,
    logprobs: Tensor,
    temperature: float,
) -> Episodes:
    """What `rollout` would give for `tokens` [B, T] that were drawn elsewhere. A stop token ends a row."""
    stops = torch.isin(tokens, tokens.new_tensor(task.stop_tokens))
    valid = stops.cumsum(1) <= stops
    valid, tokens, logprobs = (x[:, : int(valid.sum(1).max())] for x in (valid, tokens, logprobs))
    first = tokens.new_tensor([query.tokens[-1] for query in queries])[problem, None]
    return Episodes(
        problems=queries,
        problem=problem,
        obs=torch.cat([first, tokens[:, :-1]], 1).where(valid, 0),
        legal=None,
        actions=tokens.where(valid, 0),
        logprobs=logprobs.where(valid, 0),
        rewards=logprobs.new_zeros(valid.shape),
        values=None,
        valid=valid,
        truncated=valid.new_zeros(len(valid)),
        bootstrap=logprobs.new_zeros(len(valid)),
        temperature=temperature,
    )


def written(episodes: Episodes) -> list[tuple[Query, list[int]]]:
    """Each episode's query, and the tokens of its response."""
    rows = zip(episodes.problem.tolist(), sequences(episodes), strict=True)
    return [(episodes.problems[problem], [*actions]) for problem, actions in rows]


@dataclass(frozen=True)
class Detokenizer:
    """Turns a task's episodes back into text."""

    task: TextTask
    tokenizer: "Tokenizer"

    def response(self, query: Query, tokens: list[int]) -> str:
        """Decoded after the end of its query, since some tokenisers drop a text's first space."""
        tokens, context = [t for t in tokens if t not in self.task.stop_tokens], query.tokens[-_CONTEXT:]
        before, whole = decode(self.tokenizer, context), decode(self.tokenizer, context + tokens)
        return whole.removeprefix(before) if whole.startswith(before) else decode(self.tokenizer, tokens)

    def columns(self, episodes: Episodes) -> dict[str, list[Any]]:
        pairs = written(episodes)
        return {
            "problem": [query.row for query, _ in pairs],
            "query": [query.text for query, _ in pairs],
            "response": [self.response(*pair) for pair in pairs],
            "query_tokens": [query.tokens for query, _ in pairs],
        }

    def show(self, episodes: Episodes, row: int) -> str:
        [(query, tokens)] = written(episodes.select(torch.tensor([row])))
        texts = (query.text, self.response(query, tokens))
        return "\n".join(["=" * 80, *(text.replace("\n", "⏎") for text in texts)])
