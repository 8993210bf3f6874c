"""Models in order of how well they fit, for the terminal and the report. This needs no numba."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from playout.core.intervals import gain_interval, mean_interval
from playout.errors import InputError, brief
from playout.io.tables import read_table, table_format
from playout.io.terminal import counted
from playout.trainer.results import Bars, Estimate, Findings, Picture, Scatter, Table, Verdict

_NEEDED = ("decisions", "parameters", "loglik", "bic", "r2")
_FITTED = ("cost", "aspiration", "pruning", "temperature", "lapse")


def ranking(fits: pl.DataFrame) -> pl.DataFrame:
    """The models, best BIC first. Fits by person are summed, and each person counts for their best."""
    if "pid" not in fits:
        return fits.sort("bic")
    best = pl.col("bic").rank("ordinal").over("pid") == 1
    heldout = pl.when(pl.col("heldout_loglik").is_not_null().any()).then(pl.sum("heldout_loglik"))
    totals = pl.sum("decisions", "parameters", "loglik", "bic"), heldout, pl.sum("best_for")
    return fits.with_columns(best_for=best).group_by("model", maintain_order=True).agg(totals).sort("bic")


def findings_of_fits(path: Path) -> Findings:
    """From a table that `mouselab fit` wrote."""
    fits = _read(path)
    models = ranking(fits)
    best = fits.filter(pl.col("model") == models["model"][0])
    least = models["bic"][0]
    gaps = [Estimate(x, bic - least) for x, bic in models.select("model", "bic").rows() if math.isfinite(bic)]
    pictures: list[Picture] = [Bars("BIC above the best model's", "Less is better.", gaps)]
    if "pid" in fits:
        wins = [Estimate(*row) for row in models.select("model", "best_for").rows()]
        pictures.append(Bars("People whom each model fits best", "By each person's BIC.", wins))
        varied = [name for name in _FITTED if best[name].drop_nulls().n_unique() > 1]
        if varied:
            points = best.select(varied[0], "r2").drop_nulls().rows()
            title = f"Each person under {best['model'][0]}"
            pictures.append(Scatter(title, "", f"fitted {varied[0]}", "pseudo-R²", points))
    shown = models.select(column.name for column in models if column.null_count() < len(models))
    rows = [[_cell(value) for value in row] for row in shown.rows()]
    pictures.append(Table("Fits", "Summed over people." * ("pid" in fits), shown.columns, rows))
    return Findings(_verdict(best), pictures)


def _read(path: Path) -> pl.DataFrame:
    is_table = table_format(path) and path.suffix != ".json"  # such as a run's own files
    table = read_table(path, expect=["model", *_NEEDED]) if is_table else None
    if table is None or "model" not in table:
        raise InputError(f"{path} is neither a run folder nor a table that mouselab fit wrote")
    columns = {name: table.texts(name) for name in ("pid", "model") if name in table}
    columns |= {name: table.numbers(name) for name in _NEEDED[:2]}
    for name in (*_FITTED, *_NEEDED[2:], "heldout_loglik"):
        cells = table.texts(table.find(name) if name in _NEEDED else name, optional=True)
        columns[name] = table.floats(name, optional=True)
        if len(wrong := (columns[name].is_null() & (cells.str.strip_chars() != "")).arg_true()):
            raise table.error(wrong[0], f"{name} should be a number, found {brief(cells[wrong[0]])}")
    # What a model rules out has an infinite log-likelihood, which JSON leaves empty.
    ruled_out = {"loglik": -math.inf, "bic": math.inf, "r2": math.nan}
    fits = pl.DataFrame(columns | {name: columns[name].fill_null(x) for name, x in ruled_out.items()})
    if (models := ranking(fits))["decisions"].n_unique() > 1:  # the one with the fewest would look the best
        counts = brief(dict(models.select("model", "decisions").cast({"decisions": pl.Int64}).rows()))
        raise InputError(f"{path}: expected every model to cover the same decisions, found {counts}")
    if not models["bic"].is_finite().any() or (fits["decisions"] < 1).any():
        raise InputError(f"{path}: expected a model with some decisions and a finite bic")
    return fits


def _verdict(best: pl.DataFrame) -> Verdict:
    """Each person counts once, and the intervals are over people."""
    held_out = not best["heldout_loglik"].has_nulls()
    found = (best["heldout_loglik" if held_out else "loglik"] / best["decisions"]).to_numpy()
    chance = (best["loglik"] / (1 - best["r2"]) / best["decisions"]).to_numpy()

    def estimate(label: str, values: np.ndarray) -> Estimate:
        values = values[~np.isnan(values)]  # a perfect fit does not tell what chance would give
        interval = mean_interval(values) if np.isfinite(values).all() else None
        return Estimate(label, float(values.mean()) if len(values) else math.nan, interval)

    known = np.isfinite(found - chance)
    interval = gain_interval(found[known], chance[known]) if np.isfinite(found).all() else None
    model, cases = best["model"][0], counted(int(best["decisions"].sum()), "decision")
    note = f"The model {model} has the lowest BIC. " + "Its likelihood is cross-validated. " * held_out
    note += "Means and intervals are over people." if "pid" in best else "Intervals need --per-person."
    return Verdict(
        measure="log-likelihood of a decision",
        cases=f"{cases} by {len(best):,} people" if len(best) > 1 else cases,
        split="held out" if held_out else "train",
        result=estimate(model, found),
        baseline=estimate("random clicks", chance),
        gain=replace(estimate("difference", found - chance), interval=interval) if held_out else None,
        doubt="" if held_out else "A fitted model always does well on its own data. Test it with --folds.",
        notes=(note,),
    )


def _cell(value: str | float | None) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return (f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}").replace("-", "−")
