"""A reward model: a pretrained trunk, and a linear head on what it makes of a prompt and a response."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase as Tokenizer

from playout.domains.text.adapters import Adapters, store_only_what_learns
from playout.domains.text.chat import Text, plain, render
from playout.domains.text.config import RewardConfig
from playout.domains.text.layers import speed_up
from playout.domains.text.models import Pretrained, context_length
from playout.io.terminal import logger

log = logger(__name__)

_TOKENS_AT_ONCE = {"cpu": 2048, "other": 16384}
_PADDING = {"cpu": 96, "other": 4096}
"""The padding tokens that cost about as much as one more pass."""


class RewardModel(nn.Module):
    """r = gain·head(h) + bias, in the labels' units. h is the last token's state, or an encoder's mean state.

    `normalized` then moves and scales r to have mean 0 and deviation 1 on the initial policy's samples.
    """

    centre: Tensor
    spread: Tensor
    habits: Tensor
    """Whether the labels had prompts, and whether conversations. It reads all texts as it read those."""

    def __init__(self, config: RewardConfig) -> None:
        super().__init__()
        source = Pretrained(config.model, config.trust_remote_code)
        self.trunk, self.tokenizer = source.trunk().eval(), source.tokenizer()
        self.causal, width = self._probe()
        if config.lora_rank:
            Adapters(self.trunk, config.lora_rank)
        self.head = nn.Linear(width, 1)
        nn.init.normal_(self.head.weight, std=(width + 1) ** -0.5)
        nn.init.zeros_(self.head.bias)
        self.gain, self.bias = nn.Parameter(torch.ones(())), nn.Parameter(torch.zeros(()))
        self.register_buffer("centre", torch.zeros(()))
        self.register_buffer("spread", torch.ones(()))
        self.register_buffer("habits", torch.tensor([True, False]))
        limits = (config.max_length, context_length(self.trunk.config, self.tokenizer))
        self.encoder = PairEncoder(
            self.tokenizer, min(filter(None, limits), default=None), chat=False, prompts=True
        )
        speed_up(self.trunk)
        store_only_what_learns(self)
        self.register_load_state_dict_post_hook(lambda *_: self.adopt(*self.habits.tolist()))

    def adopt(self, prompts: bool, chat: bool) -> None:
        self.habits.copy_(torch.tensor([prompts, chat]))
        self.encoder.prompts, self.encoder.chat = prompts, chat and bool(self.tokenizer.chat_template)

    def forward(self, prompts: Sequence[Text], responses: Sequence[str]) -> Tensor:
        texts, pad = self.encoder.encode(prompts, responses), self.tokenizer.pad_token_id or 0
        return self.gain * in_length_buckets(self._raw_rewards, texts, pad, self.gain.device) + self.bias

    def normalized(self, prompts: Sequence[Text], responses: Sequence[str]) -> Tensor:
        return (self(prompts, responses) - self.centre) / self.spread

    def _raw_rewards(self, tokens: Tensor, real: Tensor) -> Tensor:
        states, lengths = self._states(tokens, real), real.sum(1)
        if self.causal:
            return self.head(states[torch.arange(len(states), device=states.device), lengths - 1])[:, 0]
        return self.head((states * real[..., None]).sum(1) / lengths[:, None])[:, 0]

    def _states(self, tokens: Tensor, real: Tensor) -> Tensor:
        options = {"use_cache": False} if self.causal else {}
        return self.trunk(input_ids=tokens, attention_mask=real, **options).last_hidden_state

    @torch.no_grad()
    def _probe(self) -> tuple[bool, int]:
        """Whether the trunk is blind to later tokens, and the width of its states."""
        last = len(self.tokenizer) - 1
        states = self.trunk(
            input_ids=torch.tensor([[last // 2, last], [last // 2, last // 3]])
        ).last_hidden_state
        return torch.allclose(states[0, 0], states[1, 0], atol=1e-5 * float(states.std())), states.shape[-1]


class PairEncoder:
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


def in_length_buckets(
    function: Callable[[Tensor, Tensor], Tensor], texts: Sequence[list[int]], pad: int, device: torch.device
) -> Tensor:
    """`function(tokens, attention_mask)` for every text, in groups of like length padded on the right."""
    parts, order = [], []
    for rows in _buckets([len(text) for text in texts], "cpu" if device.type == "cpu" else "other"):
        longest = len(texts[rows[0]])
        tokens = torch.tensor(
            [texts[row] + [-1] * (longest - len(texts[row])) for row in rows], device=device
        )
        parts.append(function(tokens.where(tokens >= 0, pad), (tokens >= 0).long()))
        order += rows
    return torch.cat(parts)[torch.tensor(order, device=device).argsort()]


def _buckets(lengths: Sequence[int], device: str) -> Iterator[list[int]]:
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
