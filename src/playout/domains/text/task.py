"""Writing a response, as a task: each action is a token."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from playout.core.types import Step
from playout.domains.text.prompts import Query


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
