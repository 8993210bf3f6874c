"""The recipe for a task that says only pass or fail.

Its stages, each there only if it is needed, share the buffers of successes:

    search, dev-search    the task's own search fills them
    explore               a copy of the policy adds to them while it learns by IML
    inverse, or borl      a judge of their solutions is fitted
    training              the policy learns from them
"""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from playout.algorithms.auxiliary import (
    AuxiliaryReward,
    Context,
    CountReward,
    LinearReward,
    checked_context,
    checked_features,
    set_weights,
    top_solutions,
    weights_of,
)
from playout.algorithms.bayes import BayesianSearch, Trials
from playout.algorithms.inverse import InverseModel, InversePreference, fit_inverse
from playout.algorithms.mapo import MAPO
from playout.algorithms.merl import MeRL, OriginalMeRL, TrainAndDev
from playout.core.backend import generator
from playout.core.batch import Batch, take, to_device
from playout.core.buffers import BufferedRollouts, FillBuffers, Search, Searches, SuccessBuffers, succeeded
from playout.core.checks import count_actions
from playout.core.rollout import rollout
from playout.core.types import Episodes, Metrics, Setup
from playout.errors import InputError, brief
from playout.io.files import check_format, write_manifest
from playout.io.folder import RunFolder, read_metrics
from playout.io.json_text import read_json
from playout.io.terminal import counted
from playout.io.version import FORMATS
from playout.parallel.ranks import derive_seed
from playout.trainer.config import EvalConfig, RunConfig, RunPlayConfig
from playout.trainer.defaults import BUFFER_LEARNERS
from playout.trainer.recipe import (
    Learner,
    Recipe,
    Stage,
    Workspace,
    configured,
    optimizer_of,
    rollout_recipe,
    rollouts_of,
    training,
)
from playout.trainer.results import Evaluation

_OBJECTIVES = {"mapox": "mapo", "inverse": "mml", "original": "mapo", "posterior": "mml"}
"""By learner, or for MeRL and BoRL by form."""
_EXPLORING_SAMPLES = 8
_RANDOM_TRIALS = 8
_META_EVERY = 4
"""The posterior form updates its reward once in so many updates, since that costs three more passes."""
_AUXILIARY = "auxiliary.json"


def pass_fail_recipe(
    config: Any,
    workspace: Workspace,
    setup: Setup,
    search: Search | None = None,
    count_unit: float = 0.5,
    **options: Any,
) -> Recipe:
    """`rollout_recipe`, which takes the `options`, with the learners of a `BufferConfig` too.

    `count_unit` is what a count feature is worth beside log π, in the posterior form. More helps where
    solutions mirror their context, and harms where they do not.
    """
    stages, reward = (
        _stages(config, workspace, setup, search, count_unit)
        if config.learner in BUFFER_LEARNERS
        else (None, None)
    )

    def played(request: RunPlayConfig) -> Setup:
        return _with_unseen(_with_features(setup) if "features" in request._extras() else setup)

    def evaluate(request: EvalConfig) -> Evaluation:
        result = recipe.evaluate(request)
        return replace(result, metrics=result.metrics | _empty_buffers(workspace.folder))

    def export() -> None:
        if reward is not None:
            write_manifest(workspace.folder.path / _AUXILIARY, "auxiliary", {"weights": weights_of(reward)})

    recipe = rollout_recipe(config, workspace, setup, stages=stages, played=played, **options)
    return replace(recipe, evaluate=evaluate, export=export, extras=frozenset({"features"}))


