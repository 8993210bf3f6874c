"""A reward model: a pretrained trunk, and a head on what it makes of a prompt and a response."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING as CLASSIFIERS
from transformers import AutoModelForSequenceClassification
from transformers import PreTrainedTokenizerBase as Tokenizer

from playout.core.backend import seeded_globals
from playout.domains.text.config import RewardConfig
from playout.domains.text.data.chat import Text, followed, is_prefilled, plain
from playout.domains.text.data.template import Template
from playout.domains.text.engine.adapters import Adapters, store_only_what_learns
from playout.domains.text.engine.layers import speed_up
from playout.domains.text.models import Pretrained, input_limit, is_head, quiet, saving
from playout.errors import InputError
from playout.io.files import file_hash
from playout.io.folder import RunFolder, draft_run, publish
from playout.io.terminal import logger
from playout.trainer.storage import load_selected

log = logger(__name__)

FORMAT_KEY = "playout_reward"
"""In an exported model's config: how it reads its texts, and the `offset` that its head had no bias for."""
Columns = Sequence[Mapping[str, Any]]
Encoded = dict[str, list[int]]
"""A text's `input_ids`, and for a pair any `token_type_ids`."""

_NO_CLOCK = "2025-01-01"  # for a template that writes the date, which must not change a reward
_TOKENS_AT_ONCE = {"cpu": 2048, "other": 16384}
_PADDING = {"cpu": 96, "other": 4096}
"""The padding tokens that cost about as much as one more pass."""


