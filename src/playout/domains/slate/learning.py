"""What slates add to the engine's learners."""

from collections.abc import Callable
from dataclasses import replace

import torch

from playout.algorithms.base import Learner, Metrics, Practice, State
from playout.algorithms.group import GroupReinforce
from playout.algorithms.ppo import PPO
from playout.domains.slate.data.requests import Requests

_PAIRS = 1_000_000  # of a step and a candidate, scored at once


def episodes_at_once(practice: Practice) -> int:
    requests: Requests = practice.problems
    return max(_PAIRS // int(requests.length.max() * requests.count.max()), 1)


class Logging:
    """A learner that also reports the figures that `more` derives from its own."""

    def __init__(self, learner: Learner, more: Callable[[Metrics], Metrics]) -> None:
        self.learner, self.more = learner, more

    def update(self, rng: torch.Generator) -> Metrics:
        metrics = self.learner.update(rng)
        return metrics | self.more(metrics)

    def state_dict(self) -> State:
        return self.learner.state_dict()

    def load_state_dict(self, state: State) -> None:
        self.learner.load_state_dict(state)


def rl_scalars(metrics: Metrics) -> Metrics:
    """The learner's figures under the names that Baidu's code gives them."""
    losses = [value for name, value in metrics.items() if name.partition("/")[0] == "loss"]
    theirs = {"first_q": "rl_1st_Q", "loss/response": "env_loss", "loss/credit": "credit_loss"}
    renamed = {name: metrics[ours] for ours, name in theirs.items() if ours in metrics}
    if not losses:  # evolution strategies have none
        return {}
    return {"rl_reward": metrics["return"] / metrics["length"], "rl_loss": sum(losses), **renamed}


class Cooling(Logging):
    """Lowers a learner's entropy bonus from `first` to its own, quadratically over `steps` updates.

    A large bonus keeps the policy trying close alternatives while it learns, and a small one lets it settle.
    """

    def __init__(self, learner: PPO | GroupReinforce, first: float, steps: int) -> None:
        super().__init__(learner, lambda _: {"entropy_weight": learner.settings.entropy})
        self.cooled, self.first, self.last, self.steps = learner, first, learner.settings.entropy, steps

    def update(self, rng: torch.Generator) -> Metrics:
        weight = self.last + (self.first - self.last) * (1 - self.cooled.updates / self.steps) ** 2
        self.cooled.settings = replace(self.cooled.settings, entropy=weight)
        return super().update(rng)
