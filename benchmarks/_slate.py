"""What the slate benchmarks share, above all a click model with a hidden truth on
the documents of LightGBM's ranking example.

A request is 10 consecutive documents of a query, and a list shows 5. A model sees each
document's 300 features and its topic, but never its grade g. An examined document is clicked
with chance (0.1 + 0.15·g)·0.5^m, where m of the two before it share its topic. The user goes
on with chance 0.95 after no click; after a click, 0.2 for topic 0 and otherwise 0.9.
"""

import gzip
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl

from playout.domains import slate

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT))  # for the made-up shop in examples/

CANDIDATES, K = 10, 5
SEEDS = range(int(os.environ.get("SLATE_SEEDS", "3")))


def on_each_seed(measure: Callable[..., dict], cases: Iterable[tuple]) -> Iterator[tuple[tuple, dict]]:
    """Each case, with the figures that `measure(*case, seed)` gives on every seed.

    Two run at a time, on a core each, or as many as `SLATE_PROCESSES` says. `SLATE_SEEDS` counts the seeds.
    """
    os.environ |= {"OMP_NUM_THREADS": "1", "POLARS_MAX_THREADS": "1"}
    processes = int(os.environ.get("SLATE_PROCESSES", "2"))
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        runs = {case: [pool.submit(measure, *case, seed) for seed in SEEDS] for case in cases}
        for case, futures in runs.items():
            results = [future.result() for future in futures]
            shared = (key for key in results[0] if all(key in result for result in results))
            yield case, {key: [result[key] for result in results] for key in shared}


def each(values: Iterable[float], form: str = ".3f") -> str:
    return ", ".join(format(value, form) for value in values)


def mean(values: list[float], form: str = ".3f") -> str:
    return f"{np.mean(values):{form}} ({each(values, form)})"


def data_folder() -> Path:
    if "PLAYOUT_DATA" not in os.environ:
        raise SystemExit("Set PLAYOUT_DATA to the folder that holds slate/; see docs/benchmarks/slate.md.")
    return Path(os.environ["PLAYOUT_DATA"]) / "slate"


class World:
    def __init__(self) -> None:
        lines, self.requests = [], {}
        for part in ("train", "test"):
            sizes = np.loadtxt(data_folder() / f"rank.{part}.query", dtype=int)
            self.requests[part] = np.array(
                [
                    len(lines) + start + (first + np.arange(CANDIDATES)) % size
                    for start, size in zip(sizes.cumsum() - sizes, sizes, strict=True)
                    for first in range(size * (size >= CANDIDATES))
                ]
            )
            lines += gzip.decompress((data_folder() / f"rank.{part}.gz").read_bytes()).decode().splitlines()
        self.grade = np.array([int(line.split()[0]) for line in lines])
        self.features = np.zeros((len(lines), 300), np.float32)
        for row, line in enumerate(lines):
            for index, value in (pair.split(":") for pair in line.split()[1:]):
                self.features[row, int(index) - 1] = float(value)
        self.topic = 2 * (self.features[:, 242] >= 0.5) + (self.features[:, 144] >= 0.5)

    def chances(self, lists: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For lists [..., T]: the chance of a click if examined, and of going on after that click."""
        topic, repeats = self.topic[lists], np.zeros(lists.shape)
        for lag in (1, 2):
            repeats[..., lag:] += topic[..., lag:] == topic[..., :-lag]
        return (0.1 + 0.15 * self.grade[lists]) * 0.5**repeats, np.where(topic == 0, 0.2, 0.9)

    def value(self, lists: np.ndarray) -> np.ndarray:
        """Expected clicks."""
        click, after = self.chances(lists)
        examined = np.cumprod(click * after + 0.95 * (1 - click), -1)
        return click[..., 0] + (examined[..., :-1] * click[..., 1:]).sum(-1)

    def table(self, requests: np.ndarray) -> pl.DataFrame:
        items = requests.ravel()
        keys = {"list_id": np.arange(len(items)) // CANDIDATES, "item_id": items, "topic": self.topic[items]}
        return pl.DataFrame(keys | {f"f{i}": column[items] for i, column in enumerate(self.features.T, 1)})

    def clicks(self, requests: np.ndarray, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """`count` random requests, each shuffled, and the clicks on the first K of each."""
        rng = np.random.default_rng(seed)
        shuffled = rng.permuted(rng.choice(requests, count), axis=1)
        click, after = self.chances(shuffled[:, :K])
        clicked = rng.random(click.shape) < click
        goes_on = rng.random(click.shape) < np.where(clicked, after, 0.95)
        clicked[:, 1:] &= goes_on.cumprod(1)[:, :-1] > 0
        return shuffled, clicked

    def log(self, shuffled: np.ndarray, clicked: np.ndarray) -> pl.DataFrame:
        place = pl.int_range(pl.len()) % CANDIDATES
        return self.table(shuffled).with_columns(
            position=pl.when(place < K).then(place + 1),
            click=np.pad(clicked, ((0, 0), (0, CANDIDATES - K))).ravel().astype(np.int8),
            propensity=pl.when(place < K).then(1 / (CANDIDATES - place)),
        )

    def earned(self, reranker, requests: np.ndarray, **options) -> float:
        """The true clicks a list that a re-ranker gets."""
        chosen = reranker.rerank(self.table(requests), K, **options).select("list_id", "rank", "item_id")
        lists = chosen.drop_nulls().sort("list_id", "rank")["item_id"].to_numpy().reshape(-1, K)
        return float(self.value(lists).mean())

    def played(self, run) -> float:
        """The true clicks a list on a run's own held-out requests, which its headline estimates."""
        rows = pl.read_parquet(run.path / "data" / "lists.parquet").filter(split="test")
        return self.earned(slate.load(run.path), rows["item_id"].cast(int).to_numpy().reshape(-1, CANDIDATES))
