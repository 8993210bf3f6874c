"""Build projects that the policy never saw, with CMake at -Oz: plainly, and through playout-cc."""

import argparse
import re
from pathlib import Path

from _inline import UNSEEN, WORK, build, call, changes, size, source
from _timing import print_table


def check(name: str, plain: Path, ours: Path) -> str:
    """Run what was built. `call` ends the benchmark if a program fails."""
    project = UNSEEN[name]
    root, programs = source(project), sorted(ours.glob(project.programs))
    if name == "googletest":
        assert all("[  PASSED  ]" in call([program]) for program in programs)
        return f"{len(programs)} samples pass"
    if name == "tinyxml2":
        (root / "resources" / "out").mkdir(exist_ok=True)
        return call(programs, root).strip().splitlines()[-1]
    arguments = {
        "jsoncpp": [root / "test/data/legacy_test_complex_01.json"],
        "ninja": ["-C", plain, "-t", "commands"],
        "yaml-cpp": [root / "test/data.yaml"],
    }[name]
    if name == "yaml-cpp":
        arguments[0].write_text("a: [1, {b: &c two}, *c]\nd: |\n  text\n")
    outputs = []
    for folder in (plain, ours):
        printed = call([folder / project.programs, *arguments])
        outputs.append(
            arguments[0].with_suffix(".actual-rewrite").read_text() if name == "jsoncpp" else printed
        )
    assert outputs[0] == outputs[1] != ""
    return "same output"


def row(name: str, policy: str, repeats: int) -> list[object]:
    plain, ours = WORK / "builds" / f"{name}-plain", WORK / "builds" / f"{name}-policy"
    turns = [(build(name, plain, None), build(name, ours, policy)) for _ in range(repeats)]
    objects = [path.relative_to(plain) for path in plain.rglob("*.o")]
    objects = [path for path in objects if not re.search("CompilerId|_CMakeLTOTest", str(path))]
    larger = sum(size(ours / path).text > size(plain / path).text for path in objects)
    before, after = (size(*folder.glob(UNSEEN[name].programs)) for folder in (plain, ours))
    took = ", ".join(f"{old:.1f} s → {new:.1f} s ({new / old:.2f}×)" for old, new in turns)
    return [name, *changes(before, after), f"{larger} of {len(objects)}", took, check(name, plain, ours)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("projects", nargs="*", default=list(UNSEEN))
    parser.add_argument("--policy", default="", help="an absolute path; by default, the shipped policy")
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    print_table(
        "Linked programs (targets: text −4%, code not larger, googletest's build at most 2.3×)",
        ["Project", "Text", "Machine code", "Objects larger", "Build", "Check"],
        (row(name, arguments.policy, arguments.repeats) for name in arguments.projects),
    )
