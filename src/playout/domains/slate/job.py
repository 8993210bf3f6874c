"""What training against an evaluator and the online loop have in common."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from playout.core.batch import take
from playout.core.types import Episodes, Reward
from playout.domains.slate import findings
from playout.domains.slate.config import LogConfig
from playout.domains.slate.data import dataset
from playout.domains.slate.data.dataset import Dataset
from playout.domains.slate.data.requests import Requests
from playout.domains.slate.data.schema import Schema
from playout.domains.slate.metrics import agreement
from playout.domains.slate.models.networks import Networks, Shape
from playout.domains.slate.serving import save_reranker
from playout.domains.slate.task import SlateTask, lists_of
from playout.errors import InputError
from playout.seeds import derive_seed
from playout.trainer.evaluation import Evaluation
from playout.trainer.findings import Picture, Split, Verdict
from playout.trainer.job import Phase, RolloutJob
from playout.trainer.setup import Setup

C = TypeVar("C", bound=LogConfig)

_DEV_LISTS = 2000


def store_log(config: C, data: Path, needs_clicks: bool = True) -> tuple[C, Schema]:
    """Read the log into `data` unless it is there, and fill in the defaults that depend on it."""
    if config.width % 4:
        raise InputError(
            f"width should be a multiple of 4, the number of attention heads; found {config.width}"
        )
    if config.from_logs and config.expand:
        raise InputError("a borrowed item has no logged response, so expand means nothing with from_logs")
    if dataset.exists(data):
        stored = Dataset.load(data)
    else:
        stored = dataset.make_dataset(config, needs_clicks)
        stored.save(data)
    schema, requests = stored.schema, stored.requests
    has_spares = bool((requests.count > requests.length).float().mean() > 0.5)
    expand = 0.0 if has_spares or config.from_logs or not schema.ordered else 1.0
    return config._with_defaults(
        k=schema.k, expand=expand, generator="pointer" if schema.ordered else "mlp"
    ), schema


class SlateJob(RolloutJob[C]):
    baseline = None

    def __init__(
        self,
        config: C,
        data: Path,
        stored: Dataset,
        shape: Shape,
        networks: Networks,
        task: SlateTask,
        reward: Reward | None,
        phases: Mapping[str, Phase],
    ) -> None:
        self.schema, self.shape, self.networks, self.digest = (
            stored.schema,
            shape,
            networks,
            dataset.digest(data),
        )
        dev = stored.part("dev")
        setup = Setup(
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
        super().__init__(config, setup, phases)

    @property
    def unit(self) -> str:
        return "clicks" if self.schema.top == 1 else f"in {self.schema.roles.click} values"

    def inputs(self) -> dict[str, str]:
        return {"logged lists": self.digest}

    def check(self) -> None:
        """The task and the policy are our own. And to play them now would fix an untrained model's codes."""

    def practised(self) -> Setup:
        """The setup to learn from, with the borrowed candidates."""
        return replace(self.setup, train=_expanded(self.config, self.setup.train, "train"))

    def fixed_positions(self) -> float:
        """How seldom the log moves an item, among the lists that the judge learns from."""
        pool, rows, valid = self.setup.test.logged()
        assert pool.names is not None
        items = pool.names["item"].gather(rows[valid].numpy())
        return agreement(items.rank("dense").to_numpy(), valid.nonzero()[:, 1].numpy())

    def split(self) -> Split:
        return "held out"

    def verdict(self, result: Evaluation) -> Verdict:
        return findings.verdict(result, self.unit)

    def pictures(self, result: Evaluation) -> list[Picture]:
        return findings.pictures(result, self.unit, self.examples())

    def export(self) -> None:
        save_reranker(self.folder, self.schema, self.shape, self.networks, getattr(self.config, "best_of", 1))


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
