"""Drawing the responses that labellers are asked about."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from playout.core.backend import Backend
from playout.core.choose import Choose
from playout.core.collectors import Rollout, Rollouts, next_rows
from playout.core.types import Policy
from playout.domains.text.data.chat import OPTIONS
from playout.domains.text.data.queries import Query
from playout.domains.text.labelling.answers import Question
from playout.domains.text.task import Detokenizer, written

AT_ONCE = 8
"""Questions that are written together: few, so that the first are soon there."""


@dataclass
class Writer:
    """Questions depend only on the weights, the seed and their places, so they can be written again."""

    policy: Policy
    rollout: Rollout
    texts: Detokenizer
    queries: list[Query]
    choose: Choose
    backend: Backend
    seed: int

    def questions(self, first: int, count: int, responses: int, stream: str = "questions") -> list[Question]:
        """From place `first` on in an endless series of shuffled passes through the queries."""
        rows = torch.cat([next_rows(len(self.queries), 1, self.seed, first + n) for n in range(count)])
        rollouts = Rollouts(
            task=self.texts.task,
            policy=self.policy,
            problems=self.queries,
            batch_size=count,
            samples=responses,
            choose=self.choose,
            backend=self.backend,
            sampler=lambda: self.rollout,
        )
        episodes = rollouts.play(rows, self.backend.rng(self.seed, stream, first))
        texts = [self.texts.response(*pair, special=False) for pair in written(episodes)]
        return [
            question_about(self.queries[row], _distinct(texts[n * responses : (n + 1) * responses]))
            for n, row in enumerate(rows.tolist())
        ]


def question_about(query: Query, responses: Sequence[str]) -> Question:
    options = {key: value for key, value in query.prompt.columns.items() if key in OPTIONS and value}
    return Question(query.prompt.text, tuple(responses), query.row, options)


def _distinct(texts: Sequence[str]) -> Sequence[str]:
    """A response is shown once, unless that would leave nothing to compare it with."""
    found = list(dict.fromkeys(texts))
    return found if len(found) > 1 else texts[:2]
