"""What training against an evaluator and the online loop have in common."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from playout.core.batch import take
from playout.core.types import Episodes, Reward, Setup
from playout.domains.slate import findings
from playout.domains.slate.config import LogConfig, SlateConfig, SlateOnlineConfig
from playout.domains.slate.data import dataset
from playout.domains.slate.data.dataset import Dataset
from playout.domains.slate.data.requests import Requests
from playout.domains.slate.data.schema import Schema
from playout.domains.slate.models.generator import Networks, Shape
from playout.domains.slate.reranker import save_reranker
from playout.domains.slate.task import SlateTask, lists_of
from playout.errors import InputError
from playout.parallel.ranks import derive_seed
from playout.trainer.config import RunPlayConfig, with_defaults
from playout.trainer.play import Player
from playout.trainer.recipe import Recipe, Workspace, examples
from playout.trainer.results import Evaluation, Split

C = TypeVar("C", SlateConfig, SlateOnlineConfig)

_DEV_LISTS = 2000


def store_log(config: C, data: Path, needs_clicks: bool = True) -> tuple[C, Schema]:
    """Read the log into `data` unless it is there, and fill in the defaults that depend on it."""
    if config.width % 4:
        raise InputError(
            f"width should be a multiple of 4, the number of attention heads; found {config.width}"
        )
    if config.from_logs and config.expand:
        raise InputError("expand adds items that have no logged response, so it cannot go with from_logs")
    if dataset.exists(data):
        stored = Dataset.load(data)
    else:
        stored = dataset.make_dataset(config, needs_clicks)
        stored.save(data)
    schema, requests = stored.schema, stored.requests
    has_spares = bool((requests.count > requests.length).float().mean() > 0.5)
    expand = 0.0 if has_spares or config.from_logs or not schema.ordered else 1.0
    generator = "pointer" if schema.ordered else "mlp"
    return with_defaults(config, k=schema.k, expand=expand, generator=generator), schema


def setup_of(
    config: LogConfig, stored: Dataset, task: SlateTask, networks: Networks, reward: Reward | None
) -> Setup:
    dev = stored.part("dev")
    return Setup(
        task=task,
        policy=networks.policy,
        reward=reward,
        train=stored.part("train"),
        dev=_expanded(config, take(dev, torch.arange(min(len(dev), _DEV_LISTS))), "dev"),
        test=stored.part("test"),
        show=_show,
        columns=_names,
        read=partial(dataset.read_requests, schema=stored.schema, allow_pickle=config.allow_pickle),
    )


def with_borrowed(config: LogConfig, setup: Setup) -> Setup:
    """The setup to learn from, in which each list also has candidates from the others."""
    return replace(setup, train=_expanded(config, setup.train, "train"))


def reranker_recipe(
    workspace: Workspace,
    stored: Dataset,
    shape: Shape,
    networks: Networks,
    player: Callable[[RunPlayConfig], Player],
    source: Callable[[Evaluation], str],
    **own: Any,
) -> Recipe:
    """A recipe with its `own` fields. `source` says whose estimate leads a result."""
    schema = stored.schema
    unit = "clicks" if schema.top == 1 else f"in {schema.roles.click} values"
    best_of = getattr(workspace.config, "best_of", 1)

    def split() -> Split:
        seen = stored.share_seen(stored.part("test"))
        return "train" if seen == 1 else "mixed" if seen else "held out"

    return Recipe(
        inputs=lambda: {"logged lists": dataset.digest(workspace.folder.data)},
        player=player,
        export=lambda: save_reranker(workspace.folder, schema, shape, networks, best_of),
        describe=lambda result: findings.in_words(result, source(result), unit),
        split=split,
        verdict=lambda result: findings.verdict(result, unit),
        pictures=lambda result: findings.pictures(result, unit, examples(player)),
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
