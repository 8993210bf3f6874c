"""Questions and answers, and the row that an answer becomes in a file of labels."""

import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from playout.domains.text.data.chat import Text

Verdict = Literal["best", "edited", "same", "bad", "skip"]
"""A response was chosen, or rewritten; none is better than the rest; all are bad; or there is no label."""


class Question(NamedTuple):
    prompt: Text
    responses: tuple[str, ...]
    row: int = 0
    """The prompt's place in its file."""
    options: Mapping[str, Any] = {}
    """Any tools and keywords for a chat template."""


class Answer(NamedTuple):
    number: int
    """The question's, which its repeats share."""
    question: Question
    labeller: str
    by_model: bool
    shown: list[int]
    """The responses' indices, in the order that the labeller saw them in."""
    verdict: Verdict
    choice: int | None
    """The index of the response that was chosen or rewritten."""
    edit: str | None
    seconds: float

    @property
    def ranked(self) -> tuple[tuple[str, ...], int | None]:
        """The responses and the best of them. A demonstration joins them, and is better than them all."""
        responses = self.question.responses
        if self.edit is None:
            return responses, self.choice
        responses += (self.edit,) * (self.edit not in responses)
        return responses, responses.index(self.edit)

    def line(self) -> str:
        """As JSON Lines, in the columns of a best-of-N label."""
        responses, best = self.ranked
        row = {
            "prompt": self.question.prompt,
            **{f"sample{index}": response for index, response in enumerate(responses)},
            "best": best,
            **({} if self.edit is None else {"completion": self.edit}),
            **self.question.options,
            "verdict": self.verdict,
            "labeller": self.labeller,
            "source": "model-labelled" if self.by_model else "person",
            "number": self.number,
            "shown": self.shown,
            "seconds": round(self.seconds, 1),
        }
        return json.dumps(row, ensure_ascii=False) + "\n"
