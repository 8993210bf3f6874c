"""A `PassFail` task as a task and a policy: write tokens one at a time, then ask the verifier."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from playout.core.batch import take
from playout.core.buffers import Solution
from playout.core.types import Episodes, Output, Scores, Step
from playout.domains.custom.cases import Case, Rules
from playout.nn.seq2seq import Memory, Seq2Seq


class Cases(NamedTuple):
    """A batch of problems."""

    context: Tensor
    """[P, L], the numbers of their words, padded with 0."""
    cases: list[Case]
    digests: list[str]
    """A hash of each, by which a run knows its own problems."""


class WritingTask:
    """The observation is the last token written, or -1 before the first."""

    def __init__(self, rules: Rules) -> None:
        self.horizon, self.actions = rules.given.max_length, len(rules.vocabulary)

    def reset(self, problems: Cases, rng: torch.Generator) -> Step:
        nothing = torch.full((len(problems.cases),), -1, device=rng.device)
        return self._view([(case, ()) for case in problems.cases], nothing)

    def step(self, drafts: list[tuple[Case, Solution]], action: Tensor, rng: torch.Generator) -> Step:
        pairs = zip(drafts, action.tolist(), strict=True)
        return self._view([(case, (*written, token)) for (case, written), token in pairs], action)

    def _view(self, drafts: list[tuple[Case, Solution]], last: Tensor) -> Step:
        following = [case.following(written) for case, written in drafts]
        rows = bytearray().join(_flags(allowed, self.actions) for allowed in following)
        legal = torch.frombuffer(rows, dtype=torch.bool).view(-1, self.actions).to(last.device)
        passed = [
            not more and case.passes(written) for (case, written), more in zip(drafts, following, strict=True)
        ]
        return Step(drafts, last, legal, reward=legal.new_tensor(passed), terminated=~legal.any(1))


@lru_cache(maxsize=4096)
def _flags(allowed: Solution, actions: int) -> bytes:
    flags = bytearray(actions)
    for action in allowed:
        flags[action] = True
    return bytes(flags)


class WritingPolicy(nn.Module):
    """An autoregressive encoder-decoder.

    `lexicon` is a hash of the words and tokens that its numbers stand for. It is stored with the
    weights, which would be nonsense under any other.
    """

    def __init__(self, words: int, actions: int, width: int, lexicon: str) -> None:
        super().__init__()
        self.network, self.lexicon = (
            Seq2Seq(words, actions, width, autoregressive=True),
            bytes.fromhex(lexicon),
        )

    def begin(self, problems: Cases) -> Memory:
        return self.network.encode(problems.context[:, : int((problems.context > 0).sum(1).max())])

    def step(self, memory: Memory, last: Tensor) -> tuple[Output, Memory]:
        logits, memory = self.network.decode(memory, last[:, None])
        return Output(logits[:, 0]), memory

    def score(self, episodes: Episodes) -> Scores:
        memory = take(self.begin(episodes.problems), episodes.problem)
        return Scores.from_logits(self.network.decode(memory, episodes.obs)[0], episodes)

    def get_extra_state(self) -> Tensor:
        return torch.tensor([*self.lexicon], dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        if state.tolist() != [*self.lexicon]:
            raise RuntimeError("the vocabulary, or the words of the training problems, have changed")
