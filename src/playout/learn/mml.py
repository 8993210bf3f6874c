"""Maximum marginal likelihood over buffers of successful episodes (Guu et al. 2017, arXiv 1704.07926).

For each problem with a buffer B it ascends log Σ_{a∈B} π(a). The gradient is
Σ_a c_a·∇log π(a) with c = softmax(log π) over B, so the policy is free to settle on
whichever solutions it can explain most easily. The sum is exact: every solution is replayed,
which takes a task that answers the same actions in the same way.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from playout.core.batch import count_rows, take
from playout.core.choose import Forced
from playout.core.rollout import rollout
from playout.core.types import Episodes, Scores
from playout.learn.adam import AdamSettings
from playout.learn.base import GradientLearner, Metrics, Practice, State
from playout.learn.buffers import Solutions, SuccessBuffers, succeeded
from playout.runtime.errors import InputError


@dataclass(frozen=True, kw_only=True)
class MMLSettings:
    samples: int = 0
    """Episodes to sample for each problem in each update, in search of more solutions."""
    capacity: int = 10
    entropy: float = 0.0


class MML(GradientLearner):
    def __init__(
        self,
        practice: Practice,
        adam: AdamSettings,
        settings: MMLSettings,
        solutions: Solutions | None = None,
    ) -> None:
        super().__init__(practice, adam)
        self.settings = settings
        count = count_rows(practice.problems)
        self.buffers = SuccessBuffers([[]] * count if solutions is None else solutions, settings.capacity)
        if len(self.buffers.solutions) != count:
            raise InputError(f"expected solutions for each of {count} problems, found {len(solutions or ())}")
        if self.buffers.empty_share == 1 and not settings.samples:
            raise InputError(
                "mml was given no solution, so samples_per_problem should be 1 or more to find some"
            )

    def update(self, rng: torch.Generator) -> Metrics:
        rows, played = self.practice.rows(self.updates), None
        if self.settings.samples:
            played = self.practice.play(rows, self.settings.samples, rng)
            self.buffers.add(rows, played)
        counts, actions = self.buffers.gather(rows)
        metrics = self._learn(self._replay(rows, counts, actions, rng)) if len(actions) else {}
        return self.finish(played) | metrics | {"empty_buffers": self.buffers.empty_share}

    def _replay(self, rows: Tensor, counts: Tensor, actions: Tensor, rng: torch.Generator) -> Episodes:
        practice, choose = self.practice, Forced(actions.to(rng.device), self.practice.temperature)
        problems = take(practice.problems, rows)
        advice = "mml needs right solutions, and a task in which the same actions always end the same way"
        try:
            replayed = rollout(
                practice.task,
                practice.policy,
                problems,
                rng=rng,
                choose=choose,
                samples=counts,
                reward=practice.reward,
            )
        except InputError as error:
            raise InputError(f"a solution could not be replayed ({error}); {advice}") from error
        failed = ~succeeded(replayed) | (replayed.lengths != (choose.actions >= 0).sum(1))
        if failed.any():
            first = int(failed.nonzero()[0])
            solution = [action for action in actions[first].tolist() if action >= 0]
            problem = int(rows[int(replayed.problem[first])])
            raise InputError(f"the actions {solution} do not solve training problem {problem}; {advice}")
        return replayed

    def _learn(self, episodes: Episodes) -> Metrics:
        logprobs = episodes.logprobs.sum(1)
        marginals = _logsumexp_by_problem(logprobs, episodes.problem)
        weights = (logprobs - marginals[episodes.problem]).exp()[:, None]
        solved = episodes.problem.unique()

        def terms(scores: Scores, rows: Tensor) -> dict[str, Tensor]:
            found = {"loss/policy": -weights[rows] * scores.logprobs, "entropy": scores.entropy.detach()}
            bonus = self.settings.entropy
            return found | {"loss/entropy": -bonus * scores.entropy} if bonus else found

        return {"buffer_probability": marginals[solved].exp().mean().item()} | self.descend(
            episodes, terms, len(solved)
        )

    def state_dict(self) -> State:
        return {**super().state_dict(), "buffers": self.buffers.state_dict()}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.buffers.load_state_dict(state["buffers"])


def _logsumexp_by_problem(x: Tensor, problem: Tensor) -> Tensor:
    """[B] to [P], for a sorted `problem`."""
    place = torch.arange(len(x), device=x.device) - torch.searchsorted(problem, problem)
    table = x.new_full((int(problem[-1]) + 1, int(place.max()) + 1), -torch.inf)
    table[problem, place] = x
    return table.logsumexp(1)
