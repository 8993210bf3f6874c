"""What a compiler's command line asks for."""

import os
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

Flag = tuple[str, ...]
"""An option, with its value if that is a word of its own."""

_TAKES_A_VALUE = re.compile(
    r"-(?:[oxDUILBFTuzleG]|M[FTQJ]|X[\w-]+|include(?:-pch)?|i(?:macros|quote|dirafter|sysroot|vfsoverlay)"
    r"|i(?:system(?:-after)?|prefix|withprefix(?:before)?|withsysroot|framework)|(?:cxx-|stdlib\+\+-)isystem"
    r"|mllvm|target|arch|resource-dir|working-directory|dependency-(?:file|dot)|-?serialize-diagnostics"
    r"|f(?:debug|file)-compilation-dir|meabi|mthread-model"
    r"|-(?:output|language|param|sysroot|config|include(?:-directory)?|(?:un)?define-macro|std|stdlib))"
)
_SIDE_OUTPUT = re.compile(
    r"-M(?:M?D|[PGV]|[FTQJ].*)|-Wp,-MM?D,.*|--write-(?:user-)?dependencies|-?-serialize-diagnostics"
    r"|-ftime-(?:trace|report).*|-fproc-stat-report.*|-[vH]"
)
_NO_OBJECT = re.compile(
    r"-[ES]|-MM?|-###|-fsyntax-only|-emit-(?:llvm|ast)|--(?:analyze|precompile|version|help)"
)
_TIED_TO_OBJECT = re.compile(
    r"-gsplit-dwarf(?:=.*)?|-?-coverage|-f(?:test-coverage|profile-arcs|stack-usage|module-output.*)"
    r"|-?-save-temps.*|-f(?:save-)?optimization-record.*|-[fg]record-(?:command-line|gcc-switches)"
    r"|-fembed-bitcode.*|-working-directory.*|-fthinlto-index.*"
)
_BACK_END = re.compile(
    r"-O[sz]|(?:--target=|-target |-meabi |-mthread-model )\w[\w.-]*"
    r"|-(?!mllvm|multi)[fm][\w.+-]+(?:=[\w.,:=+-]*)?"
    r"|-mllvm[ =]--?(?!-?exec)[\w-]+(?:=(?:\d+|true|false|always|never))?"
)
_REACHES_OUT = re.compile(
    r"^-f.*(?:plugin|module|(?:list|path|dir|file|map)=|-use\b|use-ld|crash)|-load\b(?!-)|\.\."
)
_LANGUAGES = {"c", "c++", "cpp-output", "c++-cpp-output", "ir"}
_SUFFIXES = {".c", ".i", ".C", ".cc", ".cp", ".cpp", ".CPP", ".cxx", ".CXX", ".c++", ".ii", ".bc", ".ll"}
_DEEPEST_RESPONSE = 16


class Source(NamedTuple):
    path: str
    language: str
    """As given by -x, or none."""

    @property
    def is_c_family(self) -> bool:
        return self.language in _LANGUAGES or (
            self.language == "none" and Path(self.path).suffix in _SUFFIXES
        )

    @property
    def words(self) -> list[str]:
        return ["-x", self.language, self.path]


