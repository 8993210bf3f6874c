"""The chat setting that the speed benchmarks share: GRPO with LoRA on summaries of passages of a book.

Replies are drawn at temperature 1, with no top-k or top-p. The figure is reply tokens a wall second, where
the token that ends a turn counts as one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import transformers
from _text import data, read_prompts

Conversation = list[dict[str, str]]
INSTRUCTION = "Summarise this passage.\n\n"


@dataclass(frozen=True)
class Work:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompts: int = 4
    """In an update."""
    group: int = 8
    prompt_length: int = 128
    """With the chat template and the generation prompt."""
    reply_length: int = 128
    stops: bool = True
    """Whether a reply ends with its turn. If not, each has the full length."""
    dtype: str = "float32"
    device: str = "cpu"
    rank: int = 8
    """Of the adapters on every linear layer, whose alpha is twice this."""
    beta: float = 0.04
    learning_rate: float = 1e-5


class Turn(NamedTuple):
    """One timed update."""

    tokens: int
    seconds: float


def rate(turns: Sequence[Turn]) -> float:
    return sum(turn.tokens for turn in turns) / sum(turn.seconds for turn in turns)


def conversations(work: Work, updates: int) -> list[Conversation]:
    """Distinct prompts for that many updates, each cut to exactly the prompt length."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)

    def cut(passage: str) -> Conversation | None:
        ends = [end for _, end in tokenizer(passage, return_offsets_mapping=True)["offset_mapping"]]
        cuts = ([{"role": "user", "content": INSTRUCTION + passage[:end]}] for end in ends)
        return next((chat for chat in cuts if len(_encode(tokenizer, chat)) == work.prompt_length), None)

    passages = dict.fromkeys(str(row.text) for row in read_prompts(data("book_passages_train.jsonl")))
    found = list(islice(filter(None, map(cut, passages)), updates * work.prompts))
    assert len(found) == updates * work.prompts, f"only {len(found)} passages fill a prompt"
    return found


def token_ids(work: Work, prompts: Sequence[Conversation]) -> list[list[int]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    return [_encode(tokenizer, prompt) for prompt in prompts]


def reward(queries: Sequence[object], responses: Sequence[str]) -> list[float]:
    """The share of a reply's characters that are vowels: free to compute, and it varies within a group."""
    return [sum(map(text.count, "aeiou")) / max(len(text), 1) for text in responses]


def _encode(tokenizer: transformers.PreTrainedTokenizerBase, prompt: Conversation) -> list[int]:
    return tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
