"""Train a policy as the shipped ones were: for code with unwind tables, or with --firmware without.

With --ship, it becomes the one in the package.
"""

import argparse
import shlex
import shutil
import subprocess
import time
from pathlib import Path

from _inline import PLAYOUT, TRAINING, WORK, WORKERS, corpus
from _inline_programs import FIRMWARE, target_flags

from playout.domains import inline
from playout.domains.inline.network import EXPORT, SHIPPED, SHIPPED_FOR_FIRMWARE

_BY_TARGET = {
    "x86-64": ("benchmark", "gflags", "leveldb", "re2"),
    "Cortex-M4": ("double-conversion", "fmt", "hunspell", "lua", "pugixml", "snappy"),
    "wasm": ("double-conversion", "flatbuffers", "fmt", "pugixml", "snappy"),
}


def firmware_corpora() -> list[Path]:
    """A source that does not compile for a target is left out."""
    made = []
    for target, names in _BY_TARGET.items():
        flags = (
            f"{shlex.join(target_flags(target)[0])} {FIRMWARE} -ffunction-sections -DPUGIXML_NO_EXCEPTIONS"
        )
        for name in names:
            made.append(
                corpus(f"{name}-{target}", TRAINING[name]._replace(flags=f"{TRAINING[name].flags} {flags}"))
            )
    return made


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", default="0")
    parser.add_argument("--firmware", action="store_true")
    parser.add_argument("--ship", action="store_true")
    arguments = parser.parse_args()
    kind = "firmware" if arguments.firmware else "training"
    merged, run = WORK / kind, WORK / f"run-{kind}-{arguments.seed}"
    if not (merged / "corpus.json").exists():
        parts = firmware_corpora() if arguments.firmware else [corpus(*each) for each in TRAINING.items()]
        inline.corpus(*parts, out=merged, split="module", test_share=0)
    shutil.rmtree(run, ignore_errors=True)
    began = time.perf_counter()
    flags = ["--out", run, "--workers", str(WORKERS), "--seed", arguments.seed]
    flags += ["--search-steps", "30", "--steps", "1"] * arguments.firmware
    subprocess.run([*PLAYOUT, "inline", "train", merged, *flags], check=True)
    print(f"Training took {(time.perf_counter() - began) / 60:.1f} minutes on {WORKERS} workers (target 30)")
    if arguments.ship:
        shutil.copyfile(run / EXPORT, SHIPPED_FOR_FIRMWARE if arguments.firmware else SHIPPED)
