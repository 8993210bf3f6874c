"""The online loop's learners against the hidden-truth user, online and from 10,000 logged lists alone."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
from _slate import World, on_each_seed
from _timing import print_table

import playout
from playout.domains.slate import SlateOnlineConfig

LEARNERS = ("supervised", "q", "sarsa", "mc", "mbcal")
ROUNDS, BATCHES = 8, 10
world = cache(World)


def user(list_ids: np.ndarray, items: np.ndarray, responses: np.ndarray) -> np.ndarray:
    """The chance of a click on the last item. Only the responses hint at whether the user has left."""
    click, after = world().chances(items.astype(int))
    present = np.ones(len(items))
    for t, clicked in enumerate(responses.T):
        present = np.where(
            clicked, after[:, t], 0.95 * present * (1 - click[:, t]) / (1 - present * click[:, t])
        )
    return present * click[:, -1]


def measure(learner: str, seed: int) -> dict[str, float]:
    log, found = world().log(*world().clicks(world().requests["train"][:300], 10_000, seed)), {}
    for from_logs in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            log.select("list_id", "item_id", "topic", "position", "click").write_parquet(
                path := Path(folder, "log.parquet")
            )
            settings = {
                "learner": learner,
                "from_logs": from_logs,
                "seed": seed,
                "steps": ROUNDS,
                "round_batches": BATCHES,
                "device": "cpu",
            }
            run = playout.train(
                SlateOnlineConfig(log=path, simulator=f"{__file__}:user", **settings), Path(folder, "run")
            )
            result = run.evaluate()
            found["From logs" if from_logs else "Online"] = result.mean_return
    return found | {"Logged order": result.metrics["baseline"]}


if __name__ == "__main__":
    results = list(on_each_seed(measure, [(learner,) for learner in LEARNERS]))
    rows = (
        [*case, *(f"{np.mean(x):.3f} ± {np.std(x, ddof=1):.3f}" for x in found.values())]
        for case, found in results
    )
    print_table(f"True clicks a list after {ROUNDS} rounds", ["Learner", *results[0][1]], rows)
