"""Object by object, from source: does echoing clang change a byte, and does playout-cc ever add one?"""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from _inline import CC, LAUNCHER, WORKERS, Project, call, changes, size, source
from _timing import print_table

from playout.domains.inline.compiler.clang import echo, probe
from playout.domains.inline.compiler.elf import Size

STB = "image image_write image_resize truetype ds dxt rect_pack sprintf perlin hexwave vorbis"


def corpora() -> Iterator[tuple[str, list[list[str]]]]:
    """Each module's flags and source."""
    root = source(Project("brotli")) / "c"
    yield "brotli", [[f"-I{root}/include", str(path)] for path in sorted(root.glob("[cdet]*/*.c"))]
    root = source(Project("zlib"))
    yield "zlib", [["-DHAVE_UNISTD_H", str(path)] for path in sorted(root.glob("*.c"))]
    root = source(Project("libstb"))
    files = {name: min(root.rglob(f"stb_{name}.[ch]")) for name in STB.split()}
    flags = ["-include", "string.h", "-x", "c"]
    yield "stb", [[*flags, f"-DSTB_{name.upper()}_IMPLEMENTATION", str(path)] for name, path in files.items()]
    root = source(Project("googletest"))
    flags = ["-std=c++17", *(f"-I{root}/google{part}" for part in ("test", "test/include", "mock/include"))]
    paths = [path for path in sorted(root.glob("*/src/*.cc")) if not path.stem.endswith(("-all", "_main"))]
    yield "googletest", [[*flags, str(path)] for path in paths]


def module(arguments: list[str]) -> tuple[bool, bool, Size, Size]:
    with tempfile.TemporaryDirectory() as folder:
        plain, other = Path(folder, "plain.o"), Path(folder, "other.o")
        line, same = ["-Oz", "-w", "-c", *arguments, "-o"], []
        for compiler in ("clang-19", CC):
            call([compiler, *line, plain])
            probe(compiler).advise([*line, str(other)], echo, 600)
            same.append(plain.read_bytes() == other.read_bytes())
        call([LAUNCHER, CC, *line, other])
        return same[1], same[0], size(plain), size(other)


def row(name: str, modules: list[list[str]]) -> list[object]:
    with ThreadPoolExecutor(WORKERS) as pool:
        new, old, before, after = zip(*pool.map(module, modules), strict=True)
    larger = sum(ours.text > plain.text for plain, ours in zip(before, after, strict=True))
    totals = (Size(*map(sum, zip(*sizes, strict=True))) for sizes in (before, after))
    return [name, len(modules), sum(new), sum(old), larger, *changes(*totals)]


if __name__ == "__main__":
    header = ["Corpus", "Modules", "Echo identical, clang 22", "clang 19", "Larger", "Text", "Machine code"]
    print_table("Unlinked objects against -Oz", header, (row(*each) for each in corpora()))
