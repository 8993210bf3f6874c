"""Response files, read as clang reads them, which is not as a shell would."""

import codecs
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

# A backslash escapes the next character even in single quotes, and the file's end closes a quote.
_PIECE = rb"""\\.|"(?P<double>(?:\\.|[^"])*)"?|'(?P<single>(?:\\.|[^'])*)'?"""
_WORD = re.compile(rb"(?:%s|[^ \t\r\n])+" % _PIECE, re.DOTALL)
_QUOTING = re.compile(_PIECE, re.DOTALL)
_ESCAPE = re.compile(rb"\\(.)", re.DOTALL)


def expanded(arguments: Iterable[str], folder: str = ".", within: tuple[Path, ...] = ()) -> Iterator[str]:
    """With each @FILE replaced by its words. Even in another file, FILE is looked for from `folder`."""
    for word in arguments:
        path = Path(folder, word[1:])
        if not (word.startswith("@") and os.path.exists(path)):  # noqa: PTH110  (Path's raises for a long name)
            yield word
        elif not path.is_file():  # reading a pipe would take its words from the compiler
            raise ValueError(f"{word} is not a regular file")
        elif path.resolve() in within:
            raise ValueError(f"{word} includes itself")
        else:
            yield from expanded(split(path.read_bytes()), folder, (*within, path.resolve()))


def split(data: bytes) -> list[str]:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16").encode()
    found = (_QUOTING.sub(_unquoted, word[0]) for word in _WORD.finditer(data.removeprefix(codecs.BOM_UTF8)))
    return [os.fsdecode(word) for word in found if word]


def _unquoted(piece: re.Match[bytes]) -> bytes:
    return _ESCAPE.sub(rb"\1", piece[piece.lastgroup or 0])
