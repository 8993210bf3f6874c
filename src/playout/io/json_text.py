"""Users' JSON, within the limits, and with errors that name the place."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from playout.errors import InputError, brief
from playout.io import limits
from playout.io.text import read_settings

SURROGATE = re.compile("[\ud800-\udfff]")
_CHUNK = 2**20  # characters
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()
_RECORDS = "; expected one object a line, or one array of objects"


def read_json(path: Path) -> Any:
    """A file that is one value, such as an object of settings."""

    def refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, value in pairs:
            if key in fields and fields[key] != value:
                raise InputError(f"{path}: the key {brief(key)} occurs twice in one object")
            fields[key] = value
        return fields

    limits.check_lists(text := read_settings(path), path)
    try:
        return _whole(json.loads(text, object_pairs_hook=refuse_repeats), text, path)
    except InputError:
        raise
    except ValueError as error:
        raise _fault(error, path, 1) from None


def parse_cell(text: str, name: str) -> Any:
    """JSON, or the Python literal that pandas writes in its place. It is parsed, and never run."""
    limits.check_lists(text, name)
    try:
        value = json.loads(text)
    except ValueError:
        text = _as_json(text, name)
        value = json.loads(text)
    return _whole(value, text, name)


def _as_json(text: str, name: str) -> str:
    limits.LITERAL.check(len(text), name)
    try:
        with warnings.catch_warnings(action="ignore"):
            return json.dumps(ast.literal_eval(text.strip()))
    except (ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError):
        raise InputError(f"{name} should be JSON or a Python literal, found {brief(text)}") from None


def _whole(value: Any, text: str, where: object) -> Any:
    """`value`, whose JSON is `text`, unless it holds text that no encoding can."""
    if ("\\ud" in text or "\\uD" in text) and SURROGATE.search(json.dumps(value, ensure_ascii=False)):
        raise InputError(f"{where} holds half of a UTF-16 surrogate pair")
    return value


def read_records(path: Path, file: IO[str]) -> tuple[str, Iterator[tuple[int, Any]]]:
    """What places count, and each value with its place: of JSON Lines, or of a file that is one array.

    The caller checks the depth of the values that it finds to be nested.
    """
    while (head := file.read(4096)).isspace():
        pass
    file.seek(0)
    if head.lstrip().startswith("["):
        return "row", enumerate(_Array(path, file), 1)
    return "line", _lines(path, file)


def first_keys(path: Path, file: IO[str]) -> list[str]:
    """The keys of the first record, if the file starts with one. It is left at its start."""
    try:
        _, record = next(read_records(path, file)[1], (0, None))
    except InputError:
        record = None
    file.seek(0)
    return list(record) if isinstance(record, dict) else []


def _lines(path: Path, file: IO[str]) -> Iterator[tuple[int, Any]]:
    number, longest, short = 0, limits.LINE.most(), min(limits.LINE.usual, limits.ITEMS.usual)
    while line := file.readline(longest + 2):
        number += 1
        if len(line) > short:
            limits.LINE.check(len(line) - line.endswith("\n"), f"{path}, line {number}")
            limits.check_lists(line, f"{path}, line {number}")
        if line := line.rstrip():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                raise _fault(error, path, number, _RECORDS) from None


class _Array:
    """The values of an array, parsed one at a time, so that the limits apply to each and not to the file.

    ijson cannot do this: it refuses the NaN that Python writes, and its errors name no line.
    """

    def __init__(self, path: Path, file: IO[str]) -> None:
        self.path, self.file = path, file
        self.text, self.at = "", 0
        self.dropped = 0
        """How many characters of the file come before `text`."""

    def __iter__(self) -> Iterator[Any]:
        self._take("[")
        if self._peek() == "]":
            self._take("]")
        else:
            yield self._value()
            while self._take(",]") == ",":
                yield self._value()
        if self._peek():
            raise self._fault(json.JSONDecodeError("Extra data", self.text, self.at))

    def _more(self, size: int = _CHUNK) -> bool:
        if more := self.file.read(size):
            self.text, self.at, self.dropped = self.text[self.at :] + more, 0, self.dropped + self.at
        return bool(more)

    def _peek(self) -> str:
        """The next character that is no space, or nothing at the end of the file."""
        while True:
            self.at = _SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]
            if self.at < len(self.text) or not self._more():
                return self.text[self.at : self.at + 1]

    def _take(self, marks: str) -> str:
        if not (mark := self._peek()) or mark not in marks:
            raise self._fault(json.JSONDecodeError("Expecting ',' or ']'", self.text, self.at))
        self.at += 1
        return mark

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if not (cut and self._widen()):
                    raise self._fault(error) from None
            except (ValueError, RecursionError) as error:
                raise self._fault(error) from None
            else:
                if isinstance(value, dict) or end < len(self.text) - 16 or not self._widen():
                    self.at = end
                    return value

    def _widen(self) -> bool:
        """Read on, for a value that runs past the end of `text`."""
        size, where = len(self.text) - self.at, f"{self.path}: a row"
        limits.LINE.check(size, where)
        if size > limits.ITEMS.usual:
            limits.check_lists(self.text[self.at :], where)
        # Growing by a half bounds both the repeated parsing and how far a limit is overshot.
        return self._more(max(size // 2, _CHUNK))

    def _fault(self, error: Exception) -> InputError:
        """Lines are counted only now, by reading the file again."""
        decoding = isinstance(error, json.JSONDecodeError)
        left, line, column = self.dropped + getattr(error, "pos", self.at), 1, 1
        self.file.seek(0)
        while text := self.file.read(min(left, _CHUNK)):
            left, line = left - len(text), line + text.count("\n")
            column = len(text) - text.rfind("\n") if "\n" in text else column + len(text)
        if decoding:
            vars(error).update(lineno=1, colno=column)
        return _fault(error, self.path, line, _RECORDS)


def _fault(error: Exception, path: Path, first_line: int, hint: str = "") -> InputError:
    if isinstance(error, json.JSONDecodeError):
        where = f"{path}, line {first_line + error.lineno - 1}"
        cause = error.msg.removesuffix(" at")
        return InputError(f"{where}: not valid JSON ({cause} at column {error.colno}){hint}")
    if isinstance(error, RecursionError):
        return limits.too_deep(f"{path}, line {first_line}")
    return InputError(f"{path} holds a number that is thousands of digits long")