def _stages(
    config: Any, workspace: Workspace, setup: Setup, search: Search | None, count_unit: float
) -> tuple[list[Stage], AuxiliaryReward | None]:
    """The stages, and the auxiliary reward that they learn."""
    buffers = SuccessBuffers.of(setup.train, setup.solutions, config.buffer_size)
    dev_buffers = SuccessBuffers.of(setup.dev, setup.dev_solutions, config.buffer_size)
    mapo, stages = partial(_mapo, config, workspace), []

    def add(name: str, module: nn.Module, start: Callable[[], Learner], steps: int, **more: Any) -> None:
        every = {"eval_every": config.checkpoint_every, "checkpoint_every": config.checkpoint_every}
        schedule = RunConfig(seed=derive_seed(config.seed, name), steps=steps, **every | more)
        stages.append(Stage(name, module, schedule, start))

    def add_search(name: str, searches: Searches, into: SuccessBuffers) -> None:
        add(
            name,
            into,
            lambda: (searches, FillBuffers(into)),
            math.ceil(len(into.solutions) / searches.batch_size),
        )

    def explore() -> Learner:
        samples = config.samples_per_problem or _EXPLORING_SAMPLES
        iml = replace(config, learner="iml", merl_form=None, samples_per_problem=samples)
        return _mapo(iml, workspace, _copy(setup), buffers)

    def finish(
        start: Callable[[], Learner], reward: Any = None
    ) -> tuple[list[Stage], AuxiliaryReward | None]:
        last, warning = training(workspace, setup, start), partial(_mostly_empty, config)
        return [*stages, replace(last, warning=warning, rewind_at=config.warm_start or None)], reward

    if search:
        add_search("search", Searches(search, setup.train), buffers)
    if search and config.learner == "merl":
        add_search("dev-search", Searches(search, setup.dev), dev_buffers)
    if config.explore:
        add("explore", buffers, explore, config.explore)

    if config.learner == "inverse":
        model = InverseModel(_context(config, setup)(setup.train), _actions(setup))
        add(
            "inverse",
            model,
            lambda: fit_inverse(model, buffers, config.seed, workspace.backend),
            config.inverse_steps,
        )
        return finish(lambda: mapo(setup, buffers, prefer=InversePreference(model, buffers)))
    if config.learner == "merl":
        reward = _auxiliary_reward(config, setup, count_unit)
        return finish(partial(_merl, config, workspace, setup, buffers, dev_buffers, reward), reward)
    if config.learner == "borl":
        reward = _auxiliary_reward(config, setup, count_unit)
        rewarded = partial(_rewarded, config, workspace, reward, buffers)
        add(
            "borl",
            reward,
            partial(_borl, config, workspace, setup, reward, rewarded),
            config.trials,
            checkpoint_every=1,
        )
        return finish(lambda: rewarded(setup, workspace.backend.rng(0)), reward)
    return finish(lambda: mapo(setup, buffers))