class RewardModel(nn.Module):
    """r = gain·head(h) + bias, in the labels' units.

    For a causal model, h is the last token's state. An encoder is its own classifier with one output,
    or else h is its mean state. `normalized` then moves and scales r to have mean 0 and deviation 1
    on the initial policy's samples.
    """

    tokenizer: Tokenizer
    causal: bool
    head: nn.Linear | None
    centre: Tensor
    spread: Tensor
    habits: Tensor
    """Whether the labels had prompts, and whether conversations. It reads all texts as it read those."""

    def __init__(self, config: RewardConfig) -> None:
        super().__init__()
        self.source, self.earlier = Pretrained(config.model, config.trust_remote_code), earlier_run(config)
        self.gain, self.bias = nn.Parameter(torch.ones(())), nn.Parameter(torch.zeros(()))
        if self.earlier:
            before = RewardModel.from_run(self.earlier, config.trust_remote_code)
            self.trunk, self.tokenizer, self.causal = (
                before.merged().requires_grad_(),
                before.tokenizer,
                before.causal,
            )
            self.head, self.gain, self.bias = before.head, before.gain, before.bias
        else:
            self.trunk, self.tokenizer = self.source.trunk().eval(), self.source.tokenizer()
            self.causal, width = self._probe()
            own = config.pooling == "classifier" and not self.causal and _has_classifier(self.source)
            self.trunk, self.head = self.source.scorer().eval() if own else self.trunk, None
        heads = [x for name, x in self.trunk.named_parameters() if is_head(self.trunk, name)]
        self.adapters = Adapters(self.trunk, config.lora_rank) if config.lora_rank else None
        if not self.earlier and not own:
            self.head = nn.Linear(width, 1)
            nn.init.normal_(self.head.weight, std=(width + 1) ** -0.5)
            nn.init.zeros_(self.head.bias)
        for weight in heads if self.head is None else ():
            weight.requires_grad_()
        self.register_buffer("centre", torch.zeros(()))
        self.register_buffer("spread", torch.ones(()))
        self.register_buffer("habits", torch.tensor([True, False]))
        longest = min(
            filter(None, (config.max_length, input_limit(self.trunk, self.tokenizer))), default=None
        )
        pairs = self.head is None and self.tokenizer.sep_token is not None
        self.encoder = PairEncoder(self.tokenizer, longest, pairs=pairs)
        speed_up(self.trunk)
        store_only_what_learns(self)
        self.register_load_state_dict_post_hook(lambda *_: self.adopt(*self.habits.tolist()))

    @classmethod
    def from_run(cls, folder: RunFolder, trusted: bool) -> Self:
        if (domain := folder.read()["domain"]) != "text-reward":
            raise InputError(f"{folder.path} is a {domain} run; expected one of `playout text reward`")
        with seeded_globals(0):
            model = cls(replace(folder.settings(RewardConfig), trust_remote_code=trusted))
        load_selected(model, folder)
        return model

    def adopt(self, prompts: bool, chat: bool) -> None:
        self.habits.copy_(torch.tensor([prompts, chat]))
        self.encoder.prompts, self.encoder.chat = prompts, chat

    def digest(self) -> str:
        """Of what it starts from."""
        return file_hash(self.earlier.policy) if self.earlier else self.source.digest(self.trunk)

    def forward(self, prompts: Sequence[Text], responses: Sequence[Text], columns: Columns = ()) -> Tensor:
        texts, pad = self.encoder.encode(prompts, responses, columns), self.tokenizer.pad_token_id or 0
        return self.gain * in_length_buckets(self._raw_rewards, texts, pad, self.gain.device) + self.bias

    def normalized(self, prompts: Sequence[Text], responses: Sequence[Text], columns: Columns = ()) -> Tensor:
        return (self(prompts, responses, columns) - self.centre) / self.spread

    def merged(self) -> Any:
        """The trunk, with any adapters merged in for good."""
        return self.adapters.wrapper.merge_and_unload() if self.adapters else self.trunk

    @torch.no_grad()
    def export(self, out: Path) -> None:
        """As a classifier whose one output is `normalized`. This uses the model up."""
        trunk, scale = self.merged(), self.gain / self.spread
        if self.head is None:
            model = trunk
        elif self.causal and type(trunk.config) in CLASSIFIERS:
            trunk.config.num_labels, trunk.config.pad_token_id = 1, self.tokenizer.pad_token_id
            with quiet():
                model = AutoModelForSequenceClassification.from_config(trunk.config, dtype=torch.float32)
            model.base_model.load_state_dict(trunk.state_dict())
        else:
            raise InputError(
                "no classifier of transformers scores as this model does, by a head of Playout's own. "
                "Fit it again with --pooling classifier, on a model that has such a class."
            )
        last = [part for part in model.modules() if isinstance(part, nn.Linear) and part.out_features == 1][
            -1
        ]
        head = self.head or last
        offset = (self.bias - self.centre) / self.spread + (0 if head.bias is None else scale * head.bias[0])
        last.weight.copy_(scale * head.weight)
        if last.bias is not None:
            last.bias.fill_(offset)
        form = {name: getattr(self.encoder, name) for name in ("prompts", "chat", "pairs")}
        setattr(model.config, FORMAT_KEY, form | {"offset": float(offset) * (last.bias is None)})
        self.tokenizer.model_max_length = self.encoder.longest or self.tokenizer.model_max_length
        with draft_run(out) as draft:
            with saving(draft.path, self.tokenizer) as scratch:
                model.save_pretrained(scratch)
            publish(draft, out)

    def _raw_rewards(self, **inputs: Tensor) -> Tensor:
        if self.head is None:
            return self.trunk(**inputs).logits[:, 0]
        states = self.trunk(**inputs, **{"use_cache": False} if self.causal else {}).last_hidden_state
        lengths = (real := inputs["attention_mask"]).sum(1)
        if self.causal:
            return self.head(states[torch.arange(len(states), device=states.device), lengths - 1])[:, 0]
        return self.head((states * real[..., None]).sum(1) / lengths[:, None])[:, 0]

    @torch.no_grad()
    def _probe(self) -> tuple[bool, int]:
        """Whether the trunk is blind to later tokens, and the width of its states."""
        last = len(self.tokenizer) - 1
        states = self.trunk(
            input_ids=torch.tensor([[last // 2, last], [last // 2, last // 3]])
        ).last_hidden_state
        return torch.allclose(states[0, 0], states[1, 0], atol=1e-5 * float(states.std())), states.shape[-1]


def earlier_run(config: RewardConfig) -> RunFolder | None:
    """The reward run that `config` continues, if it names one."""
    folder = RunFolder(Path(config.model))
    return folder if folder.manifest.exists() and folder.read()["domain"] == "text-reward" else None


def _has_classifier(source: Pretrained) -> bool:
    return type(config := source.config()) in CLASSIFIERS and not config.is_encoder_decoder


@dataclass
class PairEncoder:
    """Puts each prompt with its response and tokenises them. Of a text that is too long, it keeps the end."""

    tokenizer: Tokenizer
    longest: int | None
    prompts: bool = True
    """Whether it reads them."""
    chat: bool | None = False
    """Whether it reads conversations, in its template if it has one. None leaves that to each prompt."""
    pairs: bool = False
    """Whether the two are given as a pair of texts, as a cross-encoder expects."""
    warned: bool = False

    def encode(
        self, prompts: Sequence[Text], responses: Sequence[Text], columns: Columns = ()
    ) -> list[Encoded]:
        tokenizer, templated = self.tokenizer, bool(self.chat and self.tokenizer.chat_template)
        tokenizer.truncation_side = "left"
        texts = [*map(partial(self._joined, templated), prompts, responses, columns or [{}] * len(prompts))]
        options: dict[str, Any] = {
            "add_special_tokens": not templated,
            "verbose": False,
        }  # a template has them
        found = tokenizer(texts, **options)
        if self.longest and max(map(len, found["input_ids"])) > self.longest:
            found = tokenizer(texts, **options, truncation=True, max_length=self.longest)
            if not self.warned:
                log.warning(
                    "%s reads only the last %d tokens of a longer text", tokenizer.name_or_path, self.longest
                )
            self.warned = True
        if isinstance(texts[0], tuple) and "token_type_ids" in found:
            return [
                {"input_ids": x, "token_type_ids": y}
                for x, y in zip(found["input_ids"], found["token_type_ids"], strict=True)
            ]
        return [{"input_ids": tokens or [tokenizer.eos_token_id or 0]} for tokens in found["input_ids"]]

    def _joined(self, templated: bool, prompt: Text, response: Text, columns: Mapping[str, Any]) -> Any:
        prompt = prompt if self.prompts else ""
        if templated:
            return Template(self.tokenizer, _NO_CLOCK).render(followed(prompt, response), columns)
        if self.pairs and self.prompts:
            return plain(prompt), plain(response)
        apart = isinstance(prompt, list) if self.chat is None else self.chat and bool(prompt)
        return plain(prompt) + "\n\n" * (apart and not is_prefilled(prompt)) + plain(response)


def in_length_buckets(
    function: Callable[..., Tensor], texts: Sequence[Encoded], pad: int, device: torch.device
) -> Tensor:
    """`function(**inputs)` for every text, in groups of like length padded on the right."""
    parts, order, lengths = [], [], [len(text["input_ids"]) for text in texts]
    for rows in _buckets(lengths, "cpu" if device.type == "cpu" else "other"):
        padded = {
            key: [texts[row][key] + [-1] * (lengths[rows[0]] - lengths[row]) for row in rows]
            for key in texts[0]
        }
        inputs = {key: torch.tensor(values, device=device) for key, values in padded.items()}
        real = inputs["input_ids"] >= 0
        inputs = {key: x.where(real, pad if key == "input_ids" else 0) for key, x in inputs.items()}
        parts.append(function(**inputs, attention_mask=real.long()))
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
