"""How kernels are compiled and cached."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event

from playout.domains.mouselab import env
from playout.io.terminal import logger

log = logger(__name__)

F = TypeVar("F", bound=Callable[..., Any])

# Without its runtime, numba counts no references to arrays, which would cost more than a rollout's step.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_INNER: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True}
_SOURCES = [*sorted(Path(__file__).parent.glob("*.py")), Path(env.__file__)]
_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()[:8]

signed = cast(Callable[[Any], int], np.int64)
"""Numba compiles a function again for each integer type and each literal, and mixes signs into a float."""
unsigned = cast(Callable[[Any], int], np.uint32)
"""An unsigned index needs no check for whether it counts from the end."""


def kernel(function: F) -> F:
    """Compile a function that Python calls, and cache it beside this file or else in the user's cache."""
    # Numba notices a change to the function's own file only, and names the cache after the function.
    function.__qualname__ += f"_{_DIGEST}"
    try:
        return cast(F, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # neither place can be written
        return cast(F, numba.njit(**_OPTIONS)(function))


def routine(function: F) -> F:
    """Compile a function that only kernels call."""
    return cast(F, numba.njit(**_INNER)(function))


def inlined(function: F) -> F:
    """Compile a function that is too short to be worth a call."""
    return cast(F, numba.njit(forceinline=True, **_INNER)(function))


@contextmanager
def announcing() -> Iterator[None]:
    """Say once why there is a wait, if the block compiles anything."""
    with event.install_listener("numba:compile", _Announcer()):
        yield


class _Announcer(event.Listener):
    said = False

    def on_start(self, event: object) -> None:
        if not self.said:
            log.info("compiling for this machine, which takes some seconds the first time")
        self.said = True

    def on_end(self, event: object) -> None:
        pass
