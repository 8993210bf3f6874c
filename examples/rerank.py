"""Turn a made-up shop's click log into a re-ranker. Run: python examples/rerank.py [STEPS]"""

import sys
import tempfile
from pathlib import Path

from slate import click_log  # the shop, in the file beside this one

import playout
from playout.domains.slate import SlateConfig, load

steps = int(sys.argv[1]) if sys.argv[1:] else None

with tempfile.TemporaryDirectory() as folder:
    click_log(3000).write_parquet(log := Path(folder, "clicks.parquet"))
    run = playout.train(SlateConfig(log=log, steps=steps, fit_steps=steps))

result = run.evaluate()
print(f"{result.mean_return:.2f} clicks a list, where the log had {result.metrics['logged']:.2f}")

candidates = click_log(1, seed=1).drop("position", "click", "propensity")
print(load(run.path).rerank(candidates).sort("rank", nulls_last=True))
