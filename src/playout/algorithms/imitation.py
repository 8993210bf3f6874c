"""Learning from episodes that someone else played: demonstrations, and pairs of which one is preferred."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from playout.algorithms.optimizer import Optimizer, evenly
from playout.core.types import Algorithm, Episodes, Metrics, Scores


@dataclass
class SFT(Algorithm[Episodes]):
    """Supervised fine-tuning: the cross-entropy of the actions, averaged over all steps of the batch."""

    optimizer: Optimizer

    stored = ("optimizer",)

    def update(self, batch: Episodes, step: int, rng: torch.Generator) -> Metrics:
        return self.optimizer.descend(batch, lambda scores, rows: {"loss": -scores.logprobs}, step)


@dataclass
class DPO(Algorithm[Episodes]):
    """Direct preference optimisation (Rafailov et al. 2023, arXiv 2305.18290).

    Each chosen episode is followed by its rejected one, and the optimiser keeps the two `together`.
    An episode's implicit reward is β·(log π − log ρ), and a pair's loss is −log σ of their difference.
    """

    optimizer: Optimizer
    reference: Callable[[Episodes], Scores]
    beta: float = 0.1

    stored = ("optimizer",)

    def update(self, batch: Episodes, step: int, rng: torch.Generator) -> Metrics:
        reference, weights = self.optimizer.scores(batch, self.reference).logprobs, evenly(batch)

        def terms(scores: Scores, rows: Tensor) -> dict[str, Tensor]:
            chosen, rejected = (self.beta * (scores.logprobs - reference[rows]).sum(1)).view(-1, 2).T
            margin = chosen - rejected
            by_pair = {"loss": -torch.nn.functional.logsigmoid(margin), "accuracy": (1 + margin.sign()) / 2}
            by_pair |= {"margin": margin, "chosen_reward": chosen, "rejected_reward": rejected}
            return {name: x.repeat_interleave(2)[:, None] * weights[rows] for name, x in by_pair.items()}

        return self.optimizer.descend(batch, terms, step)
