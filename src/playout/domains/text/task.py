"""Writing a response, as a task: each action is a token."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from playout.core.choose import Choose, Sample
from playout.core.episodes import sequences
from playout.core.rollout import rewarded
from playout.core.types import Episodes, Policy, Reward, Step
from playout.domains.text.data.chat import Messages, plain
from playout.domains.text.data.queries import Query, decode

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

_CONTEXT = 8  # tokens of the query that are decoded with a response


@dataclass
class Note:
    """What an episode of text has besides its actions, which are only the tokens that the policy chose."""

    shown: dict[int, list[int]] = field(default_factory=dict)
    """The tokens of tools, users and the template that come before the action at each of some steps."""
    messages: Messages | None = None
    """All that followed the prompt, if that may be several turns."""
    rewards: dict[str, float] = field(default_factory=dict)
    """Its reward's named parts, before their weights."""
    figures: dict[str, float] = field(default_factory=dict)

    @property
    def named(self) -> dict[str, float]:
        """All its figures, as they are logged."""
        return {f"reward/{name}": x for name, x in self.rewards.items()} | self.figures

    def spliced(self, actions: Sequence[int]) -> tuple[list[int], list[int]]:
        """All the tokens that follow the query, and each action's place among them."""
        tokens, places = list[int](), []
        for step, action in enumerate(actions):
            tokens += self.shown.get(step, ())
            places.append(len(tokens))
            tokens.append(action)
        return tokens, places


def notes(episodes: Episodes) -> list[Note]:
    return episodes._notes or [Note() for _ in range(len(episodes))]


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

    def cut_off(self, episodes: Episodes) -> Tensor:
        """Bool [B]: the response could have stopped, but ran out of room."""
        last = episodes.actions.gather(1, episodes.lengths[:, None] - 1)[:, 0]
        return ~torch.isin(last, last.new_tensor(self.stop_tokens)) & bool(self.stop_tokens)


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
    return _episodes(queries, problem, tokens, logprobs, valid, temperature, [Note() for _ in tokens])


class Transcript(NamedTuple):
    """One episode, of any number of turns."""

    problem: int
    actions: list[int]
    logprobs: list[float]
    note: Note


def transcribed(
    queries: list[Query], transcripts: Sequence[Transcript], device: torch.device, temperature: float = 1.0
) -> Episodes:
    def padded(rows: Iterable[Sequence[float]], dtype: torch.dtype) -> Tensor:
        return pad_sequence([torch.tensor(row, dtype=dtype) for row in rows], batch_first=True).to(device)

    problem, actions, logprobs, kept = zip(*transcripts, strict=True)
    steps = padded(actions, torch.long), padded(logprobs, torch.float32)
    valid = padded(([True] * len(row) for row in actions), torch.bool)
    return _episodes(queries, torch.tensor(problem, device=device), *steps, valid, temperature, [*kept])


def _episodes(
    queries: list[Query],
    problem: Tensor,
    tokens: Tensor,
    logprobs: Tensor,
    valid: Tensor,
    temperature: float,
    notes: list[Note],
) -> Episodes:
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
        _notes=notes,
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

    def response(self, query: Query, tokens: list[int], *, special: bool = True) -> str:
        """Decoded after the end of its query, since some tokenisers drop a text's first space."""
        tokens, context = [t for t in tokens if t not in self.task.stop_tokens], query.tokens[-_CONTEXT:]
        before, whole, alone = (
            decode(self.tokenizer, x, special=special) for x in (context, context + tokens, tokens)
        )
        return whole.removeprefix(before) if whole.startswith(before) else alone

    def responses(self, episodes: Episodes) -> list[str]:
        """Each whole, with any later turns."""
        rows = zip(written(episodes), notes(episodes), strict=True)
        return [plain(note.messages) if note.messages else self.response(*pair) for pair, note in rows]

    def columns(self, episodes: Episodes) -> dict[str, list[Any]]:
        queries = [query for query, _ in written(episodes)]
        return {
            "problem": [query.row for query in queries],
            "query": [query.text for query in queries],
            "response": self.responses(episodes),
            "query_tokens": [query.tokens for query in queries],
        }

    def show(self, episodes: Episodes, row: int) -> str:
        found = self.columns(episodes.select(torch.tensor([row])))
        return "\n".join(["=" * 80, *(found[key][0].replace("\n", "⏎") for key in ("query", "response"))])


@dataclass(eq=False)
class TextRollout:
    """`rollout`, for a sampler that has its own copy of the policy."""

    draw: Callable[[TextTask, list[Query], list[int], Choose, torch.Generator], Episodes]
    """Samples so many responses to each query."""
    shared: Callable[[Reward, Episodes], Tensor] | None = None
    """Divides the rewarding among the ranks, if each has all the episodes."""

    @torch.no_grad()
    def __call__(
        self,
        task: TextTask,
        policy: Policy,
        problems: list[Query],
        *,
        rng: torch.Generator,
        choose: Choose = Sample(),
        samples: int | Tensor = 1,
        reward: Reward | None = None,
    ) -> Episodes:
        drawn = self.draw(
            task, problems, torch.as_tensor(samples).expand(len(problems)).tolist(), choose, rng
        )
        return rewarded(drawn, partial(self.shared, reward) if reward and self.shared else reward)
