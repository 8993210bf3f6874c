"""LLVM's interactive inlining advisor: clang describes each call on one pipe, and we answer on another.

It sends a line of JSON that names the features. Each question is then a line of JSON,
the features as 64-bit integers, and a newline. An answer is one such integer.
"""

import json
import os
import struct
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from playout.domains.inline.compiler.process import CompileError, pipe, run

DEFAULT = "inlining_default"
"""The feature that is the answer of clang's own heuristic."""

Question = tuple[int, ...]
Answer = Callable[[Question], bool]
Advisor = Callable[[Sequence[str]], Answer]
"""Given the names of the features, a function that answers one compile's questions in turn. True inlines."""

_ANSWERS = (struct.pack("=q", 0), struct.pack("=q", 1))


class Transcript(NamedTuple):
    names: list[str]
    questions: list[Question]
    answers: list[bool]


def columns(names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """Where each of the `wanted` features stands in a question."""
    if missing := [name for name in wanted if name not in names]:
        raise CompileError(f"this clang does not send the feature {missing[0]}")
    return [names.index(name) for name in wanted]


def echo(names: Sequence[str]) -> Answer:
    """The advisor that agrees with clang."""
    [column] = columns(names, [DEFAULT])
    return lambda question: bool(question[column])


def replay(answers: Sequence[bool]) -> Advisor:
    """The advisor that gives these answers, whatever is asked."""

    def begin(names: Sequence[str]) -> Answer:
        rest = iter(answers)
        return lambda question: next(rest, False)

    return begin


def converse(
    command: Sequence[str],
    advisor: Advisor,
    timeout: float,
    *,
    default_in: str | None = DEFAULT,
    folder: str | None = None,
) -> Transcript:
    """Run a compile in `folder`, with `advisor` making its inlining decisions.

    `default_in` is the feature in which this clang sends its own answer. With None it is not asked to.
    """
    with (
        tempfile.TemporaryDirectory(prefix="playout-") as scratch,
        _named_pipe(Path(scratch, "channel.in")) as (_, answers),
        _named_pipe(Path(scratch, "channel.out")) as (questions, _),
    ):
        options = ["-enable-ml-inliner=release", f"-inliner-interactive-channel-base={scratch}/channel"]
        options += ["-inliner-interactive-include-default"] * (default_in is not None)
        flags = [word for option in options for word in ("-mllvm", option)]
        listener = _Listener(advisor, answers, default_in)
        run([command[0], *flags, *command[1:]], timeout, folder=folder, readers={questions: listener.hear})
    return listener.transcript


@contextmanager
def _named_pipe(path: Path) -> Iterator[tuple[int, int]]:
    """A pipe that can be opened as `path` while we live. A FIFO would leave an orphan waiting for ever."""
    with pipe() as (read, write):
        path.symlink_to(Path("/proc/self").resolve() / "fd" / str(read))
        yield read, write


class _Listener:
    def __init__(self, advisor: Advisor, answers: int, default_in: str | None) -> None:
        self.advisor, self.answers, self.default_in = advisor, answers, default_in
        self.transcript = Transcript([], [], [])
        self.unread, self.layout = b"", struct.Struct("")
        self.answer: Answer | None = None

    def hear(self, data: bytes) -> None:
        self.unread += data
        while start := self.unread.find(b"\n") + 1:
            end = start
            if self.unread.startswith(b'{"observation"'):
                end += self.layout.size + 1  # counted, since a value may hold the byte of a newline
                if len(self.unread) < end:
                    return
                self._reply(self.layout.unpack_from(self.unread, start))
            elif not self.transcript.names:
                self._read_header(self.unread[:start])
            self.unread = self.unread[end:]

    def _read_header(self, line: bytes) -> None:
        try:
            features = {each["name"]: (each["type"], each["shape"]) for each in json.loads(line)["features"]}
        except (ValueError, KeyError, TypeError):
            raise CompileError(f"expected clang to list its features, found {line[:60]!r}") from None
        if odd := [name for name, kind in features.items() if kind != ("int64_t", [1])]:
            raise CompileError(f"expected each feature to be one integer, but {odd[0]} is {features[odd[0]]}")
        renamed = {DEFAULT: "", self.default_in: DEFAULT}
        self.transcript.names.extend(renamed.get(name, name) for name in features)
        self.layout = struct.Struct(f"={len(features)}q")

    def _reply(self, question: Question) -> None:
        self.answer = self.answer or self.advisor(self.transcript.names)
        answer = bool(self.answer(question))
        os.write(self.answers, _ANSWERS[answer])
        self.transcript.questions.append(question)
        self.transcript.answers.append(answer)
