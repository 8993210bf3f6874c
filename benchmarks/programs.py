"""Every learner on examples/programs.py, and how often it writes the program that was meant."""

import random
import runpy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean

from _seeds import Figures, gain, on_every_seed, percent
from _timing import print_table

import playout
from playout.domains.custom import TaskConfig

SOURCE = Path(__file__).parents[1] / "examples" / "programs.py"
EXAMPLE = runpy.run_path(str(SOURCE))
LISTS = [random.Random(seed).choices(range(20), k=6) for seed in range(50)]

small = partial(TaskConfig, task=f"{SOURCE}:task", batch_size=32, width=32)
searched = partial(small, samples_per_problem=0)  # the search tries every program, so sampling finds no more
METHODS = {
    "MAPO": searched(learner="mapo"),
    "IML": searched(learner="iml"),
    "RAML": small(learner="raml"),
    "MML": searched(learner="mml"),
    "MeRL": searched(learner="merl"),
    "BoRL": searched(learner="borl", trials=10, trial_steps=100),
    "Inverse model": searched(learner="inverse"),
    "RLOO, no search": small(learner="rloo", samples_per_problem=8),
    "MAPOX, no search": small(learner="mapox", search=0),
    "Oracle": searched(task=f"{__file__}:oracle", learner="mapo", search=0),
}


def oracle() -> playout.PassFail:
    return replace(EXAMPLE["task"](), solutions=lambda problem: [problem["program"]])


def true_programs(run: playout.Run) -> Figures:
    """A program is true if it agrees with the meant one on 50 other lists, as when filters swap."""
    meant = [case.problem["program"].split() for case in run._setup.test.cases]
    written = run.sample(greedy=True)["sequence"].to_list()
    same = (
        all(EXAMPLE["run"](a, xs) == EXAMPLE["run"](b, xs) for xs in LISTS)
        for a, b in zip(meant, written, strict=True)
    )
    return {"true_program": mean(same)}


def rows() -> Iterator[list[object]]:
    mapo = None
    for name, found in on_every_seed(METHODS, true_programs):
        mapo = mapo or found["true_program"]
        figures = [percent(found[key]) for key in ("success", "true_program", "exact_match")]
        yield [name, *figures, gain(found["true_program"], mapo), f"{mean(found['seconds']):.0f}"]


if __name__ == "__main__":
    header = [
        "Method",
        "Right answer, %",
        "True program, %",
        "Exact match, %",
        "True programs over MAPO",
        "Seconds",
    ]
    print_table("Programs, 1,000 test problems, 10 seeds", header, rows())
