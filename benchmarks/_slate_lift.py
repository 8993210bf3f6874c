"""Whether a reported lift is real, on logs that rankers wrote.

A run's verdict is set beside the exact lift on the requests that it is about.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from _slate import each, on_each_seed
from _slate_worlds import LIFT, K, World
from _timing import print_table

import playout
from playout.domains import slate

LISTS = 20_000


def trained(world: World, log: pl.DataFrame, folder: str, seed: int) -> playout.Run:
    log.write_parquet(path := Path(folder, "log.parquet"))
    score = "ranker_score" if world.ranker.score else None
    return playout.train(
        slate.SlateConfig(log=path, score_column=score, seed=seed, device="cpu"), Path(folder, "run")
    )


def served(world: World, run: playout.Run, requests: dict) -> float:
    """The true clicks a list of what the run serves."""
    ranks = (
        slate.load(run.path).rerank(world.table(requests))["rank"].to_numpy().reshape(-1, world.candidates)
    )
    return float(world.value(requests, ranks.argsort()[None, :, :K]).mean())


def measure(name: str, seed: int) -> dict:
    world = LIFT[name]
    requests, log = world.log(LISTS, seed)
    with tempfile.TemporaryDirectory() as folder:
        run = trained(world, log, folder, seed)
        ids = (
            pl.read_parquet(run.path / "data" / "lists.parquet")
            .filter(split="test")["list_id"]
            .cast(int)
            .unique()
        )
        held_out = {key: x[ids.sort()] for key, x in requests.items()}
        logged = world.value(held_out, np.tile(np.arange(K), (1, len(ids), 1))).mean()
        found = json.loads((run.path / "run.json").read_text())["result"]
        basis = next((key[3:] for key in found if key.startswith("by_")), "none")
        ends = {key: found[key] / found["baseline"] for key in ("lift", "lift_low", "lift_high")}
        return ends | {
            "true": served(world, run, held_out) / logged - 1,
            "shown": found["lift_shown"],
            "basis": basis,
        }


def row(case: tuple[str], found: dict[str, list]) -> list[str]:
    ends = zip(found["lift"], found["lift_low"], found["lift_high"], found["basis"], strict=True)
    said = [
        "–" if basis == "none" else f"{x:+.1%} ({low:+.1%} to {high:+.1%})" for x, low, high, basis in ends
    ]
    shown = f"{sum(found['shown'])} of {len(said)}"
    name = case[0] + " (held out)" * LIFT[case[0]].held_out
    return [name, ", ".join(sorted({*found["basis"]})), each(found["true"], "+.1%"), ", ".join(said), shown]


def main(names: list[str]) -> None:
    results = on_each_seed(measure, [(name,) for name in names])
    header = ["World", "Basis", "True lift", "Estimate", "Lift shown"]
    print_table(f"Lifts from {LISTS:,} logged lists", header, (row(*result) for result in results))
