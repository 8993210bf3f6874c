"""What a maze run adds to a pass-or-fail one: its pictures."""

from collections.abc import Hashable, Iterable
from dataclasses import replace

from playout.domains.maze.config import MazeConfig
from playout.domains.maze.draw import outcome, told
from playout.domains.maze.maze import FREE, GOAL, TRAP, Maze
from playout.domains.maze.task import Mazes
from playout.io.terminal import counted
from playout.trainer.buffer_job import BufferJob
from playout.trainer.config import SampleConfig
from playout.trainer.evaluation import Evaluation
from playout.trainer.findings import Board, Boards, Curves, Picture, Verdict, return_curves

_SHOWN, _SEARCHED = 6, 256
_CELLS = {FREE: ".", TRAP: "#", GOAL: "G"}
_MEANT = "How often it takes the very path that the instruction describes."


class MazeJob(BufferJob[MazeConfig]):
    def identities(self, problems: Mazes) -> Iterable[Hashable]:
        return (repr((maze.grid, maze.start, maze.instruction)) for maze in problems.source)

    def verdict(self, result: Evaluation) -> Verdict:
        return replace(super().verdict(result), cases=counted(result.episodes, "maze"))

    def pictures(self, result: Evaluation) -> list[Picture]:
        mazes: list[Maze] = self.setup.test.source[:_SEARCHED]
        played = self.player(SampleConfig(nsamples=len(mazes), greedy=True)).table()
        walks = [*zip(mazes, played["actions"].to_list(), strict=True)]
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
        ["".join(_CELLS[value] for value in row) for row in maze.grid],
        [*maze.walk(actions)],
        [] if maze.gold is None or maze.gold == actions else [*maze.walk(maze.gold)],
        maze.is_solved_by(actions),
    )
