"""Tune programs by their own links, beside the best of plain clang, and build with the exported launcher.

python benchmarks/inline_linked.py [PROGRAM ...] [--minutes 10]
"""

import argparse
import json
import shutil
import statistics

from _inline import LAUNCHER, PLAYOUT, WORK, WORKERS, call, source
from _inline_programs import PROGRAMS, flash
from _timing import print_table


def row(name: str, minutes: float, turns: int) -> list[object]:
    program, home = PROGRAMS[name], WORK / "linked" / name
    shutil.rmtree(home, ignore_errors=True)

    def size(folder: str, flags: str, *launcher: object, **settings: object) -> int:
        program.build(home / folder, flags, launcher, **settings)
        return flash(home / folder / "program")

    plain = {flags: size(flags.replace(" ", ""), flags) for flags in (f"-Oz {lto}" for lto in program.lto)}
    other = min(plain, key=plain.__getitem__).replace("-Oz", "-Os")
    plain[other] = size(other.replace(" ", ""), other)
    flags = min(plain, key=plain.__getitem__)
    untuned = size("policy", flags, LAUNCHER, log=home / "log")
    call([*PLAYOUT, "inline", "corpus", home / "log", "--out", home / "corpus", "--workers", WORKERS])
    budget = ["--minutes", minutes, "--workers", WORKERS, "--json"]
    promised = json.loads(
        call([*PLAYOUT, "inline", "tune", home / "corpus", "--out", home / "tuned", *budget])
    )
    tuned, launchers = size("rebuilt", flags, LAUNCHER, policy=home / "tuned"), []
    if tuned < plain[flags]:
        call([*PLAYOUT, "inline", "export", home / "tuned", "--out", home / "export"])
        launchers = [[], [home / "export" / "cc"]]
    times = [[program.build(home / "timed", flags, each) for each in launchers] for _ in range(turns)]
    ratio = f"{statistics.median(ours / own for own, ours in times):.2f}×" if launchers else ""
    built = (home / each / "program" for each in (flags.replace(" ", ""), "rebuilt"))
    printed = {program.run(each, source(program.project)) for each in built}
    assert len(printed) == 1, printed
    saved = promised["default_linked_text"] - promised["linked_text"]
    return [
        f"{name}, {program.target}",
        ", ".join(f"`{key}` {value:,}" for key, value in plain.items()),
        *(f"{each:,} ({each / plain[flags] - 1:+.1%})" for each in (untuned, tuned)),
        f"{saved:,} of text; {plain[flags] - tuned:,} of flash",
        f"{flash(home / 'timed' / 'program'):,}" if launchers else "",
        ratio,
        printed.pop().splitlines()[-1][:60],
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=list(PROGRAMS))
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--turns", type=int, default=3, help="of timing a plain and an exported build")
    arguments = parser.parse_args()
    print_table(
        "Flash bytes (targets: C++ −3%, C −1.5%, WebAssembly −5%, exported build 1.15× at most)",
        ["Program", "Plain clang", "Policy", "Tuned", "Promised; saved", "Exported", "Its time", "Output"],
        (row(name, arguments.minutes, arguments.turns) for name in arguments.programs),
    )
