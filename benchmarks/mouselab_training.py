"""How near `playout mouselab train` comes to V* with its defaults, two runs at a time."""

import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from _seeds import measure
from _timing import print_table

from playout.domains.mouselab import MouselabConfig

METHODS = {
    "BMPS, constant_high": (MouselabConfig(), 4),
    "BMPS, cost form, constant_high": (MouselabConfig(form="cost"), 2),
    **{
        f"{learner}, high_increasing": (MouselabConfig(env="high_increasing", learner=learner), 1)
        for learner in ("ppo", "rloo", "grpo")
    },
}


def rows(pool):
    runs = {
        name: [pool.submit(measure, replace(config, seed=seed, device="cpu")) for seed in range(seeds)]
        for name, (config, seeds) in METHODS.items()
    }
    for name, futures in runs.items():
        results = [future.result() for future in futures]
        # A network's return is a mean over the test problems. That of BMPS is exact.
        shares = [
            result.get("exact_return", result["mean_return"]) / result["optimal_return"] for result in results
        ]
        seconds = statistics.mean(result["seconds"] for result in results)
        yield name, ", ".join(f"{share:.1%}" for share in shares), f"{seconds:.0f}"


if __name__ == "__main__":
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        print_table("Training", ["Method", "Share of V*, by seed", "Seconds"], rows(pool))
