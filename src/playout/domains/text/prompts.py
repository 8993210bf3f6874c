"""From a file of prompts to the queries that a model sees."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from playout.runtime.errors import InputError
from playout.runtime.tables import read_table, table_format
from playout.runtime.text import read_text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

log = logging.getLogger(__name__)

_COLUMNS = ("prompt", "text")
_CHUNK = 1024


class Query(NamedTuple):
    text: str
    tokens: list[int]
    """At least one, and no padding."""


def read_prompts(path: Path) -> list[str]:
    if table_format(path):
        table = read_table(path, expect=_COLUMNS)
        name = table.find(*_COLUMNS)
        # CSV cannot tell an empty prompt from a missing one; the other formats can.
        return table.texts(name, optional=table.delimiter is not None).fill_null("").to_list()
    lines = read_text(path).rstrip("\n").split("\n")
    prompts = [line for line in lines if line.strip()]
    if not prompts:
        raise InputError(f"{path} has no prompts; expected one on each line")
    if len(prompts) < len(lines):
        log.warning("%s: blank lines skipped: %d", path, len(lines) - len(prompts))
    return prompts


def encode(prompts: Sequence[str], tokenizer: "Tokenizer", longest: int | None) -> list[Query]:
    """Tokenise prompts, keeping the first `longest` tokens. An empty one becomes the start-of-text token."""
    opening = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    added = int(tokenizer("a")["input_ids"][0] == opening)  # some tokenisers put it before every text
    queries: list[Query] = []
    cut = empty = 0
    for start in range(0, len(prompts), _CHUNK):
        chunk = list(prompts[start : start + _CHUNK])
        for text, tokens in zip(chunk, tokenizer(chunk, verbose=False)["input_ids"], strict=True):
            if longest is not None and len(tokens) > longest:
                cut += 1
                tokens = tokens[:longest]
                text = decode(tokenizer, tokens[added:])
            empty += not text
            if not tokens and opening is None:
                raise InputError(
                    f"prompt {len(queries)} is empty, and the model has no token to start a text"
                )
            queries.append(Query(text, tokens or [opening]))
    if cut:
        log.warning("%d of %d prompts were cut to their first %d tokens", cut, len(prompts), longest)
    if empty:
        log.warning("%d of %d prompts are empty; the model starts those texts itself", empty, len(prompts))
    return queries


def decode(tokenizer: "Tokenizer", tokens: list[int]) -> str:
    return str(tokenizer.decode(tokens, clean_up_tokenization_spaces=False))


def decode_response(tokenizer: "Tokenizer", query: Query, tokens: list[int]) -> str:
    """Decoded after its query, since some tokenisers drop the space that a text starts with."""
    before, whole = decode(tokenizer, query.tokens), decode(tokenizer, query.tokens + tokens)
    return whole.removeprefix(before) if whole.startswith(before) else decode(tokenizer, tokens)
