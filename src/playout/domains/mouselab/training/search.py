"""BMPS as the engine sees it: a policy with no gradient, and a learner that searches for its weights."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from statistics import fmean
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from playout.algorithms.base import Metrics, State
from playout.algorithms.bayes import BayesianSearch
from playout.core.types import Episodes, Output, Scores
from playout.domains.mouselab.agent import Agent
from playout.domains.mouselab.env import Env
from playout.domains.mouselab.policies import NAMED, Policy
from playout.domains.mouselab.training.task import Seen

_RULED_OUT = -1e9


class BMPSPolicy(nn.Module):
    """Its logits are 0 for the actions that tie for the best, and rule out the others."""

    weights: Tensor

    def __init__(self, env: Env) -> None:
        super().__init__()
        self.env = env
        self.register_buffer("weights", torch.tensor(NAMED["myopic"].weights, dtype=torch.float64))

    @property
    def agent(self) -> Agent:
        return _agent(self.env, Policy(tuple(self.weights.tolist())))

    def begin(self, problems: Tensor) -> None:
        return None

    def step(self, memory: None, seen: Seen) -> tuple[Output, None]:
        best = self.agent.choices(seen.belief.cpu().numpy())[:, np.argsort(self.env.tree.numbers)]
        return Output(torch.from_numpy(~best).to(seen.belief.device) * _RULED_OUT), None

    def score(self, episodes: Episodes) -> Scores:
        return Scores.from_logits(self.step(None, episodes.flatten(episodes.obs))[0].logits, episodes)


_agent = lru_cache(maxsize=1)(Agent)


class WeightSearch:
    """Each update measures one set of weights, and leaves the best so far in `module`.

    The box is that of Callaway et al., with is_term counted in click costs. The weights that work
    lie in a thin slice of it, near zero, so the search runs in coordinates that widen that slice.
    """

    def __init__(
        self,
        module: BMPSPolicy,
        form: Literal["stop", "cost"],
        objective: Callable[[Policy], float],
        seed: int,
    ) -> None:
        self.module, self.form, self.objective = module, form, objective
        self.search = BayesianSearch(_BOXES[form], seed=seed, guesses=_GUESSES[form])

    def policy_at(self, point: Sequence[float]) -> Policy:
        env = self.module.env
        if self.form == "cost":
            return Policy.bmps([0, 0, *point[1:]], cost_weight=env.stop ** point[0])
        cost = fmean(env.costs[1:]) or 1.0
        return Policy.bmps([100 * cost * _widened(point[0]), _widened(point[1]), *point[2:]])

    def update(self, rng: torch.Generator) -> Metrics:
        point = self.search.ask()
        policy = self.policy_at(point)
        self.search.tell(point, value := self.objective(policy))
        self._adopt_best()
        return {"return": value} | {f"/weights/{name}": weight for name, weight in policy.named.items()}

    def state_dict(self) -> State:
        return self.search.state_dict()

    def load_state_dict(self, state: State) -> None:
        self.search.load_state_dict(state)
        self._adopt_best()

    def _adopt_best(self) -> None:
        if self.search.trials:
            self.module.weights.copy_(
                self.module.weights.new_tensor(self.policy_at(self.search.best.point).weights)
            )


def _widened(x: float) -> float:
    """From [-1, 1] onto itself: linear near zero, and logarithmic beyond a hundredth."""
    return math.sinh(x * math.asinh(100)) / 100


_ONE_CLICK = math.asinh(1) / math.asinh(100)
# The guesses are the myopic policy, and an even blend of the three features that is harder to please.
_BOXES = {"stop": [(-1.0, 1.0)] * 2 + [(0.0, 1.0)] * 3, "cost": [(0.0, 1.0)] * 4}
_GUESSES: dict[str, list[list[float]]] = {
    "stop": [[_ONE_CLICK, 0, 1, 0, 0], [2 * _ONE_CLICK, 0, 0.5, 0.5, 0.5]],
    "cost": [[0, 1, 0, 0], [0.4, 0.5, 0.5, 0.5]],
}
