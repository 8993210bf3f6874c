"""The files that a linker takes: objects, bitcode and archives."""

import os
import struct
from collections.abc import Iterable
from pathlib import Path

from playout.domains.inline.compiler import elf, wasm

BITCODE = b"BC\xc0\xde"
_WRAPPER = struct.Struct("<4s4I")
"""LLVM's header for bitcode within a larger file: a magic number, a version, offset, size and a processor."""
_WRAPPED = b"\xde\xc0\x17\x0b"
_SECOND = b"playout1"
_ARCHIVE, _THIN = b"!<arch>\n", b"!<thin>\n"
_HEADER = 60

Member = tuple[str, bytes]


def is_measurable(data: bytes) -> bool:
    return data.startswith((elf.MAGIC, wasm.MAGIC))


def is_bitcode(data: bytes) -> bool:
    return data.startswith((BITCODE, _WRAPPED))


def read_object(data: bytes) -> elf.Elf | wasm.Wasm:
    """An object or a linked file."""
    return wasm.Wasm(data) if data.startswith(wasm.MAGIC) else elf.Elf(data)


def paired(plain: bytes, advised: bytes) -> bytes:
    """A file that is `plain` to every tool, and carries `advised` through archives and caches to the link."""
    return _WRAPPER.pack(_WRAPPED, 0, _WRAPPER.size, len(plain), 0) + plain + _SECOND + advised


def second_of(data: bytes) -> bytes:
    """The advised bitcode of a pair. Any other file is its own."""
    if not data.startswith(_WRAPPED):
        return data
    _, _, offset, size, _ = _WRAPPER.unpack_from(data)
    rest = data[offset + size :]
    return rest.removeprefix(_SECOND) if rest.startswith(_SECOND) else data


def members(path: Path) -> list[Member]:
    """The objects in an archive, or a lone object with no name. Other files have none."""
    with path.open("rb") as file:
        start = file.read(len(_ARCHIVE))
    if start not in (_ARCHIVE, _THIN):
        data = path.read_bytes() if is_measurable(start) or is_bitcode(start) else b""
        return [("", data)] if data and not elf.is_shared_library(data) else []
    data, at, long_names, found = path.read_bytes(), len(start), b"", []
    while at < len(data):
        name, size = data[at : at + 16].rstrip(), int(data[at + 48 : at + 58])
        at += _HEADER
        special = name in (b"/", b"//", b"/SYM64/")
        body = data[at : at + size] if special or start == _ARCHIVE else b""
        at += len(body) + len(body) % 2
        if name == b"//":
            long_names = body
        elif not special:
            name = long_names[int(name[1:]) :].partition(b"/\n")[0] if name[:1] == b"/" else name.rstrip(b"/")
            named = path.parent / os.fsdecode(name)
            found.append((named.name, body if start == _ARCHIVE else named.read_bytes()))
    return found


def joined(objects: Iterable[Member]) -> bytes:
    """The inverse of `members`. An archive has no index, which lld does not need."""
    long_names, entries = b"", []
    for name, data in objects:
        if not name:
            return data
        entries.append((b"/%d" % len(long_names), data))
        long_names += os.fsencode(name) + b"/\n"
    return _ARCHIVE + b"".join(
        b"%-16s%-12d%-6d%-6d%-8d%-10d`\n%s%s" % (name, 0, 0, 0, 644, len(data), data, b"\n" * (len(data) % 2))
        for name, data in [(b"//", long_names), *entries]
    )
