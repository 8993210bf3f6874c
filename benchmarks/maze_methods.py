"""Ways to tell meant successes from accidents, with a network that needs the help: the GRU.

With the argument --all, it adds the methods that have no published figure.
"""

import sys
from collections.abc import Iterator
from functools import partial
from statistics import mean

from _seeds import gain, on_every_seed, percent
from _timing import print_table

from playout.domains.maze import MazeConfig

gru = partial(MazeConfig, network="gru", batch_size=60, eval_every=20, checkpoint_every=400)
METHODS = {
    "MAPO": gru(learner="mapo"),
    "MeRL": gru(learner="merl"),
    "Inverse model": gru(learner="inverse", entropy=0.005),
    "Oracle": gru(learner="mapo", paths="gold"),
    "MeRL, original form": gru(learner="merl", merl_form="original", meta_learning_rate=0.005),
}
OTHERS = {
    "IML": gru(learner="iml"),
    "MML": gru(learner="mml"),
    "BoRL": gru(learner="borl"),
    "MeRL, reward never updated": gru(learner="merl", meta_learning_rate=0),
    "MeRL, warm start and greedy dev buffers": gru(learner="merl", warm_start=150, dev_paths="none"),
}


def rows(methods: dict[str, MazeConfig]) -> Iterator[list[object]]:
    mapo = None
    for name, found in on_every_seed(methods):
        mapo = mapo or found["success"]
        figures = [percent(found[key]) for key in ("success", "exact_match", "unseen_success")]
        seeds = " ".join(f"{100 * success:.0f}" for success in found["success"])
        yield [name, *figures, gain(found["success"], mapo), seeds, f"{mean(found['seconds']):.0f}"]


if __name__ == "__main__":
    header = ["Method", "Success, %", "Exact match, %", "Unseen success, %", "Success over MAPO"]
    chosen = METHODS | OTHERS if "--all" in sys.argv else METHODS
    print_table("The GRU, 1,000 test mazes, 10 seeds", [*header, "Success by seed", "Seconds"], rows(chosen))
