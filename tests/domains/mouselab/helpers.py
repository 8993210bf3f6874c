import csv
import json
from pathlib import Path

import numpy as np
from hypothesis import strategies as st

from playout.domains.mouselab.env import HIDDEN, ROOT_PRIOR, Env, Prior, Tree

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text())

SMALL = {
    "branching": [2, 2],
    "levels": [{"values": [-2, 2]}, {"values": [-8, 0, 8], "probs": [0.25, 0.5, 0.25]}],
}
BREADTH_FIRST = {
    "initial": 0,
    "graph": {
        "0": {"left": [0, 1], "right": [0, "2"]},
        "1": {"up": [0, "3"], "down": [0, "4"]},
        "2": {"up": [0, "5"], "down": [0, "6"]},
        **{leaf: {} for leaf in "3456"},
    },
    "layout": dict(
        zip("0123456", [[0, 0], [-1, 0], [1, 0], [-1, -1], [-1, 1], [1, -1], [1, 1]], strict=True)
    ),
    "levels": SMALL["levels"],
}
"""SMALL, whose nodes 0 to 6 it calls 0 1 3 4 2 5 6."""


def saved(content, name="env.json"):
    Path(name).write_text(json.dumps(content))
    return name


def saved_rows(rows, name="people.csv"):
    with Path(name).open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return name


def trial(clicks, rewards=("", 2, 8, 0, -2, -8, 8), **columns):
    """A row as an experiment on SMALL logs it."""
    queries = {
        "click": {"state": {"target": clicks, "time": None}},
        "mouseover": {"state": {"target": ["1"]}},
    }
    return {"pid": 1, "trial_id": 7, "queries": repr(queries), "state_rewards": repr(list(rewards))} | columns


def text(state):
    return " ".join("_" if value is None else str(value) for value in state)


def q_of(table):
    return dict(table.select("action", "q").iter_rows())


def as_values(env, belief):
    """A belief as the reference holds it, and its last click."""
    values = (
        None if code == HIDDEN else prior.values[code]
        for code, prior in zip(belief, env.priors, strict=False)
    )
    return tuple(values), int(belief[-1])


PRIORS = [
    Prior((-3.0, 3.0), (0.5, 0.5)),
    Prior((-1.0, 0.1, 6.0), (0.25, 0.625, 0.125)),
    Prior((0.2, 9.0), (0.75, 0.25)),
    Prior((2.0,), (1.0,)),
]


@st.composite
def envs(draw):
    """Up to seven nodes, in any shape, often with twin subtrees, and under any of the rules."""
    node = st.tuples(st.sampled_from(PRIORS), st.sampled_from([1.0, 1.0, 0.25]))
    parents, priors, costs = [-1], [ROOT_PRIOR], [1.0]

    def graft(subtree, parent):
        (prior, cost), children = subtree
        parents.append(parent), priors.append(prior), costs.append(cost)
        here = len(parents) - 1
        for child in children:
            graft(child, here)

    def forest(size):
        subtrees = []
        while size:
            own = draw(st.integers(1, size))
            copies = draw(st.integers(1, size // own))
            subtrees += [(draw(node), forest(own - 1))] * copies
            size -= own * copies
        return subtrees

    for subtree in forest(draw(st.integers(1, 6))):
        graft(subtree, 0)
    count = len(parents)
    tree = Tree(tuple(parents), tuple(map(str, range(count))), tuple((i % 3, i // 3) for i in range(count)))
    rules = [{}, {}, {"parent_surcharge": -0.2}, {"child_surcharge": 0.7}, {"distance_cost": 0.3}]
    return Env(
        tree=tree,
        priors=tuple(priors),
        costs=tuple(costs),
        forward_only=draw(st.sampled_from([False, False, True])),
        **draw(st.sampled_from(rules)),
    )


def walk(env, seed):
    """The beliefs along one episode that clicks everything in a random order."""
    rng, beliefs = np.random.default_rng(seed), [env.blank()[0]]
    truth = env.draw(1, rng)[0]
    for _ in range(env.stop - 1):
        belief = beliefs[-1].copy()
        node = rng.choice(np.flatnonzero(env.legal(belief[None])[0, :-1]))
        belief[node], belief[-1] = truth[node], node if env.distance_cost else 0
        beliefs.append(belief)
    return np.array(beliefs)
