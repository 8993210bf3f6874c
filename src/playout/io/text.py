"""Text files as people save them: gzipped or not, in UTF-8, UTF-16, UTF-32 or Windows-1252."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from playout.errors import InputError
from playout.io import limits
from playout.io.terminal import logger

log = logger(__name__)

_CHUNK = 2**18  # bytes
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


class _Unzipped(io.RawIOBase):
    """A gzip file's content, which may not run on past the limit."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        self.inner, self.path, self.room = gzip.GzipFile(fileobj=file), path, limits.unpacked(path)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self.inner.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        count = self.inner.readinto(buffer)
        self.room.check(self.inner.tell(), self.path)
        return count

    def readall(self) -> bytes:
        start = self.inner.tell()
        while self.read(_CHUNK):  # to learn the size before any of it is held
            pass
        self.seek(start)
        return self.inner.read()


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a user's file, through gzip if its first bytes say so."""
    try:
        with path.open("rb") as file:
            if not file.seekable():
                raise InputError(f"{path} is a pipe; save its content to a file and name that")
            zipped = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            yield io.BufferedReader(_Unzipped(file, path), _CHUNK) if zipped else file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a damaged gzip file: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: {(error.strerror or str(error)).lower()}") from None


@contextmanager
def open_text(path: Path, *, long_lines: bool = False) -> Iterator[IO[str]]:
    """Open a user's text file. Every kind of line end reads as a newline.

    A caller that asks for `long_lines` keeps to `limits.LINE` itself.
    """
    with open_bytes(path) as file:
        try:
            encoding = _encoding(file, path, long_lines)
            file.seek(0)
            with io.TextIOWrapper(file, encoding=encoding) as text:
                yield text
        except UnicodeError as error:
            raise InputError(f"{path} is not readable as text ({error}); save it as UTF-8") from None


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


def read_settings(path: Path) -> str:
    """The text of a file that is parsed whole, and so has the limit of one line."""
    with open_text(path, long_lines=True) as file:
        parts, size = [], 0
        while part := file.read(_CHUNK):
            limits.LINE.check(size := size + len(part), path)
            parts.append(part)
    return "".join(parts)


def _encoding(file: IO[bytes], path: Path, long_lines: bool) -> str:
    """The file is read through, so that a fault in it shows before any of it is parsed."""
    marked = _marked(file.read(4096), path)
    try:
        _scan(file, path, marked or "utf-8", long_lines)
        return marked or "utf-8"
    except UnicodeDecodeError:
        if marked:
            raise
    _scan(file, path, "latin-1", long_lines)
    first_bad, has_utf8 = 0, False
    for number, line in _lines(file, "latin-1"):
        if not line.isascii():
            try:
                line.encode("latin-1").decode()
                has_utf8 = True
            except UnicodeDecodeError:
                first_bad = first_bad or number
    if has_utf8:
        raise InputError(f"{path}, line {first_bad}: not UTF-8, though other lines are; save it as UTF-8")
    log.warning("%s is not UTF-8; reading it as Windows-1252", path)
    return "cp1252"


def _marked(head: bytes, path: Path) -> str | None:
    """The encoding, if the first bytes of a file tell it."""
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook or a zip archive; save the table in it as CSV")
    if head.startswith(b"{\\rtf"):
        raise InputError(f"{path} is rich text (RTF); save it as plain text")
    if head.count(0) > len(head) // 4:  # UTF-16 with no mark: the zero is the high byte of each letter
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    if 0 in head:
        raise InputError(f"{path} holds binary data; expected text")
    return None


def _scan(file: IO[bytes], path: Path, encoding: str, long_lines: bool) -> None:
    """Decode all of the file, and check the length of its lines."""
    file.seek(0)
    open_line, most = 0, limits.LINE.most()
    for text in codecs.iterdecode(iter(partial(file.read, _CHUNK), b""), encoding):
        if open_line + len(text) > most and not long_lines:
            ends = [end for end in (text.find("\n"), text.find("\r"), len(text)) if end >= 0]
            if open_line + min(ends) > most:
                number = next(n for n, line in _lines(file, encoding) if len(line.rstrip("\n")) > most)
                limits.LINE.check(most + 1, f"{path}, line {number}")
        last = text.rfind("\n")
        last = max(last, text.rfind("\r", last + 1))
        open_line = open_line + len(text) if last < 0 else len(text) - last - 1


def _lines(file: IO[bytes], encoding: str) -> Iterator[tuple[int, str]]:
    """Numbered lines, in parts if they are over the limit. The file stays open."""
    file.seek(0)
    text = io.TextIOWrapper(file, encoding)
    try:
        yield from enumerate(iter(partial(text.readline, limits.LINE.most() + 1), ""), 1)
    finally:
        text.detach()
