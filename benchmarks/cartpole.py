"""CartPole-v1 with Playout's defaults, beside Stable-Baselines3 PPO with RL Zoo's settings for it.

Both run on one thread, with imports left out. A policy has reached 475 when the 95% interval
of its greedy return on 32 dev seeds lies above that; it is then tested on 100 other seeds.
Playout's time to get there includes its evaluations and checkpoints. The peer's includes neither.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np
import torch
from _timing import print_table
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

import playout
from playout.core.intervals import student_interval
from playout.domains.gym import GymConfig
from playout.domains.gym.recipe import DEV_SEEDS, TEST_SEEDS

ENV, GOAL = "CartPole-v1", 475
ZOO_STEPS, PEER_EVAL_EVERY = 100_000, 2048
Result = tuple[float, float, float]
"""Seconds to reach the goal, the test return there, and seconds for the whole job."""


def ours(seed: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        run = playout.train(GymConfig(env_id=ENV, seed=seed, device="cpu"), folder)
        whole = time.perf_counter() - start
        last = json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])
        return last["seconds"], run.evaluate().mean_return, whole


def peer_returns(model: PPO, seeds: range) -> np.ndarray:
    envs = gymnasium.make_vec(ENV, len(seeds), vectorization_mode="sync")
    obs, _ = envs.reset(seed=list(seeds))
    returns, running = np.zeros(len(seeds)), np.ones(len(seeds), dtype=bool)
    while running.any():
        obs, rewards, terminated, truncated, _ = envs.step(model.predict(obs, deterministic=True)[0])
        returns += rewards * running
        running &= ~(terminated | truncated)
    return returns


class Stopwatch(BaseCallback):
    """Notes when the goal is first reached. The clock stands still during evaluation."""

    def __init__(self) -> None:
        super().__init__()
        self.start, self.reached, self.test_return = time.perf_counter(), float("inf"), float("nan")

    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        if self.reached == float("inf") and self.model.num_timesteps % PEER_EVAL_EVERY == 0:
            paused = time.perf_counter()
            returns = peer_returns(self.model, DEV_SEEDS)
            if student_interval(returns, np.arange(len(returns)))[0] >= GOAL:
                self.reached, self.test_return = (
                    paused - self.start,
                    peer_returns(self.model, TEST_SEEDS).mean(),
                )
            self.start += time.perf_counter() - paused


def peer(seed: int) -> Result:
    model = PPO(
        "MlpPolicy",
        make_vec_env(ENV, n_envs=8, seed=seed),
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        ent_coef=0.0,
        learning_rate=lambda left: 1e-3 * left,
        clip_range=lambda left: 0.2 * left,
        seed=seed,
        device="cpu",
    )
    watch = Stopwatch()
    model.learn(ZOO_STEPS, callback=watch)
    return watch.reached, watch.test_return, time.perf_counter() - watch.start


def main() -> None:
    torch.set_num_threads(1)
    results = {str(seed): (*ours(seed), *peer(seed)) for seed in range(5)}
    results["mean"] = tuple(map(statistics.mean, zip(*results.values(), strict=True)))
    header = [
        f"{who}: {what}"
        for who in ("Playout", "SB3")
        for what in ("to 475, s", "test return", "whole job, s")
    ]
    print_table(ENV, ["Seed", *header], ([seed, *(f"{x:.1f}" for x in row)] for seed, row in results.items()))


if __name__ == "__main__":
    main()
