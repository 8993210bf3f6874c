"""Sizes, read from an ELF file's section headers."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

MAGIC = b"\x7fELF"
_WRITE, _ALLOC, _EXECUTE, _GROUP = 0x1, 0x2, 0x4, 0x200
_RELA, _REL = 4, 9
_ESCAPE = 0xFFFF  # in place of a section number that does not fit
_INDEX_ENTRY = 8  # what the linker adds to .eh_frame_hdr for each function with unwind information
_OWNER = re.compile(r"(?:\.ARM\.ex(?:idx|tab))?\.\w+\.(?:(?:unlikely|startup|hot|exit)\.)?(.+)")


class Size(NamedTuple):
    text: int
    """Bytes in all read-only sections, as `size` counts them: code, constants and unwind tables."""
    code: int
    """Bytes of machine code."""


class Part(NamedTuple):
    """What one function or constant adds to a linked file."""

    text: int
    code: int
    shared: bool
    """Whether the linker keeps only one of the copies that objects have, as of a C++ template."""


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int

    @property
    def text(self) -> int:
        return self.size if self.flags & _ALLOC and (self.code or not self.flags & _WRITE) else 0

    @property
    def code(self) -> int:
        return self.size if self.flags & _EXECUTE else 0


class Elf:
    def __init__(self, data: bytes) -> None:
        if not data.startswith(MAGIC):
            raise ValueError("it is not an ELF file")
        self.data, self.wide, self.order = data, data[4] == 2, "<" if data[5] == 1 else ">"
        word = "Q" if self.wide else "I"
        start, step, count, names = self._read(f"24x{word}{word}{word}10xHHH", 0)[2:]
        layout = f"II{word * 4}II{word * 2}"
        first = _Section(*self._read(layout, start))
        self.sections = [_Section(*self._read(layout, start + i * step)) for i in range(count or first.size)]
        self.names = self.sections[first.link if names == _ESCAPE else names].offset

    def size(self) -> Size:
        return Size(sum(each.text for each in self.sections), sum(each.code for each in self.sections))

    def parts(self) -> dict[str, Part]:
        """By symbol, for an object compiled with a section for each: its code, tables and unwind entry."""
        unwinding = dict(self._unwind_entries())
        parts: dict[str, Part] = {}
        for number, section in enumerate(self.sections):
            if section.text and (name := self._name(section)) != ".eh_frame":
                owner = match[1] if (match := _OWNER.match(name)) else name
                text, code, shared = parts.get(owner, (0, 0, False))
                text += section.text + unwinding.get(number, 0)
                parts[owner] = Part(text, code + section.code, shared or bool(section.flags & _GROUP))
        return parts

    def _unwind_entries(self) -> Iterator[tuple[int, int]]:
        """The number of each function's section, and the bytes of its entry in .eh_frame."""
        for table in self.sections:
            if (
                table.type not in (_RELA, _REL)
                or self._name(frames := self.sections[table.info]) != ".eh_frame"
            ):
                continue
            symbols, targets = self.sections[table.link], {}
            for at in range(table.offset, table.offset + table.size, table.entry_size):
                place, info = self._read("QQ" if self.wide else "II", at)
                symbol = symbols.offset + symbols.entry_size * (info >> (32 if self.wide else 8))
                if symbol < symbols.offset + symbols.size:
                    [targets[place]] = self._read("6xH" if self.wide else "14xH", symbol)
            place = 0
            while place + 8 <= frames.size:
                length, parent = self._read("II", frames.offset + place)
                if parent and place + 8 in targets:
                    yield targets[place + 8], 4 + length + _INDEX_ENTRY
                place += 4 + length

    def _name(self, section: _Section) -> str:
        start = self.names + section.name
        return self.data[start : self.data.index(0, start)].decode(errors="replace")

    def _read(self, layout: str, offset: int) -> tuple[int, ...]:
        return struct.unpack_from(self.order + layout, self.data, offset)
