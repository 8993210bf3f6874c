"""`playout text loop` on distilgpt2 with 400 labels, from an SST-2 classifier that errs on one choice in ten.

    python benchmarks/text_loop.py [chosen] [random] [offline] [--seeds 0 1 2] [--tokens 12] [--keep FOLDER]

`chosen` is the default way to ask. `random` asks whatever the policy draws, and `offline` asks for all the
labels before it trains. With --keep, the runs stay in FOLDER, and the script goes on from them.
"""

import argparse
import json
import random
import tempfile
from functools import cache
from pathlib import Path

import polars as pl
import torch
from _text import HELD_OUT, SST2, setting
from _timing import print_table

import playout
from playout.domains.text import LoopConfig
from playout.domains.text.data.prompts import Prompt
from playout.domains.text.rewards.scoring import load_reward

LABELS, STEPS, ERRORS = 400, 32, 0.1
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
WAYS = {"chosen": {}, "random": {"candidates": 1}, "offline": {"first_labels": LABELS}}
classifier = cache(lambda: load_reward(SST2, torch.device("cpu")))


def scores(responses: list[str]) -> torch.Tensor:
    return classifier()([Prompt("", {})] * len(responses), responses)


def labeller(queries: list[str], responses: list[str]) -> list[bool]:
    """It is called once for each question. An error is a uniform pick among the other responses."""
    best, luck = int(scores(responses).argmax()), random.Random(repr(responses))
    if luck.random() < ERRORS:
        best = luck.choice([n for n in range(len(responses)) if n != best])
    return [n == best for n in range(len(responses))]


def measure(way: str, seed: int, tokens: int, folder: Path) -> list[object]:
    path, task = folder / f"{way}-{seed}-{tokens}", setting(folder) | {"response_length": tokens}
    del task["reward"]
    if not path.exists():
        task |= {"labeller": f"{Path(__file__).resolve()}:labeller", "reward_model": ENCODER, **WAYS[way]}
        config = LoopConfig(**task, labels=LABELS, comparisons=HELD_OUT, steps=STEPS, seed=seed, threads=1)
        playout.train(config, path)
    elif json.loads((path / "run.json").read_text())["status"] != "finished":
        playout.resume(path, trust_code=True)

    found = json.loads((path / "run.json").read_text())["result"]
    [blind] = map(pl.read_ndjson, path.glob("data/blind-*.jsonl"))
    after, before = (classifier().probabilities(scores(blind[f"sample{n}"].to_list())).mean() for n in (0, 1))
    history = pl.read_ndjson(path / "metrics.jsonl")
    return [
        way,
        seed,
        f"{before:.2f} → {after:.3f}",
        "{win_rate:.0%} ({win_rate_low:.0%} to {win_rate_high:.0%})".format(**found),
        f"{found['kl']:.1f}",
        "{initial_perplexity:.0f} → {perplexity:.0f}".format(**found),
        "{initial_diversity:.0%} → {diversity:.0%}".format(**found),
        f"{history['reward/accuracy'].drop_nulls()[-1]:.0%}",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("ways", nargs="*", default=list(WAYS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--tokens", type=int, default=12, help="in a response")
    parser.add_argument("--keep", type=Path)
    arguments = parser.parse_args()
    header = ["Questions", "Seed", "P(positive)", "Win rate", "KL", "Perplexity", "Diversity", "Accuracy"]
    with tempfile.TemporaryDirectory() as scratch:
        (home := arguments.keep or Path(scratch)).mkdir(exist_ok=True)
        rows = (
            measure(way, seed, arguments.tokens, home) for way in arguments.ways for seed in arguments.seeds
        )
        print_table(f"{LABELS} labels", header, rows)
