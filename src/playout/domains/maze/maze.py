"""One maze, its rules, and the search for its paths."""

import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

FREE, TRAP, GOAL = 0, -1, 1
MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))
"""Actions 0 to 3 as (row, column) steps: up, right, down, left."""

Cell = tuple[int, int]
Grid = list[list[int]]


@dataclass(frozen=True)
class Maze:
    name: str
    grid: Grid
    """Rows of FREE, TRAP and GOAL. The border is part of it, and is all traps."""
    instruction: list[int]
    """Tokens from 1. They are all that the policy sees."""
    start: Cell
    limit: int
    """The most steps an episode may take."""
    paths: list[list[int]] | None = None
    """Action sequences that reach the goal."""
    gold: list[int] | None = None
    """The path that the instruction describes."""

    def walk(self, actions: Sequence[int]) -> list[Cell]:
        """The cells visited, from the start until the actions run out or the episode ends."""
        cells = [self.start]
        for action in actions[: self.limit]:
            row, column = cells[-1]
            if self.grid[row][column] != FREE:
                break
            cells.append((row + MOVES[action][0], column + MOVES[action][1]))
        return cells

    def is_solved_by(self, actions: Sequence[int]) -> bool:
        cells = self.walk(actions)
        return len(cells) == len(actions) + 1 and self.grid[cells[-1][0]][cells[-1][1]] == GOAL

    def is_solvable(self) -> bool:
        return bool(self.paths) or _distances(self.grid).get(self.start, self.limit + 1) <= self.limit


def default_start(grid: Grid) -> Cell:
    return (len(grid) - 2) // 2, (len(grid[0]) - 2) // 2


def default_limit(grid: Grid) -> int:
    return 2 * (max(len(grid), len(grid[0])) - 2) + 2


def search_paths(grid: Grid, start: Cell, longest: int, count: int, rng: random.Random) -> list[list[int]]:
    """The `count` shortest safe walks to the goal of at most `longest` steps. A walk may revisit a cell.

    The search is depth-first, one length at a time. It tries each cell's moves in a fresh random
    order, and skips those that leave the goal out of reach.
    """
    distance = _distances(grid)
    found: list[list[int]] = []
    for length in range(distance.get(start, longest + 1), longest + 1):
        pending: list[tuple[Cell, list[int]]] = [(start, [])]
        while pending:
            cell, path = pending.pop()
            if distance[cell]:
                for action in reversed(rng.sample(range(4), 4)):
                    near = cell[0] + MOVES[action][0], cell[1] + MOVES[action][1]
                    if len(path) + 1 + distance.get(near, length) <= length:
                        pending.append((near, [*path, action]))
            elif len(path) == length:
                found.append(path)
            if len(found) == count:
                break
    return found


def _distances(grid: Grid) -> dict[Cell, int]:
    """Steps to the goal, for each cell from which it can be reached."""
    distance = {(r, c): 0 for r, row in enumerate(grid) for c, value in enumerate(row) if value == GOAL}
    queue = deque(distance)
    while queue:
        cell = queue.popleft()
        for down, right in MOVES:
            near = cell[0] + down, cell[1] + right
            if near not in distance and grid[near[0]][near[1]] == FREE:
                distance[near] = distance[cell] + 1
                queue.append(near)
    return distance
