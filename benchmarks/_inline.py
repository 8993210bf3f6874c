"""The projects that the inlining benchmarks use. They are Debian 12 source packages, fetched on first use.

`apt-get source` needs a deb-src line in apt's sources. Sources, builds and corpora are kept in
the folder INLINE_WORK, by default `runs/inline-benchmarks`.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from playout.domains.inline.compiler.elf import Elf, Size
from playout.domains.inline.config import CorpusConfig
from playout.domains.inline.extraction import make_corpus

WORK = Path(os.environ.get("INLINE_WORK", "runs/inline-benchmarks")).absolute()
CC, CXX = "clang-22", "clang++-22"
LAUNCHER = shutil.which("playout-cc") or str(Path(sys.executable).with_name("playout-cc"))
PLAYOUT = [sys.executable, "-m", "playout"]
WORKERS = int(os.environ.get("INLINE_WORKERS", "2"))


class Project(NamedTuple):
    package: str
    cmake: str | None = None
    """Its options, if CMake builds it."""
    files: tuple[str, ...] = ()
    """Otherwise its sources, which `flags` compile."""
    flags: str = ""
    exclude: tuple[str, ...] = ()
    prepare: str = ""
    """A command to run in its sources first."""
    programs: str = ""
    """What it links, as a pattern within its build folder."""
    target: str = "all"


TRAINING = {
    "benchmark": Project("benchmark", files=("src/*.cc",), flags="-I{}/include -DNDEBUG -DHAVE_STD_REGEX"),
    "cppunit": Project(
        "cppunit",
        files=("src/cppunit/*.cpp",),
        flags="-I{}/include",
        exclude=("Dll*", "*Dynamic*", "*PlugIn*"),
        prepare="./configure",
    ),
    "double-conversion": Project("double-conversion", ""),
    "flatbuffers": Project(
        "flatbuffers",
        files=("src/[bcru]*.cpp", "src/idl_gen_[fgjt][bose]*.cpp", "src/idl_gen_lobster.cpp"),
        flags="-I{}/include",
    ),
    "fmt": Project("fmtlib", files=("src/format.cc", "src/os.cc"), flags="-I{}/include"),
    "gflags": Project("gflags", "-DBUILD_gflags_nothreads_LIB=OFF"),
    "hunspell": Project("hunspell", files=("src/hunspell/*.cxx",), flags="-DHUNSPELL_STATIC"),
    "leveldb": Project("leveldb", "-DLEVELDB_BUILD_TESTS=OFF -DLEVELDB_BUILD_BENCHMARKS=OFF"),
    "lua": Project("lua5.4", files=("src/l[a-p]*.c",), prepare="touch src/lua5.4-deb-multiarch.h"),
    "muparser": Project("muparser", "-DENABLE_OPENMP=OFF -DBUILD_SHARED_LIBS=OFF", exclude=("*Test.cpp",)),
    "pugixml": Project("pugixml", files=("src/pugixml.cpp",)),
    "re2": Project("re2", files=("re2/*.cc",), flags="-I{} -DNDEBUG"),
    "snappy": Project("snappy", "-DSNAPPY_BUILD_TESTS=OFF -DSNAPPY_BUILD_BENCHMARKS=OFF"),
}
"""The shipped policy learns from these, and every setting was chosen on them."""

UNSEEN = {
    "googletest": Project("googletest", "-Dgtest_build_samples=ON", programs="googletest/sample*_unittest"),
    "jsoncpp": Project(
        "libjsoncpp",
        "-DBUILD_SHARED_LIBS=OFF -DBUILD_OBJECT_LIBS=OFF -DJSONCPP_WITH_POST_BUILD_UNITTEST=OFF"
        " -DCCACHE_EXECUTABLE=OFF",  # or it makes ccache the launcher, in place of ours
        programs="bin/jsontestrunner_exe",
        target="jsontestrunner_exe",
    ),
    "ninja": Project("ninja-build", "-DBUILD_TESTING=OFF", programs="ninja"),
    "tinyxml2": Project("tinyxml2", "-Dtinyxml2_BUILD_TESTING=ON", programs="xmltest"),
    "yaml-cpp": Project(
        "yaml-cpp", "-DYAML_CPP_BUILD_TESTS=OFF", programs="util/parse", target="yaml-cpp-parse"
    ),
}
"""Only ever measured."""


def source(project: Project) -> Path:
    folder = WORK / "src" / project.package
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        call(["apt-get", "source", "--download-only", f"{project.package}/bookworm"], folder.parent)
        call(
            ["dpkg-source", "-x", max(folder.parent.glob(f"{project.package}_*.dsc")), folder], folder.parent
        )
    return folder


def configure(project: Project, build: Path, *options: str) -> Path:
    """A new CMake build at -Oz."""
    shutil.rmtree(build, ignore_errors=True)
    settings = ["-DCMAKE_BUILD_TYPE=MinSizeRel", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"]
    for language, compiler in (("C", CC), ("CXX", CXX)):
        settings += [
            f"-DCMAKE_{language}_COMPILER={compiler}",
            f"-DCMAKE_{language}_FLAGS_MINSIZEREL=-Oz -DNDEBUG",
        ]
    call(
        ["cmake", "-GNinja", "-S", source(project), "-B", build, *settings, *project.cmake.split(), *options]
    )
    return build


def build(name: str, folder: Path, policy: Path | str | None) -> float:
    """Build an unseen project through playout-cc, or plainly if `policy` is None, and return the seconds."""
    launchers = [f"-DCMAKE_{language}_COMPILER_LAUNCHER={LAUNCHER}" for language in ("C", "CXX")]
    configure(UNSEEN[name], folder, *launchers * (policy is not None))
    assert (LAUNCHER in call(["ninja", "-t", "commands"], folder)) == (policy is not None)
    began = time.perf_counter()
    printed = call(["env", f"PLAYOUT_POLICY={policy}", "ninja", f"-j{WORKERS}", UNSEEN[name].target], folder)
    assert "playout-cc:" not in printed, printed
    return time.perf_counter() - began


def size(*files: Path) -> Size:
    sizes = [Elf(file.read_bytes()).size() for file in files]
    return Size(sum(each.text for each in sizes), sum(each.code for each in sizes))


def changes(before: Size, after: Size) -> list[str]:
    return [f"{old:,} → {new:,} ({new / old - 1:+.1%})" for old, new in zip(before, after, strict=True)]


def corpus(name: str, project: Project) -> Path:
    out = WORK / "corpora" / name
    if not (out / "corpus.json").exists():
        root = source(project)
        if project.prepare:
            call(project.prepare.split(), root)
        if project.cmake is None:
            sources = tuple(sorted(path for pattern in project.files for path in root.glob(pattern)))
        else:
            sources = (configure(project, WORK / "builds" / name),)
        flags = project.flags.replace("{}", str(root))
        make_corpus(
            CorpusConfig(
                sources=sources, flags=flags, project=name, exclude=project.exclude, clang=CC, workers=WORKERS
            ),
            out,
        )
    return out


def call(command: list[object], folder: Path | None = None) -> str:
    done = subprocess.run([*map(str, command)], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout
