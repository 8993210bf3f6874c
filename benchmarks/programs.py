"""MeRL and BoRL on examples/programs.py, and how often they write a program that is right and not lucky.

With the argument --all, it adds the other learners.
"""

import runpy
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean

from _seeds import FRESH_SEEDS, SEEDS, gain, on_every_seed, percent
from _timing import print_table

import playout
from playout.domains.custom import TaskConfig

SOURCE = Path(__file__).parents[1] / "examples" / "programs.py"

small = partial(TaskConfig, task=f"{SOURCE}:task", batch_size=32, width=32, checkpoint_every=300)
searched = partial(small, samples_per_problem=0)  # the search tries every program, so sampling finds no more
METHODS = {
    "MAPO": searched(learner="mapo"),
    "MeRL": searched(learner="merl"),
    "BoRL": searched(learner="borl", trials=10, trial_steps=100),
    "MML": searched(learner="mml"),
}
OTHERS = {
    "MAPO": METHODS["MAPO"],
    "IML": searched(learner="iml"),
    "RAML": small(learner="raml"),
    "Inverse model": searched(learner="inverse"),
    "RLOO, no search": small(learner="rloo", samples_per_problem=8),
    "MAPOX, no search": small(learner="mapox", search=0),
    "Oracle": searched(task=f"{__file__}:oracle", learner="mapo", search=0),
}


def oracle() -> playout.PassFail:
    return replace(runpy.run_path(str(SOURCE))["task"](), solutions=lambda problem: [problem["program"]])


def rows(methods: dict[str, TaskConfig], seeds: Sequence[int]) -> Iterator[list[object]]:
    mapo = None
    for name, found in on_every_seed(methods, seeds):
        mapo = mapo or found
        figures = [percent(found[key]) for key in ("success", "right", "exact_match")]
        gains = [gain(found[key], mapo[key]) for key in ("success", "right")]
        yield [name, *figures, *gains, f"{mean(found['seconds']):.0f}"]


def table(methods: dict[str, TaskConfig], seeds: Sequence[int]) -> None:
    header = ["Method", "Success, %", "Right, %", "Exact match, %", "Success over MAPO", "Right over MAPO"]
    title = f"Programs, 1,000 test problems, seeds {seeds[0]} to {seeds[-1]}"
    print_table(title, [*header, "Seconds"], rows(methods, seeds))


if __name__ == "__main__":
    table(METHODS, FRESH_SEEDS)
    if "--all" in sys.argv:
        table(OTHERS, SEEDS)
