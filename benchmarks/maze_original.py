"""The paper's network on the maze, from gold paths and from all paths, to set beside the paper's table."""

from collections.abc import Iterator
from functools import partial
from statistics import mean

from _seeds import FRESH_SEEDS, on_every_seed, percent
from _timing import print_table

from playout.domains.maze import MazeConfig

original = partial(MazeConfig, network="original", eval_every=50, checkpoint_every=3000)
ORACLE = {"Oracle": original(learner="mapo", paths="gold")}
METHODS = {
    "MAPO": original(learner="mapo"),
    "MeRL, the authors' form": original(learner="merl", merl_form="original", warm_start=2000),
    "MeRL, our form": original(learner="merl"),
}
ORACLE_SEEDS, METHOD_SEEDS = FRESH_SEEDS[:8], FRESH_SEEDS[:3]


def rows() -> Iterator[list[object]]:
    for methods, seeds in ((ORACLE, ORACLE_SEEDS), (METHODS, METHOD_SEEDS)):
        for name, found in on_every_seed(methods, seeds):
            each = " ".join(f"{100 * success:.0f}" for success in found["success"])
            figures = [percent(found[key]) for key in ("dev", "success")]
            yield [name, *figures, each, f"{mean(found['seconds']):.0f}"]


if __name__ == "__main__":
    header = ["Method", "Dev, %", "Test, %", "Test by seed", "Seconds"]
    print_table("The original network, 1,000 test mazes, seeds from 1000", header, rows())
