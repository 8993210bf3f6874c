"""`playout slate online`: rounds of collecting, training and testing against a frozen simulator."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from playout.algorithms.base import Learner, Metrics
from playout.algorithms.q import QLearning, QSettings
from playout.algorithms.replay import ReplaySettings
from playout.core.batch import take
from playout.core.choose import Forced, Greedy
from playout.core.context import generator
from playout.core.rollout import rollout
from playout.core.types import Episodes
from playout.domains.slate.config import SlateOnlineConfig
from playout.domains.slate.data.dataset import Dataset
from playout.domains.slate.data.requests import Lists, Requests
from playout.domains.slate.fitting import fit_clicks, fit_judge
from playout.domains.slate.job import SlateJob, store_log
from playout.domains.slate.learning import Logging, episodes_at_once, rl_scalars
from playout.domains.slate.models.clicks import Architecture, ClickModel, Frozen
from playout.domains.slate.models.networks import Shape, make_networks
from playout.domains.slate.responses import ResponseLearner
from playout.domains.slate.task import SlateTask, logged_episodes, requests_of, simulated
from playout.domains.slate.verdict import conclude, in_words
from playout.errors import InputError, PlayoutError, RewardError, brief, describe
from playout.io.objects import import_object, names_object
from playout.trainer.config import EvalConfig, PlayConfig, RunPlayConfig
from playout.trainer.evaluation import Evaluation
from playout.trainer.learners import adam_of, practice_of, settings_of
from playout.trainer.play import Player, Stage
from playout.trainer.q_config import Q_LEARNERS
from playout.trainer.setup import Setup

Chances = Callable[[Lists, Tensor], Tensor]
"""Given lists so far, [B, t + 1], and the earlier responses, [B, t]: the chance of each response, [B, L]."""

_ROUNDS = 20
_LEVELS = 32
_OTHER: dict[str, Architecture] = {"gru": "lstm", "lstm": "gru"}


def prepare(config: SlateOnlineConfig, data: Path) -> SlateOnlineConfig:
    fitted = config.simulator in _OTHER
    if not fitted and not names_object(config.simulator):
        raise InputError(f"simulator should be gru, lstm or MODULE:NAME, found {brief(config.simulator)}")
    for name in ("samples_per_problem", "entropy", "epochs", "minibatches", "clip", "kl_coef", "memory"):
        if getattr(config, name) is not None:
            raise InputError(f"{name} means nothing to the online loop; see round_batches")
    config = config._resolved(steps=_ROUNDS)
    config, schema = store_log(config, data, needs_clicks=fitted or config.from_logs)
    if fitted and not (schema.graded and schema.top < _LEVELS):
        raise InputError(
            f"a fitted simulator draws whole responses below {_LEVELS}, and {config.log} "
            "has others. Round them into a few levels, or give a --simulator of your own."
        )
    return config


def build(config: SlateOnlineConfig, data: Path) -> "OnlineJob":
    return OnlineJob(config, data)


class OnlineJob(SlateJob[SlateOnlineConfig]):
    """A simulator that is fitted to the log can be exploited like any evaluator, so it too gets judges."""

    def __init__(self, config: SlateOnlineConfig, data: Path) -> None:
        assert config.generator is not None, "the config is resolved"
        stored = Dataset.load(data)
        schema, (train, dev, test) = stored.schema, map(stored.part, ("train", "dev", "test"))
        phases = {}
        if other := _OTHER.get(config.simulator):
            simulator = Frozen(ClickModel(schema, _OTHER[other], config.width, feedback=True))
            judge = ClickModel(
                schema, other, config.width // 2, config.judges, feedback=True, informant=simulator
            )
            phases["simulator"] = fit_clicks("simulator", config, schema, simulator.model, train, dev, test)
            phases["judge"] = fit_judge(config, judge, test)
            self.simulator = _fitted(simulator, 0)
            self.judges = [
                _fitted(frozen, member) for frozen in [Frozen(judge)] for member in range(config.judges)
            ]
        else:
            self.simulator = _supplied(config.simulator)
            self.judges = [self.simulator]
            first = take(train, torch.arange(1))
            levels = self.simulator(first.logged(torch.ones(1, dtype=torch.int64)), torch.zeros(1, 0)).shape[
                1
            ]
            stored = replace(stored, schema=replace(schema, top=max(schema.top, levels - 1.0)))
        shape, task = (
            Shape(config.learner, config.generator, config.width),
            SlateTask(schema.k, simulated(self.simulator)),
        )
        super().__init__(config, data, stored, shape, make_networks(stored.schema, shape), task, None, phases)

    def learner(self) -> Learner:
        config, batches = self.config, self.config.round_batches
        practice = practice_of(config, self.practised())
        adam = replace(adam_of(config), decay_over=config.steps, micro_batch=episodes_at_once(practice))
        logged = partial(logged_episodes, feedback=True) if config.from_logs else None
        one_pass = {"collect": batches, "memory": batches, "minibatches": batches}
        learner: Learner
        if config.learner in Q_LEARNERS:
            settings = settings_of(config, QSettings, method=config.learner, **one_pass)
            learner = QLearning(practice, adam, settings, logged)
        else:
            replay = settings_of(config, ReplaySettings, **one_pass)
            learner = ResponseLearner(
                practice, adam, replay, logged, 1.0 if config.gamma is None else config.gamma
            )
        return Logging(learner, _scalars)

    def dev(self) -> Evaluation:
        setup = replace(self.setup, task=self._steady(self.simulator), test=self.setup.dev)
        play = PlayConfig(seed=self.config.seed, batch_size=1000)
        result = Player(Stage(setup, self.device, self.config.threads), play, Greedy()).evaluate()
        return replace(result, metrics={"/inference/test_sim_responses": result.mean_return})

    def evaluate(self, config: EvalConfig, show_progress: bool = False) -> Evaluation:
        if config.best_of > 1 or config.temperature is not None:
            raise InputError(
                "a run of the online loop is judged as it is served: greedily, and with one attempt"
            )
        stage = self.stage(config)
        found = Player(stage, config, Greedy(), show_progress=show_progress).figures()
        figures = {"simulator_claim": float(found["claim"].mean())} if self.phases else {}
        figures |= {"fixed_positions": self.fixed_positions()} if self.phases else {}
        query = stage.setup.test.query.numpy()[found["problem"]]
        return conclude(found["judged"], found["given"], query, found["length"], figures)

    def setup_for(self, config: RunPlayConfig) -> Setup:
        setup = super().setup_for(config)
        return (
            replace(setup, metrics=partial(self._measure, config.seed))
            if isinstance(config, EvalConfig)
            else setup
        )

    def _measure(self, seed: int, episodes: Episodes) -> dict[str, Tensor]:
        """A policy reacts to its user, so each judge has to play the requests itself."""
        requests: Requests = requests_of(episodes)
        given = Forced(requests.logged_actions(requests.length)[0])

        def play(chances: Chances, choose: Greedy | Forced) -> Tensor:
            rng = generator(self.device, seed, "judge", int(requests.start[0]))
            return rollout(
                self._steady(chances), self.networks.policy, requests, rng=rng, choose=choose
            ).returns

        return {
            "claim": play(self.simulator, Greedy()),
            "judged": torch.stack([play(judge, Greedy()) for judge in self.judges], 1),
            "given": torch.stack([play(judge, given) for judge in self.judges], 1),
        }

    def _steady(self, chances: Chances) -> SlateTask:
        """The task that pays expected responses, which have the same mean as drawn ones and less noise."""
        return SlateTask(self.schema.k, simulated(chances, expected=True))

    def describe(self, result: Evaluation) -> str:
        return in_words(result, "the judge" if self.phases else "your simulator", self.unit)


def _scalars(metrics: Metrics) -> Metrics:
    return rl_scalars(metrics) | {"/inference/sim_responses": metrics["return"]}


def _fitted(model: Frozen, member: int) -> Chances:
    return lambda lists, earlier: model.chances(lists, pad(earlier, (0, 1)), member)[0, :, -1]


def _supplied(name: str) -> Chances:
    function = import_object(name)

    def chances(lists: Lists, earlier: Tensor) -> Tensor:
        names, rows = lists.pool.names, lists.rows.cpu().numpy()
        assert names is not None
        items = names["item"].gather(rows.ravel()).to_numpy().reshape(rows.shape)
        try:
            result = function(
                names["list"].gather(rows[:, 0]).to_numpy(), items, earlier.long().cpu().numpy()
            )
            found = np.asarray(result, dtype=np.float64)
        except PlayoutError:
            raise
        except Exception as error:
            first = brief(names["list"][int(rows[0, 0])])
            raise RewardError(
                f"{name} raised {describe(error)} for a batch that starts with list {first}"
            ) from error
        table = np.stack([1 - found, found], 1) if found.ndim == 1 else found
        shaped = table.ndim == 2 and len(table) == len(rows)
        if not (shaped and (table >= 0).all() and np.allclose(table.sum(1), 1, atol=1e-3)):
            raise InputError(
                f"{name} should return the chance of a click, [{len(rows)}], or of each response from 0 up, "
                f"[{len(rows)}, levels] with rows that add up to 1; found {brief(found.tolist())}"
            )
        return torch.from_numpy(table).float().to(lists.rows.device)

    return chances
