"""Maze episodes a second: `rollout` beside Gymnasium's SyncVectorEnv and a loop over environments.

All three sample from the network that the demo trains, on the same 4,096 mazes and one thread,
and all three get its logits in one batched call. They record actions and rewards.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from _timing import median_seconds, print_table

import playout
from playout.domains.maze import MazeConfig
from playout.domains.maze.generate import generate
from playout.domains.maze.maze import FREE, GOAL, MOVES, Maze
from playout.domains.maze.task import stack

BATCH, LIMIT = 4096, 16


class MazeEnv(gymnasium.Env[int, int]):
    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.Discrete(4)

    def __init__(self, maze: Maze) -> None:
        self.maze = maze

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        (self.row, self.column), self.left = self.maze.start, self.maze.limit
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        down, right = MOVES[action]
        self.row, self.column, self.left = self.row + down, self.column + right, self.left - 1
        cell = self.maze.grid[self.row][self.column]
        return 0, float(cell == GOAL), cell != FREE or self.left == 0, False, {}


@torch.no_grad()
def main() -> None:
    with tempfile.TemporaryDirectory() as folder, torch.enable_grad():
        run = playout.train(MazeConfig(device="cpu"), Path(folder, "run"))
    torch.set_num_threads(1)
    mazes = generate(BATCH, "speed", seed=1).mazes
    batch, rng = stack(mazes), torch.Generator().manual_seed(0)
    envs = [MazeEnv(maze) for maze in mazes]
    vector = gymnasium.vector.SyncVectorEnv([partial(MazeEnv, maze) for maze in mazes], copy=False)

    # Each returns the number of successes and of steps, to show that they play alike.
    def ours() -> tuple[float, float]:
        episodes = playout.rollout(run.task, run.policy, batch, rng=rng)
        return float(episodes.returns.sum()), float(episodes.lengths.sum())

    def sync_vector_env() -> tuple[float, float]:
        chances, running, steps = run.policy.begin(batch).softmax(-1), np.ones(BATCH, dtype=bool), []
        vector.reset()
        while running.any():
            actions = torch.multinomial(chances[:, len(steps)], 1, generator=rng)[:, 0].numpy()
            _, rewards, terminated, _, _ = vector.step(actions)
            steps.append((actions, rewards * running, running))
            running = running & ~terminated
        return sum(rewards.sum() for _, rewards, _ in steps), sum(valid.sum() for *_, valid in steps)

    def loop(batched_draw: bool) -> tuple[float, float]:
        plans = run.policy.begin(batch).softmax(-1).unbind()
        running = [(env, plan, []) for env, plan in zip(envs, plans, strict=True)]
        histories = [history for *_, history in running]
        for env in envs:
            env.reset()
        for t in range(LIMIT):
            if not running:
                break
            chances = torch.stack([plan for _, plan, _ in running])[:, t]
            if batched_draw:
                actions = torch.multinomial(chances, 1, generator=rng)[:, 0].tolist()
            else:
                actions = [int(torch.multinomial(row, 1, generator=rng)) for row in chances]
            going_on = []
            for (env, plan, history), action in zip(running, actions, strict=True):
                _, reward, terminated, _, _ = env.step(action)
                history.append((action, reward))
                if not terminated:
                    going_on.append((env, plan, history))
            running = going_on
        return sum(history[-1][1] for history in histories), sum(map(len, histories))

    contenders = {
        "Playout": ours,
        "SyncVectorEnv": sync_vector_env,
        "Loop over environments, a draw for each": partial(loop, False),
        "Loop over environments, one batched draw": partial(loop, True),
    }
    seconds = median_seconds(contenders, repeats=9)
    rows = []
    for name, play in contenders.items():
        successes, steps = play()
        speed, ratio = f"{BATCH / seconds[name]:,.0f}", f"{seconds[name] / seconds['Playout']:.1f}×"
        rows.append([name, speed, ratio, f"{successes / BATCH:.1%}", f"{steps / BATCH:.1f}"])
    print_table("Maze rollouts", ["Sampler", "Episodes/s", "Playout's speed-up", "Success", "Steps"], rows)


if __name__ == "__main__":
    main()
