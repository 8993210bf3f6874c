"""The sentiment setting that the text benchmarks share.

Queries are the first 16 tokens of sentences of Pride and Prejudice, from $PLAYOUT_DATA/text. Responses have
24 tokens at temperature 1, and an SST-2 classifier rewards them with a quarter of its log-odds.
"""

import os
import re
from pathlib import Path

from playout.domains.text.data.prompts import read_prompts

GPT2 = "distilbert/distilgpt2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
QUERY, RESPONSE, HELD_OUT = 16, 24, 256


def data(name: str) -> Path:
    return Path(os.environ["PLAYOUT_DATA"]) / "text" / name


def sentences(split: str) -> list[str]:
    """Those of 16 words or more, which fill a query."""
    passages = (str(prompt.text) for prompt in read_prompts(data(f"book_passages_{split}.jsonl")))
    parts = (part for text in passages for part in re.split(r"(?<!Mr\.)(?<!Mrs\.)(?<=[.?!;]) ", text))
    return list(dict.fromkeys(part for part in parts if len(part.split()) >= QUERY))


def setting(folder: Path) -> dict[str, object]:
    """The fields of a `TextConfig` for it, with its files of prompts in `folder`."""
    for split, lines in {"train": sentences("train"), "test": sentences("test")[:HELD_OUT]}.items():
        (folder / f"{split}.txt").write_text("\n".join(lines))
    prompts = {"prompts": folder / "train.txt", "test_prompts": folder / "test.txt"}
    return {"model": GPT2, "reward": SST2, "query_length": QUERY, "response_length": RESPONSE, **prompts}
