"""What a compiler's command line asks for."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from playout.domains.inline.compiler.responses import expanded

Flag = tuple[str, ...]
"""An option, with its value if that is a word of its own."""

_TAKES_A_VALUE = re.compile(
    r"-(?:[oxDUILBFTuzleG]|M[FTQJ]|X[\w-]+|include(?:-pch)?|i(?:macros|quote|dirafter|sysroot|vfsoverlay)"
    r"|i(?:system(?:-after)?|prefix|withprefix(?:before)?|withsysroot|framework)|(?:cxx-|stdlib\+\+-)isystem"
    r"|mllvm|target|arch|resource-dir|working-directory|dependency-(?:file|dot)|-?serialize-diagnostics"
    r"|f(?:debug|file)-compilation-dir|meabi|mthread-model"
    r"|-(?:output|language|param|sysroot|config|include(?:-directory)?|(?:un)?define-macro|std|stdlib))"
)
_DEPENDENCIES = re.compile(r"-M(?:M?D|[PGV]|[FTQ].*)|-Wp,-MM?D,.*|--write-(?:user-)?dependencies")
_REPORT = re.compile(r"-MJ.*|-?-serialize-diagnostics|-ftime-(?:trace|report).*|-fproc-stat-report.*|-[vH]")
_NO_OBJECT = re.compile(
    r"-[ES]|-MM?|-###|-fsyntax-only|-emit-(?:llvm|ast)|--(?:analyze|precompile|version|help)"
)
_TIED_TO_OBJECT = re.compile(
    r"-gsplit-dwarf(?:=.*)?|-?-coverage|-f(?:test-coverage|profile-arcs|stack-usage|module-output.*)"
    r"|-?-save-temps.*|-f(?:save-)?optimization-record.*|-[fg]record-(?:command-line|gcc-switches)"
    r"|-fembed-bitcode.*|-working-directory.*|-fthinlto-index.*|-ffat-lto-objects|-fthin-link-bitcode.*"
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
_FOR_LTO = re.compile(r"-f(?:no-)?lto.*|-fwhole-program-vtables|-fvirtual-function-elimination")
_CROSS = re.compile(r"(\w+(?:-[\w.]+){1,3}?)-(?:[gc]?cc|[gc]\+\+|clang(?:\+\+)?)(?:-[\d.]+)?")
_ONE_WORD_TARGETS = re.compile(r"(avr|msp430)-g(?:cc|\+\+)")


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
    """Without the output, the languages, and the `dependencies` and `reports`."""
    sources: list[Source]
    output: str | None
    dependencies: list[Flag]
    reports: list[Flag]

    @property
    def level(self) -> str:
        return self._last(r"-O\w*") or "-O0"

    @property
    def lto(self) -> str:
        """full, thin, or empty."""
        flag = self._last(r"-flto(?:=.*)?|-fno-lto")
        return "" if flag in (None, "-fno-lto") else "thin" if flag == "-flto=thin" else "full"

    @property
    def target(self) -> str:
        named = (re.fullmatch(r"(?:--target=|-target )(.*)", " ".join(flag)) for flag in reversed(self.flags))
        return next((match[1] for match in named if match), "")

    @property
    def is_firmware(self) -> bool:
        """Whether its functions go without unwind tables, which makes a call cheaper to keep."""
        bare = (
            re.search(r"^wasm|^avr|-(?:none|elf|eabi(?:hf)?)\b", self.target) and "linux" not in self.target
        )
        flag = self._last(r"-f(?:no-)?(?:asynchronous-)?unwind-tables")
        return flag.startswith("-fno-") if flag else bool(bare)

    @property
    def makes_code(self) -> bool:
        return not self._last(_NO_OBJECT)

    @property
    def links(self) -> bool:
        """Whether it links objects, and compiles nothing."""
        compiles = self._last("-c|--compile") or any(source.is_c_family for source in self.sources)
        return bool(self.sources) and self.makes_code and not compiles

    def object_of(self, source: Source) -> Path:
        return Path(self.output or f"{Path(source.path).stem}.o")

    def obstacle(self) -> str | None:
        """Why a policy has nothing to offer this command, if so."""
        if flag := self._last(_NO_OBJECT):
            return f"{flag} makes no object"
        if not self._last("-c|--compile"):
            return "there is no -c, so it is neither a compile to an object nor a link of objects"
        if self.level not in ("-Oz", "-Os"):
            return f"the level is {self.level}, not -Oz or -Os"
        if flag := self._last(_TIED_TO_OBJECT):
            return f"{flag} ties the object to another file or to the command line"
        if any("enable-ml-inliner" in word for flag in self.flags for word in flag):
            return "it has an inlining advisor already"
        if flag := self._last("--rsp-quoting=windows|--driver-mode=cl"):
            return f"{flag} changes how arguments are read"
        if not self.sources or not all(source.is_c_family for source in self.sources):
            return "the input is not C or C++"
        if "-" in (self.output, *(source.path for source in self.sources)):
            return "it reads standard input or writes standard output"
        return None

    def for_bitcode(self, *, with_lto: bool = False) -> list[Flag]:
        """Flags that give the same code at -Oz, or at -Os if that is the level, and write no other file."""
        unwanted = re.compile(rf"-O\w*|-c|-g(?!cc).*|{_NO_OBJECT.pattern}|{_TIED_TO_OBJECT.pattern}")
        kept = [flag for flag in self.flags if not unwanted.fullmatch(flag[0])]
        kept = [flag for flag in kept if with_lto or not _FOR_LTO.fullmatch(flag[0])]
        # CMake names a precompiled header, which may not be built yet, and then the header itself.
        kept = [flag for flag in kept if flag[-1] != "-include-pch" and not flag[-1].endswith(".pch")]
        return [*kept, ("-Os" if self.level == "-Os" else "-Oz",)]

    def _last(self, pattern: str | re.Pattern[str]) -> str | None:
        return next((flag[0] for flag in reversed(self.flags) if re.fullmatch(pattern, flag[0])), None)


def is_clang(compiler: str) -> bool:
    """Whether it, or the file it links to, is named like clang. `cc` may well be."""
    names = (compiler, os.path.realpath(shutil.which(compiler) or compiler))
    return any(re.search(r"clang(?!-cl\b|-cpp\b)", Path(name).name) for name in names)


def target_of(compiler: str) -> str:
    """The target in a cross compiler's name, as in arm-none-eabi-gcc. Empty for any other."""
    name = Path(compiler).name
    match = _CROSS.fullmatch(name) or _ONE_WORD_TARGETS.fullmatch(name)
    return match[1] if match else ""


