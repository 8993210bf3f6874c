"""How fast the default re-ranker serves one request. Then, for a generator on items with 300 features,
how training grows with the log and how fast it serves. With the argument `request`, only the first.
"""

import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ["POLARS_MAX_THREADS"] = "1"  # everything here is measured on one core

from _process import measure
from _slate import CANDIDATES, K, World
from _timing import median_seconds, print_table

import playout
from examples.slate import click_log
from playout.domains import slate


def training(world: World, lists: int, folder: Path) -> list[str]:
    world.log(*world.clicks(world.requests["train"], lists, 0)).write_csv(log := folder / f"{lists}.csv")
    seconds, peak = measure(
        "slate", "train", log, "--out", folder / str(lists), "--device", "cpu", "--learner", "rloo"
    )
    return [f"{lists:,}", f"{log.stat().st_size / 1e6:,.0f}", f"{seconds:.0f}", f"{peak:,.0f}"]


def serving(world: World, run: Path) -> list[list[str]]:
    reranker, batch = slate.load(run), world.table(world.requests["test"])
    one, count = batch.head(CANDIDATES), len(batch) // CANDIDATES
    records, columns = one.to_dicts(), one.to_dict(as_series=False)
    single = {
        "a polars frame": lambda: reranker.rerank(one, K),
        "a list of dicts": lambda: reranker.rerank(records, K),
        "a dict of columns": lambda: reranker.rerank(columns, K),
    }
    batches = {
        "the default best of 2": lambda: reranker.rerank(batch, K),
        "best of 1": lambda: reranker.rerank(batch, K, best_of=1),
        "best of 20": lambda: reranker.rerank(batch, K, best_of=20),
    }
    return [
        *(
            [f"One request, as {name}", f"{s * 1000:.1f} ms"]
            for name, s in median_seconds(single, 300).items()
        ),
        *(
            [f"{count} at once, {name}", f"{count / s:,.0f} requests/s"]
            for name, s in median_seconds(batches, 7).items()
        ),
    ]


def one_request(folder: Path) -> list[list[str]]:
    """The time does not depend on how well the model is trained."""
    (log := click_log(500)).write_csv(path := folder / "shop.csv")
    reranker = slate.load(playout.train(slate.SlateConfig(log=path, fit_steps=2), folder / "shop").path)
    one = (
        log.unique("item_id", maintain_order=True)
        .head(50)
        .select("item_id", "kind", "price", "rating", "favourite")
    )
    records, columns, rules = one.to_dicts(), one.to_dict(as_series=False), {"cap": {"kind": 3}}
    calls = {
        "A polars frame": lambda: reranker.rerank(one, 10),
        "A list of dicts": lambda: reranker.rerank(records, 10),
        "A dict of columns": lambda: reranker.rerank(columns, 10),
        "A polars frame, with a cap": lambda: reranker.rerank(one, 10, rules=rules),
    }
    return [[name, f"{s * 1000:.2f} ms"] for name, s in median_seconds(calls, 500).items()]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        print_table("10 of 50 candidates", ["Call", "Median"], one_request(Path(name)))
    if sys.argv[1:] == ["request"]:
        sys.exit()
    with tempfile.TemporaryDirectory() as name:
        world, folder = World(), Path(name)
        with ThreadPoolExecutor(2) as pool:  # side by side, on a core each
            rows = list(pool.map(lambda lists: training(world, lists, folder), (5000, 50_000)))
        print_table("playout slate train, from CSV", ["Lists", "MB of log", "Seconds", "Peak MB"], rows)
        print_table("Reranking 10 candidates", ["Call", "Median"], serving(world, folder / "50000"))
