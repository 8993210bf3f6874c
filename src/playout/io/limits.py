"""How large a user's file or setting may be, and how long to wait.

Each limit on a file is checked before the memory is spent.
"""

import math
import os
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from playout.errors import InputError, OutOfMemoryError, PlayoutError, brief, is_out_of_memory, their_line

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
_SIZES = """batch_size samples_per_problem best_of nsamples samples micro_batch width hidden
lora_rank tokens vocabulary quantiles directions population_batch memory buffer_draws expand judges"""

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


@contextmanager
def blaming_excess(settings: Mapping[str, Any]) -> Iterator[None]:
    """Turn a lack of memory, or a library's failure on a value beyond 64 bits, into a line on `settings`.

    Such values are not refused beforehand, since many of them work, and mean "no limit".
    """
    try:
        yield
    except (PlayoutError, OSError):
        raise
    except Exception as error:
        numbers = [
            (number, key)
            for key, value in settings.items()
            for number in (value if isinstance(value, tuple | list) else [value])
            if isinstance(number, int | float) and number and key != "seed"
        ]
        if is_out_of_memory(error):
            sizes = sorted((x for x in numbers if x[1] in _SIZES.split() and x[0] > 1), reverse=True)
            flags = {key: _flag(n, key) for n, key in sizes[2::-1] if 1000 * n >= sizes[0][0]}
            largest = [*flags.values()][::-1]
            advice = f"lower {' or '.join(largest)}, or " if largest else ""
            raise OutOfMemoryError(f"out of memory; {advice}use less data") from error
        extreme = [_flag(number, key) for number, key in numbers if abs(math.log2(abs(number))) >= 63]
        if not extreme or their_line(traceback.extract_tb(error.__traceback__)):
            raise
        raise InputError(f"{' or '.join(extreme)} is too large or too small to compute with") from error


def _flag(number: float, key: str) -> str:
    return f"--{key.replace('_', '-')} ({brief(number)})"


def seconds_from(variable: str, default: float) -> float:
    """A time that the environment may set."""
    if not (text := os.environ.get(variable)):
        return default
    if not (text.replace(".", "", 1).isdecimal() and float(text)):
        raise InputError(f"{variable} should be a number of seconds above 0, found {text!r}")
    return float(text)
