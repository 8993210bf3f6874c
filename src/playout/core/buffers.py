"""The action sequences known to solve each problem, and the episodes that they make."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from playout.core.batch import Batch, count_rows, map_leaves, take
from playout.core.choose import Forced, Greedy
from playout.core.collectors import Rollouts
from playout.core.episodes import join, sequences
from playout.core.rollout import rollout
from playout.core.types import Algorithm, Collector, Episodes, Metrics, Solutions, State
from playout.errors import InputError

Solution = tuple[int, ...]

_CAPACITY = 10
_ADVICE = "buffers need right solutions, and a task in which the same actions always end the same way"


def succeeded(episodes: Episodes) -> Tensor:
    """Bool [B]. An episode is a success if its return is above zero."""
    return episodes.returns > 0


class SuccessBuffers(nn.Module):
    """Distinct solutions by problem. All that are given are kept; found ones fill up to `capacity`.

    It is a module so that a stage of a run can have filling it as its result.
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

    def state_dict(self) -> State:  # type: ignore[override]
        return dict(zip(("counts", "actions"), padded(self.solutions), strict=True))

    def load_state_dict(self, state: State) -> None:  # type: ignore[override]
        counts, actions = state["counts"], state["actions"]
        self.solutions = [
            [tuple(action for action in row if action >= 0) for row in buffer.tolist()]
            for buffer in actions.split(counts.tolist())
        ]


class Solved(NamedTuple):
    """What is known of a batch's problems."""

    rows: Tensor
    solutions: list[list[Solution]]
    """Each problem's buffer."""
    buffered: Episodes | None
    """An episode for each solution, if there are any."""
    sampled: Episodes | None
    empty_share: float
    """Of all the buffers."""


class BufferedRollouts(Collector[Solved]):
    """Samples in search of more solutions, and gives all that are known as episodes, ready to be scored.

    A solution goes through the task once, which also checks it, and is then looked up. Only a task
    that draws random numbers is played anew each time. The episodes' `logprobs` are stale.
    """

    stored = ("buffers",)

    def __init__(
        self,
        rollouts: Rollouts,
        buffers: SuccessBuffers,
        *,
        add_greedy: bool = False,
        split: str = "training",
    ) -> None:
        self.rollouts, self.buffers, self.add_greedy, self.split = rollouts, buffers, add_greedy, split
        self.forget()

    def collect(self, step: int, rng: torch.Generator) -> Solved:
        rows, buffers, sampled = self.rollouts.rows(step), self.buffers, None
        if self.add_greedy:
            buffers.add(rows, replace(self.rollouts, choose=Greedy(), samples=1).play(rows, rng))
        if self.rollouts.samples:
            buffers.add(rows, sampled := self.rollouts.play(rows, rng))
        solutions = [buffers.solutions[row] for row in rows.tolist()]
        return Solved(rows, solutions, self.replay(rows, rng), sampled, buffers.empty_share)

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.forget()

    def forget(self) -> None:
        self._played: Episodes | None = None
        self._places: list[list[int]] = [[] for _ in self.buffers.solutions]

    def replay(self, rows: Tensor, rng: torch.Generator) -> Episodes | None:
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
        problems = self.rollouts.problems_at(rows)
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
        source, rows = self.rollouts, [*solutions]
        counts, actions = padded([*solutions.values()])
        try:
            played = rollout(
                source.task,
                source.policy,
                take(source.problems, counts.new_tensor(rows)),
                rng=rng,
                choose=Forced(actions.to(rng.device), source.choose.temperature),
                samples=counts,
                reward=source.reward,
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


Search = Callable[[Batch], Iterable[Solution]]
"""The solutions of a batch of one problem, best first."""
Found = dict[int, Iterable[Solution]]


@dataclass
class Searches(Collector[Found]):
    """A task's own search, a few problems to an update so that it reports progress and resumes."""

    search: Search
    problems: Batch
    batch_size: int = 16

    def collect(self, step: int, rng: torch.Generator) -> Found:
        rows = range(count_rows(self.problems))[step * self.batch_size : (step + 1) * self.batch_size]
        return {row: self.search(take(self.problems, torch.tensor([row], device="cpu"))) for row in rows}


@dataclass
class FillBuffers(Algorithm[Found]):
    """It asks a search for no more than the buffer holds."""

    buffers: SuccessBuffers
    stored = ("buffers",)

    def update(self, batch: Found, step: int, rng: torch.Generator) -> Metrics:
        for row, solutions in batch.items():
            for solution in solutions:
                self.buffers.offer(row, solution)
                if len(self.buffers.solutions[row]) >= self.buffers.capacity:
                    break
        return {"empty_buffers": self.buffers.empty_share}


def padded(buffers: Sequence[Sequence[Solution]]) -> tuple[Tensor, Tensor]:
    """How many solutions each buffer has, [P], and all of them, [B, T] padded with -1."""
    flat = [solution for buffer in buffers for solution in buffer]
    longest = max(map(len, flat), default=0)
    counts = torch.tensor([len(buffer) for buffer in buffers], device="cpu")
    rows = [solution + (-1,) * (longest - len(solution)) for solution in flat]
    return counts, counts.new_tensor(rows).view(len(flat), longest)


def _cut(leaf: Any, steps: int) -> Any:
    return leaf[:, :steps] if isinstance(leaf, Tensor) and leaf.ndim > 1 else leaf
