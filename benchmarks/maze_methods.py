"""Ways to tell meant successes from accidents, with a network that needs the help: the GRU.

With the argument --all, it adds the parts of MeRL and the other learners.
"""

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import mean

from _seeds import FRESH_SEEDS, SEEDS, gain, on_every_seed, percent
from _timing import print_table

from playout.domains.maze import MazeConfig

gru = partial(MazeConfig, network="gru", checkpoint_every=400)
small = partial(gru, batch_size=60)  # as MeRL and BoRL have by default
METHODS = {
    "MAPO": small(learner="mapo"),
    "MeRL": gru(learner="merl"),
    "BoRL": gru(learner="borl", trials=10, trial_steps=100),
}
PARTS = {
    "MeRL": METHODS["MeRL"],
    "No reward": small(learner="mml", entropy=0.05),
    "Reward never updated": gru(learner="merl", meta_learning_rate=0),
    "Reward learned from zero": gru(learner="merl", auxiliary="features", meta_learning_rate=0.5),
    "The authors' form": gru(learner="merl", merl_form="original"),
}
other = partial(small, eval_every=20)
OTHERS = {
    "MAPO": other(learner="mapo"),
    "IML": other(learner="iml"),
    "MML": other(learner="mml"),
    "Inverse model": other(learner="inverse", entropy=0.005),
    "Oracle": other(learner="mapo", paths="gold"),
}


def rows(methods: dict[str, MazeConfig], seeds: Sequence[int]) -> Iterator[list[object]]:
    first = None
    for name, found in on_every_seed(methods, seeds):
        success = found["success"]
        first = first or success
        figures = [percent(found[key]) for key in ("success", "exact_match", "unseen_success")]
        spread = [sum(share > 0.8 for share in success), f"{100 * min(success):.1f}"]
        yield [name, *figures, gain(success, first), *spread, f"{mean(found['seconds']):.0f}"]


def table(methods: dict[str, MazeConfig], seeds: Sequence[int]) -> None:
    header = ["Method", "Success, %", "Exact match, %", "Unseen success, %", "Gain over the first"]
    header += ["Seeds above 80%", "Worst seed, %", "Seconds"]
    print_table(f"The GRU, 1,000 test mazes, seeds {seeds[0]} to {seeds[-1]}", header, rows(methods, seeds))


if __name__ == "__main__":
    table(METHODS, FRESH_SEEDS)
    if "--all" in sys.argv:
        table(PARTS, FRESH_SEEDS[:10])
        table(OTHERS, SEEDS)
