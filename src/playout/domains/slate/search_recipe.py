"""`playout slate train` by default: fit the click model, search it for lists, and have the result judged."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from torch import Tensor

from playout.core.types import Metrics
from playout.domains.slate.common import evaluation, reranker_recipe, setup_of, without_rules
from playout.domains.slate.config import SlateConfig
from playout.domains.slate.data.dataset import SPLITS, Dataset
from playout.domains.slate.data.requests import Requests
from playout.domains.slate.estimates import Models, measure_episodes, require_propensities
from playout.domains.slate.judge import Judge, controls_for
from playout.domains.slate.metrics import Floats
from playout.domains.slate.models.neighbours import NeighbourModel, Planner
from playout.domains.slate.models.search import KEEP, TIES
from playout.domains.slate.ordering import EXACT, Ordering
from playout.domains.slate.stages import checked, fit_neighbours, some
from playout.domains.slate.task import SlateTask, lists_of
from playout.trainer.config import EvalConfig, RunPlayConfig
from playout.trainer.play import Player
from playout.trainer.recipe import Recipe, Workspace
from playout.trainer.results import Evaluation

_LOYALTIES = (8, 3, 1, 0.3, 0.1, 0)  # times the click rate at the top
_CAUTION = 1.5  # standard errors, by which leaving the given order has to pay
_WORTHWHILE = 0.005  # and by this share of the clicks besides, since no judge is free of bias
_WATCHED = 300  # dev lists, for the curves


def _judge(
    model: NeighbourModel, ordering: Ordering, requests: Requests, seen: Tensor | None = None
) -> tuple[Judge, Floats]:
    controls = controls_for(ordering, model.terms, requests, ordering.stored.requests)
    return Judge(model.terms, model.places(), model.top, requests, controls, ordering.weights, seen), controls


def _hold_to_order(planner: Planner, ordering: Ordering, stored: Dataset) -> None:
    """Decide what the given order is, and let the dev lists say how far to depart from it."""
    model, dev, figures = planner.model, stored.part("dev"), ordering.figures
    planner.by_score = figures["score_explains"] >= EXACT or ordering.basis == "shuffling"
    if not planner.by_score and ordering.basis not in (None, "weights"):
        judge, controls = _judge(model, ordering, train := some(stored.part("train"), 30_000))
        planner.loyalty, planner.by_score, few = KEEP, True, some(train, 3000)
        gain = judge(planner.lists(few), controls) - judge(few.logged(few.length), controls)
        planner.by_score = bool(judge.evidence() < 2 and gain.mean() >= 0)  # else the order knows more
    planner.loyalty, planner.scored = KEEP, True
    if ordering.basis is None or (ordering.basis == "weights" and not planner.by_score):
        return
    judge, controls = _judge(model, ordering, dev)

    def opinions(loyalty: float) -> Floats:
        planner.loyalty = loyalty
        return judge(planner.lists(some(dev, 1000)), controls).mean(0).numpy()

    kept, rate = opinions(KEEP), stored.schema.rates[0] / model.top
    gains = {loyalty: opinions(loyalty) - kept for loyalty in (max(x * rate, TIES) for x in _LOYALTIES)}
    sure = {KEEP: _WORTHWHILE * kept.mean()} | {
        loyalty: gain.mean() - _CAUTION * gain.std(ddof=1) for loyalty, gain in gains.items()
    }
    planner.loyalty = max(sure, key=sure.__getitem__)


def recipe(config: SlateConfig, workspace: Workspace) -> Recipe:
    stored = Dataset.load(workspace.folder.data)
    schema, (train, dev, test) = stored.schema, map(stored.part, ("train", "dev", "test"))
    model = NeighbourModel(schema, config.width)
    planner = Planner(model, schema.k, config.best_of or 1)
    setup = setup_of(
        config, workspace, stored, SlateTask(schema.k), planner, lambda x: model.expected(lists_of(x))
    )

    def curves(metrics: Metrics, step: int) -> Metrics:
        """The last weights are kept: priors prevent overfitting, and a choice by the dev lists is noisy."""
        if (step + 1) % config.eval_every and step + 1 != config.steps:
            return {}
        result, watched = checked(model, schema, train, dev, test), some(dev, _WATCHED)
        lists = {"evaluator": planner.lists(watched), "given": watched.logged(watched.length)}
        claims = {f"/dev/{name}": model.expected(x).sum(1).mean().item() for name, x in lists.items()}
        return result.metrics | claims | {"/dev/log_likelihood": result.mean_return}

    @cache
    def examined() -> tuple[Ordering, Judge, Floats]:
        """Once the model is trained. It also settles the planner."""
        ordering = Ordering(stored, model.appeal, test)
        if "score_explains" in ordering.figures:
            _hold_to_order(planner, ordering, stored)
        by_columns = ordering.basis == "ranker" and ordering.figures["plain"] and not schema.roles.score
        if not (by_columns or ordering.basis == "queries") or config.test_log:
            return ordering, *_judge(model, ordering, test)
        # Little of the order is then free, so it takes every list to find what a position does.
        seen = (stored.split != SPLITS.index("test")).repeat_interleave(stored.requests.count)
        return ordering, *_judge(model, ordering, stored.requests, seen)

    def settled() -> Planner:
        if schema.roles.score:
            examined()
        return planner

    def player(request: RunPlayConfig, ruled: bool = True) -> Player:
        own = settled() if request.best_of == 1 else settled().with_width(request.best_of)
        played = workspace.player(replace(setup, policy=own), replace(request, best_of=1), ruled=ruled)
        if isinstance(request, EvalConfig):
            (ordering, judge, controls), requests = examined(), played.setup.test
            if request.problems:
                controls = controls_for(ordering, model.terms, requests, requests)
            models = Models(partial(judge, controls=controls), model.expected)
            played.setup = replace(played.setup, metrics=partial(measure_episodes, models, schema))
        return played if ruled else without_rules(played)

    def evaluate(request: EvalConfig) -> Evaluation:
        ordering, own = examined()[0], dict[str, float]()
        if "score_explains" in ordering.figures:
            own = {"keeps_order": planner.loyalty == KEEP, "starts_from_score": planner.by_score}
        return evaluation(config, stored, model, ordering, partial(player, request), own)

    def served() -> dict[str, object]:
        return {"search": settled().state(), "best_of": planner.width}

    def onnx(path: Path) -> None:
        from playout.domains.slate.onnx import export

        export(path, schema, settled())

    stage = fit_neighbours(config, workspace.backend, model, train)
    return reranker_recipe(
        workspace,
        stored,
        served,
        player,
        stages=[replace(stage, module=planner, derived=curves)],
        check=lambda: require_propensities(config.headline, test, config.log),
        setup=lambda: replace(setup, policy=settled()),
        evaluate=evaluate,
        onnx=onnx,
    )
