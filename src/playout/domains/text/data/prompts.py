"""Files of prompts."""

import io
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl

from playout.domains.text.data.chat import OPTIONS, Text, plain, read_options, read_texts
from playout.errors import InputError, brief
from playout.io.files import write_text
from playout.io.json_text import first_keys
from playout.io.tables import Table, column_key, read_table, table_format
from playout.io.terminal import logger
from playout.io.text import read_text

log = logger(__name__)

_COLUMNS = ("prompt", "query", "text", "messages")
QUESTIONS = ("question", "instruction", "problem")  # unless they only number the rows


@dataclass(frozen=True)
class Prompt:
    text: Text
    columns: dict[str, Any]
    """The rest of its row, which a reward function and a chat template may read."""
    place: str = field(default="a prompt", compare=False)
    """Where it stands, for messages."""


def read_prompts(
    path: Path, column: str | None = None, *, like: str | None = None, quiet: bool = False
) -> list[Prompt]:
    """A table must have `column`, if that is given. Otherwise `like` comes before the usual names."""
    usual = [column_key(like), *_COLUMNS] if like else [*_COLUMNS]
    if column or table_format(path):
        return _from_table(path, column, usual, quiet)
    lines = (text := read_text(path)).rstrip("\n").split("\n")
    keys = first_keys(path, io.StringIO(text))
    names = [column_key(name.strip('"')) for name in keys or lines[0].split("\t")]
    if (keys or len(names) > 1) and set(names) & {*usual, *QUESTIONS}:  # JSON, or a table with tabs
        return _from_table(path, None, usual, quiet)
    if keys:
        said = f"each whole line is a prompt, though the first is JSON with the keys {brief(keys)}"
        log.warning("%s: %s. To take one of them, give --prompt-column.", path, said)
    prompts = [Prompt(line, {}, f"{path}, line {n}") for n, line in enumerate(lines, 1) if line.strip()]
    if not prompts:
        raise InputError(f"{path} has no prompts; expected one on each line")
    if len(prompts) < len(lines):
        log.warning("%s: blank lines skipped: %d", path, len(lines) - len(prompts))
    return prompts


def has_conversations(prompts: Sequence[Prompt]) -> bool:
    return any(isinstance(prompt.text, list) for prompt in prompts)


def prompt_column(table: Table, given: str | None, usual: Sequence[str]) -> str | None:
    """The column that the user names, or else the first with a usual name."""
    if given:
        return column_key(table.find(given))
    worded = (name for name in QUESTIONS if name in table and not _is_numbered(table, name))
    return next((name for name in usual if name in table), None) or next(worded, None)


def _is_numbered(table: Table, name: str) -> bool:
    cells = table.frame[name].fill_null("") if table.delimiter else table.frame[name]
    return cells.dtype.is_numeric() or (cells.dtype == pl.String and cells.str.contains(r"^\d+$").all())


def say_columns(table: Table, prompt: str | None, read: Collection[str] = (), *, chosen: bool) -> None:
    """It is a warning if a column that is left out may be the prompts, unless the user has `chosen`."""
    unused = [name for name in table.frame.columns if name not in (prompt, *read, *OPTIONS)]
    said = (
        f"the prompts are in the column {brief(table.headers[prompt])}" if prompt else "no column has prompts"
    )
    if unused:
        said += f". The model does not see {brief([table.headers[name] for name in unused])}"
        said += "" if chosen else "; to take one of those, give --prompt-column"
    rivals = set(unused) & {*_COLUMNS, *QUESTIONS} if prompt else unused
    (log.warning if rivals and not chosen else log.info)("%s: %s.", table.path, said)


def _from_table(path: Path, column: str | None, usual: list[str], quiet: bool) -> list[Prompt]:
    table = read_table(path, expect=[column] if column else [*usual, *QUESTIONS])
    names = table.frame.columns
    if not (name := prompt_column(table, column, usual)) and len(names) != 1:
        raise InputError(
            f"{path}: expected the prompts in a column named {', '.join([*usual, *QUESTIONS])}; "
            f"found {brief(names)}. Name theirs with --prompt-column."
        )
    if not name and table.delimiter:
        log.warning("%s: %s is taken as the header, and is no prompt", path, brief(table.headers[names[0]]))
    name = name or names[0]
    # CSV cannot tell an empty prompt from a missing one; the other formats can.
    texts = read_texts(table, name, optional=table.delimiter is not None)
    if table.delimiter and "" in texts:
        log.warning("%s", table.error(texts.index(""), f"{name} is empty, in {texts.count('')} rows in all"))
    if not quiet:
        say_columns(table, name, chosen=bool(column))
    others = {other: table.as_saved(other) for other in names if other != name}
    if "prompt" in others:  # a run's own copy has the prompts under that name
        others["input_prompt"] = others.pop("prompt")
    if name not in ("prompt", "query") and any(map(_is_answered, texts)):  # there, it would be a prefill
        answers = [plain(text[-1:]) if _is_answered(text) else None for text in texts]
        others["assistant_answer" if "answer" in others else "answer"] = answers
        texts = [text[:-1] if _is_answered(text) else text for text in texts]
    return [
        Prompt(text, {key: cells[row] for key, cells in others.items()} | options, table.place(row))
        for row, (text, options) in enumerate(zip(texts, read_options(table), strict=True))
    ]


def _is_answered(text: Text) -> bool:
    return isinstance(text, list) and len(text) > 1 and text[-1]["role"] == "assistant"


def write_prompts(path: Path, prompts: Sequence[Prompt]) -> None:
    """As JSON Lines. A value that JSON has no type for, such as a date, becomes text."""
    rows = ({"prompt": prompt.text, **prompt.columns} for prompt in prompts)
    write_text(path, "".join(json.dumps(row, default=str) + "\n" for row in rows))
