"""A maze and a walk through it, as text."""

from collections.abc import Sequence

from playout.domains.maze.maze import FREE, GOAL, TRAP, Maze

_CELLS = {FREE: "·", TRAP: "#", GOAL: "G"}
_ARROWS = "↑→↓←"


def draw(maze: Maze, actions: Sequence[int]) -> str:
    """S is the start, G the goal, # a trap, and X where a walk that failed came to its end."""
    picture = [[_CELLS[value] for value in row] for row in maze.grid]
    cells, solved = maze.walk(actions), maze.is_solved_by(actions)
    marks = [_ARROWS[action] for action in actions] + ["G" if solved else "X"]
    for (row, column), mark in [*zip(cells, marks, strict=True), (maze.start, "S")]:
        picture[row][column] = mark
    tokens = ("" if max(maze.instruction) < 10 else " ").join(map(str, maze.instruction))
    lines = [f"{maze.name}: {'success' if solved else 'failure'}", *(" ".join(row) for row in picture)]
    return "\n".join([*lines, f"told {tokens}", f"went {''.join(marks[:-1])}"])
