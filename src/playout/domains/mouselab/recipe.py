"""`playout mouselab train`. A run keeps a copy of each file that it was given, so it opens without them."""

import shutil
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import torch

from playout.core.choose import Choose, Greedy, Sample
from playout.core.types import Setup
from playout.domains.mouselab.agent import Agent, TooLargeError
from playout.domains.mouselab.bmps import BMPSPolicy, with_weight_search
from playout.domains.mouselab.config import MouselabConfig
from playout.domains.mouselab.env import Env
from playout.domains.mouselab.env_files import env_of, is_named
from playout.domains.mouselab.people import read_people, read_trials
from playout.domains.mouselab.pictures import trees
from playout.domains.mouselab.policies import NAMED
from playout.domains.mouselab.rollouts import Yoke, recorded
from playout.domains.mouselab.task import MouselabTask, click_counts, show_episode
from playout.errors import InputError
from playout.io.tables import write_table
from playout.nn.mlp import MLPPolicy, flat_features
from playout.parallel.ranks import derive_seed
from playout.trainer.config import EvalConfig
from playout.trainer.defaults import resolved
from playout.trainer.recipe import Recipe, Workspace, rollout_recipe
from playout.trainer.results import Estimate, Evaluation, Picture, Verdict, return_curves

_SPLITS = {"train": 200_000, "dev": 4_000, "test": 10_000}
_PICTURED = 1000
_PEOPLE = "people.parquet"
_QUICK = 0.3
"""GB. Exact values are reported if their table is no larger, which takes seconds."""


def prepare(config: MouselabConfig, data: Path) -> MouselabConfig:
    config = resolved(config)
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
        truths = env.completed(people.truths, np.random.default_rng(derive_seed(config.seed, "unseen")))
        write_table(data / _PEOPLE, pl.DataFrame(recorded(env, people.actions(env), truths)))
    return config


def _files(config: MouselabConfig) -> dict[str, str]:
    sources = {"env": config.env, "priors": config.priors}
    return {key: name for key, name in sources.items() if name and not is_named(name)}


def recipe(config: MouselabConfig, workspace: Workspace) -> Recipe:
    data = workspace.folder.data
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
        show=partial(show_episode, env),
        metrics=click_counts,
    )
    if config.learner == "bayes":
        yoke = Yoke.to(env, read_people(env, data / _PEOPLE)) if config.data else None
        setup = replace(setup, policy=BMPSPolicy(env))  # sampling from it breaks ties uniformly
        plain = _planning(config, workspace, setup, env, Sample(), "myopic")
        return with_weight_search(plain, config, workspace, yoke)
    assert config.width is not None, "the config is resolved"
    inputs = flat_features(task.reset(test[:1], torch.Generator()).obs).shape[1]
    setup = replace(setup, policy=MLPPolicy(inputs, env.stop + 1, config.width))
    return _planning(config, workspace, setup, env, Greedy(), "untrained")


def _planning(
    config: MouselabConfig, workspace: Workspace, setup: Setup, env: Env, choose: Choose, baseline: str
) -> Recipe:
    """The usual recipe, with exact values beside its result and trees in its report."""
    plain = rollout_recipe(config, workspace, setup, choose=choose, case="trial", baseline=baseline)
    rules = [round(cost, 9) for cost in (*env.costs, env.parent_surcharge, env.child_surcharge)]
    rules += [env.distance_cost, env.forward_only, env.term_belief, env.one_path]

    def evaluate(request: EvalConfig) -> Evaluation:
        result, exact = plain.evaluate(request), {}
        if request.problems is None:
            with suppress(TooLargeError):
                exact["optimal_return"] = Agent(env, NAMED["optimal"], memory=_QUICK).value()
                if isinstance(plain.module, BMPSPolicy):
                    exact["exact_return"] = Agent(env, plain.module.agent.policy, memory=_QUICK).value()
        return replace(result, metrics=result.metrics | exact)

    def verdict(result: Evaluation) -> Verdict:
        best = result.metrics.get("optimal_return")
        return replace(
            plain.verdict(result), others=() if best is None else (Estimate("optimal, exactly", best),)
        )

    def pictures(result: Evaluation) -> list[Picture]:
        played = workspace.player(setup, EvalConfig(nsamples=_PICTURED, batch_size=_PICTURED), choose).table()
        return [return_curves(), *trees(env, setup.test.numpy(), played)]

    return replace(
        plain,
        inputs=lambda: plain.inputs() | {"costs and rules": " ".join(f"{rule:g}" for rule in rules)},
        evaluate=evaluate,
        split=lambda: "fresh",  # a small tree has few possible trials, so some recur
        verdict=verdict,
        pictures=pictures,
    )
