"""Files of labels. Each kind is a prompt, one or more responses, and a number."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import polars as pl

from playout.domains.text.data.chat import Text, as_messages, plain, read_options, read_texts
from playout.domains.text.data.prompts import prompt_column, say_columns
from playout.domains.text.data.queries import decode
from playout.errors import InputError, brief
from playout.io.files import write_text
from playout.io.tables import Table, column_key, read_table
from playout.io.terminal import counted, logger

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

log = logger(__name__)

Kind = Literal["best", "difference", "score"]
"""The column that holds the number: the best response, how much better the second is, or a rating."""

_PROMPT, _RESPONSE = ("query", "prompt"), ("sample", "response", "completion", "text")
_PAD = 50259  # what the files of Ziegler et al. 2019 pad token ids with
_IDS = re.compile(r"\[[\d\s,-]*\]")


class Label(NamedTuple):
    prompt: Text
    responses: tuple[Text, ...]
    """Messages only where they are more than one text, as with calls of tools."""
    value: float
    columns: Mapping[str, Any] = {}
    """Any tools and keywords for a chat template."""

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(map(plain, self.responses))


class Labels(NamedTuple):
    kind: Kind
    rows: list[Label]


def read_labels(
    path: Path,
    tokenizer: Callable[[], "Tokenizer"] | None = None,
    column: str | None = None,
    *,
    like: str | None = None,
    quiet: bool = False,
) -> Labels:
    """`tokenizer` is called if texts are given as token ids. Without it, a text is always a text.

    `column` and `like` are as for `read_prompts`.
    """
    table = read_table(path, expect=["chosen", "rejected", "best", "difference", "score"])
    prompt = prompt_column(table, column, [column_key(like), *_PROMPT] if like else _PROMPT)
    if is_from_the_page(table):
        return Labels("best", [*_decided(table, prompt, quiet).values()])
    labels = _labels(reader := _Reader(table, tokenizer, prompt))
    if not quiet:
        say_columns(
            table, prompt, {*reader.read, "chosen" if "chosen" in table else labels.kind}, chosen=bool(column)
        )
    rows = zip(labels.rows, read_options(table), strict=True)
    return Labels(labels.kind, [label._replace(columns=columns) for label, columns in rows])


def is_from_the_page(table: Table) -> bool:
    """Whether it has the columns that `playout text label` writes, where a row need not have a best."""
    return all(name in table for name in ("sample0", "best", "verdict", "labeller"))


def page_demonstrations(table: Table, prompt: str | None) -> list[Label]:
    """The responses that labellers edited or, if there are none, those that they chose. Each counts once."""
    labels, verdicts = _decided(table, prompt, quiet=True), table.texts("verdict")
    edited = [label for row, label in labels.items() if verdicts[row] == "edited"]
    best = [x._replace(responses=(x.responses[int(x.value)],), value=0) for x in edited or labels.values()]
    best = [*{repr(label): label for label in best}.values()]
    if edited:
        log.info("%s: taking the %s", table.path, counted(len(best), "edited response"))
    else:
        log.warning("%s has no edited response; taking the %d that were chosen", table.path, len(best))
    return best


def _decided(table: Table, prompt: str | None, quiet: bool) -> dict[int, Label]:
    """The labels that name a best response, by their rows."""
    rows = zip(_Reader(table, None, prompt).choices(optional=True), read_options(table), strict=True)
    found = {row: x._replace(columns=columns) for row, (x, columns) in enumerate(rows) if x.value is not None}
    if not found:
        raise InputError(f"{table.path}: no label names a best response; all say about the same, or all bad")
    if (ties := len(table) - len(found)) and not quiet:
        log.info("%s: leaving out %s with no best response", table.path, counted(ties, "label"))
    return found


def _labels(reader: "_Reader") -> Labels:
    table = reader.table
    if "chosen" in table or "rejected" in table:
        return Labels("best", reader.pairs())
    if "best" in table:
        return Labels("best", reader.choices())
    if "difference" in table:
        return Labels("difference", reader.scalars("difference", reader.samples()[:2]))
    if "score" in table:
        return Labels(
            "score",
            reader.scalars("score", [table.find(*(name for name in _RESPONSE if name != reader.prompt))]),
        )
    raise InputError(
        f"{table.path}: expected the columns chosen and rejected; sample0, sample1, ... and best; "
        f"sample0, sample1 and difference; or sample and score. Found {brief(table.frame.columns)}."
    )


def write_labels(path: Path, labels: Labels) -> None:
    def row(label: Label) -> dict[str, object]:
        names = ["sample"] if labels.kind == "score" else [f"sample{n}" for n in range(len(label.responses))]
        return {
            "query": label.prompt,
            **dict(zip(names, label.responses, strict=True)),
            labels.kind: label.value,
            **label.columns,
        }

    write_text(path, "".join(json.dumps(row(label), default=str) + "\n" for label in labels.rows))


class _Reader:
    def __init__(self, table: Table, tokenizer: Callable[[], "Tokenizer"] | None, prompt: str | None) -> None:
        self.table, self.tokenizer, self.prompt = table, tokenizer, prompt
        self.read: set[str] = set()
        self.prompts: list[Text] = (
            self._texts(prompt, optional=table.delimiter is not None) if prompt else [""] * len(table)
        )

    def samples(self) -> list[str]:
        """The names of the numbered columns."""
        numbered = {
            int(m[1]): m[0]
            for name in self.table.frame.columns
            if (m := re.fullmatch(r"sample_?(\d{1,4})", name))
        }
        return [numbered.get(n) or self.table.find(f"sample{n}") for n in range(max(len(numbered), 2))]

    def scalars(self, name: str, columns: Sequence[str]) -> list[Label]:
        responses = zip(*(map(simplest, self._texts(column)) for column in columns), strict=True)
        return [Label(*row) for row in zip(self.prompts, responses, self.table.numbers(name), strict=True)]

    def choices(self, optional: bool = False) -> list[Label]:
        """A row may have fewer responses than the others, but it has two at least."""
        names = self.samples()
        columns = [self._texts(name, optional=n >= 2) for n, name in enumerate(names)]
        given = [self.table.frame[name].is_not_null().to_list() for name in names]
        labels = []
        bests = self.table.integers("best", optional=optional)
        for row, (prompt, best) in enumerate(zip(self.prompts, bests, strict=True)):
            count = max(n for n in range(len(names)) if given[n][row]) + 1
            if gaps := [names[n] for n in range(count) if not given[n][row]]:
                raise self.table.error(row, f"{gaps[0]} is missing")
            if best is not None and not 0 <= best < count:
                raise self.table.error(row, f"best should be from 0 to {count - 1}, found {best}")
            labels.append(Label(prompt, tuple(simplest(column[row]) for column in columns[:count]), best))
        return labels

    def pairs(self) -> list[Label]:
        labels, rows = [], [*zip(self.prompts, self._texts("chosen"), self._texts("rejected"), strict=True)]
        if all(isinstance(x, str) and x.startswith(f"{prompt}") for prompt, *pair in rows for x in pair):
            rows = [("", chosen, rejected) for _, chosen, rejected in rows]  # they hold their prompts already
        for row, parts in enumerate(rows):
            if isinstance(parts[1], str) != isinstance(parts[2], str):
                raise self.table.error(row, "chosen and rejected should both be text, or both be messages")
            if isinstance(parts[1], list) and not (parts[1] and parts[2]):
                raise self.table.error(row, "chosen and rejected should each have a message")
            labels.append(_pair(*parts))
        return labels

    def _texts(self, name: str, optional: bool = False) -> list[Text]:
        table = self.table
        self.read.add(table.find(name))
        if self.tokenizer is None or not self._holds_ids(name):
            return read_texts(table, name, optional=optional)
        tokenizer, texts = self.tokenizer(), []
        size = len(tokenizer)
        for row, ids in enumerate(table.values(name, list[int], optional=optional)):
            tokens = [token for token in ids or () if token < size or token != _PAD]
            if unknown := [token for token in tokens if not 0 <= token < size]:
                raise table.error(
                    row,
                    f"{name} has the token {unknown[0]}, and {tokenizer.name_or_path} has 0 to {size - 1}",
                )
            texts.append(decode(tokenizer, tokens))
        return list(texts)

    def _holds_ids(self, name: str) -> bool:
        """Whether the cells are lists of numbers. In CSV, where they could be text, every one must be."""
        table, cells = self.table, self.table.frame[name].drop_nulls()
        if cells.dtype.is_nested():
            return cells.dtype in (pl.List, pl.Array) and cells.explode().dtype.is_integer()
        if table.delimiter is None:
            return name in table.nested and bool(_IDS.fullmatch(table.frame[name][table.nested[name]]))
        return len(cells) > 0 and all(_IDS.fullmatch(cell) for cell in cells)


def simplest(response: Text) -> Text:
    """A lone message with nothing but a content is that text."""
    return plain(response) if isinstance(response, list) and [*map(len, response)] == [2] else response


def _pair(prompt: Text, chosen: Text, rejected: Text) -> Label:
    """With no prompt, it is what the two have in common at their start: whole words, or whole messages."""
    if isinstance(chosen, str) and isinstance(rejected, str):
        if prompt:
            return Label(prompt, (chosen, rejected), 0)
        words = zip(*(re.findall(r"\s*\S+", text)[:-1] for text in (chosen, rejected)), strict=False)
        shared = sum(len(word) for word, _ in takewhile(lambda pair: pair[0] == pair[1], words))
        return Label(chosen[:shared], (chosen[shared:], rejected[shared:]), 0)
    shortest = min(len(chosen), len(rejected))
    shared = next((n for n in range(shortest - 1) if chosen[n] != rejected[n]), shortest - 1)
    given, common = as_messages(prompt) if prompt else [], as_messages(chosen[:shared])
    # Some data sets give the prompt both in its own column and at the start of each conversation.
    opening = (common if all(message in common for message in given) else given + common) or ""
    return Label(opening, (simplest(chosen[shared:]), simplest(rejected[shared:])), 0)
