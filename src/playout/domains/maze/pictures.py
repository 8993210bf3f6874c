"""A maze and a walk through it, as text and for the report."""

from collections.abc import Sequence
from dataclasses import replace

from playout.core.types import Episodes
from playout.domains.maze.maze import FREE, GOAL, TRAP, Maze
from playout.trainer.play import Player
from playout.trainer.results import Board, Boards, Curves, Picture, return_curves

_CELLS = {FREE: "·", TRAP: "#", GOAL: "G"}
_ARROWS = "↑→↓←"

_SHOWN = 6
_BOARD_CELLS = {FREE: ".", TRAP: "#", GOAL: "G"}
_MEANT = "How often it takes the very path that the instruction describes."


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


def draw_episode(episodes: Episodes, row: int) -> str:
    maze = episodes.problems.source[int(episodes.problem[row])]
    return draw(maze, episodes.actions[row][episodes.valid[row]].tolist())


def pictures(player: Player) -> list[Picture]:
    walks = [*zip(player.setup.test.source, player.table()["actions"].to_list(), strict=False)]
    ranks, seen = [], dict[str, int]()
    for walk in walks:  # the first of each outcome, then the second of each, and so on
        ranks.append(seen.setdefault(outcome(*walk), 0))
        seen[outcome(*walk)] += 1
    chosen = sorted(sorted(range(len(walks)), key=ranks.__getitem__)[:_SHOWN])
    caption = "From the dot to the green goal, around the grey traps."
    boards = [_board(*walks[row]) for row in chosen]
    if any(board.meant for board in boards):
        caption += " Amber is the instructed path, where the policy took another."
    if len(seen) > 1:
        caption += " They are picked to show each outcome, and not in proportion."
    exact = Curves("Exact match", _MEANT, {"dev": "dev/exact_match"}, percent=True)
    success = replace(return_curves(percent=True), caption="How often it reaches the goal.")
    return [success, exact, Boards("Test mazes", caption, boards)]


def _board(maze: Maze, actions: list[int]) -> Board:
    return Board(
        outcome(maze, actions).capitalize(),
        f"{maze.name}\ntold {told(maze)}",
        ["".join(_BOARD_CELLS[value] for value in row) for row in maze.grid],
        [*maze.walk(actions)],
        [] if maze.gold is None or maze.gold == actions else [*maze.walk(maze.gold)],
        maze.is_solved_by(actions),
    )