def _mostly_empty(config: Any, metrics: Metrics, step: int) -> str | None:
    """Sampling gets a third of the updates to fill the buffers. Without it, they are as full as they get."""
    sampling = (config.samples_per_problem or config.add_greedy) and config.learner != "borl"
    if step != (config.steps // 3 if sampling else 0) or (empty := metrics["empty_buffers"]) <= 0.5:
        return None
    remedies = "--search, --explore" if getattr(config, "search", None) is not None else "--explore"
    return (
        f"{empty:.0%} of the training problems have no known solution after {counted(step + 1, 'update')}, "
        f"and teach nothing. Raise {remedies} or --samples-per-problem, give solutions, "
        "or add easier problems."
    )


def _mapo(
    config: Any, workspace: Workspace, setup: Setup, buffers: SuccessBuffers, **more: Any
) -> tuple[BufferedRollouts, MAPO]:
    objective = _OBJECTIVES.get(config.merl_form or config.learner, config.learner)
    if buffers.empty_share == 1 and not config.samples_per_problem:
        raise InputError(
            f"{config.learner} was given no solution, so samples_per_problem should be 1 or more to find some"
        )
    collector = BufferedRollouts(rollouts_of(config, workspace, setup), buffers, add_greedy=config.add_greedy)
    optimizer = optimizer_of(config, workspace, setup.policy)
    return collector, configured(MAPO, config, optimizer=optimizer, objective=objective, **more)


def _merl(
    config: Any,
    workspace: Workspace,
    setup: Setup,
    buffers: SuccessBuffers,
    dev_buffers: SuccessBuffers,
    reward: nn.Module,
) -> Learner:
    """Dev buffers that start empty gather the policy's greedy successes."""
    train, inner = _mapo(config, workspace, setup, buffers)
    size = min(config.batch_size, len(dev_buffers.solutions))
    rollouts, greedy = (
        replace(train.rollouts, problems=setup.dev, batch_size=size),
        dev_buffers.empty_share == 1,
    )
    dev = BufferedRollouts(rollouts, dev_buffers, add_greedy=config.add_greedy or greedy, split="dev")
    reward = reward.to(workspace.backend.device)
    kind, every = MeRL, _META_EVERY
    if config.merl_form == "original":  # whose warm start is MAPO on one draw from each buffer
        kind, every, inner = OriginalMeRL, 1, replace(inner, buffer_draws=None if config.buffer_top else 1)
    algorithm = configured(kind, config, inner=inner, reward=reward, actions=_actions(setup))
    return TrainAndDev(train, dev, config.warm_start, every), algorithm


def _borl(
    config: Any, workspace: Workspace, setup: Setup, reward: AuxiliaryReward, rewarded: Callable[..., Learner]
) -> Learner:
    """Bayesian optimisation of the reward (Agarwal et al. 2019). A trial trains a copy of the policy."""

    def dev_return(point: list[float], rng: torch.Generator) -> float:
        set_weights(reward, point)
        collector, algorithm = rewarded(trial := _copy(setup), rng)
        for step in range(config.trial_steps):
            rng = workspace.backend.rng(config.seed, "trial", step)
            algorithm.update(collector.collect(step, rng), step, rng)
        return workspace.validator(trial).evaluate().mean_return

    adopt, guesses = partial(set_weights, reward), [weights_of(reward)]
    search = BayesianSearch(reward.box, adopt, seed=config.seed, guesses=guesses, startup=_RANDOM_TRIALS)
    return Trials(search, dev_return), search


def _rewarded(
    config: Any,
    workspace: Workspace,
    reward: AuxiliaryReward,
    buffers: SuccessBuffers,
    setup: Setup,
    rng: torch.Generator,
) -> Learner:
    """Learning under a fixed `reward`. The original form keeps only the solutions that it scores highest."""
    if buffers.empty_share == 1:
        raise InputError("no training problem has a known solution for borl to score; raise --explore")
    mapo = partial(_mapo, replace(config, samples_per_problem=0, add_greedy=False), workspace, setup)
    if config.merl_form == "posterior":
        return mapo(buffers, prefer=lambda rows, episodes: reward(episodes).detach())
    known = BufferedRollouts(rollouts_of(config, workspace, setup), buffers)
    return mapo(SuccessBuffers(top_solutions(known, reward, rng)))


def _copy(setup: Setup) -> Setup:
    """Training this leaves the run's own policy untrained."""
    return replace(setup, policy=copy.deepcopy(setup.policy))


def _auxiliary_reward(config: Any, setup: Setup, count_unit: float) -> AuxiliaryReward:
    if config.auxiliary == "counts" or (config.auxiliary is None and setup.features is None):
        context = _context(config, setup)
        tokens = max(int(context(problems).max()) for problems in (setup.train, setup.dev))
        if config.merl_form == "posterior":
            return CountReward(context, _actions(setup), tokens, count_unit, least_order=0.0)
        reward = CountReward(context, _actions(setup), tokens)
        if config.learner == "merl":
            nn.init.uniform_(reward.orders, -(3**0.5), 3**0.5)  # Glorot's range for a single weight
        return reward
    if setup.features is None:
        raise InputError("auxiliary is 'features', but the task gives no `features`")
    trial = rollout(
        setup.task, setup._policy, take(setup.train, torch.arange(1)), rng=generator(_home(setup), 0)
    )
    return LinearReward(setup.features, checked_features(setup.features, trial).shape[1])


def _context(config: Any, setup: Setup) -> Context:
    if setup.context is None:
        other = "" if config.learner == "inverse" else ", or `features`"
        raise InputError(f"{config.learner} needs the task's `context`{other}, and it has none")
    return partial(checked_context, setup.context)


def _actions(setup: Setup) -> int:
    first = to_device(take(setup.train, torch.arange(1)), _home(setup))
    return count_actions(setup.task, setup.policy, first, _home(setup))


def _home(setup: Setup) -> torch.device:
    """Where the policy is now. It moves to the run's device once the recipe is made."""
    return next(cast(nn.Module, setup.policy).parameters(), torch.empty(0)).device


def _empty_buffers(folder: RunFolder) -> dict[str, float]:
    """The share of training problems that have no known solution yet, if the run keeps buffers."""
    shares = [row["train/empty_buffers"] for row in read_metrics(folder) if "train/empty_buffers" in row]
    return {"empty_buffers": shares[-1]} if shares else {}


def _with_unseen(setup: Setup) -> Setup:
    """Also measure the problems whose context never occurs in training, where memory is of no use."""
    if (context := setup.context) is None:
        return setup
    seen = set(_descriptions(context, setup.train))

    def metrics(episodes: Episodes) -> Mapping[str, Tensor]:
        own = setup.metrics(episodes) if setup.metrics else {}
        new = [tokens not in seen for tokens in _descriptions(context, episodes.problems)]
        unseen = episodes.valid.new_tensor(new)[episodes.problem]
        figures = {"success": succeeded(episodes), **own}
        return {**own, "unseen": unseen} | {
            f"unseen_{name}": figures[name].to(episodes.rewards).where(unseen, torch.nan)
            for name in ("success", "exact_match")
            if name in figures
        }

    return replace(setup, metrics=metrics)


def _descriptions(context: Context, problems: Batch) -> list[tuple[int, ...]]:
    return [tuple(filter(None, row)) for row in checked_context(context, problems).tolist()]


def _with_features(setup: Setup) -> Setup:
    """Add the column `features` to the table of sampled episodes."""
    if (features := setup.features) is None:
        raise InputError("this run's task has no `features` to add")

    def columns(episodes: Episodes) -> Mapping[str, Sequence[Any]]:
        own = setup.columns(episodes) if setup.columns else {}
        return {**own, "features": _decimals(checked_features(features, episodes))}

    return replace(setup, columns=columns)


def _decimals(table: Tensor) -> list[list[float]]:
    """Each number as the shortest decimal that its precision allows: 0.05, and not 0.0500000007."""
    values, places = (
        (table if table.dtype == torch.float64 else table.float()).cpu().unique(return_inverse=True)
    )
    return values.numpy().astype(str).astype(float)[places.numpy()].tolist()


def read_auxiliary(path: Path) -> list[float]:
    """The weights of an auxiliary reward, from a MeRL or BoRL run or from a file like the one they leave."""
    import pydantic

    if path.is_dir() and not (path := path / _AUXILIARY).exists():
        raise InputError(f"{path.parent} has no {_AUXILIARY}; expected a finished run of merl or borl")
    try:
        fields = read_json(path)
        check_format("auxiliary", fields.get("format", FORMATS["auxiliary"]), path)
        return pydantic.TypeAdapter(list[pydantic.FiniteFloat]).validate_python(fields["weights"])
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        part = "weights" + "".join(f"[{index}]" for index in first["loc"])
        raise InputError(f"{path}: {part}: {first['msg']}, found {brief(first['input'])}") from None
    except (AttributeError, KeyError):
        raise InputError(f'{path}: expected a JSON object such as {{"weights": [0.5, 1, ...]}}') from None
