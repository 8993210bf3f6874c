"""Files of prompts."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from playout.domains.text.chat import Text, read_texts
from playout.errors import InputError
from playout.io.files import write_text
from playout.io.tables import column_key, read_table, table_format
from playout.io.terminal import logger
from playout.io.text import read_text

log = logger(__name__)

_COLUMNS = ("prompt", "text", "query", "messages")


class Prompt(NamedTuple):
    text: Text
    columns: dict[str, Any]
    """The rest of its row, which a reward function may read."""


def read_prompts(path: Path) -> list[Prompt]:
    if table_format(path):
        return _from_table(path)
    lines = read_text(path).rstrip("\n").split("\n")
    names = [column_key(name.strip('"')) for name in lines[0].split("\t")]
    if len(names) > 1 and set(names) & set(_COLUMNS):  # as a spreadsheet saves a table with tabs
        return _from_table(path)
    prompts = [Prompt(line, {}) for line in lines if line.strip()]
    if not prompts:
        raise InputError(f"{path} has no prompts; expected one on each line")
    if len(prompts) < len(lines):
        log.warning("%s: blank lines skipped: %d", path, len(lines) - len(prompts))
    return prompts


def _from_table(path: Path) -> list[Prompt]:
    table = read_table(path, expect=_COLUMNS)
    name = next((name for name in _COLUMNS if name in table), None) or table.find(*_COLUMNS[:2])
    # CSV cannot tell an empty prompt from a missing one; the other formats can.
    texts = read_texts(table, name, optional=table.delimiter is not None)
    if table.delimiter and "" in texts:
        log.warning("%s", table.error(texts.index(""), f"{name} is empty, in {texts.count('')} rows in all"))
    others = {other: table.as_saved(other) for other in table.frame.columns if other != name}
    return [
        Prompt(text, {key: cells[row] for key, cells in others.items()}) for row, text in enumerate(texts)
    ]


def write_prompts(path: Path, prompts: Sequence[Prompt]) -> None:
    """As JSON Lines. A value that JSON has no type for, such as a date, becomes text."""
    rows = ({"prompt": prompt.text, **prompt.columns} for prompt in prompts)
    write_text(path, "".join(json.dumps(row, default=str) + "\n" for row in rows))
