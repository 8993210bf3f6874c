"""A maze and a walk through it, as text."""

from collections.abc import Sequence

from playout.domains.maze.maze import FREE, GOAL, TRAP, Maze

_CELLS = {FREE: "·", TRAP: "#", GOAL: "G"}
_ARROWS = "↑→↓←"


def draw(maze: Maze, actions: Sequence[int]) -> str:
    """The walk, and beside it the instructed path if that is known and differs.

    S is the start, G the goal, # a trap, and X where a walk that failed came to its end.
    """
    lines = _walk(maze, actions, "went")
    if maze.gold is not None and maze.gold != list(actions):
        width = max(map(len, lines)) + 3
        lines = [a.ljust(width) + b for a, b in zip(lines, _walk(maze, maze.gold, "meant"), strict=True)]
    return "\n".join([f"{maze.name}: {outcome(maze, actions)}", *lines[:-1], f"told {told(maze)}", lines[-1]])


def outcome(maze: Maze, actions: Sequence[int]) -> str:
    if not maze.is_solved_by(actions):
        return "failure"
    return "success" if maze.gold in (None, list(actions)) else "success by another path"


def told(maze: Maze) -> str:
    return ("" if max(maze.instruction) < 10 else " ").join(map(str, maze.instruction))


def _walk(maze: Maze, actions: Sequence[int], label: str) -> list[str]:
    picture = [[_CELLS[value] for value in row] for row in maze.grid]
    marks = [_ARROWS[action] for action in actions] + ["G" if maze.is_solved_by(actions) else "X"]
    for (row, column), mark in [*zip(maze.walk(actions), marks, strict=True), (maze.start, "S")]:
        picture[row][column] = mark
    return [*(" ".join(row) for row in picture), f"{label} {''.join(marks[:-1])}"]
