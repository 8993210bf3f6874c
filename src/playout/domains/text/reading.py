"""How a model that judges reads a prompt and a response."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase as Tokenizer

from playout.domains.text.chat import Text, plain, render
from playout.io.terminal import logger

log = logger(__name__)

_TOKENS_AT_ONCE = {"cpu": 2048, "other": 16384}
_PADDING = {"cpu": 96, "other": 4096}
"""The padding tokens that cost about as much as one more pass."""


class Reader:
    """Joins each prompt to its response and tokenises them. Of a text that is too long, it keeps the end."""

    def __init__(self, tokenizer: Tokenizer, longest: int | None, *, chat: bool, prompts: bool) -> None:
        self.tokenizer, self.longest, self.chat, self.prompts = tokenizer, longest, chat, prompts
        tokenizer.truncation_side = "left"
        self.warned = False

    def encode(self, prompts: Sequence[Text], responses: Sequence[str]) -> list[list[int]]:
        tokenizer, texts = self.tokenizer, list(map(self._join, prompts, responses))
        special = not self.chat  # a template has them already
        found = tokenizer(texts, add_special_tokens=special, verbose=False)["input_ids"]
        long = [row for row, tokens in enumerate(found) if self.longest and len(tokens) > self.longest]
        for row in long:
            options = {"add_special_tokens": special, "truncation": True, "max_length": self.longest}
            found[row] = tokenizer(texts[row], **options)["input_ids"]
        if long and not self.warned:
            self.warned = True
            log.warning(
                "%s reads only the last %d tokens of a longer text", tokenizer.name_or_path, self.longest
            )
        return [tokens or [tokenizer.eos_token_id or 0] for tokens in found]

    def _join(self, prompt: Text, response: str) -> str:
        prompt = prompt if self.prompts else ""
        if self.chat:
            return render(self.tokenizer, prompt, response)
        return prompt + response if isinstance(prompt, str) else f"{plain(prompt)}\n\n{response}"


def by_length(
    judge: Callable[[Tensor, Tensor], Tensor], texts: Sequence[list[int]], pad: int, device: torch.device
) -> Tensor:
    """`judge(tokens, attention_mask)` for every text, in groups of like length padded on the right."""
    parts, order = [], []
    for rows in _groups([len(text) for text in texts], "cpu" if device.type == "cpu" else "other"):
        longest = len(texts[rows[0]])
        tokens = torch.tensor(
            [texts[row] + [-1] * (longest - len(texts[row])) for row in rows], device=device
        )
        parts.append(judge(tokens.where(tokens >= 0, pad), (tokens >= 0).long()))
        order += rows
    return torch.cat(parts)[torch.tensor(order, device=device).argsort()]


def _groups(lengths: Sequence[int], device: str) -> Iterator[list[int]]:
    group: list[int] = []
    padding = 0
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        longest = lengths[group[0] if group else row]
        padding += longest - lengths[row]
        if group and (padding > _PADDING[device] or longest * (len(group) + 1) > _TOKENS_AT_ONCE[device]):
            yield group
            group, padding = [], 0
        group.append(row)
    yield group
