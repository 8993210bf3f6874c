"""Time to an environment's reward threshold: Playout's defaults beside those of Stable-Baselines3's PPO.

    python benchmarks/gym_speed.py [ENV_ID [SEED ...]]

A policy is there when the 95% interval of its greedy return on the dev seeds lies above the threshold.
It is then tested on 100 other seeds. Times are CPU seconds on one thread, without imports.
Playout's include its checks, validation and checkpoints. The peer's clock stops while it is validated.
"""

import json
import logging
import sys
import tempfile
from time import process_time

import gymnasium
import numpy as np
import torch
import torch._dynamo  # which the first optimiser would import, on whoever's clock
from _timing import print_table
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

import playout
from playout.core.intervals import student_interval
from playout.domains.gym import GymConfig
from playout.domains.gym.recipe import DEV_SEEDS, TEST_SEEDS

ENVIRONMENTS = ["CartPole-v1", "Acrobot-v1", "LunarLander-v3"]
PATIENCE = 90
"""The peer gets this many seconds, or twice Playout's if that is more."""


def ours(env_id, seed):
    """Seconds to the threshold, the test return there, and seconds until the report is written."""
    stops, handler = [], logging.Handler()
    handler.emit = lambda record: stops.append(process_time())
    (logger := logging.getLogger("playout.trainer.loop")).setLevel(logging.INFO)  # it says when it stops
    logger.addHandler(handler)
    with tempfile.TemporaryDirectory() as folder:
        start = process_time()
        run = playout.train(GymConfig(env_id=env_id, seed=seed, device="cpu"), folder)
        whole, result = process_time() - start, json.loads((run.path / "run.json").read_text())["result"]
    logger.removeHandler(handler)
    return stops[0] - start if stops else None, result["mean_return"], whole


def returns_of(model, env_id, seeds):
    envs = [gymnasium.make(env_id) for _ in seeds]
    seen = {row: envs[row].reset(seed=seed)[0] for row, seed in enumerate(seeds)}
    returns = np.zeros(len(seeds))
    while seen:
        actions = model.predict(np.array([*seen.values()]), deterministic=True)[0]
        for row, action in zip([*seen], actions, strict=True):
            seen[row], reward, terminated, truncated, _ = envs[row].step(action)
            returns[row] += reward
            if terminated or truncated:
                del seen[row]
    return returns


class Referee(BaseCallback):
    """Validates every 2,048 steps, or every tenth of the steps so far, and keeps the best weights."""

    def __init__(self, env_id, limit):
        super().__init__()
        self.env_id, self.limit, self.goal = env_id, limit, gymnasium.spec(env_id).reward_threshold
        self.start, self.due, self.best, self.reached, self.over = process_time(), 2048, -np.inf, False, False

    def _on_step(self):
        return not (self.reached or self.over)

    def _on_rollout_start(self):
        paused, steps = process_time(), self.model.num_timesteps
        self.seconds = paused - self.start
        self.over = self.seconds > self.limit
        if steps >= self.due or self.over:
            self.due = steps + max(2048, steps // 10)
            returns = returns_of(self.model, self.env_id, DEV_SEEDS)
            self.reached = student_interval(returns, np.arange(len(returns)))[0] >= self.goal
            if returns.mean() >= self.best:
                self.best = returns.mean()
                self.weights = {name: x.clone() for name, x in self.model.policy.state_dict().items()}
        self.start += process_time() - paused


def peer(model, env_id, limit):
    """Whether it got there, its seconds, and the test return of its best weights."""
    model.learn(
        100_000 if callable(model.learning_rate) else 10**9, callback=(referee := Referee(env_id, limit))
    )
    model.policy.load_state_dict(referee.weights)
    return referee.reached, referee.seconds, returns_of(model, env_id, TEST_SEEDS).mean()


def tuned_for_cartpole(seed):
    """RL Zoo's settings, whose schedules run over 100,000 steps."""
    return PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", n_envs=8, seed=seed),
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        learning_rate=lambda left: 1e-3 * left,
        clip_range=lambda left: 0.2 * left,
        seed=seed,
        device="cpu",
    )


def rows(env_id, seed):
    seconds, result, whole = ours(env_id, seed)
    own = [f"{seconds:.1f}" if seconds else "never", f"{whole:.1f}", f"{result:.1f}"]
    peers = {"defaults": PPO("MlpPolicy", env_id, seed=seed, device="cpu")}
    peers |= {"RL Zoo": tuned_for_cartpole(seed)} if env_id == "CartPole-v1" else {}
    for name, model in peers.items():
        reached, theirs, test = peer(model, env_id, max(PATIENCE, 2 * (seconds or whole)))
        share = f"{'under ' * (not reached)}{seconds / theirs:.2f}" if seconds else ""
        yield [env_id, seed, *own, name, f"{'not in ' * (not reached)}{theirs:.1f}", f"{test:.1f}", share]


if __name__ == "__main__":
    torch.set_num_threads(1)
    seeds = [*map(int, sys.argv[2:])] or range(3)
    header = ["Environment", "Seed", "Playout, s", "With its report, s", "Test return"]
    header += ["SB3's settings", "SB3, s", "Test return", "Playout's share of that time"]
    found = (row for env_id in sys.argv[1:2] or ENVIRONMENTS for seed in seeds for row in rows(env_id, seed))
    print_table("To the reward threshold", header, found)
