"""The inverse model: a solution is trusted as far as the problem's description can be recovered from it.

q(x | a) is fitted by ascending log Σ_{a∈B} q(x | a). A policy finds short solutions the easiest to
write, whatever the problem says. q writes the same x for each of them, so it has no such bias, and
the solution that x describes is the one that predicts it best. It needs neither features nor gold.
"""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from playout.algorithms.optimizer import Optimizer
from playout.algorithms.supervised import Supervised
from playout.core.backend import Backend
from playout.core.buffers import SuccessBuffers, padded
from playout.core.collectors import Rows
from playout.core.types import Episodes
from playout.errors import InputError
from playout.nn.seq2seq import Seq2Seq, shifted

_WIDTH, _BATCH_SIZE, _LEARNING_RATE = 24, 24, 0.01


class InverseModel(nn.Module):
    """`context` [P, L] holds the tokens of the problems whose solutions are in `buffers`."""

    def __init__(self, context: Tensor, actions: int) -> None:
        super().__init__()
        self.context = nn.functional.pad(context, (0, 1)).cpu()  # the first 0 is the end token
        self.network = Seq2Seq(actions, int(context.max()) + 1, _WIDTH, autoregressive=True)

    def forward(self, buffers: SuccessBuffers, rows: list[int]) -> list[Tensor]:
        """log q(x | a) for each solution, by problem. These problems must have some."""
        device = self.network.bridge.weight.device
        counts, actions = padded([buffers.solutions[row] for row in rows])
        targets = self.context[rows].repeat_interleave(counts, 0).to(device)
        valid = shifted(targets) != 0
        steps = int(valid.sum(1).max())
        targets, valid = targets[:, :steps], valid[:, :steps]
        logits, _ = self.network.decode(self.network.encode(actions.to(device) + 1), shifted(targets))
        surprise = nn.functional.cross_entropy(logits.mT, targets, reduction="none")
        return [*(-surprise * valid).sum(1).split(counts.tolist())]


def fit_inverse(
    model: InverseModel, buffers: SuccessBuffers, seed: int, backend: Backend
) -> tuple[Rows, Supervised]:
    solved = [row for row, buffer in enumerate(buffers.solutions) if buffer]
    if not solved:
        raise InputError("no training problem has a solution for the inverse model to learn; raise --explore")

    def loss(rows: Tensor, step: int) -> dict[str, Tensor]:
        scores = model(buffers, [solved[row] for row in rows.tolist()])
        return {"loss": -pad_sequence(scores, batch_first=True, padding_value=-torch.inf).logsumexp(1).mean()}

    optimizer = Optimizer(model, _LEARNING_RATE, backend=backend)
    return Rows(len(solved), _BATCH_SIZE, seed), Supervised(optimizer, loss)


class InversePreference:
    """A fitted model's log q as an auxiliary reward, for an objective that learns from the buffers alone."""

    def __init__(self, model: InverseModel, buffers: SuccessBuffers) -> None:
        @cache  # buffers only grow, so a size names the content
        @torch.no_grad()
        def scores(row: int, size: int) -> Tensor:
            return model(buffers, [row])[0]  # alone, so that the rounding is the same after resuming

        self.buffers, self.scores = buffers, scores

    def __call__(self, rows: Tensor, episodes: Episodes) -> Tensor:
        sizes = ((row, len(self.buffers.solutions[row])) for row in rows.tolist())
        return torch.cat([self.scores(row, size) for row, size in sizes if size])
