"""The same defaults on environments of other kinds: test return for three seeds, beside random legal play.

Name the environments to run, or none for all.
"""

import statistics
import sys
import tempfile
import time

import gymnasium
import numpy as np
from _timing import print_table

import playout
from playout.domains.gym import GymConfig
from playout.domains.gym.recipe import TEST_SEEDS

ENVIRONMENTS = {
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
            start = time.process_time()
            run = playout.train(
                GymConfig(env_id=env_id, max_episode_steps=limit, seed=seed, device="cpu"), folder
            )
            seconds.append(time.process_time() - start)
            returns.append(f"{run.evaluate().mean_return:.4g}")
    at_random = run.evaluate(temperature=1e9).mean_return
    return [env_id, kind, f"{at_random:.4g}", ", ".join(returns), f"{statistics.mean(seconds):.0f}"]


def taxi_optimum() -> str:
    """By value iteration on the environment's own table, in which each move has one outcome."""
    env = gymnasium.make("Taxi-v4")
    table, values = env.unwrapped.P, np.zeros(env.observation_space.n)
    for _ in range(env.spec.max_episode_steps):
        moves = ([outcomes[0] for outcomes in table[state].values()] for state in table)
        values = np.array([max(paid + values[to] * (not done) for _, to, paid, done in x) for x in moves])
    tested = np.mean([values[env.reset(seed=seed)[0]] for seed in TEST_SEEDS])
    expected = values @ env.unwrapped.initial_state_distrib
    return f"{tested:.2f} on the test seeds, and {expected:.2f} on all starts"


if __name__ == "__main__":
    print(f"The best possible return on Taxi-v4 is {taxi_optimum()}.")
    header = ["Environment", "Kind", "Random play", "Trained, seeds 0-2", "CPU seconds"]
    print_table("Gymnasium with the defaults", header, map(row, sys.argv[1:] or ENVIRONMENTS))
