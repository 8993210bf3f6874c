"""The learner for every objective over success buffers. `weights.py` holds the objectives.

An update samples in search of more solutions, weighs each solution in its problems' buffers,
and takes one step. The sum over a buffer is exact unless the settings ask for fewer terms.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

from playout.algorithms import weights
from playout.algorithms.adam import AdamSettings
from playout.algorithms.base import GradientLearner, Metrics, Practice, State
from playout.algorithms.buffers import Replays, SuccessBuffers
from playout.algorithms.weights import Candidates
from playout.core.choose import Greedy
from playout.core.episodes import join, sequences
from playout.core.types import Episodes, Scores
from playout.errors import InputError
from playout.parallel.ranks import ranks


@dataclass(frozen=True, kw_only=True)
class BufferSettings:
    objective: Literal["iml", "raml", "mml", "mapo"]
    samples: int = 0
    """Episodes to sample for each problem in each update."""
    add_greedy: bool = False
    """Also try the policy's greedy episode for a place in the buffer."""
    entropy: float = 0.0
    raml_temperature: float = 0.2
    buffer_draws: int | None = None
    """Learn from this many draws from each buffer, in place of all of it."""
    buffer_top: int | None = None
    """Learn from only this many of each buffer's heaviest solutions."""


class Lesson(NamedTuple):
    """The episodes of an update, by problem."""

    episodes: Episodes
    buffered: Tensor
    """Bool [B]. The others were sampled just now."""
    preference: Tensor
    """[B], the auxiliary reward."""

    @classmethod
    def of(cls, episodes: Episodes) -> Self:
        """With every episode buffered, and none preferred."""
        return cls(episodes, torch.ones_like(episodes.truncated), torch.zeros_like(episodes.bootstrap))

    @property
    def problems(self) -> int:
        """How many have an episode here."""
        return len(self.episodes.problem.unique())

    def candidates(self, logprobs: Tensor) -> Candidates:
        episodes = self.episodes
        return Candidates(episodes.problem, logprobs, episodes.returns, self.buffered, self.preference)


class BufferLearner(GradientLearner):
    """`prefer` gives an auxiliary reward, [B], from the rows of an update's problems and its episodes."""

    def __init__(
        self,
        practice: Practice,
        adam: AdamSettings,
        settings: BufferSettings,
        buffers: SuccessBuffers,
        prefer: Callable[[Tensor, Episodes], Tensor] | None = None,
    ) -> None:
        super().__init__(practice, adam)
        self.settings, self.buffers, self.prefer = settings, buffers, prefer
        self.replays = Replays(practice, buffers)
        if buffers.empty_share == 1 and not settings.samples:
            raise InputError(
                f"{settings.objective} was given no solution, so samples_per_problem should be 1 or more "
                "to find some"
            )

    def update(self, rng: torch.Generator) -> Metrics:
        rows = self.practice.rows(self.updates)
        played = collect(self.replays, rows, self.settings.samples, self.settings.add_greedy, rng)
        lesson = self._lesson(rows, played, rng)
        metrics = {} if lesson is None else self._learn(lesson, rng)
        return self.finish(played) | metrics | {"empty_buffers": self.buffers.empty_share}

    def weigh(self, found: Candidates) -> Tensor:
        match self.settings.objective:
            case "iml":
                return weights.iml(found)
            case "raml":
                return weights.raml(found, self.settings.raml_temperature)
            case "mml":
                return weights.mml(found)
            case "mapo":
                return weights.mapo(found, self.settings.samples)

    def likelihoods(self, episodes: Episodes) -> Tensor:
        """log π of each episode, [B]."""
        return self.logprobs(self.practice.policy.score, episodes).sum(1)

    def _lesson(self, rows: Tensor, played: Episodes | None, rng: torch.Generator) -> Lesson | None:
        if (episodes := self.replays(rows, rng)) is None:
            return None
        lesson = Lesson.of(episodes)
        if played is not None and len(outside := self._outside(rows, played)):
            problem, order = torch.cat([episodes.problem, outside.problem]).sort(stable=True)
            both = replace(join([episodes, outside], episodes.problems).select(order), problem=problem)
            lesson = Lesson.of(both)._replace(buffered=order < len(episodes))
        return lesson._replace(preference=self.prefer(rows, lesson.episodes)) if self.prefer else lesson

    def _outside(self, rows: Tensor, played: Episodes) -> Episodes:
        """The samples outside the buffers that the objective gives weight: for RAML, each distinct one."""
        objective = self.settings.objective
        paid = (played.returns != 0) & (objective == "mapo")
        played = played.select((paid | (objective == "raml")).nonzero()[:, 0])
        buffers = [self.buffers.solutions[row] for row in rows.tolist()]
        samples = enumerate(zip(played.problem.tolist(), sequences(played), strict=True))
        kept = {
            (problem, actions) if objective == "raml" else index: index
            for index, (problem, actions) in samples
            if actions not in buffers[problem]
        }
        return played.select(played.problem.new_tensor([*kept.values()]))

    def _learn(self, lesson: Lesson, rng: torch.Generator) -> Metrics:
        """The pass that learns also gives the weights, unless it is to see only a part of the episodes."""
        settings, episodes = self.settings, lesson.episodes
        found, weight = None, None
        if (
            settings.buffer_top
            or settings.buffer_draws
            or self.adam.settings.micro_batch
            or ranks().count > 1
        ):
            found = lesson.candidates(self.likelihoods(episodes))
            episodes, weight = self._thin(episodes, found, rng)

        def terms(scores: Scores, rows: Tensor) -> dict[str, Tensor]:
            nonlocal found, weight
            if weight is None:
                found = lesson.candidates(scores.logprobs.detach().sum(1))
                weight = self.weigh(found).detach()
            losses = {"loss/policy": -weight[rows, None] * scores.logprobs}
            bonus = {"loss/entropy": -settings.entropy * scores.entropy} if settings.entropy else {}
            return losses | {"entropy": scores.entropy.detach()} | bonus

        metrics = self.descend(episodes, terms, lesson.problems)
        assert found is not None
        return {
            "buffer_probability": found.logprobs[found.buffered].exp().sum().item() / lesson.problems
        } | metrics

    @torch.no_grad()
    def _thin(self, episodes: Episodes, found: Candidates, rng: torch.Generator) -> tuple[Episodes, Tensor]:
        """The episodes that are left after `buffer_top` and `buffer_draws`, and their weights."""
        top, draws, weight = self.settings.buffer_top, self.settings.buffer_draws, self.weigh(found)
        weight = weights.heaviest(found, weight, top) if top else weight
        weight = weights.drawn(found, weight, draws, rng) if draws else weight
        used = weight.nonzero()[:, 0]
        return (episodes.select(used), weight[used]) if top or draws else (episodes, weight)

    def state_dict(self) -> State:
        return {**super().state_dict(), "buffers": self.buffers.state_dict()}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.buffers.load_state_dict(state["buffers"])
        self.replays.forget()


def collect(
    replays: Replays, rows: Tensor, samples: int, greedy: bool, rng: torch.Generator
) -> Episodes | None:
    """Play the problems `rows` and buffer the successes. Return the sampled episodes, if there are any."""
    practice, played = replays.practice, None
    if greedy:
        replays.buffers.add(rows, practice.play(rows, 1, rng, Greedy()))
    if samples:
        played = practice.play(rows, samples, rng)
        replays.buffers.add(rows, played)
    return played
