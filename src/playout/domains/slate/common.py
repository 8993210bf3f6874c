"""What the recipes have in common."""

import copy
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from playout.core.batch import take
from playout.core.types import Episodes, Policy, Reward, Setup
from playout.domains.slate import findings
from playout.domains.slate.config import LogConfig, SlateConfig, SlateOnlineConfig
from playout.domains.slate.data import dataset
from playout.domains.slate.data.dataset import Dataset
from playout.domains.slate.data.requests import Requests
from playout.domains.slate.estimates import difference, estimate, provenance, require_propensities
from playout.domains.slate.models.clicks import ClickModel, ResponseModel
from playout.domains.slate.ordering import Ordering
from playout.domains.slate.reranker import FILE
from playout.domains.slate.stages import mistakes_requests_for_lists, prediction_metrics
from playout.domains.slate.task import SlateTask, lists_of
from playout.errors import InputError
from playout.parallel.ranks import derive_seed
from playout.trainer.defaults import with_defaults
from playout.trainer.play import Player
from playout.trainer.recipe import Recipe, Workspace, examples
from playout.trainer.results import Evaluation, Split
from playout.trainer.storage import save_state

C = TypeVar("C", SlateConfig, SlateOnlineConfig)

_DEV_LISTS = 2000


def store_log(config: LogConfig, data: Path, needs_clicks: bool = True) -> Dataset:
    """Read the log into `data` unless it is there."""
    if config.width % 4:
        raise InputError(
            f"width should be a multiple of 4, the number of attention heads; found {config.width}"
        )
    if config.from_logs and config.expand:
        raise InputError("expand adds items that have no logged response, so it cannot go with from_logs")
    if dataset.exists(data):
        return Dataset.load(data)
    stored = dataset.make_dataset(config, needs_clicks)
    stored.save(data)
    for name in stored.schema.sides:
        (data / name).mkdir()
        shutil.copyfile(path := getattr(config, name), data / name / path.name)
    return stored


def for_generator(config: C, stored: Dataset) -> C:
    """With the defaults that depend on the log."""
    schema, requests = stored.schema, stored.requests
    has_spares = bool((requests.count > requests.length).float().mean() > 0.5)
    expand = 0.0 if has_spares or config.from_logs or not schema.ordered else 1.0
    generator = "pointer" if schema.ordered else "mlp"
    return with_defaults(config, k=schema.k, expand=expand, generator=generator)


def setup_of(
    config: LogConfig,
    workspace: Workspace,
    stored: Dataset,
    task: SlateTask,
    policy: Policy,
    reward: Reward | None,
) -> Setup:
    dev = stored.part("dev")
    return Setup(
        task=task,
        policy=policy,
        reward=reward,
        train=stored.part("train"),
        dev=_expanded(config, take(dev, torch.arange(min(len(dev), _DEV_LISTS))), "dev"),
        test=stored.part("test"),
        show=_show,
        columns=_names,
        read=lambda path: dataset.read_requests(
            path, stored.schema, config.allow_pickle, workspace.folder.data
        ),
    )


def with_borrowed(config: LogConfig, setup: Setup) -> Setup:
    """The setup to learn from, in which each list also has candidates from the others."""
    return replace(setup, train=_expanded(config, setup.train, "train"))


def without_rules(player: Player) -> Player:
    requests: Requests = player.setup.test
    pool = copy.copy(requests.pool)
    pool.limits = None
    player.setup = replace(player.setup, test=replace(requests, pool=pool))
    return player


def order_figures(ordering: Ordering, requests: Requests, model: ResponseModel) -> dict[str, float]:
    """What is known of the order of `requests`, and whether the judge that builds on `model` can use it."""
    figures = dict(ordering.figures)
    plain = figures.pop("plain")
    if figures["identified"] and isinstance(model, ClickModel):  # its judge has no controls
        if not plain:
            figures = {name: x for name, x in figures.items() if not name.startswith("by_")}
            figures |= {"identified": False, "needs_controls": True}
        elif mistakes_requests_for_lists(model, ordering.stored.part("test")):
            figures |= {"identified": False, "request_effect": True}
    if figures["identified"] and ordering.basis and requests.pool is not ordering.stored.requests.pool:
        theirs = ordering.examine(requests, requests)
        if not (theirs.get("by_shuffling") or theirs.get(f"by_{ordering.basis}")):
            figures |= {"identified": False, "other_order": True}
    return figures


def evaluation(
    config: SlateConfig,
    stored: Dataset,
    evaluator: ResponseModel,
    ordering: Ordering,
    player: Callable[..., Player],
    own: dict[str, float],
) -> Evaluation:
    """The result of the lists that `player` plays, with what the rules cost and with one's `own` figures."""
    requests, schema = (served := player()).setup.test, stored.schema
    require_propensities(config.headline, requests, getattr(served.config, "problems", None) or config.log)
    found = served.figures()
    known = own | provenance(requests, stored) | order_figures(ordering, requests, evaluator)
    known["evaluator_claim"] = found["return"].mean()
    if requests.shown.all() and "trained_on" not in known:
        known |= prediction_metrics(evaluator, schema, requests)
    if schema.rules:
        free, query = player(ruled=False).figures()["ours"], requests.query.numpy()[found["problem"]]
        known |= difference("rules_cost", free, found["ours"], query)
    return estimate(config.headline, schema, requests, found, known)


def reranker_recipe(
    workspace: Workspace,
    stored: Dataset,
    served: Callable[[], dict[str, object]],
    player: Callable[..., Player],
    **own: Any,
) -> Recipe:
    """A recipe with its `own` fields. `served` gives what the re-ranker's file holds besides the schema."""
    schema, borrows = stored.schema, bool(getattr(workspace.config, "expand", 0))
    words = findings.Words.of(schema)

    def export() -> None:
        save_state(
            workspace.folder.policy.with_name(FILE), "reranker", {"schema": schema.as_json(), **served()}
        )

    def split() -> Split:
        seen = stored.share_seen(stored.part("test"))
        return "train" if seen == 1 else "mixed" if seen else "held out"

    return Recipe(
        inputs=lambda: {"logged lists": dataset.digest(workspace.folder.data)},
        player=player,
        export=export,
        describe=lambda result: findings.in_words(result, words),
        split=split,
        verdict=lambda result: findings.verdict(result, words),
        pictures=lambda result: findings.pictures(result, words, borrows, examples(player)),
        **own,
    )


def _expanded(config: LogConfig, requests: Requests, split: str) -> Requests:
    return requests.expanded(config.expand or 0, derive_seed(config.seed, "expand", split))


def _names(episodes: Episodes) -> dict[str, list[Any]]:
    pool, rows, valid = lists_of(episodes)
    assert pool.names is not None
    items = iter(pool.names["item"].gather(rows[valid].cpu().numpy()))
    return {
        "list_id": pool.names["list"].gather(rows[:, 0].cpu().numpy()).to_list(),
        "items": [[next(items) for _ in range(length)] for length in episodes.lengths.tolist()],
    }


def _show(episodes: Episodes, row: int) -> str:
    names = _names(episodes.select(torch.tensor([row])))
    return f"list {names['list_id'][0]}: {' > '.join(names['items'][0])}"
