"""`playout text loop`: the recipe of `text train`, with a reward that is learned from labels as it goes."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import polars as pl

from playout.core.types import Metrics
from playout.domains.text import metrics
from playout.domains.text import recipe as tuning
from playout.domains.text.data.queries import Query
from playout.domains.text.inputs import is_model, lasting
from playout.domains.text.labelling import findings
from playout.domains.text.labelling.answers import Question
from playout.domains.text.labelling.collector import Asking
from playout.domains.text.labelling.config import LoopConfig
from playout.domains.text.labelling.desk import Desk
from playout.domains.text.labelling.learned import LearnedReward
from playout.domains.text.labelling.panel import Model, Panel, People, require_page
from playout.domains.text.labelling.schedule import Schedule
from playout.domains.text.labelling.store import Store, read_answers
from playout.domains.text.labelling.writer import Writer, question_about
from playout.domains.text.models import Pretrained
from playout.domains.text.rewards.functions import RewardFunction
from playout.errors import InputError
from playout.io.files import file_hash
from playout.io.terminal import logger
from playout.trainer.config import EvalConfig
from playout.trainer.defaults import with_defaults
from playout.trainer.recipe import Learner, Recipe, Workspace
from playout.trainer.results import Evaluation, Picture

log = logger(__name__)

_TRAINING = "The model is training. More questions follow, and at the end a blind comparison."
_LABELLERS_OWN = "reward_label reward_reads reward_style reward_timeout judge_model judge_prompt"


def prepare(config: LoopConfig, data: Path) -> LoopConfig:
    config = with_defaults(config, first_labels=-(-config.labels // 4))
    if (config.first_labels or 0) > config.labels:
        raise InputError(
            f"first_labels should be at most the {config.labels} labels, found {config.first_labels}"
        )
    if config.stop_at is not None:
        raise InputError("stop_at needs a fixed reward, and this one changes with the labels")
    if not config.labeller:
        require_page()
        if stray := [key for key in _LABELLERS_OWN.split() if getattr(config, key) is not None]:
            raise InputError(f"{stray[0]} is a setting of a --labeller; it means nothing to people")
    if data.exists():
        return tuning.prepared(config, data)
    config = replace(config, instructions=config._instructions() or None)
    config = tuning.prepared(config, data, dev=1)  # it has no validation
    named = {key: getattr(config, key) for key in ("labeller", "reward_model")}
    models: dict[str, Any] = {key: lasting(x, data / key) for key, x in named.items() if x and is_model(x)}
    return replace(config, **models)


def recipe(config: LoopConfig, workspace: Workspace) -> Recipe:
    loop = _Loop(config, workspace)
    usual, [stage] = loop.usual, loop.usual.stages

    def derived(found: Metrics, step: int) -> Metrics:
        return stage.derived(found, step) | loop.asking.news

    return replace(
        usual,
        # The reward changes, so no validation could compare two updates. The last weights are kept.
        stages=[replace(stage, start=loop.start, validate=None, derived=derived)],
        check=loop.check,
        export=loop.conclude,
        evaluate=loop.evaluate,
        describe=lambda result: findings.in_words(result, bool(config.labeller)) + usual.describe(result),
        verdict=lambda result: findings.verdict(result, usual.verdict(result), config.labeller),
        pictures=loop.pictures,
    )


class _Loop:
    """The parts of the recipe that differ from the `usual` ones."""

    asking: Asking

    def __init__(self, config: LoopConfig, workspace: Workspace) -> None:
        self.config, self.workspace = config, workspace
        self.usual, self.comparison = tuning.recipe_and_comparison(config, workspace)
        source = self.comparison.tuned.source
        base = Pretrained(config.reward_model, config.trust_remote_code) if config.reward_model else source
        self.reward = LearnedReward(base, workspace.backend)
        self.reward.load(self.data / "reward.safetensors")
        self.comparison.reward.functions = {"learned": self.reward}

    @property
    def data(self) -> Path:
        return self.workspace.folder.data

    @cached_property
    def labeller(self) -> RewardFunction:
        config = self.config
        assert config.labeller is not None
        return self.comparison.reward.load(
            name=config.labeller,
            label=config.reward_label,
            reads=config.reward_reads,
            trust_remote_code=config.trust_remote_code,
        )

    def check(self) -> None:
        self.usual.check()
        setup = self.comparison.setup
        self.reward.features([setup.train[0].prompt.text], ["Yes."])
        for queries in (setup.train, setup.test) if self.config.labeller else ():
            self.labeller.check(queries[0].prompt)

    def start(self) -> Learner:
        config, comparison, backend = self.config, self.comparison, self.workspace.backend
        tuned, train = comparison.tuned, comparison.setup.train
        assert config.first_labels is not None, "the config is resolved"
        assert config.steps is not None

        def writer() -> Writer:
            texts, choose = comparison.reward.texts, comparison.choose
            return Writer(tuned.policy, tuned.sampler(), texts, train, choose, backend, config.seed)

        def panel() -> Panel:
            repeat = 0 if config.labeller else config.repeat
            store = Store(self.data / "labels.jsonl", {}, goal=config.labels, repeat=repeat)
            return self._panel(Desk(store, last=False, pause=_TRAINING), train)

        rollouts, algorithm = self.usual.stages[0].start()
        self.asking = Asking(
            rollouts=rollouts,
            schedule=Schedule(config.first_labels, config.labels, config.steps),
            open_panel=panel,
            reward=self.reward,
            saved_reward=self.data / "reward.safetensors",
            writer=writer,
            responses=config.responses,
            candidates=config.candidates,
            ranks=backend.ranks,
        )
        return self.asking, algorithm

    def _panel(self, desk: Desk, queries: list[Query]) -> Panel:
        config, prompts = self.config, {query.row: query.prompt for query in queries}
        if config.labeller:
            name = Path(config.labeller).name if Path(config.labeller).is_absolute() else str(config.labeller)
            return Model(
                desk.store, name, lambda x: self.labeller([prompts[x.row]] * len(x.responses), x.responses)
            )
        desk.instructions = config.instructions or ""
        return People(desk, self.data / ".link", config.host, config.port)

    @property
    def blind(self) -> Path:
        """A comparison is about one set of weights, so a run that trains further has another."""
        return self.data / f"blind-{file_hash(self.workspace.folder.policy)[:8]}.jsonl"

    @cached_property
    def samples(self) -> Callable[[str | None], tuple[pl.DataFrame, pl.DataFrame]]:
        """Those of the blind comparison, with any judge's scores."""
        count = self.config.comparisons
        return cache(lambda judge: self.comparison.samples(EvalConfig(nsamples=count, judge=judge)))

    def conclude(self) -> None:
        """Save the model, and have it compared with the initial one."""
        self.usual.export()
        store = Store(self.blind, {}, goal=self.config.comparisons)
        desk = Desk(store, rivals=("The tuned model", "the initial model"))
        with closing(self._panel(desk, self.comparison.setup.test)) as panel:
            if not store.counts().questions:
                store.add(self._pairs())
            while (counts := store.counts()).unanswered:
                store.goal = counts.labels + counts.unanswered  # which a skip lowers
                panel.work_toward(store.goal, "in the blind comparison")
                if not (counts := store.counts()).unanswered:
                    store.goal = counts.labels
                    panel.linger()

    def _pairs(self) -> list[Question]:
        texts, queries = self.comparison.reward.texts, {x.row: x for x in self.comparison.setup.test}
        tuned, initial = self.samples(None)
        rows = zip(tuned["problem"], tuned["actions"].to_list(), initial["actions"].to_list(), strict=True)
        return [
            question_about(queries[row], [texts.response(queries[row], x, special=False) for x in pair])
            for row, *pair in rows
        ]

    def evaluate(self, request: EvalConfig) -> Evaluation:
        """It asks nobody. The run's own test comes with the win rate, if the run has got that far."""
        if replace(request, judge=None) != EvalConfig():
            return self.usual.evaluate(request)
        return findings.with_win_rate(metrics.compare(*self.samples(request.judge)), read_answers(self.blind))

    def pictures(self, result: Evaluation) -> list[Picture]:
        answers = read_answers(self.data / "labels.jsonl")
        return [*findings.pictures(answers, self.reward), *self.usual.pictures(result)]
