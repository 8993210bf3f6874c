"""Minibatch descent on any loss over the rows of a data set."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, nn

from playout.algorithms.adam import AdamSettings
from playout.algorithms.base import Descent, Metrics, average, next_rows, total_loss
from playout.core.context import seeded_globals, without_dropout
from playout.core.distributed import own_rows, summed
from playout.parallel.ranks import ranks

Loss = Callable[[Tensor], dict[str, Tensor]]
"""Given row numbers, the means over those rows of a loss and of its diagnostics.

The terms named `loss` or `loss/...` are added up and minimised.
"""


class Supervised(Descent):
    """An update is `batches` optimiser steps, each on the next rows of an endless series of shuffled passes.

    With `dropout`, the module is in training mode during an update, and at no other time.
    """

    def __init__(
        self,
        module: nn.Module,
        adam: AdamSettings,
        loss: Loss,
        *,
        rows: int,
        batch_size: int,
        seed: int,
        batches: int = 1,
        dropout: bool = False,
    ) -> None:
        super().__init__(module, adam)
        self.loss, self.rows, self.batch_size = loss, rows, min(batch_size, rows)
        self.seed, self.batches, self.dropout = seed, batches, dropout

    def update(self, rng: torch.Generator) -> Metrics:
        first = self.updates * self.batches
        with seeded_globals(rng.initial_seed() + ranks().index):  # dropout takes no generator
            if self.dropout:
                self.module.train()
            try:
                metrics = average([self._learn(batch) for batch in range(first, first + self.batches)])
            finally:
                without_dropout(self.module)
        self.updates += 1
        return metrics

    def _learn(self, batch: int) -> Metrics:
        rows = next_rows(self.rows, self.batch_size, self.seed, batch)
        means: Metrics = defaultdict(float)
        for part in filter(len, own_rows(rows).split(self.adam.settings.micro_batch or len(rows))):
            terms, share = self.loss(part), len(part) / len(rows)
            (total_loss(terms) * (share * ranks().count)).backward()
            for name, term in terms.items():
                means[name] += term.item() * share
        return {**summed(means), **self.adam.step(self.updates)}
