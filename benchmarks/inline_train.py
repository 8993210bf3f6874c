"""Train a policy as the shipped ones were: for code with unwind tables, or with --firmware without.

With --ship, it becomes the one in the package.
"""

import argparse
import shlex
import shutil
import subprocess
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from _inline import PLAYOUT, TRAINING, WORK, WORKERS, Project, corpus
from _inline_programs import FIRMWARE, target_flags
from _timing import print_table

from playout.domains import inline
from playout.domains.inline.config import TIMEOUT
from playout.domains.inline.modules import Corpus
from playout.domains.inline.network import EXPORT, SHIPPED, SHIPPED_FOR_FIRMWARE, Network
from playout.domains.inline.sizes import measure
from playout.domains.inline.units import CompilePool

_BY_TARGET = {
    "x86-64": ("benchmark", "gflags", "leveldb", "re2"),
    "Cortex-M4": ("double-conversion", "fmt", "hunspell", "lua", "pugixml", "snappy"),
    "wasm": ("double-conversion", "flatbuffers", "fmt", "pugixml", "snappy"),
}
_CHECKS = {
    "tinyxml": Project("tinyxml", files=("tiny*.cpp",), flags="-DTIXML_USE_STL"),
    "woff2": Project("woff2", files=("src/[fgnt]*.cc",), flags="-I{}/include"),
}
"""Neither policy learned from these."""


def for_firmware(name: str, project: Project, target: str) -> Path:
    """A source that does not compile for the target is left out."""
    flags = f"{shlex.join(target_flags(target)[0])} {FIRMWARE} -ffunction-sections -DPUGIXML_NO_EXCEPTIONS"
    return corpus(f"{name}-{target}", project._replace(flags=f"{project.flags} {flags}"))


def beside_the_general_policy(run: Path) -> Iterator[list[str]]:
    networks = Network.load(SHIPPED), Network.load(run)
    for name, target in product(_CHECKS, _BY_TARGET):
        made = Corpus.open(for_firmware(name, _CHECKS[name], target))
        with CompilePool(made, TIMEOUT, WORKERS, None) as pool:
            sizes = [measure(pool, made.modules, lambda _, x=x: x, with_default=True) for x in networks]
        yield [f"{name}, {target}", *(f"{each.totals()['linked_text_change']:+.1%}" for each in sizes)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", default="0")
    parser.add_argument("--firmware", action="store_true")
    parser.add_argument("--ship", action="store_true")
    arguments = parser.parse_args()
    kind = "firmware" if arguments.firmware else "training"
    merged, run = WORK / kind, WORK / f"run-{kind}-{arguments.seed}"
    if not (merged / "corpus.json").exists():
        if arguments.firmware:
            parts = [
                for_firmware(x, TRAINING[x], target) for target, names in _BY_TARGET.items() for x in names
            ]
        else:
            parts = [corpus(*each) for each in TRAINING.items()]
        inline.corpus(*parts, out=merged, split="module", test_share=0)
    shutil.rmtree(run, ignore_errors=True)
    began = time.perf_counter()
    flags = ["--out", run, "--workers", str(WORKERS), "--seed", arguments.seed]
    flags += ["--search-steps", "30", "--steps", "1"] * arguments.firmware
    subprocess.run([*PLAYOUT, "inline", "train", merged, *flags], check=True)
    print(f"Training took {(time.perf_counter() - began) / 60:.1f} minutes on {WORKERS} workers (target 30)")
    if arguments.firmware:
        print_table("Linked text", ["Project", "General policy", "This one"], beside_the_general_policy(run))
    if arguments.ship:
        shutil.copyfile(run / EXPORT, SHIPPED_FOR_FIRMWARE if arguments.firmware else SHIPPED)
