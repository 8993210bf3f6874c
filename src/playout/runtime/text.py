"""Text files as people save them: gzipped or not, in UTF-8, UTF-16, UTF-32 or Windows-1252."""

import codecs
import gzip
import io
import logging
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from playout.runtime.errors import InputError

log = logging.getLogger(__name__)

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a user's file, through gzip if its first bytes say so."""
    try:
        with path.open("rb") as file:
            if not file.seekable():
                raise InputError(f"{path} is a pipe; save its content to a file and name that")
            zipped = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if zipped else file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a damaged gzip file: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: {(error.strerror or str(error)).lower()}") from None


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Open a user's text file. Every kind of line end reads as a newline."""
    with open_bytes(path) as file:
        encoding = _encoding(file, path)
        file.seek(0)
        try:
            with io.TextIOWrapper(file, encoding=encoding) as text:
                yield text
        except UnicodeError as error:
            raise InputError(f"{path} is not readable as text ({error}); save it as UTF-8") from None


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


def _encoding(file: IO[bytes], path: Path) -> str:
    head = file.read(4096)
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook or a zip archive; save the table in it as CSV")
    if head.count(0) > len(head) // 4:  # UTF-16 with no mark: the zero is the high byte of each letter
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    if 0 in head:
        raise InputError(f"{path} holds binary data; expected text")

    file.seek(0)
    first_bad, has_utf8 = 0, False
    for number, line in enumerate(file, 1):
        if not line.isascii():
            try:
                line.decode()
                has_utf8 = True
            except UnicodeDecodeError:
                first_bad = first_bad or number
    if not first_bad:
        return "utf-8"
    if has_utf8:
        raise InputError(f"{path}, line {first_bad}: not UTF-8, though other lines are; save it as UTF-8")
    log.warning("%s is not UTF-8; reading it as Windows-1252", path)
    return "cp1252"
