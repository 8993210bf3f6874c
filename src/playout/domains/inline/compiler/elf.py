"""Sizes, read from an ELF file's section headers."""

import re
import struct
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

MAGIC = b"\x7fELF"
_WRITE, _ALLOC, _EXECUTE, _GROUP = 0x1, 0x2, 0x4, 0x200
_SYMBOLS, _RELA, _REL, _DYNAMIC_SYMBOLS = 2, 4, 9, 11
_IMPORT, _STUB = 51, 16
_FUNCTION, _SHARED_LIBRARY = 2, 3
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


class Function(NamedTuple):
    """In a linked file. It has several names if they are aliases, or the linker folded equal functions."""

    names: list[str]
    text: int
    code: int


def is_shared_library(data: bytes) -> bool:
    return data.startswith(MAGIC) and _SHARED_LIBRARY in data[16:18]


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

    def functions(self) -> list[Function]:
        """Of a linked file that has kept its symbols, each with its unwind entry and its exception table.

        One from a shared library costs what it takes to call it: a symbol, its name, a relocation and a stub.
        """
        names, sizes = defaultdict(list), {}
        for name, address, size in self._functions(_SYMBOLS):
            if size:
                names[address].append(name)
                sizes[address] = size
        tables = self._linked_unwinding()
        own = [Function(names[address], size + tables[address], size) for address, size in sizes.items()]
        imported = (name for name, _, size in self._functions(_DYNAMIC_SYMBOLS) if not size)
        return own + [Function([name], _IMPORT + len(name) + _STUB, _STUB) for name in imported]

    def _functions(self, kind: int) -> Iterator[tuple[str, int, int]]:
        """The name, address and size of each, in the symbol tables of this `kind`."""
        for table in (each for each in self.sections if each.type == kind):
            for at in range(table.offset, table.offset + table.size, table.entry_size):
                if self.wide:
                    name, info, address, size = self._read("IB3xQQ", at)
                else:
                    name, address, size, info = self._read("IIIB", at)
                if info & 0xF == _FUNCTION:
                    yield self._string(self.sections[table.link].offset + name), address, size

    def _linked_unwinding(self) -> Counter[int]:
        """By the address of a function, its bytes in .eh_frame, the index to that, and .gcc_except_table."""
        named = {self._name(section): section for section in self.sections}
        found: Counter[int] = Counter()
        frames, handlers, owners = named.get(".eh_frame"), named.get(".gcc_except_table"), {}
        for place, length in self._frames(frames) if frames else ():
            assert frames is not None
            start, _, extra = self._read("iIB", frames.offset + place + 8)
            function = frames.address + place + 8 + start
            found[function] = length + _INDEX_ENTRY
            if handlers and extra in (4, 8):  # the table's address, which may be relative to this field
                [table] = self._read("i" if extra == 4 else "q", frames.offset + place + 17)
                for address in (table, table + frames.address + place + 17):
                    if 0 <= address - handlers.address < handlers.size:
                        owners[address] = function
        for address, end in pairwise([*sorted(owners), handlers.address + handlers.size] if handlers else []):
            found[owners[address]] += end - address
        return found

    def _frames(self, frames: _Section) -> Iterator[tuple[int, int]]:
        """The place and the bytes of each function's entry in .eh_frame."""
        place = 0
        while place + 8 <= frames.size:
            length, parent = self._read("II", frames.offset + place)
            if length and parent:
                yield place, 4 + length
            place += 4 + length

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
            for place, length in self._frames(frames):
                if place + 8 in targets:
                    yield targets[place + 8], length + _INDEX_ENTRY

    def _name(self, section: _Section) -> str:
        return self._string(self.names + section.name)

    def _string(self, start: int) -> str:
        return self.data[start : self.data.index(0, start)].decode(errors="replace")

    def _read(self, layout: str, offset: int) -> tuple[int, ...]:
        return struct.unpack_from(self.order + layout, self.data, offset)
