"""How training grows with the log, and how fast its re-ranker serves. Items have 300 features."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ["POLARS_MAX_THREADS"] = "1"  # everything here is measured on one core

from _process import measure
from _slate import CANDIDATES, K, World
from _timing import median_seconds, print_table

from playout.domains import slate


def training(world: World, lists: int, folder: Path) -> list[str]:
    world.log(*world.clicks(world.requests["train"], lists, 0)).write_csv(log := folder / f"{lists}.csv")
    seconds, peak = measure("slate", "train", log, "--out", folder / str(lists), "--device", "cpu")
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


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        world, folder = World(), Path(name)
        with ThreadPoolExecutor(2) as pool:  # side by side, on a core each
            rows = list(pool.map(lambda lists: training(world, lists, folder), (5000, 50_000)))
        print_table("playout slate train, from CSV", ["Lists", "MB of log", "Seconds", "Peak MB"], rows)
        print_table("Reranking 10 candidates", ["Call", "Median"], serving(world, folder / "50000"))
