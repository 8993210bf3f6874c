"""Conversations: lists of messages, each with a `role` and a `content`."""

import re
from typing import TYPE_CHECKING, Any

from playout.errors import InputError, brief
from playout.io.json_text import SURROGATE, parse_cell
from playout.io.tables import Table
from playout.io.terminal import logger

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

log = logger(__name__)

Messages = list[dict[str, str]]
Text = str | Messages
"""Plain text, or a conversation."""

_OPENING = re.compile(r"\[\s*\{")
_MESSAGE = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")


def read_texts(table: Table, name: str, *, optional: bool = False) -> list[Text]:
    """A column of strings or conversations, which CSV holds as JSON. An `optional` cell may be empty."""
    if name not in table or not (name in table.nested or table.frame[name].dtype.is_nested()):
        texts = table.texts(name, optional=optional).fill_null("").to_list()
        return _conversations(table, name, texts) if table.delimiter else texts
    found: list[Text] = []
    for row, cell in enumerate(table.as_saved(name)):
        if cell is None and not optional:
            raise table.error(row, f"{name} is missing")
        if isinstance(cell, str | int | float):  # a column may hold both
            found.append(_parse(cell) or table.frame[name][row])
        elif cell is None or (messages := _parse(cell)):
            found.append("" if cell is None else messages or "")
            if not (text := plain(found[-1])).isascii() and SURROGATE.search(text):
                raise table.error(row, f"{name} holds half of a UTF-16 surrogate pair")
        else:
            expected = "text, or a list of messages with a role and a content"
            raise table.error(row, f"{name} should be {expected}; found {brief(cell)}")
    return found


def _conversations(table: Table, name: str, texts: list[str]) -> list[Text]:
    found = [(_parse(text) or text) if text.startswith("[") else text for text in texts]
    if broken := [row for row, text in enumerate(found) if isinstance(text, str) and _MESSAGE.match(text)]:
        said = f"{name} starts like a list of messages but is none, in {len(broken)} rows in all"
        log.warning("%s", table.error(broken[0], f"{said}; reading it as plain text"))
    return found


def _parse(cell: Any) -> Messages | None:
    if isinstance(cell, str):
        try:
            cell = parse_cell(cell, "a conversation") if _OPENING.match(cell) else None
        except InputError:
            return None
    if not isinstance(cell, list) or not all(isinstance(message, dict) for message in cell):
        return None
    messages = [{key: message.get(key) for key in ("role", "content")} for message in cell]
    return messages if all(isinstance(x, str) for message in messages for x in message.values()) else None


def as_messages(text: Text) -> Messages:
    return [{"role": "user", "content": text}] if isinstance(text, str) else text


def plain(text: Text) -> str:
    """A lone message is its content. In a longer conversation, each follows its role."""
    if isinstance(text, str):
        return text
    if len(text) == 1:
        return text[0]["content"]
    return "\n\n".join(f"{message['role']}: {message['content']}" for message in text)


def render(tokenizer: "Tokenizer", prompt: Text, response: str | None = None) -> str:
    """A conversation in the tokeniser's template. With no `response`, it ends where one would begin."""
    reply = [] if response is None else [{"role": "assistant", "content": response}]
    try:
        return str(
            tokenizer.apply_chat_template(
                as_messages(prompt) + reply, tokenize=False, add_generation_prompt=response is None
            )
        )
    except Exception as error:  # a template raises what it likes, as when the roles do not alternate
        raise InputError(
            f"the chat template of {tokenizer.name_or_path} refuses {brief(prompt)}: {error}"
        ) from None
