"""From prompts to the queries that a model sees."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from playout.domains.text.data.chat import Messages, as_messages, is_prefilled, plain
from playout.domains.text.data.prompts import Prompt
from playout.domains.text.data.template import ADVICE, Template, uses_tools, without_old_turns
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
    def is_chat(self) -> bool:
        return not isinstance(self.prompt.text, str)

    @property
    def text(self) -> str:
        return plain(self.prompt.text)


@dataclass(frozen=True, kw_only=True)
class PromptFormat:
    """How a prompt becomes a query. Of a conversation, the last message but a prefill is cut and framed."""

    room: int | None = None
    """The most tokens that the model can take before its response."""
    query_length: int | None = None
    prefix: str = ""
    suffix: str = ""
    start_text: str = ""
    end_text: str = ""
    chat: bool = False
    """Whether plain text too goes through the chat template, as a user's message."""
    date: str | None = None
    tools: list[dict[str, Any]] | None = None
    """The schemas that the template is given, unless a row has its own."""
    vocabulary: int | None = None
    """How many tokens the model has embeddings for."""

    def encode(
        self, prompts: Sequence[Prompt], tokenizer: "Tokenizer", *, quiet: bool = False
    ) -> list[Query]:
        """A query for each prompt that has the start and end text. What befell the prompts is logged."""
        encoder = _Encoder(self, tokenizer)
        queries = list(encoder.encode(prompts))
        if not queries:
            raise InputError(
                f"all {len(prompts)} prompts {next(fate for fate in encoder.fates if 'skipped' in fate)}"
            )
        for fate, count in encoder.fates.items() if not quiet else ():
            log.warning("%d of %d prompts %s", count, len(prompts), fate)
        return queries


class _Encoder:
    def __init__(self, form: PromptFormat, tokenizer: "Tokenizer") -> None:
        self.form, self.tokenizer, self.template = form, tokenizer, Template(tokenizer, form.date)
        self.fates: Counter[str] = Counter()
        self.start = one_token(tokenizer, "start_text", form.start_text)
        self.end = one_token(tokenizer, "end_text", form.end_text)
        self.opening = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        added = self.template.opening  # which counts toward the query's length
        self.before = self.template.opened(self.template.tokens(form.prefix))
        self.after = self.template.tokens(form.suffix)
        limits = [form.query_length - len(added)] if form.query_length else []
        if form.room is not None:
            limits.append(form.room - len(self.before) - len(self.after))
        self.longest = min(limits, default=None)
        if self.longest is not None and self.longest < 0:
            raise InputError(
                f"the prefix and suffix alone exceed the {form.room} tokens that a prompt can have"
            )

    def encode(self, prompts: Sequence[Prompt]) -> Iterator[Query]:
        for first in range(0, len(prompts), _CHUNK):
            chunk = prompts[first : first + _CHUNK]
            texts = [as_messages(prompt.text)[_asking(prompt)]["content"] or "" for prompt in chunk]
            encoded = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
            for row, (prompt, text, whole) in enumerate(zip(chunk, texts, encoded, strict=True), first):
                if (tokens := self._excerpt(whole)) is None:
                    continue
                text = text if len(tokens) == len(whole) else decode(self.tokenizer, tokens)
                is_plain = isinstance(prompt.text, str) and not self.form.chat
                if query := (self._plain if is_plain else self._conversation)(prompt, text, tokens):
                    check_vocabulary(query.tokens, self.form.vocabulary, self.tokenizer, prompt.place)
                    yield query._replace(row=row)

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

    def _plain(self, prompt: Prompt, text: str, tokens: list[int]) -> Query | None:
        if not text:
            self.fates["are empty; the model starts those texts itself"] += 1
        tokens = (self.before + tokens if self.form.prefix else self.template.opened(tokens)) + self.after
        if not tokens and self.opening is None:
            raise InputError(f"{prompt.place} is empty, and the model has no token to start a text")
        return Query(tokens or [self.opening], replace(prompt, text=text))

    def _conversation(self, prompt: Prompt, text: str, tokens: list[int]) -> Query | None:
        """Old turns go until it fits the query's length. If the model still lacks room, `text` is cut."""
        form, asking, whole = self.form, _asking(prompt), as_messages(prompt.text)
        columns = prompt.columns | {"tools": prompt.columns.get("tools") or form.tools}
        room, longest = form.room or math.inf, min(form.room or math.inf, form.query_length or math.inf)

        def asked(messages: Messages, content: str) -> Messages:
            changed = messages.copy()
            changed[asking] = messages[asking] | ({"content": content} if content or text else {})
            return changed

        def ids(messages: Messages, content: str) -> list[int]:
            try:
                return self.template.ids(
                    asked(messages, form.prefix + content + form.suffix), columns, prompt=True
                )
            except InputError as error:
                raise InputError(f"{prompt.place}: {error}") from None

        messages, found = whole, ids(whole, text)
        if len(found) > longest:
            messages = without_old_turns(whole, lambda kept: len(ids(kept, text)) <= longest)
            found = ids(messages, text)
        if len(messages) < len(whole):
            self.fates[f"lost their oldest turns, to fit in {longest} tokens"] += 1
        if len(found) > room:
            while len(found) > room and (tokens := tokens[: max(len(tokens) + int(room) - len(found), 0)]):
                found = ids(messages, text := decode(self.tokenizer, tokens))
            if len(found) > room:
                self.fates[f"were skipped, since not even their last turn fits in {room} tokens"] += 1
                return None
            self.fates[f"lost the end of their last message, to fit in {room} tokens"] += 1
        if uses_tools(messages, columns) and not self.template.shows_tools:
            self.fates[f"have tools, which the model's chat template leaves out; {ADVICE}"] += 1
        return Query(found, replace(prompt, text=asked(messages, text)))


def _asking(prompt: Prompt) -> int:
    """The place, from the end, of the message that is cut and framed."""
    return -2 if is_prefilled(prompt.text) and len(prompt.text) > 1 else -1


def check_vocabulary(tokens: list[int], size: int | None, tokenizer: "Tokenizer", place: str) -> None:
    if size is not None and (token := max(tokens)) >= size:
        raise InputError(
            f"{place} has the token {decode(tokenizer, [token])!r}, number {token}, but the model has "
            f"embeddings for only {size}. Resize them, or use the tokeniser that came with the model."
        )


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


def decode(tokenizer: "Tokenizer", tokens: list[int], *, special: bool = True) -> str:
    return str(tokenizer.decode(tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False))
