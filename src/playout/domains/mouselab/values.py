"""A number for each legal action of each belief: Q*, a policy's Q, or the features."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from playout.domains.mouselab import pictures
from playout.domains.mouselab.agent import Agent, TooLargeError, features_of
from playout.domains.mouselab.beliefs import belief_texts, beliefs_of, by_action
from playout.domains.mouselab.config import FeaturesConfig, QConfig, SolveConfig
from playout.domains.mouselab.env import HIDDEN, NEARLY_BEST, TIE, Array, Env
from playout.domains.mouselab.env_files import env_of
from playout.domains.mouselab.kernels.features import FEATURES
from playout.domains.mouselab.people import read_trials
from playout.domains.mouselab.policies import NAMED, policy_of
from playout.errors import InputError
from playout.io.files import atomic, make_folder
from playout.io.terminal import progress

_ROLLOUTS_PER_SHARD = 100_000

_MOST_BELIEFS, _CHUNK = 3_000_000, 50_000


def solve(config: SolveConfig, show_progress: bool = False) -> pl.DataFrame:
    env = env_of(config)
    beliefs, texts = beliefs_of(env, config)
    pictures.check_destination(config.picture)
    if config.picture and len(beliefs) > 1:
        raise InputError(f"a picture shows one belief, found {len(beliefs)}")
    tutored = _tutor_beliefs(env, config, beliefs)

    def optimal(given: Array) -> Agent:
        return Agent(env, NAMED["optimal"], given, memory=config.max_memory, show_progress=show_progress)

    values, tutored_values = np.split(_exact(optimal, np.concatenate([beliefs, tutored])), [len(beliefs)])
    if config.tutor:
        _write_tutor_map(config.tutor, env, tutored, tutored_values)
    if config.picture:
        pictures.draw_belief(config.picture, env, beliefs[0], values[0])
    best = np.broadcast_to(np.nanmax(values, axis=1, keepdims=True), values.shape)
    loss = np.where(best - values > TIE, best - values, 0.0)
    wait = np.where(loss > 0, 2 + np.floor(10 * loss + 0.5 + TIE), 0).astype(np.int64)
    return by_action(
        env, beliefs, texts, q=values, value=best, loss=loss, wait=wait, best=loss <= NEARLY_BEST + TIE
    )


def features(config: FeaturesConfig) -> pl.DataFrame:
    env = env_of(config)
    beliefs, texts = beliefs_of(env, config)
    columns = dict(zip(FEATURES, np.moveaxis(features_of(env, beliefs), 2, 0), strict=True))
    return by_action(env, beliefs, texts, **columns).cast({"is_term": pl.Int64, "depth": pl.Int64})


def q(config: QConfig, show_progress: bool = False) -> pl.DataFrame:
    env, policy = env_of(config), policy_of(config)
    beliefs, texts = beliefs_of(env, config)

    def agent(given: Array) -> Agent:
        return Agent(env, policy, given, memory=config.max_memory, show_progress=show_progress)

    if config.samples is None:
        return by_action(env, beliefs, texts, q=_exact(agent, beliefs))
    estimates = _estimate(env, agent(beliefs), config, config.samples, show_progress)
    return by_action(env, beliefs, texts, **estimates)


def _exact(agent: Callable[[Array], Agent], beliefs: Array) -> Array:
    """From one table for all the beliefs, or if that is too large from one for each."""
    try:
        return agent(beliefs).q(beliefs)
    except TooLargeError:
        if len(beliefs) == 1:
            raise
    values = np.empty(beliefs.shape)
    for row in np.argsort((beliefs != HIDDEN).sum(1)):  # any that is too large is likely to come first
        values[row] = agent(beliefs[[row]]).q(beliefs[[row]])[0]
    return values


def _estimate(env: Env, agent: Agent, config: QConfig, samples: int, show_progress: bool) -> dict[str, Array]:
    beliefs = agent.beliefs
    rows, actions = np.nonzero(env.legal(beliefs))
    size = max(_ROLLOUTS_PER_SHARD // samples, 1)
    shards = [slice(start, start + size) for start in range(0, len(rows), size)]

    def work(shard: slice, seed: int) -> tuple[Array, Array]:
        returns = agent.play(beliefs[rows[shard]], samples, seed, firsts=actions[shard]).returns
        scatter = returns - returns[:, :1]  # so that equal returns give their value, and no error, exactly
        return returns[:, 0] + scatter.mean(1), scatter.std(1, ddof=1) / samples**0.5

    means, errors = np.zeros((2, *beliefs.shape))
    results = config._pool(work).once(shards, seed=config.seed)
    with progress("actions", len(rows), shown=show_progress and len(shards) > 1) as advance:
        for shard, result in zip(shards, results, strict=True):
            means[rows[shard], actions[shard]], errors[rows[shard], actions[shard]] = result
            advance(min(shard.stop, len(rows)), "")
    return {"q": means, "se": errors}


def _tutor_beliefs(env: Env, config: SolveConfig, given: Array) -> Array:
    """The beliefs that the tutor's map is to cover: none if there is to be no map."""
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


def _write_tutor_map(path: Path, env: Env, beliefs: Array, q: Array) -> None:
    """From a belief's text to Q* by action, which a tutor's web page reads."""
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
