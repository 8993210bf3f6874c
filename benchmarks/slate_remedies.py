"""Remedies for a generator that exploits its evaluator, on logs small enough for it to.

They decide the default, so neither log uses the test requests of `slate_truth.py`.
"""

import json
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
from _slate import World, mean, on_each_seed
from _timing import print_table

import playout
from examples.slate import click_chances, click_log
from playout.domains.slate import SlateConfig

LISTS = 2000
SHORT = {"learner": "rloo", "best_of": 1, "steps": 150, "eval_every": 15, "judges": 2, "device": "cpu"}
REMEDIES = {
    "None: one evaluator": {"evaluators": 1},
    "The mean of two": {"evaluators": 2},
    "Two, less their spread": {"evaluators": 2, "pessimism": 1.0},
    "One, with KL to the logging policy": {"evaluators": 1, "kl_coef": 0.02},
    "One, stopped early by the judge": {"evaluators": 1, "select_by": "judge"},
}
world = cache(World)


def shop(run: playout.Run) -> float:
    lists = run.sample(greedy=True)
    items = np.array(lists["items"].to_list(), int)
    return click_chances(lists["list_id"].cast(int).to_numpy(), items).sum(1).mean()


def measure(remedy: str, seed: int) -> dict[str, float]:
    search, found = world().log(*world().clicks(world().requests["train"], LISTS, seed)), {}
    for name, log, truth in (("Search", search, world().played), ("Shop", click_log(LISTS, seed), shop)):
        with tempfile.TemporaryDirectory() as folder:
            log.write_parquet(path := Path(folder, "log.parquet"))
            config = SlateConfig(log=path, seed=seed, **SHORT, **REMEDIES[remedy])
            run = playout.train(config, Path(folder, "run"))
            result = json.loads((run.path / "run.json").read_text())["result"]
            found |= {f"{name}: true": truth(run), f"{name}: claimed": result["evaluator_claim"]}
    return found


if __name__ == "__main__":
    results = list(on_each_seed(measure, [(remedy,) for remedy in REMEDIES]))
    rows = (
        [*case, *(mean(x) if "true" in name else f"{np.mean(x):.3f}" for name, x in found.items())]
        for case, found in results
    )
    print_table(f"Clicks a list from {LISTS:,} logged lists", ["Remedy", *results[0][1]], rows)
