"""Models of people's clicks: a policy with noise, or a two-stage model that is named by its parts.

The parts are those of Callaway et al. 2022, "Rational use of cognitive resources in human planning".
docs/mouselab-models.md defines them, and says where they depart from that paper.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from playout.domains.mouselab.agent import Agent
from playout.domains.mouselab.config import COSTS, EnvConfig
from playout.domains.mouselab.env import Array
from playout.domains.mouselab.env_files import Pricing
from playout.domains.mouselab.fitting.belief_features import BeliefFeatures
from playout.domains.mouselab.kernels import two_stage as kernel
from playout.domains.mouselab.kernels.two_stage import Terms
from playout.domains.mouselab.policies import NAMED, Policy, find_policy
from playout.errors import FAILURES, InputError, brief, describe
from playout.io.objects import import_object, names_object

_WEIGHED: dict[str, Callable[[BeliefFeatures], Array]] = {
    "best": lambda features: features.quality_ev,
    "depth": lambda features: features.depth,
    "breadth": lambda features: -features.depth,
    "expand": lambda features: features.parent_shown,
    "satisfice": lambda features: features.term_reward,
    "gap": lambda features: features.gap,
    "prob_best": lambda features: features.prob_best,
}
_THRESHOLDS = {"prob_better": kernel.BETTER, "prune": kernel.PRUNE, "limit": kernel.LIMIT}
_VALUED = ("optimal", "myopic")
PARTS = (*_WEIGHED, *_THRESHOLDS, *_VALUED, "stop")

Levels = Mapping[str, float]
"""A point of a model's grid: some of the costs, or a forward search's aspiration and pruning."""


@dataclass(frozen=True)
class Design:
    """A two-stage model on some beliefs."""

    terms: Terms
    places: dict[str, int]
    """Where each parameter stands in the kernels' vectors."""
    signed: frozenset[str]
    """The weights of a user's terms, which may be negative."""

    def vectors(self, values: Array) -> Array:
        """[P, K] for the kernels, from a column for each of `places`."""
        size = kernel.WEIGHTS + self.terms.select.shape[2] + self.terms.stop.shape[1]
        vectors = np.zeros((len(values), size))
        vectors[:, list(self.places.values())] = values
        return vectors


@dataclass(frozen=True)
class TwoStage:
    parts: frozenset[str]
    functions: tuple[tuple[str, Callable[[BeliefFeatures], Any]], ...]
    """The user's own parts, by name."""

    @property
    def policy(self) -> Policy | None:
        """The one whose scores are its Q."""
        return next((NAMED[name] for name in _VALUED if name in self.parts), None)

    def own_terms(self, features: BeliefFeatures) -> dict[str, Array]:
        """What the user's functions make of `features`, which they are free to spoil."""
        terms: dict[str, Array] = {}
        for name, function in self.functions:
            for key, term in _called(name, function, features).items():
                if key in (*PARTS, "q", "q_stop", *terms):
                    raise InputError(f"{name} returns a term named {key!r}, which is taken; rename it")
                terms[key] = term
        return terms

    def design(self, features: BeliefFeatures, own: dict[str, Array], scores: Array | None) -> Design:
        """From its `own_terms`, and the `scores` [B, n + 1] of its policy if it has one."""
        legal = features._env.legal(features._beliefs)[:, :-1]
        unused, places = np.zeros((len(legal), 0)), {"lapse": kernel.LAPSE}
        found = {f"beta_{name}": term(features) for name, term in _WEIGHED.items() if name in self.parts}
        found |= {f"beta_{name}": term for name, term in own.items()}
        if scores is None:
            found["theta_stop"] = np.ones(len(legal))
        else:
            found["beta_q"], places["beta_q_stop"] = scores[:, :-1] - scores[:, -1:], kernel.Q_STOP
        select = {name: np.where(legal, term, 0.0) for name, term in found.items() if term.ndim == 2}
        stop = {name: term for name, term in found.items() if term.ndim == 1}
        places |= {name: place for place, name in enumerate([*select, *stop], kernel.WEIGHTS)}
        for name, place in _THRESHOLDS.items():
            places |= {f"beta_{name}": place, f"theta_{name}": place + 1} if name in self.parts else {}
        arrays = (
            np.stack([*select.values()], 2) if select else np.zeros((*legal.shape, 0)),
            np.stack([*stop.values()], 1) if stop else unused,
            select.get("beta_q", unused),
            features.quality_ev if "prune" in self.parts else unused,
            features.depth if "limit" in self.parts else unused,
            *(features._reaching if "prob_better" in self.parts else (unused, unused)),
        )
        terms = Terms(legal.copy(), *(np.ascontiguousarray(array, float) for array in arrays))
        return Design(terms, places, frozenset(f"beta_{name}" for name in own))


