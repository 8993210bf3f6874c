"""The same defaults on environments of other kinds: test return for three seeds, beside random legal play."""

import statistics
import tempfile
import time

from _timing import print_table

import playout
from playout.domains.gym import GymConfig

ENVIRONMENTS = {
    "Acrobot-v1": ("Box; ends mostly by time limit at first", None),
    "Taxi-v4": ("Discrete; action mask", None),
    "CliffWalking-v1": ("Discrete; no time limit, so one of 200 is set", 200),
    "FrozenLake-v1": ("Discrete; slippery, pass or fail", None),
    "FrozenLake8x8-v1": ("The same, larger", None),
    "MountainCar-v0": ("Box; random play never sees a goal", None),
}


def row(env_id: str) -> list[str]:
    kind, limit = ENVIRONMENTS[env_id]
    returns, seconds = [], []
    for seed in range(3):
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            run = playout.train(
                GymConfig(env_id=env_id, max_episode_steps=limit, seed=seed, device="cpu"), folder
            )
            seconds.append(time.perf_counter() - start)
            returns.append(f"{run.evaluate().mean_return:.4g}")
    at_random = run.evaluate(temperature=1e9).mean_return
    return [env_id, kind, f"{at_random:.4g}", ", ".join(returns), f"{statistics.mean(seconds):.0f}"]


if __name__ == "__main__":
    header = ["Environment", "Kind", "Random play", "Trained, seeds 0-2", "Seconds"]
    print_table("Gymnasium with the defaults", header, map(row, ENVIRONMENTS))
