"""Tuning distilgpt2 for sentiment, judged on 256 held-out prompts.

    python benchmarks/text_learning.py [rloo] [ppo] [ratings] [--seeds N]

`rloo` and `ppo` learn from the classifier. `ratings` fits a reward model to the movie ratings, tunes a policy
against it, and leaves the classifier to judge. Two seeds run at once, each on one core.
"""

import argparse
import json
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from _text import GPT2, SST2, data, setting
from _timing import print_table

import playout
from playout.domains.text import RewardConfig, TextConfig

STEPS = 50
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
Row = dict[str, object]


def with_classifier(learner: str, seed: int, folder: Path) -> tuple[Row, playout.Run]:
    start = time.perf_counter()
    config = TextConfig(**setting(folder), learner=learner, steps=STEPS, seed=seed, threads=1)
    run = playout.train(config, folder / "policy")
    minutes = (time.perf_counter() - start) / 60
    found = json.loads((run.path / "run.json").read_text())["result"]
    rows = [json.loads(line) for line in (run.path / "metrics.jsonl").read_text().splitlines()[1:]]
    fifths = [rows[n * STEPS // 5 : (n + 1) * STEPS // 5] for n in range(5)]

    def course(name: str, form: str) -> str:
        return ", ".join(format(statistics.fmean(row[name] for row in part), form) for part in fifths)

    return {
        "Minutes": f"{minutes:.1f}",
        "P(positive)": change(found, "probability", ".2f"),
        **readability(found),
        "Training KL by fifths": course("train/kl", ".1f"),
        "β by fifths": course("train/kl_coef", ".2f"),
    }, run


def with_ratings(_: str, seed: int, folder: Path) -> tuple[Row, playout.Run]:
    task, usual = setting(folder), {"seed": seed, "threads": 1}
    labels = {"labels": data("movie_ratings_train.jsonl"), "test_labels": data("movie_ratings_test.jsonl")}
    normal = {"policy": GPT2, "prompts": task["prompts"]}
    config = RewardConfig(**labels, **normal, **usual, model=ENCODER, pooling="mean")
    reward = playout.train(config, folder / "reward")
    fit = json.loads((reward.path / "run.json").read_text())["result"]

    held_out, task["test_prompts"] = task["test_prompts"], folder / "one.txt"
    task["test_prompts"].write_text("The judged evaluation below replaces the run's own.")
    config = TextConfig(**task | {"reward": str(reward.path)}, **usual, steps=STEPS)
    run = playout.train(config, folder / "policy")
    found = run.evaluate(problems=held_out, judge=SST2).metrics
    return {
        "Test Pearson": "{:.3f} ({:.3f} to {:.3f})".format(fit["pearson"], *fit["ci95"]),
        "Length alone": f"{fit['length_pearson']:.3f}",
        "Reward": change(found, "reward", ".2f"),
        "Judge's gain": "{judge_gain:.2f} ({judge_gain_low:.2f} to {judge_gain_high:.2f})".format(**found),
        "Judge's P(positive)": change(found, "judge_probability", ".2f"),
        **readability(found),
    }, run


def change(found: dict[str, float], name: str, form: str) -> str:
    return f"{found[f'initial_{name}']:{form}} → {found[name]:{form}}"


def readability(found: dict[str, float]) -> Row:
    return {
        "KL": f"{found['kl']:.1f}",
        "Perplexity": change(found, "perplexity", ".0f"),
        "Diversity": change(found, "diversity", ".0%"),
        "Degenerate": change(found, "degenerate", ".1%"),
    }


def one(case: str, seed: int) -> tuple[Row, list[str]]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        row, run = (with_ratings if case == "ratings" else with_classifier)(case, seed, folder)
        samples = run.sample(problems=folder / "test.txt", nsamples=4).select("query", "response")
    return {"Seed": seed, **row}, [f"{query!r} → {response!r}" for query, response in samples.iter_rows()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", default=["rloo", "ppo", "ratings"])
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    with ProcessPoolExecutor(2, get_context("spawn"), max_tasks_per_child=1) as pool:
        for case in arguments.cases:
            rows, samples = zip(*pool.map(one, [case] * arguments.seeds, range(arguments.seeds)), strict=True)
            print_table(case, list(rows[0]), [list(row.values()) for row in rows])
            print("", *(line for lines in samples for line in lines), sep="\n")
