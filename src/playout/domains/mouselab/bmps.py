"""BMPS as the trainer sees it: a policy with no gradient, and a Bayesian search for its weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from statistics import fmean
from typing import Literal, cast

import numpy as np
import torch
from torch import Tensor, nn

from playout.algorithms.bayes import BayesianSearch, Trials
from playout.core.types import Episodes, Output, Scores
from playout.domains.mouselab.agent import Agent
from playout.domains.mouselab.config import MouselabConfig
from playout.domains.mouselab.env import Array, Env
from playout.domains.mouselab.policies import NAMED, WEIGHTS_FILE, Policy
from playout.domains.mouselab.rollouts import Yoke
from playout.domains.mouselab.task import Seen
from playout.io.files import write_manifest
from playout.parallel.ranks import derive_seed
from playout.trainer.recipe import Learner, Recipe, Stage, Workspace
from playout.trainer.results import Bars, Curves, Estimate, Evaluation, Picture, summarize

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


def weight_search(
    module: BMPSPolicy, form: Literal["stop", "cost"], objective: Callable[[Policy], float], seed: int
) -> tuple[Trials, BayesianSearch]:
    """Each update measures one set of weights, and leaves the best so far in `module`.

    The box is that of Callaway et al., with is_term counted in click costs. The weights that work
    lie in a thin slice of it, near zero, so the search runs in coordinates that widen that slice.
    """

    def policy_at(point: Sequence[float]) -> Policy:
        if form == "cost":
            return Policy.bmps([0, 0, *point[1:]], cost_weight=module.env.stop ** point[0])
        cost = fmean(module.env.costs[1:]) or 1.0
        return Policy.bmps([100 * cost * _widened(point[0]), _widened(point[1]), *point[2:]])

    def adopt(point: list[float]) -> None:
        module.weights.copy_(module.weights.new_tensor(policy_at(point).weights))

    def describe(point: list[float]) -> dict[str, float]:
        return {f"/weights/{name}": weight for name, weight in policy_at(point).named.items()}

    search = BayesianSearch(_BOXES[form], adopt, seed=seed, guesses=_GUESSES[form], describe=describe)
    return Trials(search, lambda point, rng: objective(policy_at(point))), search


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


def with_weight_search(
    plain: Recipe, config: MouselabConfig, workspace: Workspace, yoke: Yoke | None
) -> Recipe:
    """The recipe of a `BMPSPolicy`, trained by Bayesian search over compiled rollouts."""
    bmps = cast(BMPSPolicy, plain.module)
    env, episodes = bmps.env, config.batch_size or 1

    def measure(split: str, policy: Policy) -> tuple[Array, Array]:
        """Returns and counts of clicks. Every policy meets the same draws, which makes comparisons sharp."""
        agent, seed = Agent(env, policy), derive_seed(config.seed, "rollouts", split)
        if yoke is None:
            return agent.play(env.blank(), episodes, seed)[:2]
        repeats = max(episodes // len(yoke.firsts), 1)
        return agent.play(yoke.beliefs, repeats, seed, firsts=yoke.firsts, truths=yoke.truths)[:2]

    def start() -> Learner:
        assert config.form is not None, "the config is resolved"
        return weight_search(
            bmps, config.form, lambda policy: float(measure("train", policy)[0].mean()), config.seed
        )

    def validate() -> Evaluation:
        returns, clicks = measure("dev", bmps.agent.policy)
        problem = np.arange(returns.size) if yoke is None else yoke.trials.repeat(returns.shape[1])
        return summarize([{"problem": problem, "return": returns.ravel(), "length": clicks.ravel() + 1}])

    def export() -> None:
        path = workspace.folder.policy.with_name(WEIGHTS_FILE)
        write_manifest(path, "weights", {"weights": bmps.agent.policy.named})

    def pictures(result: Evaluation) -> list[Picture]:
        curves = Curves("Mean return", "", {"best so far, on dev": "dev/return", "training": "train/return"})
        weights = [Estimate(*pair) for pair in bmps.agent.policy.named.items()]
        return [curves, Bars("BMPS weights", "What the search found.", weights), *plain.pictures(result)[1:]]

    def describe(result: Evaluation) -> str:
        weights = ", ".join(f"{name} {weight:.4g}" for name, weight in bmps.agent.policy.named.items())
        return f"{result}\nweights: {weights}"

    stages = [Stage("training", bmps, config, start, validate)]
    return replace(
        plain, stages=stages, check=lambda: None, export=export, pictures=pictures, describe=describe
    )
