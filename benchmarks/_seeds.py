"""What the pass-or-fail benchmarks share: each method on several seeds, two at a time, and summaries."""

import json
import multiprocessing
import statistics
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from scipy.stats import t

import playout

SEEDS = range(10)
FRESH_SEEDS = range(1000, 1030)
"""No setting was chosen on these."""
BySeed = dict[str, list[float]]


def measure(config: Any) -> dict[str, float]:
    """A run's test metrics, and the `seconds` of all its phases, with evaluations and checkpoints."""
    with tempfile.TemporaryDirectory() as folder:
        run = playout.train(config, Path(folder, "run"))
        logs = [log.read_text().splitlines() for log in run.path.rglob("metrics.jsonl")]
        manifest = json.loads((run.path / "run.json").read_text())
        seconds = sum(json.loads(lines[-1])["seconds"] for lines in logs)
        return manifest["result"] | {"seconds": seconds, "dev": manifest["selected"]["dev_return"]}


def on_every_seed(methods: Mapping[str, Any], seeds: Sequence[int] = SEEDS) -> Iterator[tuple[str, BySeed]]:
    """Each method's name, and each of its figures by seed."""
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        runs = {
            name: [pool.submit(measure, replace(config, seed=seed, device="cpu")) for seed in seeds]
            for name, config in methods.items()
        }
        for name, futures in runs.items():
            results = [future.result() for future in futures]
            yield name, {key: [result[key] for result in results] for key in results[0]}


def percent(shares: Sequence[float]) -> str:
    """The mean and the standard deviation between seeds."""
    return f"{100 * statistics.mean(shares):.1f} ± {100 * statistics.stdev(shares):.1f}"


def gain(shares: Sequence[float], baseline: Sequence[float]) -> str:
    """The mean difference on the same seeds, in points, with Student's 95% interval."""
    gaps = [100 * (ours - theirs) for ours, theirs in zip(shares, baseline, strict=True)]
    mean, half = (
        statistics.mean(gaps),
        t.ppf(0.975, len(gaps) - 1) * statistics.stdev(gaps) / len(gaps) ** 0.5,
    )
    return f"{mean:+.1f} ({mean - half:+.1f} to {mean + half:+.1f})" if any(gaps) else ""
