"""The map from a belief's text to Q* by action, which a tutor's web page reads."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from playout.domains.mouselab.beliefs import belief_texts
from playout.domains.mouselab.config import SolveConfig
from playout.domains.mouselab.env import HIDDEN, Array, Env
from playout.domains.mouselab.people import read_trials
from playout.errors import InputError
from playout.io.files import atomic, make_folder

_MOST_BELIEFS, _CHUNK = 3_000_000, 50_000


def beliefs_for(env: Env, config: SolveConfig, given: Array) -> Array:
    """The beliefs that the map is to cover: none if there is to be no map."""
    path = config.tutor
    if path is None:
        if config.trials:
            raise InputError("trials says which beliefs go in the tutor's map, so it needs --tutor FILE.json")
        return given[:0]
    inputs = (config.env, config.priors, config.trials, config.beliefs)
    if path.suffix.lower() != ".json" or path.is_dir():
        raise InputError(f"{path}: expected the name of a file that ends in .json")
    if any(name and path.resolve() == Path(name).resolve() for name in inputs):
        raise InputError(f"{path} is also an input; choose another name for the tutor's map")
    if config.trials is None and (config.belief or config.beliefs):
        return np.unique(given, axis=0)
    if config.trials is None:
        return _reachable(env, [range(len(prior.values)) for prior in env.priors], _MOST_BELIEFS)
    truths = np.unique(read_trials(env, config.trials).truths, axis=0)
    each = [_reachable(env, truth[:, None].tolist(), _MOST_BELIEFS // len(truths)) for truth in truths]
    return np.unique(np.concatenate(each), axis=0)


def _reachable(env: Env, outcomes: Sequence[Sequence[int]], most: int) -> Array:
    """Every belief that clicks can lead to, if each node shows one of its `outcomes`."""

    def check(count: int) -> None:
        if count > most:
            raise InputError(
                f"the tutor's map would hold over {_MOST_BELIEFS:,} beliefs; "
                "give fewer ground truths as --trials, or the beliefs that it needs as --beliefs"
            )

    beliefs = env.blank()
    for node in range(1, env.stop):
        before = beliefs[env.legal(beliefs)[:, node]]
        check(len(beliefs) + len(before) * len(outcomes[node]))
        after = np.tile(before, (len(outcomes[node]), 1))
        after[:, node] = np.repeat(outcomes[node], len(before))
        beliefs = np.concatenate([beliefs, after])
    if not env.distance_cost:
        return beliefs
    rows, nodes = np.nonzero(beliefs[:, 1:-1] != HIDDEN)
    check(len(rows))
    beliefs = beliefs[rows]
    beliefs[:, -1] = nodes + 1
    return np.concatenate([env.blank(), beliefs])


def write_map(path: Path, env: Env, beliefs: Array, q: Array) -> None:
    order = np.argsort(env.tree.numbers)
    make_folder(path.parent, path)
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        for start in range(0, len(beliefs), _CHUNK):
            texts = belief_texts(env, beliefs[start : start + _CHUNK])
            rows = q[start : start + _CHUNK, order].round(10).tolist()
            entries = {
                text: {action: value for action, value in enumerate(row) if value == value}  # not NaN
                for text, row in zip(texts, rows, strict=True)
            }
            file.write(("," if start else "{") + json.dumps(entries, separators=(",", ":"))[1:-1])
        file.write("}\n")
