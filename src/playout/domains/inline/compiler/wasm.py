"""Sizes, read from a WebAssembly object or module.

The sections named "linking" and "name" are described in WebAssembly's tool conventions and its specification.
"""

from collections import defaultdict
from collections.abc import Iterator

from playout.domains.inline.compiler.elf import Function, Part, Size

MAGIC = b"\0asm"
_CUSTOM, _CODE = 0, 10
_FUNCTION_NAMES, _SYMBOLS = 1, 8
_FUNCTION, _DATA, _SECTION = 0, 1, 3
_WEAK, _UNDEFINED, _NAMED = 0x1, 0x10, 0x40


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.data, self.at = data, 0

    def number(self) -> int:
        """An unsigned LEB128."""
        value = shift = 0
        while True:
            byte, self.at = self.data[self.at], self.at + 1
            value, shift = value | (byte & 0x7F) << shift, shift + 7
            if byte < 0x80:
                return value

    def block(self) -> bytes:
        length = self.number()
        self.at += length
        return self.data[self.at - length : self.at]

    def name(self) -> str:
        return self.block().decode(errors="replace")

    def sections(self) -> Iterator[tuple[int, "_Reader"]]:
        while self.at < len(self.data):
            yield self.number(), _Reader(self.block())


class Wasm:
    def __init__(self, data: bytes) -> None:
        self.sections = {
            section.name() if kind == _CUSTOM else kind: section.data[section.at :]
            for kind, section in _Reader(data[8:]).sections()
        }

    def size(self) -> Size:
        """Text is all but the custom sections, which hold names, relocations and debug information."""
        text = sum(len(data) for kind, data in self.sections.items() if isinstance(kind, int))
        return Size(text, len(self.sections.get(_CODE, b"")))

    def parts(self) -> dict[str, Part]:
        """By symbol, for an object."""
        symbols = list(self._symbols())
        sizes = self._bodies([index for index, _, _ in symbols])
        first = {index: (name, weak) for index, name, weak in reversed(symbols)}
        return {name: Part(sizes[index] + 2, sizes[index], weak) for index, (name, weak) in first.items()}

    def functions(self) -> list[Function]:
        """Of a linked module that has kept its names."""
        names = defaultdict(list)
        for kind, table in _Reader(self.sections.get("name", b"")).sections():
            for _ in range(table.number() if kind == _FUNCTION_NAMES else 0):
                names[table.number()].append(table.name())
        return [Function(names[index], size + 2, size) for index, size in self._bodies([*names]).items()]

    def _bodies(self, indices: list[int]) -> dict[int, int]:
        """The bytes of each function, less two for its type and length. Imports have the first indices."""
        code = _Reader(self.sections.get(_CODE, b"\0"))
        sizes = [len(code.block()) for _ in range(code.number())]
        return dict(enumerate(sizes, max(indices, default=0) + 1 - len(sizes)))

    def _symbols(self) -> Iterator[tuple[int, str, bool]]:
        """The index and name of each function that is defined here, and whether it is weak."""
        table = dict(_Reader(self.sections["linking"][1:]).sections()).get(_SYMBOLS, _Reader(b"\0"))
        for _ in range(table.number()):
            kind, flags = table.number(), table.number()
            defined = not flags & _UNDEFINED
            if kind == _DATA:
                table.name()
                for _ in ("segment", "offset", "size") if defined else ():
                    table.number()
                continue
            index = table.number()
            name = table.name() if kind != _SECTION and (defined or flags & _NAMED) else ""
            if kind == _FUNCTION and defined:
                yield index, name, bool(flags & _WEAK)
