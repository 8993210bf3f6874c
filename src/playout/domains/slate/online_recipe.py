"""`playout slate online`: rounds of collecting, training and testing against a frozen simulator."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from playout.algorithms.q import QLearning
from playout.core.batch import take
from playout.core.choose import Forced, Greedy
from playout.core.collectors import Replay
from playout.core.rollout import rollout
from playout.core.types import Episodes, Metrics
from playout.domains.slate.common import (
    for_generator,
    order_figures,
    reranker_recipe,
    setup_of,
    store_log,
    with_borrowed,
)
from playout.domains.slate.config import SlateOnlineConfig
from playout.domains.slate.data.dataset import Dataset
from playout.domains.slate.data.requests import Requests
from playout.domains.slate.estimates import conclude, provenance
from playout.domains.slate.learners import ResponseFit, optimizer_for, rl_scalars
from playout.domains.slate.models.clicks import Architecture, ClickModel, FrozenModel
from playout.domains.slate.models.generator import Shape, make_networks
from playout.domains.slate.models.played import generator_state
from playout.domains.slate.ordering import Ordering
from playout.domains.slate.stages import fit_clicks, fit_judge
from playout.domains.slate.task import (
    Chances,
    SlateTask,
    logged_episodes,
    requests_of,
    simulated,
    users_simulator,
)
from playout.errors import InputError, brief
from playout.io.objects import names_object
from playout.trainer.config import EvalConfig, RunPlayConfig
from playout.trainer.defaults import Q_LEARNERS, resolved
from playout.trainer.play import Player
from playout.trainer.recipe import Learner, Recipe, Stage, Workspace, configured, rollouts_of
from playout.trainer.results import Evaluation

_LEVELS = 32
_OTHER: dict[str, Architecture] = {"gru": "lstm", "lstm": "gru"}


def prepare(config: SlateOnlineConfig, data: Path) -> SlateOnlineConfig:
    fitted = config.simulator in _OTHER
    if not fitted and not names_object(config.simulator):
        raise InputError(f"simulator should be gru, lstm or MODULE:NAME, found {brief(config.simulator)}")
    for name in ("samples_per_problem", "entropy", "epochs", "minibatches", "clip", "kl_coef", "memory"):
        if getattr(config, name) is not None:
            raise InputError(f"{name} means nothing to slate online; see --round-batches")
    config = resolved(config)
    stored = store_log(config, data, needs_clicks=fitted or config.from_logs)
    config, schema = for_generator(config, stored), stored.schema
    if fitted and not (schema.graded and schema.top < _LEVELS):
        raise InputError(
            f"a fitted simulator draws whole responses below {_LEVELS}, and {config.log} "
            "has others. Round them into a few levels, or give a --simulator of your own."
        )
    return config


def recipe(config: SlateOnlineConfig, workspace: Workspace) -> Recipe:
    assert config.generator is not None, "the config is resolved"
    stored, stages = Dataset.load(workspace.folder.data), []
    schema, (train, dev, test) = stored.schema, map(stored.part, ("train", "dev", "test"))
    if other := _OTHER.get(config.simulator):  # a fitted simulator can be exploited, so it too gets judges
        model = FrozenModel(ClickModel(schema, _OTHER[other], config.width, feedback=True))
        judge = FrozenModel(
            ClickModel(schema, other, config.width // 2, config.judges, feedback=True, backbone=model)
        )
        stages.append(
            fit_clicks("simulator", config, workspace.backend, schema, model.model, train, dev, test)
        )
        stages.append(fit_judge(config, workspace.backend, judge.model, test))
        simulator, judges = (
            _fitted_simulator(model, 0),
            [_fitted_simulator(judge, member) for member in range(config.judges)],
        )
    else:
        judges = [simulator := users_simulator(config.simulator, config.reward_timeout)]
        first = take(train, torch.arange(1)).logged(torch.ones(1, dtype=torch.int64))
        schema = replace(schema, top=max(schema.top, simulator(first, torch.zeros(1, 0)).shape[1] - 1.0))
    shape = Shape(config.learner, config.generator, config.width)
    networks, task = make_networks(schema, shape), SlateTask(schema.k, simulated(simulator))
    stored = replace(stored, schema=schema)
    setup = setup_of(config, workspace, stored, task, networks.policy, None)

    def start() -> Learner:
        """A round is one pass over fresh episodes."""
        to_learn, batches = with_borrowed(config, setup), config.round_batches
        logged = partial(logged_episodes, feedback=True) if config.from_logs else None
        replay = Replay(rollouts_of(config, workspace, to_learn), batches, batches, batches, logged)
        optimizer = optimizer_for(config, workspace, to_learn)
        if config.learner in Q_LEARNERS:
            return replay, configured(QLearning, config, optimizer=optimizer, method=config.learner)
        return replay, configured(ResponseFit, config, optimizer)

    def steady(chances: Chances) -> SlateTask:
        """The task that pays expected responses, which have the same mean as drawn ones and less noise."""
        return SlateTask(schema.k, simulated(chances, expected=True))

    def validate() -> Evaluation:
        result = workspace.validator(replace(setup, task=steady(simulator)), batch_size=1000).evaluate()
        return replace(result, metrics={"/inference/test_sim_responses": result.mean_return})

    def measure(seed: int, episodes: Episodes) -> dict[str, Tensor]:
        """A policy reacts to its user, so each judge has to play the requests itself."""
        requests: Requests = requests_of(episodes)
        given = Forced(requests.logged_actions(requests.length)[0])

        def play(chances: Chances, choose: Greedy | Forced) -> Tensor:
            rng = workspace.backend.rng(seed, "judge", int(requests.start[0]))
            return rollout(steady(chances), networks.policy, requests, rng=rng, choose=choose).returns

        return {
            "claim": play(simulator, Greedy()),
            "judged": torch.stack([play(judge, Greedy()) for judge in judges], 1),
            "given": torch.stack([play(judge, given) for judge in judges], 1),
        }

    def player(request: RunPlayConfig) -> Player:
        return workspace.player(replace(setup, metrics=partial(measure, request.seed)), request)

    def evaluate(request: EvalConfig) -> Evaluation:
        if request.best_of > 1 or request.temperature is not None:
            raise InputError(
                "a run of slate online is evaluated as it is served: greedily, and with one attempt"
            )
        found = (served := player(request)).figures()
        figures = {"simulator_claim": float(found["claim"].mean())} if other else {}
        if other:
            figures |= order_figures(Ordering(stored, model.appeal, test), served.setup.test, model.model)
        figures |= provenance(served.setup.test, stored) if other or config.from_logs else {}
        query = served.setup.test.query.numpy()[found["problem"]]
        return conclude(found["judged"], found["given"], query, found["length"], figures)

    return reranker_recipe(
        workspace,
        stored,
        partial(generator_state, shape, networks, 1),
        player,
        stages=[*stages, Stage("training", networks.policy, config, start, validate, _scalars)],
        setup=lambda: setup,
        evaluate=evaluate,
    )


def _fitted_simulator(model: FrozenModel, member: int) -> Chances:
    return lambda lists, earlier: model.chances(lists, pad(earlier, (0, 1)), member)[0, :, -1]


def _scalars(metrics: Metrics, step: int) -> Metrics:
    return rl_scalars(metrics) | {"/inference/sim_responses": metrics["return"]}
