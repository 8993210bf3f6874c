"""How an inlining policy learns: by cloning clang, from search, and by evolution strategies."""

import copy

import numpy as np
import torch
from torch import Tensor

from playout.algorithms.optimizer import Optimizer
from playout.algorithms.supervised import Supervised
from playout.core.backend import Backend
from playout.core.collectors import Rows, next_rows
from playout.core.types import Collector, Metrics, State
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


class Decisions(Collector[list[Tensor]]):
    """Minibatches of rows of some `lessons`, which it holds ready for the policy."""

    def __init__(self, policy: InlinePolicy, lessons: Lessons, seed: int) -> None:
        self.policy, self.seed = policy, seed
        self.hold(lessons)

    def hold(self, lessons: Lessons) -> None:
        self.lessons, self.count = lessons, len(lessons.advantages)
        self.inputs, self.prior = self.policy.prepare(lessons.values)
        advantages = torch.from_numpy(lessons.advantages).to(self.prior)
        self.advantages = advantages / advantages.abs().mean()

    def collect(self, step: int, rng: torch.Generator) -> list[Tensor]:
        return Rows(self.count, _ROWS, self.seed, _BATCHES).collect(step, rng)


class Search(Decisions):
    """Each update measures departures from the policy in some modules, and adds them to the lessons.

    This is policy iteration over an aggregated data set, after Ross and Bagnell 2014 (arXiv 1406.5979).
    """

    def __init__(self, policy: InlinePolicy, practice: Practice, seed: int) -> None:
        # With no prior, only these keep the policy sound on the calls that are too plain to be tried.
        super().__init__(policy, practice.heuristic.last(0 if policy.design.prior else _ANCHORS), seed)
        self.practice = practice

    def collect(self, step: int, rng: torch.Generator) -> list[Tensor]:
        train = self.practice.train
        rows = next_rows(len(train), MODULES_PER_UPDATE, self.seed, step).tolist()
        found = self.practice.lessons([train[row] for row in rows], self.policy.network(), rng.initial_seed())
        self.hold(join([self.lessons, *found]).last(_KEPT))
        return super().collect(step, rng)

    def close(self) -> None:
        self.practice.compiler.pool.close()

    def state_dict(self) -> State:
        values, advantages = map(torch.from_numpy, self.lessons)
        return {"values": values.clamp(1 - 2**31, 2**31 - 1).int(), "advantages": advantages}

    def load_state_dict(self, state: State) -> None:
        self.hold(Lessons(state["values"].long().numpy(), state["advantages"].numpy()))


class Imitation(Supervised):
    """Logistic regression on whether inlining paid, each decision weighted by how much was at stake."""

    def __init__(self, data: Decisions, updates: int, backend: Backend) -> None:
        super().__init__(Optimizer(data.policy, 3e-3, backend=backend, decay_over=updates + 1), self._loss)
        self.data = data

    def _step(self, rows: Tensor, step: int) -> Metrics:
        metrics = super()._step(rows, step)
        with torch.no_grad():
            for parameter in self.data.policy.parameters():
                parameter.mul_(1 - metrics["learning_rate"] * _DECAY / max(self.data.count, 1000) ** 0.5)
        return metrics | {"lessons": self.data.count}

    def _loss(self, rows: Tensor, step: int) -> dict[str, Tensor]:
        data, advantages = self.data, self.data.advantages[rows]
        margins = advantages.sign() * data.policy(data.inputs[rows], data.prior[rows])
        stakes = advantages.abs()
        loss = (stakes * torch.nn.functional.softplus(-margins)).mean()
        return {"loss": loss, "agreement": (stakes * (margins > 0)).sum() / stakes.sum()}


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
