"""Programs as people build them for size: for x86-64, a Cortex-M4 and WebAssembly, with the linker's help.

Besides clang and lld 22, Debian 12 needs: gcc-arm-none-eabi libstdc++-arm-none-eabi-newlib qemu-system-arm
nodejs wasi-libc libc++-22-dev-wasm32 libc++abi-22-dev-wasm32 libclang-rt-22-dev-wasm32.
"""

import os
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from _inline import CC, CXX, Project, call, source

from playout.domains.inline.compiler.objects import read_object

FIRMWARE = "-fno-exceptions -fno-unwind-tables -fno-asynchronous-unwind-tables"
_CORTEX = "-mthumb -mcpu=cortex-m4 -mfloat-abi=soft"
_WASI = """
const args = process.argv.slice(1);
const wasi = new (require("wasi").WASI)({version: "preview1", args, preopens: {".": "."}});
const code = new WebAssembly.Module(require("fs").readFileSync(process.argv[1]));
process.exitCode = wasi.start(new WebAssembly.Instance(code, wasi.getImportObject()));
"""
_NODE = ("node", "--no-warnings", "-e", _WASI)
_SCRIPT = """
function fib(n) { return n < 2 ? n : fib(n - 1) + fib(n - 2); }
var words = "the quick brown fox".split(/\\s+/).sort().map(function (w) { return w.toUpperCase(); });
try { null.x; } catch (error) { print(error.name); }
print(JSON.stringify({fib: fib(20), words: words, date: new Date(0).toISOString(), pi: Math.PI.toFixed(5)}));
"""


@cache
def target_flags(target: str) -> tuple[list[str], list[str]]:
    """To compile, and to follow the objects in the link."""
    if target == "x86-64":
        return [], ["-Wl,--icf=safe"]
    if target == "wasm":
        return ["--target=wasm32-wasi", "-fno-exceptions"], [
            "-lwasi-emulated-process-clocks",
            "-Wl,-s,--compress-relocations",
        ]

    def gcc_file(name: str) -> str:
        return call(["arm-none-eabi-gcc", *_CORTEX.split(), f"-print-file-name={name}"]).strip()

    include = Path("/usr/lib/arm-none-eabi/include")
    library = max(include.glob("c++/*"))
    headers = ["-cxx-isystem", library, "-cxx-isystem", library / "arm-none-eabi", "-idirafter", include]
    flags = ["--target=arm-none-eabi", *f"{_CORTEX} {FIRMWARE} -fno-rtti -fshort-enums".split(), *headers]
    files = "crti.o rdimon-crt0.o libstdc++_nano.a libm.a libc_nano.a librdimon_nano.a libgcc.a crtn.o"
    symbols = "--defsym=__bss_start__=__bss_start,--defsym=__bss_end__=_end,--defsym=__end__=_end"
    return [*map(str, flags)], ["-nostdlib", f"-Wl,--icf=safe,{symbols}", *map(gcc_file, files.split())]


class Program(NamedTuple):
    project: Project
    target: str
    run: Callable[[Path, Path], str]
    """Given the program and its sources, what it prints. It raises if the program fails."""
    lto: tuple[str, ...] = ("-fno-lto", "-flto=thin", "-flto")
    """The plain builds that it must beat."""

    def build(self, folder: Path, flags: str, launcher: Sequence[object] = (), **settings: object) -> float:
        """From clean, one command at a time, to `folder`/program. Return the seconds."""
        root, (own, libraries) = source(self.project), target_flags(self.target)
        files = sorted(path for pattern in self.project.files for path in root.glob(pattern))
        files = [path for path in files if not any(map(path.match, self.project.exclude))]
        line = [*launcher, CC if files[0].suffix == ".c" else CXX, *flags.split(), *own, "-w"]
        line += [
            "-ffunction-sections",
            "-fdata-sections",
            *self.project.flags.replace("{}", str(root)).split(),
        ]
        objects = [f"{path.stem}.o" for path in files]
        commands = [[*line, "-c", path, "-o", made] for path, made in zip(files, objects, strict=True)]
        commands += [
            [*line, "-fuse-ld=lld", "-Wl,--gc-sections", *objects, *libraries, "-lm", "-o", "program"]
        ]
        if self.target == "Cortex-M4":
            commands[-1].remove("-lm")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        environment = os.environ | {f"PLAYOUT_{name.upper()}": str(x) for name, x in settings.items()}
        began = time.perf_counter()
        for command in commands:
            subprocess.run([*map(str, command)], cwd=folder, env=environment, check=True)
        return time.perf_counter() - began


def flash(program: Path) -> int:
    """Code, constants, unwind tables and initialised data. Of WebAssembly, all but the custom sections."""
    if program.read_bytes().startswith(b"\0asm"):
        return read_object(program.read_bytes()).size().text
    return sum(map(int, call(["size", program]).splitlines()[1].split()[:2]))


def _ninja(program: Path, root: Path) -> str:
    shutil.copy(program, program.with_name("ninja"))
    call(["python3", root / "misc" / "output_test.py"], program.parent)
    return "its output tests pass"


def _schemas(program: Path, root: Path) -> str:
    """QEMU answers the firmware's semihosting calls."""
    schema = Path("bin/draft-04/schema")
    board = ["qemu-system-arm", "-M", "mps2-an386", "-nodefaults", "-display", "none", "-nic", "none"]
    board += ["-semihosting-config", f"enable=on,target=native,arg=program,arg={schema}"]
    board += ["-device", f"loader,file={program},cpu-num=0"]
    line = [*_NODE, program, schema] if program.read_bytes().startswith(b"\0asm") else board
    printed = [
        subprocess.run(line, cwd=root, input=text, capture_output=True, text=True)
        for text in ((root / schema).read_text(), '{"minLength": -1}', '{"type": 3}')
    ]
    assert "Input JSON is valid" in printed[0].stdout, printed[0]
    return "".join(each.stdout + each.stderr for each in printed)


def _script(program: Path, root: Path) -> str:
    program.with_name("check.js").write_text(_SCRIPT)
    return call([program, "check.js"], program.parent)


def _xmltest(program: Path, root: Path) -> str:
    (root / "resources" / "out").mkdir(exist_ok=True)
    return call([*_NODE, program], root).strip().splitlines()[-1]


_MUJS = Project("mujs", files=("*.c",), exclude=("one.c", "pp.c"))
_RAPIDJSON = Project(
    "rapidjson",
    files=("example/schemavalidator/*.cpp",),
    flags="-I{}/include -DNDEBUG -fdelayed-template-parsing",
)
PROGRAMS = {
    "ninja": Program(
        Project(
            "ninja-build",
            files=("src/*.cc",),
            flags="-DNDEBUG -DUSE_PPOLL",
            exclude=("*test.cc", "*win32.cc", "*.in.cc", "*_bench.cc", "browse.cc"),
        ),
        "x86-64",
        _ninja,
    ),
    "rapidjson": Program(_RAPIDJSON, "Cortex-M4", _schemas),
    "mujs": Program(_MUJS, "x86-64", _script),
    "mujs-no-lto": Program(_MUJS, "x86-64", _script, lto=("-fno-lto",)),
    "tinyxml2": Program(Project("tinyxml2", files=("tinyxml2.cpp", "xmltest.cpp")), "wasm", _xmltest),
    "rapidjson-wasm": Program(_RAPIDJSON, "wasm", _schemas),
}
"""No policy learned from these, and no setting was chosen on them."""