class Command(NamedTuple):
    flags: list[Flag]
    """Without the output, the languages, and those that ask for dependency files and reports."""
    sources: list[Source]
    output: str | None

    @property
    def level(self) -> str:
        return self._last(r"-O\w*") or "-O0"

    def object_of(self, source: Source) -> Path:
        return Path(self.output or f"{Path(source.path).stem}.o")

    def obstacle(self) -> str | None:
        """Why a policy has nothing to offer this command, if so."""
        if flag := self._last(_NO_OBJECT):
            return f"{flag} makes no object"
        if not self._last("-c|--compile"):
            return "there is no -c, so this is not a compile to an object"
        if self.level not in ("-Oz", "-Os"):
            return f"the level is {self.level}, not -Oz or -Os"
        if (flag := self._last(r"-flto(?:=.*)?|-fno-lto")) not in (None, "-fno-lto"):
            return f"{flag} leaves inlining to the linker"
        if flag := self._last(_TIED_TO_OBJECT):
            return f"{flag} ties the object to another file or to the command line"
        if any("enable-ml-inliner" in word for flag in self.flags for word in flag):
            return "it has an inlining advisor already"
        if not self.sources or not all(source.is_c_family for source in self.sources):
            return "the input is not C or C++"
        if "-" in (self.output, *(source.path for source in self.sources)):
            return "it reads standard input or writes standard output"
        return None

    def for_bitcode(self) -> list[Flag]:
        """Flags that give the same code at -Oz, or at -Os if that is the level, and write no other file."""
        unwanted = re.compile(rf"-O\w*|-flto.*|-c|-g(?!cc).*|{_NO_OBJECT.pattern}|{_TIED_TO_OBJECT.pattern}")
        kept = [flag for flag in self.flags if not unwanted.fullmatch(flag[0])]
        # CMake names a precompiled header, which may not be built yet, and then the header itself.
        kept = [flag for flag in kept if flag[-1] != "-include-pch" and not flag[-1].endswith(".pch")]
        return [*kept, ("-Os" if self.level == "-Os" else "-Oz",)]

    def _last(self, pattern: str | re.Pattern[str]) -> str | None:
        return next((flag[0] for flag in reversed(self.flags) if re.fullmatch(pattern, flag[0])), None)


def is_clang(compiler: str) -> bool:
    """Whether it, or the file it links to, is named like clang. `cc` may well be."""
    names = (compiler, os.path.realpath(shutil.which(compiler) or compiler))
    return any(re.search(r"clang(?!-cl\b|-cpp\b)", Path(name).name) for name in names)


def parse(arguments: Sequence[str], folder: str = ".") -> Command:
    """Read the arguments of a compiler that runs in `folder`."""
    flags: list[Flag] = []
    sources: list[Source] = []
    output, language = None, "none"
    for flag in _grouped(_expanded(arguments, folder)):
        word, joined = flag[0], "".join(flag)
        if word == "-" or not word.startswith("-"):
            sources.append(Source(word, language))
        elif match := re.fullmatch(r"(?:-o(?!bj)|--output=?)(.+)", joined):
            output = match[1]
        elif match := re.fullmatch(r"(?:-x|--language=?)(.+)", joined):
            language = match[1]
        elif not _SIDE_OUTPUT.fullmatch(word):
            flags.append(flag)
    return Command(flags, sources, output)


def back_end(arguments: Iterable[str]) -> list[str]:
    """Those that matter from bitcode to object.

    A corpus may be someone else's, so none of these names a program, a library or a folder.
    """
    flags = (flag for flag in _grouped(arguments) if _BACK_END.fullmatch(" ".join(flag)))
    return words(
        flag
        for flag in flags
        if not (_REACHES_OUT.search(" ".join(flag)) or _TIED_TO_OBJECT.fullmatch(flag[0]))
    )


def words(flags: Iterable[Flag]) -> list[str]:
    return [word for flag in flags for word in flag]


def _grouped(arguments: Iterable[str]) -> Iterator[Flag]:
    rest = iter(arguments)
    for word in rest:
        value = next(rest, None) if _TAKES_A_VALUE.fullmatch(word) else None
        yield (word,) if value is None else (word, value)


def _expanded(arguments: Iterable[str], folder: str, depth: int = 0) -> Iterator[str]:
    """With each @FILE replaced by the words in it."""
    for word in arguments:
        if word.startswith("@") and depth < _DEEPEST_RESPONSE and (path := Path(folder, word[1:])).is_file():
            yield from _expanded(shlex.split(os.fsdecode(path.read_bytes())), folder, depth + 1)
        else:
            yield word
