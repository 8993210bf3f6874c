"""Conversations: lists of messages. Each has a `role` and a `content`, and keeps any other keys."""

import json
import re
from contextlib import suppress
from typing import Any

from playout.errors import InputError, brief
from playout.io.json_text import SURROGATE, parse_cell
from playout.io.tables import Table
from playout.io.terminal import logger

log = logger(__name__)

Message = dict[str, Any]
Messages = list[Message]
Text = str | Messages
"""Plain text, or a conversation."""

OPTIONS = {"tools": list, "chat_template_kwargs": dict}
"""The columns that a chat template is given, and what each holds."""
_OPENING = re.compile(r"\[\s*\{")
_MESSAGE = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")


def read_texts(table: Table, name: str, *, optional: bool = False) -> list[Text]:
    """A column of strings or conversations, which CSV holds as JSON. An `optional` cell may be empty."""
    if name not in table or not (name in table.nested or table.frame[name].dtype.is_nested()):
        texts = table.texts(name, optional=optional).fill_null("").to_list()
        return _conversations(table, name, texts) if table.delimiter else texts
    found: list[Text] = []
    for row, cell in enumerate(_cells(table, name)):
        if cell is None and not optional:
            raise table.error(row, f"{name} is missing")
        messages = _parse(table, row, name, cell)
        if isinstance(cell, str | int | float):  # a column may hold both
            found.append(messages or table.frame[name][row])
        elif cell is None or messages:
            found.append(messages or "")
            if not (
                text := json.dumps(messages, ensure_ascii=False, default=str)
            ).isascii() and SURROGATE.search(text):
                raise table.error(row, f"{name} holds half of a UTF-16 surrogate pair")
        else:
            expected = "text, or a list of messages with a role and a content"
            raise table.error(row, f"{name} should be {expected}; found {brief(cell)}")
    return found


def read_options(table: Table) -> list[dict[str, Any]]:
    """For each row, those of the `OPTIONS` that it has."""
    rows: list[dict[str, Any]] = [{} for _ in range(len(table))]
    for name, kind in OPTIONS.items():
        for row, cell in enumerate(_cells(table, name) if name in table else ()):
            if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
                with suppress(InputError):
                    cell = parse_cell(cell, name)
            # A column of that name may be something else, such as the names of a plumber's tools.
            if cell and isinstance(cell, kind) and (kind is dict or all(isinstance(x, dict) for x in cell)):
                rows[row][name] = cell
    return rows


def _cells(table: Table, name: str) -> list[Any]:
    cells = table.as_saved(name)
    return without_nulls(cells) if table.frame[name].dtype.is_nested() else cells


def without_nulls(value: Any) -> Any:
    """Parquet and Arrow give every object in a column the keys that any has."""
    if isinstance(value, dict):
        return {key: without_nulls(x) for key, x in value.items() if x is not None or key == "content"}
    return [*map(without_nulls, value)] if isinstance(value, list) else value


def _conversations(table: Table, name: str, texts: list[str]) -> list[Text]:
    found = [(x.startswith("[") and _parse(table, row, name, x)) or x for row, x in enumerate(texts)]
    if broken := [row for row, text in enumerate(found) if isinstance(text, str) and _MESSAGE.match(text)]:
        said = f"{name} starts like a list of messages but is none, in {len(broken)} rows in all"
        log.warning("%s", table.error(broken[0], f"{said}; reading it as plain text"))
    return found


def _parse(table: Table, row: int, name: str, cell: Any) -> Messages | None:
    if isinstance(cell, str):
        try:
            cell = parse_cell(cell, "a conversation") if _OPENING.match(cell) else None
        except InputError:
            return None
    if not isinstance(cell, list) or not all(map(is_message, cell)):
        return None
    messages = []
    for message in cell:
        if isinstance(content := message.get("content"), list):
            for part in content:
                if not isinstance(part, dict) or not isinstance(part.get("text"), str):
                    kind = part.get("type", part) if isinstance(part, dict) else part
                    raise table.error(
                        row, f"{name} has a part of the type {brief(kind)}, and only text is read"
                    )
            content = "".join(part["text"] for part in content)
        messages.append({key: x for key, x in message.items() if x is not None} | {"content": content})
    return messages


def is_message(message: Any) -> bool:
    return (
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and ("content" in message or "tool_calls" in message)
        and isinstance(message.get("content"), str | list | None)
    )


def as_messages(text: Text, role: str = "user") -> Messages:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def is_prefilled(prompt: Text) -> bool:
    """Whether it ends with the start of a reply, which the model is to continue."""
    last = as_messages(prompt)[-1]
    return last["role"] == "assistant" and not last.get("tool_calls")


def followed(prompt: Text, reply: Text) -> Messages:
    """The whole conversation, in which a prefill and its continuation are one message."""
    before, after = as_messages(prompt), as_messages(reply, "assistant")
    if not is_prefilled(before) or after[0]["role"] != "assistant":
        return before + after
    content = (before[-1]["content"] or "") + (after[0]["content"] or "")
    return [*before[:-1], before[-1] | after[0] | {"content": content}, *after[1:]]


def plain(text: Text) -> str:
    """A lone message is its content. In a longer conversation, each follows its role."""
    if isinstance(text, str):
        return text
    if len(text) == 1:
        return _said(text[0])
    return "\n\n".join(f"{message['role']}: {_said(message)}" for message in text)


def _said(message: Message) -> str:
    calls = message.get("tool_calls")
    return (message["content"] or "") + (json.dumps(calls, ensure_ascii=False, default=str) if calls else "")
