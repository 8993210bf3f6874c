"""A Mouselab run. It keeps a copy of each file that it was given, so it opens without them."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import torch
from torch import Tensor

from playout.algorithms.base import Learner
from playout.core.choose import Sample
from playout.core.types import Episodes
from playout.domains.mouselab.agent import Agent, TooLargeError
from playout.domains.mouselab.config import MouselabConfig
from playout.domains.mouselab.env import Array, Env
from playout.domains.mouselab.env_files import env_of, is_named
from playout.domains.mouselab.jobs.rollouts import Yoke, recorded
from playout.domains.mouselab.people import read_people, read_trials
from playout.domains.mouselab.policies import NAMED, WEIGHTS_FILE, Policy
from playout.domains.mouselab.training.search import BMPSPolicy, WeightSearch
from playout.domains.mouselab.training.task import MouselabTask
from playout.domains.mouselab.training.trees import trees
from playout.errors import InputError
from playout.io.files import write_manifest
from playout.io.tables import write_table
from playout.io.terminal import counted
from playout.nn.mlp import MLPPolicy, flat_features
from playout.seeds import derive_seed
from playout.trainer.config import EvalConfig, SampleConfig
from playout.trainer.evaluation import Evaluation, summarize
from playout.trainer.findings import Bars, Curves, Estimate, Picture, Split, Verdict, return_curves
from playout.trainer.job import RolloutJob
from playout.trainer.play import Player
from playout.trainer.setup import Setup

_SPLITS = {"train": 200_000, "dev": 4_000, "test": 10_000}
_PICTURED = 1000
_PEOPLE = "people.parquet"
_QUICK = 0.3
"""GB. Exact values are reported if their table is no larger, which takes seconds."""


def prepare(config: MouselabConfig, data: Path) -> MouselabConfig:
    config = config._resolved()
    if (config.objective == "yoked") != (config.data is not None):
        raise InputError("the yoked objective and data go together: give --objective yoked --data FILE")
    if config.data is None and (config.trials or config.block):
        raise InputError("trials and block say how to read --data, which is not given")
    if data.exists():
        return config
    env = env_of(config)
    for key, name in _files(config).items():
        data.mkdir(exist_ok=True)
        shutil.copyfile(name, data / f"{key}.json")
    if config.data:
        people = read_people(env, config.data, config.trials, config.block)
        actions = np.array([clicks + [env.stop] * (env.stop - len(clicks)) for clicks in people.clicks])
        write_table(data / _PEOPLE, pl.DataFrame(recorded(env, actions, people.truths)))
    return config


def _files(config: MouselabConfig) -> dict[str, str]:
    sources = {"env": config.env, "priors": config.priors}
    return {key: name for key, name in sources.items() if name and not is_named(name)}


def build(config: MouselabConfig, data: Path) -> "MouselabJob":
    copies = {key: str(data / f"{key}.json") for key in _files(config)}
    env = env_of(
        replace(config, env=copies.get("env", config.env), priors=copies.get("priors", config.priors))
    )
    task = MouselabTask(env)
    train, dev, test = (
        torch.from_numpy(env.draw(count, np.random.default_rng(derive_seed(config.seed, "truths", split))))
        for split, count in _SPLITS.items()
    )
    setup = Setup(
        task=task,
        train=train,
        dev=dev,
        test=test,
        read=lambda path: torch.from_numpy(read_trials(env, path).truths),
        show=partial(_show, env),
        metrics=_metrics,
    )
    if config.learner == "bayes":
        yoke = Yoke.to(env, read_people(env, data / _PEOPLE)) if config.data else None
        return SearchJob(config, replace(setup, policy=BMPSPolicy(env)), env, yoke)
    assert config.width is not None, "the config is resolved"
    inputs = flat_features(task.reset(test[:1], torch.Generator()).obs).shape[1]
    return MouselabJob(config, replace(setup, policy=MLPPolicy(inputs, env.stop + 1, config.width)), env)


class MouselabJob(RolloutJob[MouselabConfig]):
    def __init__(self, config: MouselabConfig, setup: Setup, env: Env) -> None:
        super().__init__(config, setup)
        self.env = env

    def inputs(self) -> dict[str, str]:
        env = self.env
        rules = [round(cost, 9) for cost in (*env.costs, env.parent_surcharge, env.child_surcharge)]
        rules += [env.distance_cost, env.forward_only, env.term_belief, env.one_path]
        return super().inputs() | {"costs and rules": " ".join(f"{rule:g}" for rule in rules)}

    def evaluate(self, config: EvalConfig, show_progress: bool = False) -> Evaluation:
        result, exact = super().evaluate(config, show_progress), {}
        if config.problems is None:
            with suppress(TooLargeError):
                exact["optimal_return"] = Agent(self.env, NAMED["optimal"], memory=_QUICK).value()
                if isinstance(self.module, BMPSPolicy):
                    exact["exact_return"] = Agent(self.env, self.module.agent.policy, memory=_QUICK).value()
        return replace(result, metrics=result.metrics | exact)

    def split(self) -> Split:
        return "fresh"  # a small tree has few possible trials, so some recur

    def verdict(self, result: Evaluation) -> Verdict:
        best = result.metrics.get("optimal_return")
        others = () if best is None else (Estimate("optimal, exactly", best),)
        return replace(super().verdict(result), cases=counted(result.episodes, "trial"), others=others)

    def evaluate_baseline(self) -> Evaluation:
        return super().evaluate(EvalConfig(batch_size=_PICTURED))

    def pictures(self, result: Evaluation) -> list[Picture]:
        config = SampleConfig(nsamples=_PICTURED, batch_size=_PICTURED)
        played = Player(self.stage(config), config, self.judged).table()
        return [return_curves(), *trees(self.env, self.setup.test.numpy(), played)]


class SearchJob(MouselabJob):
    judged = Sample()  # which breaks ties uniformly
    baseline = "myopic"
    module: BMPSPolicy

    def __init__(self, config: MouselabConfig, setup: Setup, env: Env, yoke: Yoke | None) -> None:
        super().__init__(config, setup, env)
        self.yoke = yoke

    def learner(self) -> Learner:
        assert self.config.form is not None, "the config is resolved"
        measure = self._measure("train")
        return WeightSearch(
            self.module, self.config.form, lambda policy: float(measure(policy)[0].mean()), self.config.seed
        )

    def dev(self) -> Evaluation:
        returns, clicks = self._measure("dev")(self.module.agent.policy)
        problem = np.arange(returns.size) if self.yoke is None else self.yoke.trials.repeat(returns.shape[1])
        return summarize([{"problem": problem, "return": returns.ravel(), "length": clicks.ravel() + 1}])

    def _measure(self, split: str) -> Callable[[Policy], tuple[Array, Array]]:
        """Returns and counts of clicks. Every policy meets the same draws, which makes comparisons sharp."""
        env, yoke, seed = self.env, self.yoke, derive_seed(self.config.seed, "rollouts", split)
        episodes = self.config.batch_size or 1

        def measure(policy: Policy) -> tuple[Array, Array]:
            agent = Agent(env, policy)
            if yoke is None:
                return agent.play(env.blank(), episodes, seed)[:2]
            repeats = max(episodes // len(yoke.firsts), 1)
            return agent.play(yoke.beliefs, repeats, seed, firsts=yoke.firsts, truths=yoke.truths)[:2]

        return measure

    def export(self) -> None:
        path = self.folder.policy.with_name(WEIGHTS_FILE)
        write_manifest(path, "weights", {"weights": self.module.agent.policy.named})

    def pictures(self, result: Evaluation) -> list[Picture]:
        _, *drawn = super().pictures(result)
        curves = Curves("Mean return", "", {"best so far, on dev": "dev/return", "training": "train/return"})
        weights = [Estimate(*pair) for pair in self.module.agent.policy.named.items()]
        return [curves, Bars("BMPS weights", "What the search found.", weights), *drawn]

    def describe(self, result: Evaluation) -> str:
        weights = ", ".join(f"{name} {weight:.4g}" for name, weight in self.module.agent.policy.named.items())
        return f"{result}\nweights: {weights}"


def _metrics(episodes: Episodes) -> dict[str, Tensor]:
    return {"observations": episodes.lengths - 1}


def _show(env: Env, episodes: Episodes, row: int) -> str:
    values = env.rewards(episodes.problems[int(episodes.problem[row])].cpu().numpy())
    nodes = [
        env.tree.listed[action] for action in episodes.actions[row, : int(episodes.lengths[row]) - 1].tolist()
    ]
    clicks = "".join(f"{env.tree.names[node]} shows {values[node]:g}, " for node in nodes)
    return f"{clicks}stop: return {episodes.returns[row]:g}"
