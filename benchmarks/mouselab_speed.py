"""Mouselab's rollouts, exact solves and whole commands, beside plain Python. It takes about three minutes.

The commands on people's data need PLAYOUT_DATA.
"""

import json
import os
import random
import tempfile
import time
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np
from _process import measure
from _timing import median_seconds, print_table
from mouselab_reference import Reference

from playout.domains import mouselab
from playout.domains.mouselab import reduction
from playout.domains.mouselab.config import EnvConfig
from playout.domains.mouselab.env_files import NAMED, env_of
from playout.domains.mouselab.policies import Policy

PUBLISHED_WEIGHTS = [
    -16.037893837481093,
    0.5391971131657025,
    0.45392794781131424,
    0.35820643483713016,
    0.4801496874057138,
]
EPISODES = 5_000_000


def command(*arguments):
    return measure("mouselab", *arguments, NUMBA_CACHE_DIR="cache")


def rollouts():
    env = env_of(EnvConfig())
    truths = env.rewards(env.draw(100, np.random.default_rng(0)))
    Path("trials.json").write_text(json.dumps([{"stateRewards": truth} for truth in truths.tolist()]))
    play = partial(mouselab.simulate, env="constant_high", policy="weights.json")
    contenders = {
        "one thread": partial(play, repeats=EPISODES),
        "two threads": partial(play, repeats=EPISODES, workers=2),
        "one thread, 100 given ground truths": partial(play, repeats=EPISODES // 100, trials="trials.json"),
    }
    rates = {name: EPISODES / seconds for name, seconds in median_seconds(contenders, 3).items()}
    short = median_seconds({"short": partial(play, repeats=EPISODES // 5)}, 3)["short"]
    rates["one thread, a fifth as many episodes"] = EPISODES / 5 / short
    reference, rng = Reference(env, Policy.bmps(PUBLISHED_WEIGHTS)), random.Random(0)
    rates["plain Python"] = (
        300 / median_seconds({"": lambda: [reference.rollout(rng) for _ in range(300)]}, 1)[""]
    )
    for name, rate in rates.items():
        yield name, f"{rate:,.0f}", f"{rate / rates['one thread']:.3g}"


def solves():
    def solve(name):
        reduction._reduction.cache_clear()
        return mouselab.solve(env=name)["value"][0]

    Path("2-1-2.json").write_text(json.dumps(NAMED["high_increasing"] | {"branching": [2, 1, 2]}))
    names = ["2-1-2.json", "high_increasing", "constant_high"]
    for name, seconds in median_seconds({name: partial(solve, name) for name in names}, 3).items():
        yield name, "Playout", f"{solve(name):.6f}", f"{seconds:.3g}"
    reference, start = Reference(env_of(EnvConfig(env=names[0])), Policy()), time.perf_counter()
    yield (
        names[0],
        "plain Python",
        f"{reference.value(reference.start):.6f}",
        f"{time.perf_counter() - start:.3g}",
    )


def commands():
    jobs = {"solve, constant_high": ["solve"]}
    if "PLAYOUT_DATA" in os.environ:
        folder = Path(os.environ["PLAYOUT_DATA"], "mouselab")
        people = [folder / "mouselab-mdp.csv", "--trials", folder / "rewards/312_2_4_24.json"]
        people += ["--env", folder / "structure/312_2_4_24.json", "--priors", "high_increasing"]
        costs = ["--costs", *(step / 20 for step in range(82))]
        jobs["yoked, optimal"] = ["yoked", *people]
        jobs["yoked, BMPS"] = ["yoked", *people, "--policy", "weights.json"]
        jobs["fit, per person, 82 costs"] = ["fit", *people, "--per-person", *costs, "--out", "fits.csv"]
        distance = ["--distance-cost", 0.5, "--parent-surcharge", -0.25]
        jobs["solve, high_increasing, distance cost and surcharge"] = ["solve", *people[3:], *distance]
    for name, arguments in jobs.items():
        seconds, megabytes = command(*arguments)
        yield name, f"{seconds:.1f}", f"{megabytes:.0f}"


def compiling():
    """Each command compiles only what those before it have not."""
    Path("clicks.json").write_text(json.dumps([{"clicks": [1], "state_rewards": [0] + [5] * 12}]))
    for arguments in (["solve"], ["simulate"], ["q", "--policy", "myopic"], ["fit", "clicks.json"]):
        first, second = (command(*arguments, "--env", "low_constant")[0] for _ in range(2))
        yield arguments[0], f"{first:.1f}", f"{second:.1f}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        Path("weights.json").write_text(json.dumps({"weights": PUBLISHED_WEIGHTS}))
        print_table("BMPS rollouts on constant_high", ["How", "Rollouts/s", "Ratio"], rollouts())
        print_table("Exact solves", ["Environment", "Solver", "V*", "Seconds"], solves())
        print_table("Compiling, on low_constant", ["Command", "First run, s", "Later runs, s"], compiling())
        print_table("Whole commands, on one thread", ["Command", "Seconds", "Peak MB"], commands())
