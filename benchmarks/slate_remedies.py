"""Remedies for a generator that exploits its evaluator, on logs small enough for it to.

The default was chosen on these, so neither uses the test requests of `slate_truth.py`.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
from _slate import World, on_each_seed
from _timing import print_table

import playout
from examples.slate import click_chances, click_log
from playout.domains.slate import SlateConfig

LISTS = 2000
REMEDIES = {
    "one evaluator": {"evaluators": 1},
    "mean of 2": {"evaluators": 2},
    "mean of 2 less their spread": {"evaluators": 2, "pessimism": 1.0},
    "one, with KL to the logging policy": {"evaluators": 1, "kl_coef": 0.02},
    "one, stopped early by the judge": {"evaluators": 1, "select_by": "judge"},
}


def measure(remedy: str, seed: int) -> dict[str, float]:
    def shop(run: playout.Run) -> float:
        lists = run.sample(greedy=True)
        return (
            click_chances(lists["list_id"].cast(int).to_numpy(), np.array(lists["items"].to_list(), int))
            .sum(1)
            .mean()
        )

    world, found = World(), {}
    logs = {
        "search": world.log(*world.clicks(world.requests["train"], LISTS, seed)),
        "shop": click_log(LISTS, seed),
    }
    for (name, log), truth in zip(logs.items(), (world.played, shop), strict=True):
        with tempfile.TemporaryDirectory() as folder:
            log.write_parquet(path := Path(folder, "log.parquet"))
            config = SlateConfig(
                log=path,
                seed=seed,
                best_of=1,
                steps=100,
                judges=2,
                eval_every=10,
                device="cpu",
                **{"pessimism": 0.0} | REMEDIES[remedy],
            )
            run = playout.train(config, Path(folder, "run"))
            result = json.loads((run.path / "run.json").read_text())["result"]
            found |= {f"{name}: true": truth(run), f"{name}: claimed": result["evaluator_claim"]}
    return found


if __name__ == "__main__":
    results = list(on_each_seed(measure, [(remedy,) for remedy in REMEDIES]))
    rows = (
        [*case, *(f"{np.mean(x):.3f} ± {np.std(x, ddof=1):.3f}" for x in found.values())]
        for case, found in results
    )
    print_table(f"Clicks a list from {LISTS:,} logged lists", ["Remedy", *results[0][1]], rows)
