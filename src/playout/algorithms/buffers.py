"""The action sequences known to solve each problem, and the episodes that they make."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from playout.algorithms.base import Practice
from playout.core.batch import Batch, count_rows, map_leaves, take, to_device
from playout.core.choose import Forced
from playout.core.episodes import join, sequences
from playout.core.rollout import rollout
from playout.core.types import Episodes
from playout.errors import InputError

Solution = tuple[int, ...]
Solutions = Sequence[Iterable[Sequence[int]]]
"""For each problem, any number of action sequences that solve it."""

_CAPACITY = 10
_ADVICE = "buffers need right solutions, and a task in which the same actions always end the same way"


def succeeded(episodes: Episodes) -> Tensor:
    """Bool [B]. An episode is a success if its return is above zero."""
    return episodes.returns > 0


class SuccessBuffers(nn.Module):
    """Distinct solutions by problem. All that are given are kept; found ones fill up to `capacity`.

    It is a module so that a phase of a run can have filling it as its result.
    """

    def __init__(self, solutions: Solutions, capacity: int = _CAPACITY) -> None:
        super().__init__()
        self.capacity = capacity
        self.solutions = [list(dict.fromkeys(tuple(map(int, s)) for s in known)) for known in solutions]

    @classmethod
    def of(cls, problems: Batch, solutions: Solutions | None, capacity: int = _CAPACITY) -> Self:
        count = count_rows(problems)
        if solutions is not None and len(solutions) != count:
            raise InputError(f"expected solutions for each of {count} problems, found {len(solutions)}")
        return cls([[]] * count if solutions is None else solutions, capacity)

    @property
    def empty_share(self) -> float:
        return self.solutions.count([]) / len(self.solutions)

    def offer(self, row: int, solution: Solution) -> None:
        buffer = self.solutions[row]
        if len(buffer) < self.capacity and solution not in buffer:
            buffer.append(solution)

    def add(self, rows: Tensor, episodes: Episodes) -> None:
        """Keep the successes among `episodes`, which played the problems `rows`."""
        won = episodes.select(succeeded(episodes).nonzero()[:, 0])
        for row, solution in zip(rows[won.problem.cpu()].tolist(), sequences(won), strict=True):
            self.offer(row, solution)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}counts"], destination[f"{prefix}actions"] = padded(self.solutions)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *unused: Any) -> None:
        counts, actions = state_dict[f"{prefix}counts"], state_dict[f"{prefix}actions"]
        self.solutions = [
            [tuple(action for action in row if action >= 0) for row in buffer.tolist()]
            for buffer in actions.split(counts.tolist())
        ]


class Replays:
    """The buffers' solutions as episodes, ready to be scored.

    Each goes through the task once, which also checks it, and is then looked up. Only a task
    that draws random numbers is played anew each time. The episodes' `logprobs` are stale.
    """

    def __init__(self, practice: Practice, buffers: SuccessBuffers, split: str = "training") -> None:
        self.practice, self.buffers, self.split = practice, buffers, split
        self.forget()

    def forget(self) -> None:
        self._played: Episodes | None = None
        self._places: list[list[int]] = [[] for _ in self.buffers.solutions]

    def __call__(self, rows: Tensor, rng: torch.Generator) -> Episodes | None:
        """An episode for each solution of the problems `rows`, in order. None if they have none."""
        before = rng.get_state()
        self._catch_up(rows, rng)
        played, places = self._played, [self._places[row] for row in rows.tolist()]
        if not torch.equal(before, rng.get_state()):
            self.forget()
        if played is None or not any(places):
            return None
        index = torch.tensor([place for own in places for place in own], device=rng.device)
        counts = index.new_tensor([len(own) for own in places])
        longest = int(played.lengths[index].max())  # so that the padding does not depend on other problems
        picked = map_leaves(lambda leaf: _cut(leaf, longest), take(replace(played, problems=None), index))
        problems = to_device(take(self.practice.problems, rows), rng.device)
        return replace(picked, problems=problems, problem=torch.repeat_interleave(counts))

    def _catch_up(self, rows: Tensor, rng: torch.Generator) -> None:
        unplayed = {row: self.buffers.solutions[row][len(self._places[row]) :] for row in rows.tolist()}
        if not (unplayed := {row: solutions for row, solutions in unplayed.items() if solutions}):
            return
        fresh, start = self._play(unplayed, rng), 0 if self._played is None else len(self._played)
        self._played = fresh if self._played is None else join([self._played, fresh], fresh.problems)
        for row, solutions in unplayed.items():
            self._places[row] += range(start, start := start + len(solutions))

    def _play(self, solutions: dict[int, list[Solution]], rng: torch.Generator) -> Episodes:
        practice, rows = self.practice, [*solutions]
        counts, actions = padded([*solutions.values()])
        try:
            played = rollout(
                practice.task,
                practice.policy,
                take(practice.problems, counts.new_tensor(rows)),
                rng=rng,
                choose=Forced(actions.to(rng.device), practice.temperature),
                samples=counts,
                reward=practice.reward,
            )
        except InputError as error:
            raise InputError(f"a solution could not be replayed ({error}); {_ADVICE}") from error
        failed = ~succeeded(played).cpu() | (played.lengths.cpu() != (actions >= 0).sum(1))
        if failed.any():
            first = int(failed.nonzero()[0])
            solution = [action for action in actions[first].tolist() if action >= 0]
            problem = rows[int(played.problem[first])]
            raise InputError(f"the actions {solution} do not solve {self.split} problem {problem}; {_ADVICE}")
        return played


def padded(buffers: Sequence[Sequence[Solution]]) -> tuple[Tensor, Tensor]:
    """How many solutions each buffer has, [P], and all of them, [B, T] padded with -1."""
    flat = [solution for buffer in buffers for solution in buffer]
    longest = max(map(len, flat), default=0)
    counts = torch.tensor([len(buffer) for buffer in buffers], device="cpu")
    rows = [solution + (-1,) * (longest - len(solution)) for solution in flat]
    return counts, counts.new_tensor(rows).view(len(flat), longest)


def _cut(leaf: Any, steps: int) -> Any:
    return leaf[:, :steps] if isinstance(leaf, Tensor) and leaf.ndim > 1 else leaf
