"""Bayesian optimisation of an auxiliary reward (BoRL: Agarwal et al. 2019, arXiv 1902.07198)."""

from collections.abc import Callable

import torch

from playout.algorithms.auxiliary import AuxiliaryReward, set_weights, top_solutions, weights_of
from playout.algorithms.base import Metrics, State
from playout.algorithms.bayes import BayesianSearch
from playout.algorithms.buffers import Replays, SuccessBuffers

_RANDOM_TRIALS = 8


class RewardSearch:
    """An update is one trial: keep each buffer's top solutions under the proposed weights, and `judge` them.

    The first proposal is the reward as it is given. Between updates it has the best weights so far.
    """

    def __init__(
        self, reward: AuxiliaryReward, replays: Replays, judge: Callable[[SuccessBuffers], float], seed: int
    ) -> None:
        self.reward, self.replays, self.judge = reward, replays, judge
        self.search = BayesianSearch(
            reward.box, seed=seed, guesses=[weights_of(reward)], startup=_RANDOM_TRIALS
        )

    def update(self, rng: torch.Generator) -> Metrics:
        point = self.search.ask()
        set_weights(self.reward, point)
        value = self.judge(SuccessBuffers(top_solutions(self.replays, self.reward, rng)))
        self.search.tell(point, value)
        set_weights(self.reward, self.search.best.point)
        return {"return": value, "best_return": self.search.best.value}

    def state_dict(self) -> State:
        return self.search.state_dict()

    def load_state_dict(self, state: State) -> None:
        self.search.load_state_dict(state)
        if self.search.trials:
            set_weights(self.reward, self.search.best.point)
