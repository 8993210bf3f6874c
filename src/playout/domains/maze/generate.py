"""Random mazes with their paths and instructions."""

import random

from playout.domains.maze.maze import FREE, GOAL, TRAP, Grid, Maze, default_limit, default_start, search_paths

SIZE, TRAPS, PATHS = 7, 14, 10


def random_grid(rng: random.Random) -> Grid:
    """The goal is in a corner. No trap lies in the last row or column, as in the original."""
    inner = range(1, SIZE + 1)
    grid = [[FREE if r in inner and c in inner else TRAP for c in range(SIZE + 2)] for r in range(SIZE + 2)]
    goal = rng.choice((1, SIZE)), rng.choice((1, SIZE))
    grid[goal[0]][goal[1]] = GOAL
    places = [(r, c) for r in inner[:-1] for c in inner[:-1] if (r, c) not in (goal, default_start(grid))]
    for row, column in rng.sample(places, TRAPS):
        grid[row][column] = TRAP
    return grid


def generate(count: int, prefix: str, seed: int) -> list[Maze]:
    """`count` solvable mazes. Each instruction is one of its maze's paths, last move first, as tokens."""
    rng = random.Random(seed)
    mazes: list[Maze] = []
    while len(mazes) < count:
        grid = random_grid(rng)
        start, limit = default_start(grid), default_limit(grid)
        if paths := search_paths(grid, start, limit - 1, PATHS, rng):
            gold = rng.choice(paths)
            instruction = [action + 1 for action in reversed(gold)]
            mazes.append(Maze(f"{prefix}-{len(mazes)}", grid, instruction, start, limit, paths, gold))
    return mazes
