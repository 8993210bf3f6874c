"""Finding a clang, and talking to it through LLVM's interactive inlining advisor.

Clang describes each call on one pipe, and we answer on another. It sends a line of JSON that names the
features. Each question is then a line of JSON, the features as 64-bit integers, and a newline. An answer
is one such integer. A trial compile shows what a particular clang's channel does.
"""

import hashlib
import json
import os
import re
import select
import shutil
import struct
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from playout.domains.inline.compiler.process import CompileError, pipe, run
from playout.errors import InputError

DEFAULT = "inlining_default"
"""The feature that is the answer of clang's own heuristic."""

COST = "cost_estimate"
THRESHOLD = 5
"""At -Oz, that heuristic inlines about those calls that cost less than this."""

Question = tuple[int, ...]
Answer = Callable[[Question], bool]
Advisor = Callable[[Sequence[str]], Answer]
"""Given the names of the features, a function that answers one compile's questions in turn. True inlines."""

_ANSWERS = (struct.pack("=q", 0), struct.pack("=q", 1))

BLOCKS = "callee_basic_block_count"
_PROBE_SECONDS = 30
_INSTALL = "install clang 19 or later (on Debian: apt install clang-22), or name one in PLAYOUT_CLANG"

# Two calls. Clang's heuristic inlines the first callee and not the second, and each has one block.
_PROBE = """
void out(int);
void small(int x) { out(x); }
void large(void) { out(1); out(2); out(3); out(4); out(5); out(6); out(7); out(8); out(9); }
void caller(int x) { small(x); large(); }
"""


class Transcript(NamedTuple):
    names: list[str]
    questions: list[Question]
    answers: list[bool]
    digest: str = ""
    """The SHA-256 of all that clang sent."""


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


def llvm_options(options: Sequence[str], linking: bool) -> list[str]:
    """The flags that take them to the compiler's optimiser, or to the linker's."""
    ahead = ("-Xlinker", "-mllvm", "-Xlinker") if linking else ("-mllvm",)
    return [word for option in options for word in (*ahead, option)]


def converse(
    command: Sequence[str],
    advisor: Advisor,
    timeout: float,
    *,
    default_in: str | None = DEFAULT,
    folder: str | None = None,
    linking: bool = False,
    overhear: Callable[[bytes], None] = lambda data: None,
) -> Transcript:
    """Run a compile or an LTO link in `folder`, with `advisor` making its inlining decisions.

    `default_in` is the feature in which this clang sends its own answer. With None it is not asked to.
    """
    with (
        tempfile.TemporaryDirectory(prefix="playout-") as scratch,
        _named_pipe(Path(scratch, "channel.in")) as (_, answers),
        _named_pipe(Path(scratch, "channel.out")) as (questions, _),
    ):
        options = ["-enable-ml-inliner=release", f"-inliner-interactive-channel-base={scratch}/channel"]
        options += ["-inliner-interactive-include-default"] * (default_in is not None)
        line = [command[0], *llvm_options(options, linking), *command[1:]]
        listener = _Listener(advisor, answers, default_in)
        run(line, timeout, folder=folder, readers={questions: listener.hear}, overhear=overhear)
        while select.select([questions], [], [], 0)[0]:  # a header needs no answer, so it may still be unread
            listener.hear(os.read(questions, 1 << 16))
    return listener.transcript._replace(digest=listener.heard.hexdigest())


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
        self.heard = hashlib.sha256()

    def hear(self, data: bytes) -> None:
        self.heard.update(data)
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


class Clang(NamedTuple):
    path: str
    version: str
    target: str
    default_in: str
    """The feature that carries the heuristic's answer. Clang 19 writes it over the callee's block count."""

    @property
    def major(self) -> str:
        return self.version.partition(".")[0]

    @property
    def faulty(self) -> bool:
        return self.default_in != DEFAULT

    def advise(
        self,
        arguments: Sequence[str],
        advisor: Advisor,
        timeout: float,
        *,
        with_default: bool = True,
        **options: Any,
    ) -> Transcript:
        """`converse` with this clang. A faulty one sends the block count only if not `with_default`."""
        default_in = self.default_in if with_default else None
        return converse([self.path, *arguments], advisor, timeout, default_in=default_in, **options)


def probe(compiler: str) -> Clang:
    """What `compiler` is, or an `InputError` that says why it cannot be used."""
    if sys.platform != "linux":
        raise InputError(f"inlining policies work on Linux only, and this is {sys.platform}")
    if (path := shutil.which(compiler)) is None:
        raise InputError(f"there is no compiler {compiler}; {_INSTALL}")
    return _probe(str(Path(path).absolute()))


@cache
def _probe(path: str) -> Clang:
    with tempfile.TemporaryDirectory(prefix="playout-") as folder:
        source, output = Path(folder, "probe.c"), Path(folder, "probe.ll")
        source.write_text(_PROBE)
        command = [path, "-Oz", "-S", "-emit-llvm", "-x", "c", str(source), "-o", str(output)]
        try:
            names, questions, *_ = converse(command, replay([]), _PROBE_SECONDS)
            if not questions:
                raise CompileError("it asked for no decision")
        except CompileError as error:
            raise InputError(
                f"{path} ({_identity(path)}) cannot take decisions from a policy: {error}; {_INSTALL}"
            ) from None
        made = output.read_text(errors="replace")
    carriers = [name for name in (DEFAULT, BLOCKS) if name in names]
    carriers = [name for name in carriers if [each[names.index(name)] for each in questions] == [1, 0]]
    if not carriers:
        raise InputError(f"{path} does not send its own inlining decisions; {_INSTALL}")
    version, target = re.search(r"clang version ([\d.]+)", made), re.search(r'target triple = "(.*)"', made)
    return Clang(path, version[1] if version else "0", target[1] if target else "", carriers[0])


def _identity(path: str) -> str:
    try:
        return run([path, "--version"], _PROBE_SECONDS).partition("\n")[0] or "no version"
    except CompileError:
        return "no version"


def find_clang(major: str | None = None) -> Clang:
    """The clang that PLAYOUT_CLANG names, or else the newest on PATH. With `major`, one of that version."""
    if named := os.environ.get("PLAYOUT_CLANG"):
        candidates = [named]
    else:
        found = (path.name for folder in os.get_exec_path() for path in Path(folder).glob("clang-[1-9][0-9]"))
        names = [f"clang-{major}"] if major else sorted(found, reverse=True)[:1]
        candidates = [name for name in (*names, "clang") if shutil.which(name)]
    clang = probe(candidates[0]) if candidates else None
    if major and (clang is None or clang.major != major):
        found_instead = f"{clang.path} is clang {clang.version}" if clang else "there is none on PATH"
        raise InputError(
            f"the bitcode is from clang {major}, but {found_instead}. Install clang-{major}, "
            "name it in PLAYOUT_CLANG, or make the corpus again."
        )
    if clang is None:
        raise InputError(f"there is no clang on PATH; {_INSTALL}")
    return clang


def describe_channel(compiler: str | None = None) -> str:
    """One line on whether `compiler`, by default the clang that the commands would use, takes a policy."""
    try:
        clang = probe(compiler) if compiler else find_clang()
    except InputError as error:
        return str(error)
    fault = f" (it sends its own decision as {BLOCKS}, which is handled)" * clang.faulty
    return f"{clang.path} is clang {clang.version}, and it takes decisions from a policy{fault}"
