"""Minibatch descent on any loss over the rows of a data set."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from playout.algorithms.optimizer import Optimizer, average, total_loss
from playout.core.backend import seeded_globals, without_dropout
from playout.core.types import Algorithm, Metrics

Loss = Callable[[Tensor, int], dict[str, Tensor]]
"""Given row numbers and the update's number, the means over those rows of a loss and of its diagnostics."""


@dataclass
class Supervised(Algorithm[list[Tensor]]):
    """One optimiser step for each minibatch of row numbers."""

    optimizer: Optimizer
    loss: Loss
    dropout: bool = False
    """Put the module in training mode during an update, and at no other time."""
    micro_batch: int | None = None
    """The most rows to differentiate at once."""

    stored = ("optimizer",)

    def update(self, batch: list[Tensor], step: int, rng: torch.Generator) -> Metrics:
        optimizer = self.optimizer
        with seeded_globals(rng.initial_seed() + optimizer.backend.ranks.index):  # dropout takes no generator
            if self.dropout:
                optimizer.module.train()
            try:
                return average([self._step(rows, step) for rows in batch])
            finally:
                without_dropout(optimizer.module)

    def _step(self, rows: Tensor, step: int) -> Metrics:
        backend = self.optimizer.backend
        means: Metrics = defaultdict(float)
        for part in filter(len, backend.own_rows(rows).split(self.micro_batch or len(rows))):
            terms, share = self.loss(part, step), len(part) / len(rows)
            (total_loss(terms) * (share * backend.ranks.count)).backward()
            for name, term in terms.items():
                means[name] += term.item() * share
        return backend.ranks.summed(means) | self.optimizer.step(step)
