"""Numbers and ids in users' files, however they are spelled."""

import math

from playout.errors import InputError, brief


def number(value: object, what: str) -> float:
    """A finite number, or text that spells one."""
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        try:
            found = float(value.replace("−", "-") if isinstance(value, str) else value)
        except (ValueError, OverflowError):
            found = math.nan
        if math.isfinite(found):
            return found
    raise InputError(f"{what} should be a number, found {brief(value)}")


def name_of(value: object) -> str:
    """An id as text, so that 3, "3" and 3.0 name one thing."""
    text = str(value).strip()
    whole = text.removesuffix(".0")
    return whole if whole.removeprefix("-").isdecimal() else text
