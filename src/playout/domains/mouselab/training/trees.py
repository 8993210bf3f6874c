"""What a policy looks at, for the report."""

import numpy as np
import polars as pl

from playout.domains.mouselab.env import Array, Env
from playout.domains.mouselab.jobs.pictures import places_of
from playout.io.terminal import counted
from playout.trainer.findings import Diagram, Node, Picture, Trees

_EPISODES = 3
_MOST_NODES = 200


def trees(env: Env, truths: Array, played: pl.DataFrame) -> list[Picture]:
    """From a table of episodes on the trials `truths`."""
    if env.stop > _MOST_NODES:
        return []
    places = [(x, y) for x, y in places_of(env.tree).tolist()]
    clicks = [[env.tree.listed[action] for action in actions[:-1]] for actions in played["actions"].to_list()]

    def diagram(title: str, caption: str, looks: dict[int, tuple[str, float, str]]) -> Diagram:
        nodes = [Node(places[0], None, "start", 0)] + [
            Node(places[node], places[env.tree.parents[node]], *looks.get(node, ("?", 0, "")))
            for node in range(1, env.stop)
        ]
        return Diagram(title, caption, nodes)

    shares = np.bincount([node for row in clicks for node in row], minlength=env.stop) / len(clicks)
    looks = {node: (f"{share:.0%}", share, "") for node, share in enumerate(shares.tolist())}
    overall = diagram(f"{shares.sum():.2f} clicks a trial", f"over {counted(len(clicks), 'trial')}", looks)
    beliefs = []
    for row, nodes in enumerate(clicks[:_EPISODES]):
        values = env.rewards(truths[played["problem"][row]])
        seen = {x: (f"{values[x]:+.3g}".replace("-", "−"), 1.0, str(n)) for n, x in enumerate(nodes, 1)}
        words = f"{counted(len(nodes), 'click')}, return {played['reward'][row]:.4g}"
        beliefs.append(diagram(f"Trial {row + 1}", words, seen))
    return [
        Trees("Where it looks", "The share of trials in which each node is clicked.", [overall]),
        Trees("Beliefs on stopping", "The rewards that it uncovered, numbered in order.", beliefs),
    ]
