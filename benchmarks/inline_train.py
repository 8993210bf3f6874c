"""Time a default training run on 13 projects. With --ship, its policy becomes the one in the package."""

import argparse
import shutil
import subprocess
import time

from _inline import PLAYOUT, WORK, WORKERS, training_corpus

from playout.domains.inline.network import EXPORT, SHIPPED

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", default="0")
    parser.add_argument("--ship", action="store_true")
    arguments = parser.parse_args()
    corpus, run = training_corpus(), WORK / f"run-{arguments.seed}"
    shutil.rmtree(run, ignore_errors=True)
    began = time.perf_counter()
    flags = ["--out", run, "--workers", str(WORKERS), "--seed", arguments.seed]
    subprocess.run([*PLAYOUT, "inline", "train", corpus, *flags], check=True)
    print(f"Training took {(time.perf_counter() - began) / 60:.1f} minutes on {WORKERS} workers (target 30)")
    if arguments.ship:
        shutil.copyfile(run / EXPORT, SHIPPED)
