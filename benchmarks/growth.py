"""Time and peak memory of whole commands, at a usual size and at ten times that. Two run at once.

The inputs are generated. The language model is a tiny one, so that what the data takes is not lost beside it.
"""

import itertools
import json
import random
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path

import polars as pl
from _process import measure
from _timing import print_table

from examples.inline import write_project
from examples.slate import click_log
from playout.domains import mouselab
from tests import tiny_text

# The command, with N for the size; what N counts; and its usual value.
COMMANDS = [
    ("maze generate --test-mazes N --out mazes-N", "mazes", 1000),
    ("maze train --train-mazes N --out maze-N", "mazes", 240),
    ("gym train FrozenLake-v1 --steps N --out gym-N", "updates", 20),
    ("sample maze --nsamples N --out samples-N.parquet", "episodes", 50_000),
    ("eval maze --nsamples N", "episodes", 10_000),
    ("report RUNS --out report-N.html", "runs", 3),
    ("text sample model --prompts prompts-N.txt --response-length 8 --out text-N.jsonl", "prompts", 2000),
    (
        "text train --model model --prompts prompts-N.txt --reward reward.py:length "
        "--response-length 8 --steps 5 --out tuned-N",
        "prompts",
        2000,
    ),
    ("text reward labels-N.jsonl --model model --response-length 4 --out reward-N", "labels", 500),
    ("slate rerank slate candidates-N.csv --out ranked-N.csv", "lists", 5000),
    ("inline corpus SOURCES --out corpus-N", "modules", 5),
    ("inline tune corpus-N --rounds 1 --out decisions-N", "modules", 5),
    ("inline train corpus-N --search-steps 2 --steps 2 --out inline-N", "modules", 5),
    ("mouselab simulate --policy myopic --repeats N --out episodes-N.parquet", "episodes", 10**6),
    (
        "mouselab yoked people-N.parquet --env high_increasing --repeats 30 --out yoked-N.parquet",
        "trials",
        2000,
    ),
    ("mouselab fit people-N.parquet --env high_increasing --per-person", "trials", 2000),
]


def write_inputs():
    luck = random.Random(0)
    tiny_text.save_model(Path("model"))
    Path("reward.py").write_text("def length(queries, responses):\n    return map(len, responses)\n")
    for scale in (1, 10):
        texts = [
            " ".join(luck.choices(["the", "cat", "dog", "good", "bad"], k=9)) for _ in range(2000 * scale)
        ]
        Path(f"prompts-{len(texts)}.txt").write_text("\n".join(texts))
        labels = [{"prompt": text, "chosen": " good", "rejected": " bad"} for text in texts[: 500 * scale]]
        Path(f"labels-{len(labels)}.jsonl").write_text("\n".join(map(json.dumps, labels)))
        click_log(5000 * scale).drop("position", "click", "propensity").write_csv(
            f"candidates-{5000 * scale}.csv"
        )
        trials = mouselab.simulate(
            env="high_increasing", policy="best_first", aspiration=40, record=True, repeats=2000 * scale
        )
        trials.with_columns(pid=pl.col("trial_id") // 40).write_parquet(f"people-{len(trials)}.parquet")
    click_log(1000).write_csv("clicks.csv")
    measure(
        "slate", "train", "clicks.csv", "--learner", "rloo", "--steps", 5, "--fit-steps", 20, "--out", "slate"
    )
    measure("demo", "--out", "maze")
    for job in ("yoked", "fit"):  # so that no row pays for compiling
        measure(
            "mouselab",
            job,
            "people-2000.parquet",
            "--env",
            "high_increasing",
            "--out",
            "warm.parquet",
            *["--repeats", 1] * (job == "yoked"),
        )


def arguments(command, size):
    for word in command.replace("-N", f"-{size}").replace(" N", f" {size}").split():
        if word == "SOURCES":
            yield from write_project(Path(f"sources-{size}"), size - 1)
        elif word == "RUNS":
            yield from (shutil.copytree("maze", f"copy-{size}-{number}") for number in range(size))
        else:
            yield word


def rows(family):
    """The commands of one family run in order, as some read what others wrote."""
    found = []
    for command, unit, usual in family:
        (short, small), (long, large) = (
            measure(*arguments(command, size), OMP_NUM_THREADS="1", POLARS_MAX_THREADS="1")
            for size in (usual, 10 * usual)
        )
        name = " ".join(command.split()[: 1 if command.startswith(("sample", "eval", "report")) else 2])
        found.append(
            [f"`{name}`", f"{usual:,} {unit}", f"{short:.1f}", f"{long:.1f}", f"{small:.0f}", f"{large:.0f}"]
        )
    return found


if __name__ == "__main__":
    chosen = [each for each in COMMANDS if each[0].split()[0] in sys.argv[1:]] or COMMANDS
    families = [[*group] for _, group in itertools.groupby(chosen, lambda each: each[0].split()[0])]
    with tempfile.TemporaryDirectory() as folder, chdir(folder), ThreadPoolExecutor(2) as pool:
        write_inputs()
        print_table(
            "One core each",
            ["Command", "Usual size", "Seconds", "At ten times", "Peak MB", "At ten times"],
            itertools.chain.from_iterable(pool.map(rows, families)),
        )
