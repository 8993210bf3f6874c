"""A tokeniser's chat template, and what can be learned of it by trying it."""

import datetime
import json
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from playout.domains.text.data.chat import OPTIONS, Messages, as_messages, is_prefilled
from playout.errors import InputError, brief

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

MARK = "qzmarkqz"
"""Text that no template writes, by which to find a message in what it renders."""
ADVICE = "name another with --chat-template, such as chatml"
_DATE_CODES = [f"%{flag}{letter}" for flag in ("-", "") for letter in "aAbBcdDeFHIjmMpSTuwxXyYzZ"]


@dataclass(frozen=True)
class Template:
    tokenizer: "Tokenizer"
    date: str | None = None
    """What the template is told that today is, as YYYY-MM-DD."""

    def render(self, messages: Messages, columns: Mapping[str, Any] = {}, *, prompt: bool = False) -> str:
        """A `prompt` ends where the model is to write. `columns` may hold the template's `OPTIONS`."""
        tokenizer = self.tokenizer
        if not tokenizer.chat_template:
            raise InputError(f"{tokenizer.name_or_path} has no chat template for conversations; {ADVICE}")
        options: Any = {key: x for key, kind in OPTIONS.items() if isinstance(x := columns.get(key), kind)}
        keywords = options.get("chat_template_kwargs", {}) | {"tools": options.get("tools") or None}
        keywords |= {"tokenize": False, "chat_template": self._source(keywords["tools"])}
        continued = prompt and is_prefilled(messages)
        if continued and not messages[-1]["content"]:
            messages, continued = messages[:-1], False
        keywords |= {"add_generation_prompt": prompt and not continued, "continue_final_message": continued}
        try:
            return str(tokenizer.apply_chat_template(messages, **keywords))
        except Exception as error:  # a template raises what it likes, as when the roles do not alternate
            if any(message["content"] is None for message in messages):  # many expect text there
                return self.render(
                    [x | {"content": x["content"] or ""} for x in messages], columns, prompt=prompt
                )
            said = f"the chat template of {tokenizer.name_or_path} refuses {brief(messages)}"
            raise InputError(f"{said}: {error}") from None

    def ids(self, messages: Messages, columns: Mapping[str, Any] = {}, *, prompt: bool = False) -> list[int]:
        return self.tokens(self.render(messages, columns, prompt=prompt))

    def tokens(self, text: str) -> list[int]:
        """With none added."""
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    @cached_property
    def opening(self) -> list[int]:
        """The tokens that the tokeniser puts before plain text."""
        whole = self.tokenizer("a")["input_ids"]
        return whole[: whole.index(self.tokens("a")[0])]

    def opened(self, tokens: list[int]) -> list[int]:
        """Plain text's tokens after the `opening`, which the text may have spelled out itself."""
        return tokens if tokens[: len(self.opening)] == self.opening else self.opening + tokens

    @cached_property
    def end_of_turn(self) -> int | None:
        """The first special token that follows a reply."""
        try:
            after = self.render(as_messages("a") + as_messages(MARK, "assistant")).partition(MARK)[2]
        except InputError:
            return None
        added = self.tokenizer.added_tokens_decoder
        return next((x for x in self.tokens(after) if x in added and added[x].content.strip()), None)

    @cached_property
    def shows_tools(self) -> bool:
        """Many templates drop the tools and the calls without a word."""
        tool = {"name": MARK, "description": "", "parameters": {"type": "object", "properties": {}}}
        return MARK in self.render(as_messages("a"), {"tools": [{"type": "function", "function": tool}]})

    def _source(self, tools: Any) -> str:
        """transformers lets no function through to a template, so a macro takes the place of its clock."""
        source = self.tokenizer.get_chat_template(None, tools)
        if self.date is None or "strftime_now" not in source:
            return source
        day = datetime.date.fromisoformat(self.date)
        filters = "".join(f"|replace('{code}',{json.dumps(day.strftime(code))})" for code in _DATE_CODES)
        return (
            f"{{% macro strftime_now(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}{{{{ '' }}}}{source}"
        )


def uses_tools(messages: Messages, columns: Mapping[str, Any]) -> bool:
    return isinstance(columns.get("tools"), list) or any(message.get("tool_calls") for message in messages)


def without_old_turns(messages: Messages, fits: Callable[[Messages], bool]) -> Messages:
    """As many of the latest turns as fit, and the last in any case. System messages stay.

    A turn starts with a user's message, so a tool's answer is never parted from its call.
    """

    def since(start: int) -> Messages:
        return [x for x in messages[:start] if x["role"] in ("system", "developer")] + messages[start:]

    starts = [n for n, message in enumerate(messages) if message["role"] == "user"]
    if not starts or fits(messages):
        return messages
    return since(starts[bisect_left(starts[:-1], True, key=lambda start: fits(since(start)))])


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    """Of the start that the two have in common."""
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
