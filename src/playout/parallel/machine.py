"""What this machine has, and how long to wait for it."""

import os

from playout.errors import InputError


def memory_bytes() -> int:
    """Its physical memory, or 16 GB where the system does not say."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 16 * 10**9


def seconds_from(variable: str, default: float) -> float:
    """A time that the environment may set."""
    if not (text := os.environ.get(variable)):
        return default
    if not (text.replace(".", "", 1).isdecimal() and float(text)):
        raise InputError(f"{variable} should be a number of seconds above 0, found {text!r}")
    return float(text)
