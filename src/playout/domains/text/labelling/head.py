"""A linear reward on fixed features, with a posterior that says which questions are worth asking.

A labeller picks response i with probability softmax(r)ᵢ, where r = w·x and w has a normal prior. The fit
is the posterior's mode, and its covariance is Laplace's approximation. Everything is in float64 on the CPU.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from scipy.optimize import minimize
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

_FOLDS = 5


class Choices(NamedTuple):
    """Q questions of up to N responses."""

    features: Tensor
    """[Q, N, D], less the mean of each question's own."""
    offered: Tensor
    """[Q, N]: which responses there are."""
    target: Tensor
    """[Q, N]: 1 for the best response, or an equal share for each if they are about the same."""

    @classmethod
    def of(cls, features: Sequence[Tensor], best: Sequence[int | None]) -> "Choices":
        table = pad_sequence([x.double() - x.double().mean(0) for x in features], batch_first=True)
        offered = torch.arange(table.shape[1]) < torch.tensor([len(x) for x in features])[:, None]
        target = offered.double() / offered.sum(1, keepdim=True)
        for row, index in enumerate(best):
            if index is not None:
                target[row] = torch.arange(table.shape[1]) == index
        return cls(table, offered, target)

    def take(self, rows: Tensor) -> "Choices":
        return Choices(*(part[rows] for part in self))

    def logits(self, weights: Tensor) -> Tensor:
        return (self.features @ weights).masked_fill(~self.offered, torch.finfo(torch.float64).min)

    def hits(self, weights: Tensor) -> Tensor:
        """The chance of picking the best response, with ties broken at random."""
        logits = self.logits(weights)
        top = logits == logits.max(1, keepdim=True).values
        return (self.target * top).sum(1) / top.sum(1)


class Head:
    """Under the prior, every feature counts alike, and the rewards within a question have variance 1."""

    def __init__(self, choices: Choices) -> None:
        self.choices = choices
        variance = choices.features[choices.offered].square().mean(0)
        self.scale = (variance + 1e-3 * variance.mean() + 1e-30).mul(len(variance)).rsqrt()
        """The prior deviation of each weight."""

        def objective(flat: object) -> tuple[float, object]:
            z = torch.as_tensor(flat)
            logs = choices.logits(z * self.scale).log_softmax(1)
            slope = (logs.exp() - choices.target).flatten() @ choices.features.flatten(0, 1)
            return float(z @ z / 2 - (choices.target * logs).sum()), (z + slope * self.scale).numpy()

        mode = minimize(objective, [0.0] * len(variance), jac=True, method="L-BFGS-B").x
        self.weights = torch.as_tensor(mode) * self.scale

    def information(self, questions: Choices) -> Tensor:
        """The nats that an answer to each is expected to tell about the weights: ½ log det(I + Σ F).

        F is the answer's Fisher information. So a question is worth asking if its answer is in doubt
        because the weights are, and not because its responses are alike.
        """
        factors = self._fisher_factors(questions)
        whitened = torch.linalg.solve_triangular(self._precision_root, factors.flatten(0, 1).T, upper=False)
        rows = whitened.T.reshape(factors.shape)
        return (torch.eye(factors.shape[1]) + rows @ rows.mT).logdet() / 2

    @cached_property
    def _precision_root(self) -> Tensor:
        rows = self._fisher_factors(self.choices).flatten(0, 1)
        return torch.linalg.cholesky(torch.eye(len(self.scale)) + rows.T @ rows)

    def _fisher_factors(self, questions: Choices) -> Tensor:
        """A [N, D] matrix A for each question, where F = AᵀA in the prior's units."""
        chances = questions.logits(self.weights).softmax(1)[..., None]
        centred = questions.features - (chances * questions.features).sum(1, keepdim=True)
        return chances.sqrt() * centred * self.scale


def cross_validated(choices: Choices, groups: Tensor, among: int | None = None) -> Tensor:
    """`hits` for every question, by a head that has seen none of its group, and only the first `among`."""
    folds, found = groups % _FOLDS, choices.hits(torch.zeros_like(choices.features[0, 0]))
    early = torch.arange(len(folds)) < (len(folds) if among is None else among)
    for fold in folds.unique():
        if (seen := early & (folds != fold)).any():
            found[folds == fold] = choices.take(folds == fold).hits(Head(choices.take(seen)).weights)
    return found
