"""`playout slate evaluate`: the clicks of someone else's ranking of a log's candidates.

Two click models each learn from half of the lists and describe the other half, so every list counts.
"""

import tempfile
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from playout.core.backend import CPU, limited_threads, seeded_globals
from playout.core.batch import take
from playout.domains.slate.config import EvaluateConfig, SlateConfig
from playout.domains.slate.data.dataset import Dataset, make_dataset
from playout.domains.slate.data.requests import Lists, Requests
from playout.domains.slate.estimates import Models, estimate, measure, ranking_in, require_propensities
from playout.domains.slate.findings import Words
from playout.domains.slate.judge import Judge, controls_for
from playout.domains.slate.models.neighbours import NeighbourModel
from playout.domains.slate.models.pairs import Terms
from playout.domains.slate.ordering import Ordering
from playout.domains.slate.recipe import recipe
from playout.domains.slate.stages import batches, fit_neighbours
from playout.errors import InputError, blaming_excess
from playout.io.folder import RunFolder
from playout.io.settings import checked
from playout.trainer.loop import fit_stage
from playout.trainer.recipe import Workspace
from playout.trainer.results import Evaluation, together

_UPDATES = 150


def evaluate(config: EvaluateConfig, *, progress: bool = False) -> Evaluation:
    """The clicks a list that the ranks in `config.rank_column` would get, and their lift."""
    return judged(config, progress)[0]


def judged(config: EvaluateConfig, progress: bool) -> tuple[Evaluation, Words]:
    config = checked(config)
    shared = {x.name: getattr(config, x.name) for x in fields(config) if x.name != "rank_column"}
    training = SlateConfig(
        **shared, learner="search", test_share=0.5, steps=_UPDATES, checkpoint_every=_UPDATES
    )
    with blaming_excess(vars(config)), limited_threads(1):
        stored = make_dataset(training, reading=config)
        requests, schema = stored.requests, stored.schema
        require_propensities(config.headline, requests, config.log)
        if "rank" not in requests.pool.columns:
            raise InputError(f"{config.log}: {config.rank_column} is empty throughout; expected ranks from 1")
        ranked = [
            requests.pool.columns[name] for name in ("rank", "baseline") if name in requests.pool.columns
        ]
        models, known = None, dict[str, float]()
        if not any((places == -2).any() for places in ranked):
            models, known = _models(training, stored, ranked, progress)
        parts = []
        for batch in batches(requests):
            ours = ranking_in(batch, "rank")
            found = measure(models, schema, batch, ours) | {
                "length": batch.length if ours.partial else ours.valid.sum(1)
            }
            parts.append({name: x.double().numpy() for name, x in found.items()})
        figures = together(parts) | {"problem": np.arange(len(requests))}
        return estimate(config.headline, schema, requests, figures, known), Words.of(schema)


def _models(
    config: SlateConfig, stored: Dataset, ranked: list[Tensor], progress: bool
) -> tuple[Models, dict[str, float]]:
    requests, second = stored.requests, stored.split == 2
    halves = [
        _fitted(config, stored, take(requests, half.nonzero()[:, 0]), progress) for half in (~second, second)
    ]
    in_second = second.repeat_interleave(requests.count)

    def crossed(of_first: Callable[[Lists], Any], of_second: Callable[[Lists], Any], lists: Lists) -> Tensor:
        first, other = (
            torch.stack(x) if isinstance(x, Terms) else x for x in (of_first(lists), of_second(lists))
        )
        return first.where(in_second[lists.rows[:, :1]], other)

    def terms(lists: Lists) -> Terms:
        return Terms(*crossed(halves[0].terms, halves[1].terms, lists))

    ordering = Ordering(stored, halves[0].appeal, stored.part("test"))
    # The ranking too may know what is in no column, so its places are controls.
    standings = [
        -places.where(places >= 0, requests.count.repeat_interleave(requests.count)).log1p()
        for places in ranked
    ]
    controls = np.column_stack([controls_for(ordering, terms, requests, requests), *standings])
    judge = Judge(terms, halves[0].places(), stored.schema.top, requests, controls, ordering.weights)
    models = Models(
        partial(judge, controls=controls), partial(crossed, halves[0].expected, halves[1].expected)
    )
    return models, {name: x for name, x in ordering.figures.items() if name != "plain"}


def _fitted(config: SlateConfig, stored: Dataset, requests: Requests, progress: bool) -> NeighbourModel:
    with seeded_globals(config.seed), tempfile.TemporaryDirectory() as path:
        model, folder = NeighbourModel(stored.schema, config.width).eval(), RunFolder(Path(path))
        folder.start("slate", {})
        fit_stage(
            fit_neighbours(config, CPU, model, requests),
            folder,
            Workspace(recipe, config, folder, CPU),
            progress,
        )
    return model
