"""People's clicks beside a policy's, on the same trials."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from playout.domains.mouselab.agent import Agent
from playout.domains.mouselab.config import CompareConfig
from playout.domains.mouselab.env import Array
from playout.domains.mouselab.env_files import env_of
from playout.domains.mouselab.jobs import pictures
from playout.domains.mouselab.people import id_column, read_people
from playout.domains.mouselab.policies import policy_of

_EPISODES_PER_SHARD = 100_000


class Comparison(NamedTuple):
    nodes: pl.DataFrame
    """For each node, the share of trials in which it is clicked, and clicked first."""
    scores: dict[str, float | None]
    """The mean true path sum less the cost of clicks. People's is known only from a `score` column."""

    def table(self) -> pl.DataFrame:
        return self.nodes


def compare(config: CompareConfig, show_progress: bool = False) -> Comparison:
    env = replace(env_of(config), term_belief=False)  # people are paid what their path is really worth
    pictures.check_destination(config.picture)
    people = read_people(env, config.data, config.trials, config.block)
    agent = Agent(env, policy_of(config), memory=config.max_memory, show_progress=show_progress)

    def count(actions: Array | list[int]) -> Array:
        return np.bincount(np.ravel(actions).astype(np.int64), minlength=env.stop + 1)

    def work(truths: Array, seed: int) -> tuple[Array, Array, float]:
        played = agent.play(env.blank(len(truths)), config.repeats, seed, truths=truths, keep=env.stop)
        return count(played.actions), count(played.actions[..., 0]), played.returns.sum()

    trials, size = len(people.clicks), max(_EPISODES_PER_SHARD // config.repeats, 1)
    shards = [people.truths[start : start + size] for start in range(0, trials, size)]
    results = config._pool(work).once(shards, seed=config.seed)
    clicked, first, score = (
        np.sum(x, axis=0) / (trials * config.repeats) for x in zip(*results, strict=True)
    )
    shares = {
        "people": count([node for clicks in people.clicks for node in clicks]) / trials,
        "policy": clicked,
        "people_first": count([clicks[0] for clicks in people.clicks if clicks]) / trials,
        "policy_first": first,
    }
    if config.picture:
        panels = [("People", shares["people"]), (f"Policy: {Path(config.policy).name}", clicked)]
        pictures.draw_clicks(config.picture, env, panels)
    nodes = [node for node in env.tree.listed if node]
    table = pl.DataFrame(
        {
            "node": id_column("node", [env.tree.names[node] for node in nodes]),
            "depth": [env.tree.depths[node] for node in nodes],
            **{name: share[nodes] for name, share in shares.items()},
        }
    )
    theirs = people.labels.select(pl.mean("score")).item() if "score" in people.labels else None
    return Comparison(table, {"people": theirs, "policy": float(score)})
