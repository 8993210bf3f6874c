"""Tables of a policy's rollouts: by themselves, or yoked to people's clicks."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from playout.domains.mouselab.agent import Agent, features_of
from playout.domains.mouselab.beliefs import belief_texts
from playout.domains.mouselab.config import SimulateConfig, YokedConfig
from playout.domains.mouselab.env import HIDDEN, Array, Env
from playout.domains.mouselab.env_files import env_of, pricing
from playout.domains.mouselab.fitting.fitted import FittedModel, fitted_model, returns_of
from playout.domains.mouselab.kernels.features import FEATURES, TERM_REWARD
from playout.domains.mouselab.kernels.play import POLICY
from playout.domains.mouselab.people import People, Trials, id_column, read_people, read_trials
from playout.domains.mouselab.policies import policy_of
from playout.io.terminal import Advance, progress
from playout.parallel.shards import write_shards

_ROWS_PER_SHARD = 100_000
_PHI = ("voi_myopic", "vpi_action", "vpi_full", "quality_ev", "quality_std", "depth")


class Shard(NamedTuple):
    trials: slice
    repeats: range


@dataclass(frozen=True)
class ShardedTable:
    """A table that may be too long for memory."""

    work: Callable[[Shard, int], pl.DataFrame]
    shards: Sequence[Shard]
    rows: int
    config: SimulateConfig | YokedConfig
    identity: dict[str, Any]
    """Besides the seed, all that decides the rows."""
    show_progress: bool

    def table(self) -> pl.DataFrame:
        pieces = []
        with self._progress() as advance:
            for piece in self.config._pool(self.work).once(self.shards, seed=self.config.seed):
                pieces.append(piece)
                advance(len(pieces), "")
        return pl.concat(pieces)

    def write(self, out: Path) -> None:
        """Write `table()` without holding it in memory. If this is cut short, calling it again goes on."""
        job = {key: hashlib.sha256(repr(value).encode()).hexdigest() for key, value in self.identity.items()}
        pool, seed = self.config._pool(self.work), self.config.seed
        with self._progress() as advance:
            write_shards(pool, self.shards, out, job=job, seed=seed, on_done=lambda n: advance(n, ""))

    def _progress(self) -> AbstractContextManager[Advance]:
        return progress("shards", len(self.shards), shown=self.show_progress and len(self.shards) > 1)


def _shards(trials: int, repeats: int, rows_per_repeat: float) -> list[Shard]:
    """Several trials with all of their repeats, or one trial with some."""
    most = max(int(_ROWS_PER_SHARD / rows_per_repeat), 1)
    step = max(most // repeats, 1)
    return [
        Shard(slice(trial, min(trial + step, trials)), range(repeat, min(repeat + most, repeats)))
        for trial in range(0, trials, step)
        for repeat in range(0, repeats, most)
    ]


def simulate(config: SimulateConfig, show_progress: bool = False) -> ShardedTable:
    env = (priced := pricing(config))()
    trials = read_trials(env, config.trials) if config.trials else None
    if model := fitted_model(config, priced, config.max_memory):
        return _simulate_people(model, trials, config, show_progress)
    policy = policy_of(config)
    ids = id_column("trial_id", trials.ids) if trials else None
    known = trials.truths if trials else np.full((1, env.stop), HIDDEN)
    repeats = config.repeats or (30 if trials else 10_000)
    agent = Agent(env, policy, memory=config.max_memory, show_progress=show_progress)

    def work(shard: Shard, seed: int) -> pl.DataFrame:
        truths, each = known[shard.trials], len(shard.repeats)
        if ids is None:
            trial_id = pl.Series(np.arange(shard.repeats.start, shard.repeats.stop))
            if config.record:
                truths, each = env.draw(each, np.random.default_rng(seed)), 1
        else:
            trial_id = ids[shard.trials].gather(np.arange(len(truths)).repeat(each))
        played = agent.play(env.blank(len(truths)), each, seed, truths=truths, keep=env.stop * config.record)
        columns = {"util": played.returns.ravel(), "observations": played.clicks.ravel()}
        table = pl.DataFrame(columns).with_columns(trial_id=trial_id)
        if not config.record:
            return table
        return table.with_columns(recorded(env, played.actions.reshape(-1, env.stop), truths.repeat(each, 0)))

    identity = {"environment": env, "policy": policy, "repeats": repeats, "record": config.record}
    identity |= {"trials": trials and (trials.ids, known.tobytes())}
    shards = _shards(len(known), repeats, 1)
    return ShardedTable(work, shards, len(known) * repeats, config, identity, show_progress)


def _simulate_people(
    model: FittedModel, trials: Trials | None, config: SimulateConfig, show_progress: bool
) -> ShardedTable:
    """Each row of a model's fits plays every trial."""
    env, people = model.env, len(model.fits)
    known = trials.truths if trials else np.full((1, env.stop), HIDDEN)
    repeats = config.repeats or (30 if trials else max(10_000 // people, 1))
    pids = model.fits.get_column("pid", default=pl.Series(np.arange(people) + 1))

    def work(shard: Shard, seed: int) -> pl.DataFrame:
        rng, pairs = np.random.default_rng(seed), np.arange(shard.trials.start, shard.trials.stop)
        person, trial = np.divmod(pairs.repeat(len(shard.repeats)), len(known))
        actions = model.play(person, truths := env.completed(known[trial], rng), rng)
        fresh = person * repeats + np.tile(shard.repeats, len(pairs))
        columns = {
            "util": returns_of(env, actions, truths, seed),
            "observations": (actions != env.stop).sum(1),
            "trial_id": id_column("trial_id", trials.ids).gather(trial) if trials else fresh,
            "pid": pids.gather(person),
        }
        return pl.DataFrame(columns).with_columns(recorded(env, actions, truths) if config.record else [])

    identity = {"environment": env, "policy": (model.name, model.policy), "fits": model.fits.rows()}
    identity |= {
        "repeats": repeats,
        "record": config.record,
        "trials": trials and (trials.ids, known.tobytes()),
    }
    shards = _shards(people * len(known), repeats, 1)
    return ShardedTable(work, shards, people * len(known) * repeats, config, identity, show_progress)


def recorded(env: Env, actions: Array, truths: Array) -> list[pl.Series]:
    """`clicks` and `state_rewards`, as `read_people` reads them, from actions [N, n] padded with stops."""
    clicked = actions != env.stop
    names = id_column("clicks", list(env.tree.names)).gather(np.where(clicked, actions, 0).ravel())
    clicks = names.reshape(actions.shape).arr.to_list().list.head(pl.lit(pl.Series(clicked.sum(1))))
    return [clicks, pl.Series("state_rewards", env.rewards(truths)[:, env.tree.listed]).arr.to_list()]


class Yoke(NamedTuple):
    """Where rollouts start. For each trial: the blank belief with the policy to choose, then each click."""

    beliefs: Array
    firsts: Array
    truths: Array
    trials: Array

    @classmethod
    def to(cls, env: Env, people: People) -> "Yoke":
        beliefs, actions, trials = people.decisions(env)
        stops = actions == env.stop
        beliefs[stops], actions[stops] = env.blank(), POLICY
        order = np.lexsort((~stops, trials))
        return cls(beliefs[order], actions[order], people.truths[trials], trials)


def yoked(config: YokedConfig, show_progress: bool = False) -> ShardedTable:
    env, policy = env_of(config), policy_of(config)
    people = read_people(env, config.data, config.trials, config.block, config.where, config.hover)
    labels, yoke = people.labels.drop("score", strict=False), Yoke.to(env, people)
    agent = Agent(env, policy, memory=config.max_memory, show_progress=show_progress)

    def work(shard: Shard, seed: int) -> pl.DataFrame:
        starts = slice(*yoke.trials.searchsorted([shard.trials.start, shard.trials.stop]))
        beliefs, firsts, truths, trials = (part[starts] for part in yoke)
        played = agent.play(beliefs, len(shard.repeats), seed, firsts=firsts, truths=truths, keep=1)
        start, repeat = np.indices(played.returns.shape).reshape(2, -1)
        order = np.argsort(trials[start] * len(shard.repeats) + repeat, kind="stable")
        start, repeat = start[order], repeat[order]
        action, features = played.actions[start, repeat, 0], features_of(env, beliefs)
        return labels[trials[start]].with_columns(
            repeat=repeat + shard.repeats.start,
            s=belief_texts(env, beliefs).gather(start),
            a=env.tree.numbers[action],
            q=played.returns[start, repeat],
            phi_term_reward=features[start, env.stop, TERM_REWARD],
            **{f"phi_{name}": features[start, action, FEATURES.index(name)] for name in _PHI},
            phi_constant=0.0,
        )

    shards = _shards(len(labels), config.repeats, len(yoke.trials) / len(labels))
    identity = {"environment": env, "policy": policy, "repeats": config.repeats}
    identity |= {"data": (labels.rows(), people.truths.tobytes(), people.clicks)}
    return ShardedTable(work, shards, len(yoke.trials) * config.repeats, config, identity, show_progress)
