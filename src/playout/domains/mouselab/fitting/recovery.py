"""Model and parameter recovery: simulate people whose models are known, and fit them as if they were not."""

from dataclasses import fields
from typing import Any

import numpy as np
import polars as pl

from playout.domains.mouselab.config import COSTS, FitConfig, RecoverConfig, code_in
from playout.domains.mouselab.env_files import pricing
from playout.domains.mouselab.fitting.fit_tables import parameters_among, read_fits
from playout.domains.mouselab.fitting.fits import fit_study, grids_of
from playout.domains.mouselab.fitting.fitted import FittedModel
from playout.domains.mouselab.fitting.models import find_model
from playout.domains.mouselab.fitting.study import Condition
from playout.domains.mouselab.people import People
from playout.errors import InputError
from playout.parallel.ranks import derive_seed


def recover(config: RecoverConfig, show_progress: bool = False) -> pl.DataFrame:
    fits, priced = read_fits(config.fits), pricing(config)
    names = config.models or tuple(fits["model"].unique(maintain_order=True))
    if code := [name for name in names if code_in(name) and not config.models]:
        raise InputError(f"the fits name the Python code {code[0]}. If you trust it, list it in --models.")
    env, models = priced(), {name: find_model(name, config) for name in names}
    sources, truths, clicks = [], [], []
    for name, model in models.items():
        fitted = FittedModel(name, model, fits, priced, config.max_memory)
        rng = np.random.default_rng(derive_seed(config.seed, "recover", name))
        rows = np.sort(np.resize(rng.permutation(len(fitted.fits)), config.people or len(fitted.fits)))
        truths.append(env.draw(len(rows) * config.repeats, rng))
        actions = fitted.play(rows.repeat(config.repeats), truths[-1], rng)
        clicks += [row[: row.index(env.stop)] for row in actions.tolist()]
        sources.append(fitted.fits[rows])
    truth = pl.concat(sources)
    known = [name for name in parameters_among(truth.columns) if truth[name].count()]
    truth = truth.select(pl.col("model", *known).name.prefix("true_"), pid=pl.int_range(1, pl.len() + 1))
    labels = truth.select("pid")[np.arange(len(truth)).repeat(config.repeats)]
    study = [Condition("", priced, People(labels, np.concatenate(truths), clicks))]
    settings = _fit_settings(config, fits)
    found = fit_study(models, grids_of(models, study, settings), study, settings, show_progress)
    table = found.drop("heldout_loglik").join(truth, "pid", maintain_order="left")
    return table.select("pid", "true_model", pl.exclude("pid", "true_model"))


def _fit_settings(config: RecoverConfig, fits: pl.DataFrame) -> FitConfig:
    """A cost that has no grid is sought among the values that the fits give it."""
    settings: dict[str, Any] = {
        x.name: getattr(config, x.name) for x in fields(FitConfig) if x.name in vars(config)
    }
    for name in set(COSTS).intersection(fits.columns):
        settings[f"{name}s"] = settings[f"{name}s"] or tuple(fits[name].drop_nulls().unique())
    return FitConfig((), **settings, per_person=True, folds=0)
