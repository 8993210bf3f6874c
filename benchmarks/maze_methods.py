"""Every way to tell meant successes from accidents, with a network that needs the help: the GRU."""

from collections.abc import Iterator
from functools import partial
from statistics import mean

from _seeds import gain, on_every_seed, percent
from _timing import print_table

from playout.domains.maze import MazeConfig

gru = partial(MazeConfig, network="gru", batch_size=60)
METHODS = {
    "MAPO": gru(learner="mapo"),
    "IML": gru(learner="iml"),
    "MML": gru(learner="mml"),
    "BoRL": gru(learner="borl"),
    "Inverse model": gru(learner="inverse"),
    "MeRL": gru(learner="merl"),
    "MeRL, reward never updated": gru(learner="merl", meta_learning_rate=0),
    "MeRL, warm start and the policy's own dev successes": gru(
        learner="merl", warm_start=150, dev_paths="none"
    ),
    "MeRL, original form": gru(learner="merl", merl_form="original", meta_learning_rate=0.005),
    "Oracle": gru(learner="mapo", paths="gold"),
}


def rows() -> Iterator[list[object]]:
    mapo = None
    for name, found in on_every_seed(METHODS):
        mapo = mapo or found["success"]
        figures = [percent(found[key]) for key in ("success", "exact_match", "unseen_success")]
        worst = f"{100 * min(found['success']):.1f}"
        yield [name, *figures, worst, gain(found["success"], mapo), f"{mean(found['seconds']):.0f}"]


if __name__ == "__main__":
    header = ["Method", "Success, %", "Exact match, %", "Unseen success, %", "Worst success, %"]
    print_table("The GRU, 1,000 test mazes, 10 seeds", [*header, "Success over MAPO", "Seconds"], rows())
