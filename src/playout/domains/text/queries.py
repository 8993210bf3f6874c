"""From prompts to the queries that a model sees."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from playout.domains.text.chat import as_messages, plain, render
from playout.domains.text.prompts import Prompt
from playout.errors import InputError
from playout.io.terminal import logger

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

log = logger(__name__)

_CHUNK = 1024


class Query(NamedTuple):
    tokens: list[int]
    """What the policy sees: at least one, and no padding."""
    prompt: Prompt = Prompt("", {})
    """What a reward sees: cut as the tokens are, but with no prefix, suffix or template."""
    row: int = 0
    """Its place among the prompts, of which some may have been skipped."""

    @property
    def text(self) -> str:
        return plain(self.prompt.text)


@dataclass(frozen=True, kw_only=True)
class PromptFormat:
    """How a prompt becomes a query. Of a conversation, it is the last message that is cut and framed."""

    room: int | None = None
    """The most tokens that the model can take before its response."""
    query_length: int | None = None
    prefix: str = ""
    suffix: str = ""
    start_text: str = ""
    end_text: str = ""
    chat: bool = False
    """Whether plain text too goes through the chat template, as a user's message."""

    def encode(
        self, prompts: Sequence[Prompt], tokenizer: "Tokenizer", *, quiet: bool = False
    ) -> list[Query]:
        """A query for each prompt that has the start and end text. What befell the prompts is logged."""
        encoder = _Encoder(self, tokenizer)
        queries = [query for query in encoder.encode(prompts) if query is not None]
        if not queries:
            raise InputError(f"all {len(prompts)} prompts {next(iter(encoder.fates))}")
        for fate, count in encoder.fates.items() if not quiet else ():
            log.warning("%d of %d prompts %s", count, len(prompts), fate)
        return queries


class _Encoder:
    def __init__(self, form: PromptFormat, tokenizer: "Tokenizer") -> None:
        self.form, self.tokenizer = form, tokenizer
        self.fates: Counter[str] = Counter()
        self.start = one_token(tokenizer, "start_text", form.start_text)
        self.end = one_token(tokenizer, "end_text", form.end_text)
        self.opening = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        # Some tokenisers put a token before every text. It counts toward the query's length.
        added = [self.opening] * (tokenizer("a")["input_ids"][0] == self.opening)
        self.before, self.after = added + self._tokens(form.prefix), self._tokens(form.suffix)
        limits = [form.query_length - len(added)] if form.query_length else []
        if form.room is not None:
            limits.append(form.room - len(self.before) - len(self.after))
        self.longest = min(limits, default=None)
        if self.longest is not None and self.longest < 0:
            raise InputError(
                f"the prefix and suffix alone exceed the {form.room} tokens that a prompt can have"
            )

    def encode(self, prompts: Sequence[Prompt]) -> Iterator[Query | None]:
        for first in range(0, len(prompts), _CHUNK):
            chunk = prompts[first : first + _CHUNK]
            texts = [as_messages(prompt.text)[-1]["content"] for prompt in chunk]
            encoded = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
            for row, (prompt, text, whole) in enumerate(zip(chunk, texts, encoded, strict=True), first):
                if (tokens := self._excerpt(whole)) is None:
                    yield None
                else:
                    kept = text if len(tokens) == len(whole) else decode(self.tokenizer, tokens)
                    yield self._frame(prompt, kept, tokens, row)

    def _excerpt(self, tokens: list[int]) -> list[int] | None:
        if self.start is not None:
            if self.start not in tokens:
                self.fates[f"were skipped, having no token {self.form.start_text!r} to start after"] += 1
                return None
            tokens = tokens[tokens.index(self.start) + 1 :] or tokens
        too_long = self.longest is not None and len(tokens) > self.longest
        tokens = tokens[: self.longest]
        if self.end is not None:
            if self.end not in tokens:
                self.fates[f"were skipped, having no token {self.form.end_text!r} to end on"] += 1
                return None
            tokens = tokens[: len(tokens) - tokens[::-1].index(self.end)]
        if too_long:
            self.fates[f"were cut to their first {self.longest} tokens"] += 1
        return tokens

    def _frame(self, prompt: Prompt, text: str, tokens: list[int], row: int) -> Query:
        form = self.form
        if not text:
            self.fates["are empty; the model starts those texts itself"] += 1
        if isinstance(prompt.text, str) and not form.chat:
            tokens = self.before + tokens + self.after
            if not tokens and self.opening is None:
                raise InputError(f"prompt {row} is empty, and the model has no token to start a text")
            return Query(tokens or [self.opening], prompt._replace(text=text), row)

        if not self.tokenizer.chat_template:
            raise InputError(
                f"prompt {row} is for a chat, but {self.tokenizer.name_or_path} has no chat template"
            )
        *earlier, last = as_messages(prompt.text)
        framed = [*earlier, last | {"content": form.prefix + text + form.suffix}]
        tokens = self._tokens(render(self.tokenizer, framed))
        if form.room is not None and len(tokens) > form.room:
            self.fates[f"were cut to their last {form.room} tokens, template included"] += 1
            tokens = tokens[-form.room :]
        return Query(tokens, prompt._replace(text=[*earlier, last | {"content": text}]), row)

    def _tokens(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def one_token(tokenizer: "Tokenizer", setting: str, text: str) -> int | None:
    """The token that `text` is, or None if it is empty."""
    if not text:
        return None
    # Also after a letter, since some tokenisers put a space before a text.
    letter, alone, after = tokenizer(["a", text, f"a{text}"], add_special_tokens=False)["input_ids"]
    if after[:-1] == letter:
        return after[-1]
    if len(alone) != 1:
        raise InputError(f"{setting} should be one token, but {text!r} is {len(alone)}")
    return alone[0]


def decode(tokenizer: "Tokenizer", tokens: list[int]) -> str:
    return str(tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
