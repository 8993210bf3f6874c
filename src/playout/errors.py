"""Errors whose message is the whole story, so the command line prints no traceback for them."""

import importlib.util
import math
import re
import reprlib
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_EXHAUSTED = ("can't allocate memory", "not enough memory", "bad_alloc", "out of memory")
_BEYOND_ANY_MEMORY = ("size calculation overflowed", "multiplication overflow", "array is too big")
_SIZES = """batch_size samples_per_problem best_of nsamples samples micro_batch width hidden
lora_rank tokens vocabulary quantiles directions population_batch memory buffer_draws expand judges"""
_LIBRARIES = ("<", sysconfig.get_path("stdlib"), str(Path(__file__).parent))
_INSTALLED = re.compile(r"-packages|\.pyx$")

FAILURES = (Exception, SystemExit)
"""What a call to a user's code should catch."""


class PlayoutError(Exception):
    """Something went wrong that the message explains. The command exits with 1."""

    def __str__(self) -> str:
        return printable(super().__str__())  # it may quote a user's file, and end up in a traceback


class InputError(PlayoutError, ValueError):
    """A file, setting or object given to Playout is wrong. The command exits with 2."""


class NonFiniteError(PlayoutError, ArithmeticError):
    """A NaN or an infinity turned up where going on would ruin the policy."""


class OutOfMemoryError(PlayoutError, MemoryError, RuntimeError):
    """A program may catch it as Python's failure to allocate, or as torch's."""


class RewardError(PlayoutError):
    """A user's reward function or verifier raised. The message names what it was judging."""


class UnavailableError(PlayoutError):
    """A server that a collector needs has gone. Nothing is wrong with the run, which can go on later."""


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey instead of showing. Newlines and tabs stay."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def brief(value: object) -> str:
    """A repr short enough for an error message."""
    short = reprlib.Repr()
    short.maxstring = short.maxother = 60
    try:
        return short.repr(value)
    except ValueError:  # Python refuses to write it
        return "a number thousands of digits long"


def describe(error: BaseException) -> str:
    """Someone else's exception in one line: its type, its message and the line of theirs that raised it."""
    message = " ".join(str(error).split())
    where = their_line(traceback.extract_tb(error.__traceback__)[1:])
    return f"{type(error).__name__}{': ' * bool(message)}{message}{where}"


def their_line(frames: Iterable[traceback.FrameSummary]) -> str:
    """The innermost place that is in no library, in brackets."""
    theirs = [x for x in frames if not (x.filename.startswith(_LIBRARIES) or _INSTALLED.search(x.filename))]
    return f" ({theirs[-1].filename}, line {theirs[-1].lineno})" if theirs else ""


@contextmanager
def no_quiet_end() -> Iterator[None]:
    """A user's code that exits, or loses a pipe, has failed. Left alone, either could end in status 0."""
    try:
        yield
    except (SystemExit, BrokenPipeError) as error:
        raise RewardError(f"the task's code raised {describe(error)}") from error


@contextmanager
def out_of_memory(advice: str) -> Iterator[None]:
    """Turn a failed allocation into one line, as "out of memory in sampling; lower --micro-batch"."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error) and not isinstance(error, PlayoutError):
            raise OutOfMemoryError(f"out of memory {advice}") from None
        raise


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


def is_out_of_memory(error: BaseException) -> bool:
    signs = _EXHAUSTED + _BEYOND_ANY_MEMORY
    return isinstance(error, MemoryError) or any(words in str(error) for words in signs)


def require_extra(module: str, extra: str) -> None:
    """Name the extra to install if `module` is missing."""
    if importlib.util.find_spec(module) is None:
        raise InputError(
            f"this needs {module}, from the '{extra}' extra: run pip install '.[{extra}]' in Playout's folder"
        )