def parse(arguments: Sequence[str], folder: str = ".") -> Command:
    """Read the arguments of a compiler that runs in `folder`."""
    command, language = Command([], [], None, [], []), "none"
    for flag in grouped(expanded(arguments, folder)):
        word = flag[0]
        if word == "-" or not word.startswith("-"):
            command.sources.append(Source(word, language))
        elif output := output_in(flag):
            command = command._replace(output=output)
        elif match := re.fullmatch(r"(?:-x|--language=?)(.+)", "".join(flag)):
            language = match[1]
        elif _DEPENDENCIES.fullmatch(word):
            command.dependencies.append(flag)
        else:
            (command.reports if _REPORT.fullmatch(word) else command.flags).append(flag)
    return command


def output_in(flag: Flag) -> str | None:
    match = re.fullmatch(r"(?s)(?:-o(?!bj)|--output=?) ?(.+)", " ".join(flag))
    return match and match[1]


def back_end(arguments: Iterable[str]) -> list[str]:
    """Those that matter from bitcode to object.

    A corpus may be someone else's, so none of these names a program, a library or a folder.
    """
    flags = (flag for flag in grouped(arguments) if _BACK_END.fullmatch(" ".join(flag)))
    flags = (flag for flag in flags if not _REACHES_OUT.search(" ".join(flag)))
    return words(x for x in flags if not (_TIED_TO_OBJECT.fullmatch(x[0]) or _FOR_LTO.fullmatch(x[0])))


def words(flags: Iterable[Flag]) -> list[str]:
    return [word for flag in flags for word in flag]


def grouped(arguments: Iterable[str]) -> Iterator[Flag]:
    """Every word after `--` is a file, and is given a name that cannot be taken for an option."""
    rest = iter(arguments)
    for word in rest:
        if word == "--":
            yield from ((f"./{name}" if name.startswith("-") and name != "-" else name,) for name in rest)
        elif word:
            value = next(rest, None) if _TAKES_A_VALUE.fullmatch(word) else None
            yield (word,) if value is None else (word, value)
