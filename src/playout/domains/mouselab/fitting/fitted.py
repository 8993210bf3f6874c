"""People who follow a fitted model: a row of parameters for each, from a table of fits."""

import numpy as np
import polars as pl

from playout.domains.mouselab.agent import Agent
from playout.domains.mouselab.config import COSTS, EnvConfig, PlayerConfig
from playout.domains.mouselab.env import TIE, Array, Env
from playout.domains.mouselab.env_files import Pricing
from playout.domains.mouselab.fitting.belief_features import BeliefFeatures
from playout.domains.mouselab.fitting.fit_tables import LEVELS, read_fits
from playout.domains.mouselab.fitting.models import (
    Model,
    TwoStage,
    agent_at,
    find_model,
    is_two_stage,
    policy_in,
)
from playout.domains.mouselab.kernels.two_stage import probabilities, room_for
from playout.domains.mouselab.people import decisions_of
from playout.domains.mouselab.policies import NAMED, SEARCH_LEVELS, Policy
from playout.errors import InputError, brief


class FittedModel:
    def __init__(
        self, name: str, model: Model, fits: pl.DataFrame, priced: Pricing, memory: float | None
    ) -> None:
        self.name, self.model, self.priced, self.memory = name, model, priced, memory
        self.env, self.policy, self.fits = priced(), policy_in(model), fits.filter(model=name)
        if self.fits.is_empty():
            known = ", ".join(fits["model"].unique(maintain_order=True))
            raise InputError(f"the fits have no model {name!r}; they have {known}")
        usable = LEVELS if self.policy and self.policy.searches else COSTS if self.policy else ()
        levels = [
            tuple((key, row[key]) for key in usable if row.get(key) is not None)
            for row in self.fits.iter_rows(named=True)
        ]
        self._levels = list(dict.fromkeys(levels))
        self._point = np.array([self._levels.index(each) for each in levels])

    def play(self, people: Array, truths: Array, rng: np.random.Generator) -> Array:
        """[N, n], the actions of the rows `people` [N] on the trials `truths` [N, n], padded with stops."""
        env, actions = self.env, np.full(truths.shape, self.env.stop, np.int16)
        for point in np.unique(self._point[people]):
            levels = dict(self._levels[point])
            agent = agent_at(levels, self.priced, self.policy, self.memory) if self.policy else None
            rows = np.flatnonzero(self._point[people] == point)
            beliefs, step = env.blank(len(rows)), 0
            while len(rows):
                below = self.probabilities(people[rows], beliefs, agent).cumsum(1)
                chosen = (below <= rng.random((len(rows), 1)) * below[:, -1:]).sum(1)
                actions[rows, step], going = chosen, chosen != env.stop
                rows, beliefs, nodes, step = rows[going], beliefs[going], chosen[going], step + 1
                beliefs[np.arange(len(rows)), nodes] = truths[rows, nodes]
                beliefs[:, -1] = nodes if agent and agent.env.distance_cost else 0
        return actions

    def probabilities(self, people: Array, beliefs: Array, agent: Agent | None) -> Array:
        """[N, n + 1]. The `agent` is that of these people's point of the grid."""
        distinct, belief = np.unique(beliefs, axis=0, return_inverse=True)
        scores = agent.scores(distinct) if agent else None
        if isinstance(self.model, TwoStage):
            own = self.model.own_terms(BeliefFeatures(self.env, distinct))
            design = self.model.design(BeliefFeatures(self.env, distinct), own, scores)
            values = [self._values(name, name in design.signed)[people] for name in design.places]
            x, probs = design.vectors(np.column_stack(values)), np.zeros(beliefs.shape)
            probabilities(design.terms, room_for(design.terms, x), belief, x, probs)
            return probs
        legal = self.env.legal(beliefs)
        chance = legal / legal.sum(1, keepdims=True)
        if scores is None or self.model == NAMED["random"]:
            return chance
        temperature, lapse = (self._values(name)[people, None] for name in ("temperature", "lapse"))
        gaps = (scores - scores.max(1, keepdims=True))[belief]
        weights = np.exp(np.where(gaps >= -TIE, 0, gaps) / np.maximum(temperature, 1e-100))
        return (1 - lapse) * weights / weights.sum(1, keepdims=True) + lapse * chance

    def _values(self, name: str, signed: bool = False) -> Array:
        if name not in self.fits or self.fits[name].has_nulls():
            raise InputError(f"the fits should give {name} in every row of {self.name}")
        values = self.fits[name].to_numpy()
        low, high = -np.inf if signed or name.startswith("theta_") else 0, 1 if name == "lapse" else np.inf
        if len(wrong := values[~(np.isfinite(values) & (low <= values) & (values <= high))]):
            raise InputError(f"the fits give {self.name} a {name} of {wrong[0]:g}; expected {low} to {high}")
        return values


def fitted_model(config: PlayerConfig, priced: Pricing, memory: float | None) -> FittedModel | None:
    """None if the settings ask for a plain policy."""
    assert isinstance(config, EnvConfig)
    if config.fits is None:
        if is_two_stage(config.policy):
            raise InputError(
                f"{brief(config.policy)} is a two-stage model; give its parameters as --fits FILE"
            )
        return None
    if given := [name for name in SEARCH_LEVELS if getattr(config, name) is not None]:
        raise InputError(f"{given[0]} and fits contradict each other; a fitted model has its own parameters")
    return FittedModel(
        config.policy, find_model(config.policy, config), read_fits(config.fits), priced, memory
    )


def returns_of(env: Env, actions: Array, truths: Array, seed: int) -> Array:
    """[N], at the task's own costs, whatever a model takes them to be."""
    beliefs, taken, trials = decisions_of(env, actions, truths)
    agent, stops = Agent(env, Policy.weighing(cost=1)), taken == env.stop
    spent = np.bincount(trials, agent.scores(beliefs)[np.arange(len(taken)), taken])
    return agent.play(beliefs[stops], 1, seed, firsts=taken[stops], truths=truths).returns[:, 0] - spent
