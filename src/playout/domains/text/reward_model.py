"""A reward model: a pretrained trunk, and a linear head on what it makes of a prompt and a response."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from playout.domains.text.adapters import Adapters, store_only_what_learns
from playout.domains.text.chat import Text
from playout.domains.text.config import RewardConfig
from playout.domains.text.models import Source, context_length
from playout.domains.text.packing import FastLayers
from playout.domains.text.reading import Reader, by_length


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
        source = Source(config.model, config.trust_remote_code)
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
        self.reader = Reader(
            self.tokenizer, min(filter(None, limits), default=None), chat=False, prompts=True
        )
        self.fast_layers = FastLayers(self.trunk, pack=False)
        store_only_what_learns(self)
        self.register_load_state_dict_post_hook(lambda *_: self.adopt(*self.habits.tolist()))

    def adopt(self, prompts: bool, chat: bool) -> None:
        self.habits.copy_(torch.tensor([prompts, chat]))
        self.reader.prompts, self.reader.chat = prompts, chat and bool(self.tokenizer.chat_template)

    def forward(self, prompts: Sequence[Text], responses: Sequence[str]) -> Tensor:
        texts, pad = self.reader.encode(prompts, responses), self.tokenizer.pad_token_id or 0
        return self.gain * by_length(self._judge, texts, pad, self.gain.device) + self.bias

    def normalized(self, prompts: Sequence[Text], responses: Sequence[str]) -> Tensor:
        return (self(prompts, responses) - self.centre) / self.spread

    def _judge(self, tokens: Tensor, real: Tensor) -> Tensor:
        states, lengths = self._states(tokens, real), real.sum(1)
        if self.causal:
            return self.head(states[torch.arange(len(states), device=states.device), lengths - 1])[:, 0]
        return self.head((states * real[..., None]).sum(1) / lengths[:, None])[:, 0]

    def _states(self, tokens: Tensor, real: Tensor) -> Tensor:
        with self.fast_layers.installed():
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
