"""Saying which of a user's functions a run is waiting for, and giving up on it after a time limit.

The function stays on the main thread, since many verifiers set alarms of their own. One thread watches
all calls, and interrupts a late one with a signal. On other threads, which get no signals, it is abandoned.
"""

import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import cache, wraps
from types import FrameType
from typing import ParamSpec, TypeVar

from playout.errors import RewardError, their_line
from playout.io.terminal import logger

log = logger(__name__)
P = ParamSpec("P")
T = TypeVar("T")

_FIRST_NOTE, _TICK = 30.0, 0.25  # seconds


class _Late(BaseException):
    """No `Exception`, which a reward may well catch."""


@dataclass(eq=False)
class _Call:
    name: str
    timeout: float | None
    thread: int = field(default_factory=threading.get_ident)
    began: float = field(default_factory=time.monotonic)
    interrupts: bool = False


_calls: set[_Call] = set()


def watched(function: Callable[P, T], name: str, timeout: float | None) -> Callable[P, T]:
    """A call that takes more than `timeout` seconds raises `RewardError`."""

    @wraps(function)
    def call(*arguments: P.args, **named: P.kwargs) -> T:
        _start_watching()
        _calls.add(this := _Call(name, timeout))
        try:
            if timeout is None:
                return function(*arguments, **named)
            on_main = threading.current_thread() is threading.main_thread()
            return (_interruptibly if on_main else _aside)(lambda: function(*arguments, **named), this)
        except _Late as late:
            raise RewardError(f"{name} gave no answer in {timeout:g} s{late}") from None
        finally:
            _calls.discard(this)

    return call


def _interruptibly(work: Callable[[], T], call: _Call) -> T:
    def interrupt(number: int, frame: FrameType | None) -> None:
        if call.interrupts:
            raise _Late(their_line(traceback.extract_stack(frame)))

    before = signal.signal(signal.SIGURG, interrupt)  # by default it is ignored, so a late one is harmless
    call.interrupts = True
    try:
        return work()
    finally:
        call.interrupts = False
        signal.signal(signal.SIGURG, before)


def _aside(work: Callable[[], T], call: _Call) -> T:
    answer: Future[T] = Future()

    def run() -> None:
        call.thread = threading.get_ident()
        try:
            answer.set_result(work())
        except BaseException as error:
            answer.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if not wait([answer], call.timeout).done:
        raise _Late(_whereabouts(call))
    return answer.result()


@cache
def _start_watching() -> None:
    threading.Thread(target=_watch, name="playout-watchdog", daemon=True).start()


def _watch() -> None:
    """A function is mentioned again only when it has taken twice as long, so a slow one is no nuisance."""
    noted: dict[str, float] = {}
    while True:
        time.sleep(_TICK)
        for call in _calls.copy():
            waited = time.monotonic() - call.began
            if call.interrupts and call.timeout and waited > call.timeout:
                signal.pthread_kill(call.thread, signal.SIGURG)
            elif waited > max(2 * noted.get(call.name, 0), _FIRST_NOTE):
                noted[call.name] = waited
                advice = "" if call.timeout else "; --reward-timeout sets a limit, and Ctrl-C twice stops now"
                log.warning(
                    "waiting for %s, %.0f s so far%s%s", call.name, waited, _whereabouts(call), advice
                )


def _whereabouts(call: _Call) -> str:
    frame = sys._current_frames().get(call.thread)
    return their_line(traceback.extract_stack(frame)) if frame else ""
