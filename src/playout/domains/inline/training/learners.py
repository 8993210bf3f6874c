"""How an inlining policy learns: by cloning clang, from search, and by evolution strategies."""

import copy

import numpy as np
import torch
from torch import Tensor

from playout.algorithms.adam import AdamSettings
from playout.algorithms.base import Metrics, State, next_rows
from playout.algorithms.supervised import Supervised
from playout.core.vectors import set_vector
from playout.domains.inline.modules import Module
from playout.domains.inline.network import Network
from playout.domains.inline.training.policy import InlinePolicy
from playout.domains.inline.training.practice import Lessons, Practice, join

MODULES_PER_UPDATE = 12
_ROWS, _BATCHES = 256, 200
_ANCHORS = 4000
_DECAY = 200.0  # decoupled weight decay, over the root of the number of lessons
_KEPT = 100_000  # lessons; the older ones judged a worse policy


class Imitation(Supervised):
    """Logistic regression on whether inlining paid, each decision weighted by how much was at stake."""

    def __init__(self, policy: InlinePolicy, lessons: Lessons, updates: int, seed: int) -> None:
        adam = AdamSettings(learning_rate=3e-3, decay_over=updates + 1)
        super().__init__(policy, adam, self._loss, rows=1, batch_size=1, seed=seed, batches=_BATCHES)
        self.policy = policy
        self.study(lessons)

    def study(self, lessons: Lessons) -> None:
        self.lessons, self.rows = lessons, len(lessons.advantages)
        self.batch_size = min(_ROWS, self.rows)
        self.inputs, self.prior = self.policy.prepare(lessons.values)
        advantages = torch.from_numpy(lessons.advantages).to(self.prior)
        self.advantages = advantages / advantages.abs().mean()

    def _learn(self, batch: int) -> Metrics:
        metrics = super()._learn(batch)
        with torch.no_grad():
            for parameter in self.policy.parameters():
                parameter.mul_(1 - metrics["learning_rate"] * _DECAY / max(self.rows, 1000) ** 0.5)
        return metrics

    def _loss(self, rows: Tensor) -> dict[str, Tensor]:
        advantages = self.advantages[rows]
        margins = advantages.sign() * self.policy(self.inputs[rows], self.prior[rows])
        stakes = advantages.abs()
        loss = (stakes * torch.nn.functional.softplus(-margins)).mean()
        return {"loss": loss, "agreement": (stakes * (margins > 0)).sum() / stakes.sum()}


class Search(Imitation):
    """Each update measures departures from the policy in some modules, and then imitates all found so far.

    This is policy iteration over an aggregated data set, after Ross and Bagnell 2014 (arXiv 1406.5979).
    """

    def __init__(self, policy: InlinePolicy, practice: Practice, updates: int, seed: int) -> None:
        # With no prior, only these keep the policy sound on the calls that are too plain to be tried.
        anchors = practice.heuristic.last(0 if policy.design.prior else _ANCHORS)
        super().__init__(policy, anchors, updates, seed)
        self.practice = practice

    def update(self, rng: torch.Generator) -> Metrics:
        train = self.practice.train
        rows = next_rows(len(train), MODULES_PER_UPDATE, self.seed, self.updates).tolist()
        found = self.practice.lessons([train[row] for row in rows], self.policy.network(), rng.initial_seed())
        self.study(join([self.lessons, *found]).last(_KEPT))
        if not self.rows:
            self.updates += 1
            return {"lessons": 0}
        return super().update(rng) | {"lessons": self.rows}

    def state_dict(self) -> State:
        values, advantages = map(torch.from_numpy, self.lessons)
        return super().state_dict() | {
            "values": values.clamp(1 - 2**31, 2**31 - 1).int(),
            "advantages": advantages,
        }

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.study(Lessons(state["values"].long().numpy(), state["advantages"].numpy()))


class Savings:
    """The `Objective` of evolution strategies: the share of a module's cost that some weights save."""

    def __init__(self, policy: InlinePolicy, practice: Practice, batch_size: int) -> None:
        self.policy, self.practice, self.batch_size = policy, practice, batch_size

    def __call__(self, vectors: Tensor, seeds: list[int]) -> Tensor:
        scratch, train = copy.deepcopy(self.policy), self.practice.train
        trials: list[tuple[Module, Network]] = []
        for vector, seed in zip(vectors, seeds, strict=True):
            set_vector(scratch, vector)
            network, rows = (
                scratch.network(),
                np.random.default_rng(seed).integers(len(train), size=self.batch_size),
            )
            trials += [(train[row], network) for row in rows]
        returns = [
            torch.nan
            if outcome is None
            else 1 - (outcome.cost + 0.01) / (self.practice.defaults[module].cost + 0.01)
            for (module, _), outcome in zip(trials, self.practice.outcomes(trials), strict=True)
        ]
        return torch.tensor(returns).view(len(seeds), -1).mean(1)