Model = Policy | TwoStage


def is_two_stage(name: str) -> bool:
    """A policy's name, file or run comes first."""
    spelled = name.replace("-", "_")
    joined = "+" in name or spelled in PARTS or names_object(name)
    return joined and spelled not in NAMED and not Path(name).exists()


def find_model(name: str, task: EnvConfig) -> Model:
    if not is_two_stage(name):
        return find_policy(name, task)
    words = name.split("+")
    parts = frozenset(word.replace("-", "_") for word in words if not names_object(word))
    if unknown := sorted(parts.difference(PARTS)):
        raise InputError(f"{name} has no part {unknown[0]!r}; expected {', '.join(PARTS)} or FILE.py:NAME")
    for rivals in (_VALUED, ("depth", "breadth")):
        if parts.issuperset(rivals):
            raise InputError(f"{name}: {' and '.join(rivals)} contradict each other; give one of them")
    if parts.intersection(_VALUED) and "stop" not in parts:
        raise InputError(f"{name}: optimal and myopic take more parts only with +stop, as in {name}+stop")
    return TwoStage(parts, tuple((word, import_object(word)) for word in words if names_object(word)))


def policy_in(model: Model) -> Policy | None:
    return model.policy if isinstance(model, TwoStage) else model


def agent_at(levels: Levels, priced: Pricing, policy: Policy, memory: float | None) -> Agent:
    env = priced(**{name: level for name, level in levels.items() if name in COSTS})
    searching: dict[str, Any] = {name: level for name, level in levels.items() if name not in COSTS}
    return Agent(env, replace(policy, **searching), memory=memory)


def joined(designs: Sequence[Design]) -> Design:
    """One for the beliefs of several conditions, whose trees may differ in size."""
    if any(design.places != designs[0].places for design in designs):
        raise InputError("a model's function should return the same terms in every condition")
    columns = []
    for name, arrays in zip(Terms._fields, zip(*(each.terms for each in designs), strict=True), strict=True):
        width, mode = max(x.shape[1] for x in arrays), "edge" if name in ("sums", "reaching") else "constant"
        pads = ([(0, 0), (0, width - x.shape[1]), (0, 0)][: x.ndim] for x in arrays)
        columns.append(np.concatenate([np.pad(x, pad, mode) for x, pad in zip(arrays, pads, strict=True)]))  # type: ignore[call-overload]
    return replace(designs[0], terms=Terms(*columns))


def _called(
    name: str, function: Callable[[BeliefFeatures], Any], features: BeliefFeatures
) -> dict[str, Array]:
    try:
        found = function(features)
    except FAILURES as error:
        raise InputError(f"{name} failed: {describe(error)}") from error
    try:
        terms = {str(key): np.array(term, float) for key, term in found.items()}
    except (AttributeError, TypeError, ValueError):
        raise InputError(f"{name} should return a dict from names to arrays, found {brief(found)}") from None
    legal = features._env.legal(features._beliefs)[:, :-1]
    for key, term in terms.items():
        if term.shape not in (legal.shape, legal.shape[:1]):
            raise InputError(
                f"{name}: {key} should have the shape {legal.shape} to weigh on the choice of node, "
                f"or {legal.shape[:1]} to weigh on stopping; found {term.shape}"
            )
        if not np.isfinite(term[legal if term.ndim == 2 else legal.any(1)]).all():
            raise InputError(f"{name}: {key} should be finite wherever a click is legal")
    return terms
