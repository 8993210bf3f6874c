"""A project's own link, to be run again on other objects."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from playout.domains.inline.compiler.clang import llvm_options
from playout.domains.inline.compiler.elf import MAGIC
from playout.domains.inline.compiler.flags import Flag, grouped, output_in, parse, words
from playout.domains.inline.compiler.objects import Member, joined, members
from playout.domains.inline.compiler.process import run
from playout.domains.inline.compiler.responses import expanded

_LINKER = "-Xlinker"
_RANLIB_SECONDS = 300
_STRIPS = {"-s", "--strip-all", "-x", "--discard-all"}
_TIED = re.compile(r"-r|-?-(?:relocatable|out-implib|lto-obj-path|reproduce|thinlto-index-only|lto-emit).*")


class Link(NamedTuple):
    flags: list[Flag]
    """In order, with the inputs and without the output. Each word for the linker follows an -Xlinker."""
    folder: str
    output: str

    @classmethod
    def parse(cls, arguments: Sequence[str], folder: str = ".") -> Self:
        flags: list[Flag] = []
        output = "a.out"
        for flag in grouped(expanded(arguments, folder)):
            if named := output_in(flag):
                output = named
            elif flag[0].startswith("-Wl,"):
                flags += [(_LINKER, word) for word in flag[0].split(",")[1:] if word]
            else:
                flags.append(flag)
        return cls(flags, folder, output)

    @property
    def lto(self) -> str:
        return parse(words(self.flags), self.folder).lto

    @property
    def map_file(self) -> Path | None:
        found = re.findall(r"(?m)^--?Map[=\n](.+)", "\n".join(x[1] for x in self.flags if x[0] == _LINKER))
        return Path(self.folder, found[-1]) if found else None

    def obstacle(self) -> str | None:
        """Why it cannot be run a second time, if so."""
        tied = next((flag[-1] for flag in self.flags if _TIED.fullmatch(flag[-1])), None)
        return tied and f"{tied} ties the link to another file"

    def uses_lld(self, compiler: str, timeout: float) -> bool:
        jobs = run([compiler, "-###", *words(self.flags)], timeout, folder=self.folder)
        return bool(re.search(r'(?m)^ "[^"]*(?:lld|wasm-ld)[^"/]*"', jobs))

    def inputs(self) -> Iterator[tuple[int, Path, list[Member]]]:
        """Each flag that names an object or an archive: its place, the file as named, and its objects."""
        folders = ["".join(flag)[2:] for flag in self.flags if flag[0].startswith("-L")]
        kinds = (".a",) if ("-static",) in self.flags else (".so", ".a")
        for place, flag in enumerate(self.flags):
            word = flag[1] if flag[0] == _LINKER else "".join(flag)
            if word.startswith("-l"):
                names = [word[3:]] if word[2:3] == ":" else [f"lib{word[2:]}{kind}" for kind in kinds]
                paths = [Path(folder, name) for folder in folders for name in names]
            else:
                paths = [] if word.startswith("-") else [Path(word)]
            path = next((each for each in paths if Path(self.folder, each).is_file()), None)
            if path and (objects := members(self.folder / path)):
                yield place, path, objects

    def arguments(self, inputs: Mapping[int, tuple[Path, Sequence[Member]]], scratch: Path) -> list[str]:
        """Those that link these `inputs` in place of its own, and write nothing outside `scratch`.

        Each input keeps the end of its path, by which a linker script may know it and ThinLTO sorts it.
        """
        flags, archives = list(self.flags), []
        for place, (path, objects) in inputs.items():
            copy = scratch.joinpath("inputs", *(part.replace("..", "__").strip("/") for part in path.parts))
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(joined(objects))
            archives += [copy] * bool(objects[0][0] and objects[0][1].startswith(MAGIC))
            flags[place] = (_LINKER, str(copy)) if flags[place][0] == _LINKER else (str(copy),)
        redirected = [f"-Map={scratch}/map"] * bool(self.map_file)
        if any("-dependency-file" in flag[-1] for flag in flags):
            redirected += [f"--dependency-file={scratch}/dependencies"]
        if self.lto == "thin":
            redirected += ["--thinlto-cache-dir="]
        flags += [(_LINKER, word) for word in redirected]
        if not self.lto:  # the linker may be GNU's, which needs an index
            for archive in archives:
                run(["ranlib", str(archive)], _RANLIB_SECONDS)
        return [*words(flags), "-o", str(self.made_in(scratch))]

    def made_in(self, scratch: Path) -> Path:
        (scratch / "output").mkdir(exist_ok=True)
        return scratch / "output" / Path(self.output).name

    def with_symbols(self) -> Self:
        """The same code, in a file that still names its functions as the compiler does."""
        stripping = [flag[-1] in _STRIPS and flag[0] in (_LINKER, "-s") for flag in self.flags]
        flags = [(_LINKER, "-S") if strips else x for x, strips in zip(self.flags, stripping, strict=True)]
        # With two dashes, clang takes this flag for itself, and does not pass it on to wasm-ld.
        return self._replace(flags=[*flags, (_LINKER, "-no-demangle")])


def asking(lto: str) -> list[str]:
    """What makes lld ask its questions, one module at a time. Full LTO's usual inliner takes no advisor."""
    return (
        ["-Wl,--thinlto-jobs=1"] if lto == "thin" else llvm_options(["-enable-module-inliner"], linking=True)
    )
