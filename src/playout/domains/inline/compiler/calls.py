"""Questions with the names of the caller and the callee, which the channel does not send.

Before it asks, clang works out its own answer, and prints a remark that names the call if that is no.
A threshold that no call can meet therefore names every question in time. It changes no other feature.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from playout.domains.inline.compiler.clang import COST, Answer, Clang, Transcript, columns, llvm_options

_NEVER = ["-inline-threshold=-999999", "-inlinehint-threshold=-999999"]
_REMARK = re.compile(rb"'([^'\n]+)' not inlined into '([^'\n]+)' because")


class Call(NamedTuple):
    caller: str
    callee: str


UNKNOWN = Call("", "")
Choose = Callable[[Call, int], bool]
"""Whether to inline a call that has this estimated cost."""


def in_turn(answers: Sequence[bool]) -> Choose:
    rest = iter(answers)
    return lambda call, cost: next(rest, False)


def stem(symbol: str) -> str:
    """Without what LLVM adds to the name of a clone, or of a static function that LTO renames."""
    return symbol.partition(".")[0] or symbol


def ask_by_name(
    clang: Clang,
    arguments: Sequence[str],
    choose: Choose,
    timeout: float,
    *,
    folder: str,
    linking: bool = False,
) -> tuple[Transcript, list[Call]]:
    """In the transcript, clang's own answer is always no."""
    calls: list[Call] = []
    printed = bytearray()

    def advisor(names: Sequence[str]) -> Answer:
        [cost] = columns(names, [COST])

        def answer(question: Sequence[int]) -> bool:
            remarks = _REMARK.findall(printed)
            printed.clear()
            both = [stem(name.decode(errors="replace")) for name in remarks[-1]] if remarks else ["", ""]
            calls.append(Call(caller=both[1], callee=both[0]))
            return choose(calls[-1], question[cost])

        return answer

    if linking:
        flags = llvm_options([*_NEVER, "-pass-remarks-missed=^inline$"], linking)
    else:
        flags = [*llvm_options(_NEVER, linking), "-Rpass-missed=^inline$", "-fno-caret-diagnostics"]
    transcript = clang.advise(
        [*arguments, *flags], advisor, timeout, folder=folder, linking=linking, overhear=printed.extend
    )
    return transcript, calls
