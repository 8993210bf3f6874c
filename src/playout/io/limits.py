"""How large a user's file or setting may be, and how long to wait.

Each limit on a file is checked before the memory is spent.
"""

import math
import os
import re
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from playout.errors import InputError, brief

_FACTOR = "PLAYOUT_LIMIT_FACTOR"


class Size(NamedTuple):
    """A limit that the user can raise."""

    usual: int
    unit: str

    def most(self) -> int:
        given = os.environ.get(_FACTOR) or "1"
        try:
            factor = float(given)
        except ValueError:
            factor = math.nan
        if not factor >= 1:
            raise InputError(f"{_FACTOR} should be a number from 1 up, found {brief(given)}")
        return int(min(self.usual * factor, 2**60))

    def check(self, size: int, where: object) -> None:
        if size > self.usual and size > self.most():
            raise InputError(
                f"{where} has over {self.most():,} {self.unit}, which is the limit. "
                f"To allow ten times the usual, set {_FACTOR}=10 in the environment."
            )


LINE = Size(64_000_000, "characters")
"""In a line, a cell, a row of a JSON array, or a file of settings."""
ITEMS = Size(5_000_000, "list items")
"""In all the lists and objects of one row, cell or file of settings."""
LITERAL = Size(500_000, "characters that are not JSON")
"""In a cell that holds a Python literal, whose parser takes hundreds of bytes for each."""
COLUMNS = Size(20_000, "columns")
UNPACKED, UNPACKED_RATIO = 10**9, 200
"""A file may unpack to this many bytes, or to this many times its size if that is more."""
NESTING = 100
TREE_NODES, TREE_DEPTH, PRIOR_VALUES = 2000, 100, 1000

BATCH = 10**7
"""The most problems that a batch may be filled to by repeating them."""
SETTINGS = {
    **dict.fromkeys(["threads", "workers", "judges", "evaluators"], 4096),
    **dict.fromkeys(["train_mazes", "dev_mazes", "test_mazes", "normalize_samples", "round_batches"], 10**8),
    **dict.fromkeys(["directions", "expand"], 10**8),
    "folds": 10**6,
    "repeats": 10**10,
}
"""The most of what would fill the machine bit by bit, with no one allocation that fails."""

_JSON_TEXT = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_STEPS = bytes.maketrans(b"[{(]})", b"\x01\x01\x01\xff\xff\xff")
_NO_BRACKETS = bytes(set(range(256)) - set(b"[{(]})"))


def unpacked(path: Path) -> Size:
    return Size(max(UNPACKED, UNPACKED_RATIO * path.stat().st_size), "bytes once unpacked")


def too_deep(where: object) -> InputError:
    return InputError(f"{where} is too deeply nested; the limit is {NESTING} levels")


def check_lists(text: str, where: object, quoted: re.Pattern[str] = _JSON_TEXT) -> None:
    """Refuse JSON, or the like, that nests too deeply or holds too many items outside its `quoted` parts."""
    if len(text) <= ITEMS.usual and (len(text) <= NESTING or text.count("[") + text.count("{") <= NESTING):
        return
    bare = quoted.sub("", text).encode(errors="replace")
    steps = bare.translate(_STEPS, _NO_BRACKETS)
    ITEMS.check(bare.count(b",") + steps.count(1), where)
    if steps.count(1) > NESTING and max(accumulate(memoryview(steps).cast("b"))) > NESTING:
        raise too_deep(where)


def seconds_from(variable: str, default: float) -> float:
    """A time that the environment may set."""
    if not (text := os.environ.get(variable)):
        return default
    if not (text.replace(".", "", 1).isdecimal() and float(text)):
        raise InputError(f"{variable} should be a number of seconds above 0, found {text!r}")
    return float(text)
