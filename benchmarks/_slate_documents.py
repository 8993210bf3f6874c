"""True clicks a list, learned from 50,000 random lists with the defaults, beside pointwise LightGBM.

A warm log draws on the test requests too, so their documents are known. A cold one does not.
"""

import json
import tempfile
import time
from pathlib import Path

import lightgbm
import numpy as np
from _slate import K, World, each, mean, on_each_seed
from _timing import print_table

import playout
from playout.domains import slate

LISTS = 50_000
CASES = {
    "warm": ("warm", "auto"),
    "cold": ("cold", "auto"),
    "rloo": ("warm", "rloo"),
    "cold rloo": ("cold", "rloo"),
    "q": ("warm", "q"),
}


def pointwise_lightgbm(world: World, shown: np.ndarray, clicked: np.ndarray) -> float:
    """Rows that are alike become one, with its click rate and their weight. The loss is the same."""
    cell = (shown * K + np.arange(K)).ravel()
    cells, index, weights = np.unique(cell, return_inverse=True, return_counts=True)

    def inputs(items: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return np.column_stack([world.features[items], world.topic[items], positions])

    rows = lightgbm.Dataset(
        inputs(*divmod(cells, K)), np.bincount(index, clicked.ravel()) / weights, weight=weights
    )
    settings = {"objective": "cross_entropy", "min_data_in_leaf": 2, "num_threads": 1, "verbose": -1}
    items, requests = np.arange(len(world.grade)), world.requests["test"]
    scores = lightgbm.train(settings, rows, 200).predict(inputs(items, items * 0))
    return float(world.value(np.take_along_axis(requests, np.argsort(-scores[requests])[:, :K], 1)).mean())


def measure(setting: str, learner: str, seed: int) -> dict[str, float]:
    world = World()
    train, test = world.requests["train"], world.requests["test"]
    shuffled, clicked = world.clicks(
        np.concatenate([train, test]) if setting == "warm" else train, LISTS, seed
    )
    with tempfile.TemporaryDirectory() as folder:
        world.log(shuffled, clicked).write_parquet(log := Path(folder, "log.parquet"))
        start = time.perf_counter()
        run = playout.train(
            slate.SlateConfig(log=log, learner=learner, seed=seed, device="cpu"), Path(folder, "run")
        )
        seconds, reranker = time.perf_counter() - start, slate.load(run.path)
        return json.loads((run.path / "run.json").read_text())["result"] | {
            "true": world.earned(reranker, test),
            "greedy": world.earned(reranker, test, best_of=1),
            "held_out": world.played(run),
            "lightgbm": pointwise_lightgbm(world, shuffled[:, :K], clicked),
            "seconds": seconds,
        }


def row(case: tuple[str, str], found: dict[str, list]) -> list[str]:
    truth = np.array(found["held_out"])
    low, high = np.array(found["ci95"]).T
    return [
        f"{case[0]}, {'default' if case[1] == 'auto' else case[1]}",
        mean(found["true"]),
        *(f"{np.mean(found[name]):.3f}" for name in ("greedy", "lightgbm")),
        *(each(found[name] / truth - 1, "+.1%") for name in ("mean_return", "evaluator_claim")),
        f"{((low < truth) & (truth < high)).sum()} of {len(truth)}, ±{np.mean((high - low) / 2 / truth):.1%}",
        f"{max(found['seconds']):.0f}",
    ]


def main(names: list[str]) -> None:
    header = [
        "Log, learner",
        "True clicks",
        "Best of 1",
        "LightGBM",
        "Headline's error",
        "Evaluator's error",
    ]
    header += ["Intervals that hold the truth", "Most seconds"]
    results = on_each_seed(measure, [CASES[name] for name in names])
    print_table("The hidden-truth benchmark", header, (row(*result) for result in results))
