"""Models in order of how well they fit, and how well they are recovered. This needs no numba."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from playout.core.intervals import correlation_interval, gain_interval, pearson
from playout.domains.mouselab.config import RankConfig
from playout.domains.mouselab.fitting.fit_tables import FIGURES, parameters_among, read_fits
from playout.domains.mouselab.fitting.random_effects import random_effects
from playout.errors import InputError, brief

_BEST = pl.col("bic").rank("ordinal").over("pid") == 1


def rank(config: RankConfig) -> pl.DataFrame:
    fits = comparable(config.fits)
    if config.evidence == "heldout" and fits["heldout_loglik"].is_null().all():
        raise InputError("these fits have no held-out likelihood; fit them with --folds 5")
    return ranking(fits, config.evidence)


def comparable(source: Any) -> pl.DataFrame:
    """A table of fits, once it is clear that its models can be compared."""
    # What a model rules out has an infinite log-likelihood, which JSON leaves empty.
    ruled_out = {"loglik": -math.inf, "bic": math.inf, "r2": math.nan}
    fits = read_fits(source, FIGURES).with_columns(pl.col(name).fill_null(x) for name, x in ruled_out.items())
    where = f"{source}: " if isinstance(source, Path) else ""
    models = _totals(fits)
    uneven = "pid" in fits and len(fits) != len(models) * len(fits.unique(["pid", "decisions"]))
    if uneven or models["decisions"].n_unique() > 1:  # the one with the fewest would look the best
        counts = brief(dict(models.select("model", "decisions").rows()))
        raise InputError(f"{where}expected every model to cover the same decisions, found {counts}")
    if not models["bic"].is_finite().any() or (fits["decisions"] < 1).any():
        raise InputError(f"{where}expected a model with some decisions and a finite bic")
    return fits


def ranking(fits: pl.DataFrame, evidence: str = "bic") -> pl.DataFrame:
    """The models, best BIC first. Fits by person are summed, and compared over people."""
    models = _totals(fits)
    if "pid" not in fits:
        return models

    def by_person(column: pl.Expr) -> np.ndarray:
        """[people, models]"""
        ordered = fits.sort("pid").select("model", x=column.fill_null(-math.inf))
        return np.column_stack([ordered.filter(model=name)["x"] for name in models["model"]])

    logs = by_person(pl.col("heldout_loglik") if evidence == "heldout" else -pl.col("bic") / 2)
    effects = random_effects(logs[np.isfinite(logs).any(1)])
    models = models.with_columns(frequency=effects.frequency, pxp=effects.protected, bor=effects.omnibus_risk)
    first, *_ = each = by_person(pl.col("heldout_loglik") / pl.col("decisions")).T
    gaps = [
        ((own - first).mean(), *((n and gain_interval(own, first)) or (None, None)))
        if np.isfinite([own, first]).all()
        else (None, None, None)
        for n, own in enumerate(each)
    ]
    schema = dict.fromkeys(["difference", "difference_low", "difference_high"], pl.Float64)
    return models.hstack(pl.DataFrame(gaps, schema, orient="row"))


def _totals(fits: pl.DataFrame) -> pl.DataFrame:
    if "pid" not in fits:
        return fits.sort("bic")
    heldout = pl.when(pl.col("heldout_loglik").is_not_null().any()).then(pl.sum("heldout_loglik"))
    totals = pl.sum("decisions", "parameters", "loglik", "bic"), heldout, pl.sum("best_for")
    return fits.with_columns(best_for=_BEST).group_by("model", maintain_order=True).agg(totals).sort("bic")


def winners(recovery: pl.DataFrame) -> pl.DataFrame:
    """For each simulated person: their model, the one with the lowest BIC, and whether it is `recovered`."""
    return recovery.filter(_BEST).select(
        "true_model", "model", recovered=pl.col("model") == pl.col("true_model")
    )


def model_recovery(recovery: pl.DataFrame) -> pl.DataFrame:
    """For each model, the share of its people who are given to it, and who takes most of the others."""
    others = pl.col("model").filter(~pl.col("recovered")).mode().sort().first()
    by_model = winners(recovery).group_by("true_model", maintain_order=True)
    return by_model.agg(people=pl.len(), recovered=pl.mean("recovered"), most_mistaken_for=others)


def parameter_recovery(recovery: pl.DataFrame) -> pl.DataFrame:
    """For each parameter that varies among a model's people, Pearson's r of its fitted and true values.

    Spearman's rho stands beside it, since one weight that runs off to infinity decides r.
    """
    rows = []
    for own in recovery.filter(pl.col("model") == pl.col("true_model")).partition_by("model"):
        for name in (name for name in parameters_among(own.columns) if f"true_{name}" in own):
            true, found = (pairs := own.select(f"true_{name}", name).drop_nulls()).to_numpy().T
            if len(set(true)) > 1:
                interval = correlation_interval(true, found) or (None, None)
                rows.append(
                    (
                        own["model"][0],
                        name,
                        pearson(true, found),
                        *interval,
                        pearson(*pairs.select(pl.all().rank()).to_numpy().T),
                    )
                )
    schema = {
        "model": pl.String,
        "parameter": pl.String,
        **dict.fromkeys(["r", "r_low", "r_high", "rho"], pl.Float64),
    }
    return pl.DataFrame(rows, schema, orient="row")
