"""The action sequences known to solve each problem."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from playout.core.types import Episodes

Solutions = Sequence[Iterable[Sequence[int]]]
"""For each problem, any number of action sequences that solve it."""


def succeeded(episodes: Episodes) -> Tensor:
    """Bool [B]. An episode is a success if its return is above zero."""
    return episodes.returns > 0


class SuccessBuffers:
    """Distinct solutions by problem. All that are given are kept; found ones fill up to `capacity`."""

    def __init__(self, solutions: Solutions, capacity: int) -> None:
        self.capacity = capacity
        self.solutions = [list(dict.fromkeys(tuple(map(int, s)) for s in known)) for known in solutions]

    @property
    def empty_share(self) -> float:
        return self.solutions.count([]) / len(self.solutions)

    def add(self, rows: Tensor, episodes: Episodes) -> None:
        """Keep the successes among `episodes`, which played the problems `rows`."""
        won = episodes.select(succeeded(episodes).nonzero()[:, 0])
        owners = rows[won.problem.cpu()].tolist()
        for owner, actions, length in zip(owners, won.actions.tolist(), won.lengths.tolist(), strict=True):
            buffer, solution = self.solutions[owner], tuple(actions[:length])
            if len(buffer) < self.capacity and solution not in buffer:
                buffer.append(solution)

    def gather(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """How many solutions each problem in `rows` has, [P], and all of them, [B, T] padded with -1."""
        buffers = [self.solutions[row] for row in rows.tolist()]
        flat = [solution for buffer in buffers for solution in buffer]
        longest = max(map(len, flat), default=0)
        padded = [solution + (-1,) * (longest - len(solution)) for solution in flat]
        return rows.new_tensor([len(buffer) for buffer in buffers]), rows.new_tensor(padded).view(
            len(flat), longest
        )

    def state_dict(self) -> dict[str, Tensor]:
        counts, actions = self.gather(torch.arange(len(self.solutions), device="cpu"))
        return {"counts": counts, "actions": actions}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.solutions = [
            [tuple(action for action in padded if action >= 0) for padded in buffer.tolist()]
            for buffer in state["actions"].split(state["counts"].tolist())
        ]
