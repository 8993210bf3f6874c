"""The reward of a text run: a judge's score for each response, as far as the response counts."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from playout.core.types import Episodes
from playout.domains.text.config import TextConfig
from playout.domains.text.judges import Judge
from playout.domains.text.queries import one_token
from playout.domains.text.task import Transcriber, written


class TextReward:
    """A response is judged up to its first truncate token. If it has none, the penalty replaces its score."""

    def __init__(self, config: TextConfig, texts: Transcriber, load: Callable[[], Judge]) -> None:
        self.config, self.texts, self.load = config, texts, load
        self.token = one_token(texts.tokenizer, "truncate_text", config.truncate_text or "")

    @cached_property
    def judge(self) -> Judge:
        return self.load()

    def __call__(self, episodes: Episodes) -> Tensor:
        judged = [(query, self._counted(tokens)) for query, tokens in written(episodes)]
        rows = [row for row, (_, tokens) in enumerate(judged) if tokens is not None]
        rewards = torch.full((len(judged),), self.config.penalty or 0.0, device="cpu")
        if kept := [
            (query.prompt, self.texts.response(query, tokens))
            for query, tokens in judged
            if tokens is not None
        ]:
            prompts, responses = zip(*kept, strict=True)
            rewards[rows] = self.config.reward_scale * self.judge(prompts, responses).float()
        return rewards

    def penalized(self, episodes: Episodes) -> list[bool]:
        return [self._counted(tokens) is None for _, tokens in written(episodes)]

    def _counted(self, tokens: list[int]) -> list[int] | None:
        after = self.config.truncate_after or 0
        if self.token is None:
            return tokens
        return tokens[: tokens.index(self.token, after) + 1] if self.token in tokens[after:] else None
