"""Tune ninja within ten minutes, and then build it with the decisions.

Name `search` or `build` to do only that half.
"""

import shutil
import subprocess
import sys
import time

from _inline import PLAYOUT, UNSEEN, WORK, WORKERS, build, call, changes, corpus, size
from _timing import print_table

TUNED = WORK / "tuned"


def search() -> None:
    modules = corpus("ninja", UNSEEN["ninja"])
    shutil.rmtree(TUNED, ignore_errors=True)
    began = time.perf_counter()
    flags = ["--out", TUNED, "--minutes", "9.5", "--workers", str(WORKERS)]
    subprocess.run([*PLAYOUT, "inline", "tune", modules, *flags], check=True)
    print(f"The whole command took {(time.perf_counter() - began) / 60:.1f} minutes")


def compare() -> None:
    plain, tuned = WORK / "builds" / "ninja-plain", WORK / "builds" / "ninja-tuned"
    build("ninja", plain, None)
    build("ninja", tuned, TUNED)
    commands = [call([folder / "ninja", "-C", plain, "-t", "commands"]) for folder in (plain, tuned)]
    assert commands[0] == commands[1] != ""
    rows = [["ninja", *changes(size(plain / "ninja"), size(tuned / "ninja"))]]
    print_table("Tuned and linked (target: text −8%)", ["Program", "Text", "Machine code"], rows)


if __name__ == "__main__":
    for half in sys.argv[1:] or ["search", "build"]:
        {"search": search, "build": compare}[half]()
