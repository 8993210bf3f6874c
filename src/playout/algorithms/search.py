"""Filling success buffers by a task's own search, as updates, so that it reports progress and resumes."""

from collections.abc import Callable, Iterable

import torch

from playout.algorithms.base import Metrics, State
from playout.algorithms.buffers import Solution, SuccessBuffers
from playout.core.batch import Batch, take

Search = Callable[[Batch], Iterable[Solution]]
"""The solutions of a batch of one problem, best first. No more are asked for than the buffer holds."""

PROBLEMS_PER_UPDATE = 16


class BufferSearch:
    def __init__(self, search: Search, problems: Batch, buffers: SuccessBuffers) -> None:
        self.search, self.problems, self.buffers = search, problems, buffers
        self.searched = 0

    def update(self, rng: torch.Generator) -> Metrics:
        rows = range(len(self.buffers.solutions))[self.searched : self.searched + PROBLEMS_PER_UPDATE]
        for row in rows:
            for solution in self.search(take(self.problems, torch.tensor([row], device="cpu"))):
                self.buffers.offer(row, solution)
                if len(self.buffers.solutions[row]) >= self.buffers.capacity:
                    break
        self.searched += len(rows)
        return {"empty_buffers": self.buffers.empty_share}

    def state_dict(self) -> State:
        return {"searched": self.searched, "buffers": self.buffers.state_dict()}

    def load_state_dict(self, state: State) -> None:
        self.searched = state["searched"]
        self.buffers.load_state_dict(state["buffers"])
