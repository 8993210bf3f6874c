"""What this machine has."""

import os


def memory_bytes() -> int:
    """Its physical memory, or 16 GB where the system does not say."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 16 * 10**9
