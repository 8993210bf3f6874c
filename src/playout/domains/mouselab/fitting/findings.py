"""What the report shows of a table of fits, or of a recovery. This needs no numba."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from playout.core.intervals import gain_interval, mean_interval
from playout.domains.mouselab.fitting.fit_tables import FIGURES, parameters_among
from playout.domains.mouselab.fitting.ranking import comparable, parameter_recovery, ranking, winners
from playout.errors import InputError
from playout.io.tables import read_table, table_format
from playout.io.terminal import counted
from playout.trainer.results import Bars, Estimate, Findings, Picture, Scatter, Table, Verdict


def findings_in(path: Path) -> tuple[str, Findings]:
    """The command that wrote a table, and what it found."""
    is_table = table_format(path) and path.suffix != ".json"  # such as a run's own files
    if not is_table or "model" not in read_table(path, expect=["model", *FIGURES]):
        raise InputError(f"{path} is neither a run folder nor a table that mouselab fit wrote")
    fits = comparable(path)
    if "true_model" in fits and "pid" in fits:
        return "mouselab recover", _of_recovery(fits)
    return "mouselab fit", _of_fits(fits)


def _of_fits(fits: pl.DataFrame) -> Findings:
    models = ranking(fits)
    best = fits.filter(pl.col("model") == models["model"][0])
    least = models["bic"][0]
    gaps = [Estimate(x, bic - least) for x, bic in models.select("model", "bic").rows() if math.isfinite(bic)]
    pictures: list[Picture] = [Bars("BIC above the best model's", "Less is better.", gaps)]
    pictures += _over_people(models, best) if "pid" in fits else []
    weights = [name for name in models.columns if name.startswith(("beta_", "theta_", "difference", "bor"))]
    shown = models.select(x.name for x in models.drop(weights) if x.null_count() < len(models))
    rows = [[_cell(value) for value in row] for row in shown.rows()]
    pictures.append(Table("Fits", "Summed over people." * ("pid" in fits), shown.columns, rows))
    rows = [[name, _parameters(fits.filter(model=name))] for name in models["model"]]
    caption = "The median person's." * ("pid" in fits)
    pictures.append(Table("Parameters", caption, ["model", "parameters"], rows, prose=True))
    return Findings(_verdict(best), pictures)


def _over_people(models: pl.DataFrame, best: pl.DataFrame) -> list[Picture]:
    def bars(column: str) -> list[Estimate]:
        return _estimates(models.select("model", column))

    pictures: list[Picture] = []
    lost = (0 - 10 * pl.col(f"difference{end}") for end in ("", "_high", "_low"))
    if behind := _estimates(models.select("model", *(x.alias(str(n)) for n, x in enumerate(lost)))):
        caption = "In 10 decisions, with a 95% interval over people. Less is better."
        pictures.append(Bars("Held-out log-likelihood below the best model's", caption, behind))
    risk = f"The chance that all are equally frequent is {models['bor'][0]:.2g}."
    pictures += [
        Bars(
            "Model frequencies", "The estimated share of people, by random effects.", bars("frequency"), True
        ),
        Bars(
            "Protected exceedance", f"The chance that a model is the most frequent. {risk}", bars("pxp"), True
        ),
        Bars("People whom each model fits best", "By each person's BIC.", bars("best_for")),
    ]
    if varied := [name for name in parameters_among(best.columns) if best[name].drop_nulls().n_unique() > 1]:
        points = best.select(varied[0], "r2").drop_nulls().rows()
        title = f"Each person under {best['model'][0]}"
        pictures.append(Scatter(title, "", f"fitted {varied[0]}", "pseudo-R²", points))
    return pictures


def _parameters(fits: pl.DataFrame) -> str:
    medians = {name: fits[name].median() for name in parameters_among(fits.columns)}
    return ", ".join(f"{name} {_cell(x)}" for name, x in medians.items() if isinstance(x, float)) or "none"


def _of_recovery(fits: pl.DataFrame) -> Findings:
    won, names = winners(fits), fits["model"].unique(maintain_order=True).to_list()

    def share(label: str, people: pl.DataFrame) -> Estimate:
        right = people["recovered"].cast(pl.Float64).to_numpy()
        return Estimate(label, float(right.mean()), mean_interval(right))

    by_model = {name: own for name in names if len(own := won.filter(true_model=name))}
    confusion = [
        [f"{names.index(name) + 1}. {name}", *(str((own["model"] == x).sum() or "·") for x in names)]
        for name, own in by_model.items()
    ]
    columns = ["true model", *map(str, range(1, len(names) + 1))]
    pictures: list[Picture] = [
        Bars("People whose model is recovered", "", [share(*pair) for pair in by_model.items()], True),
        Table("Confusion", "How many of a row's people each model fits best, by BIC.", columns, confusion),
    ]
    for (name,), own in parameter_recovery(fits).group_by("parameter", maintain_order=True):
        right = fits.filter(
            pl.col("model") == pl.col("true_model"), pl.col("model").is_in(own["model"].to_list())
        )
        points = right.select(f"true_{name}", name).drop_nulls().rows()
        ranks = ", ".join(f"{rho:.2f}" for rho in own["rho"].fill_null(math.nan))
        caption = f"Pearson's r, by model. By ranks, which no extreme fit can sway: {ranks}."
        pictures += [
            Bars(f"Recovery of {name}", caption, _estimates(own.drop("parameter", "rho"))),
            Scatter(f"Each person's {name}", "Under their true model.", "true", "fitted", points),
        ]
    result, chance = share("by BIC", won), 1 / len(names)
    above = result.interval and (result.interval[0] - chance, result.interval[1] - chance)
    verdict = Verdict(
        measure="models recovered",
        percent=True,
        cases=f"{len(won):,} simulated people",
        split="fresh",
        result=result,
        baseline=Estimate("guessing", chance),
        gain=Estimate("difference", result.value - chance, above),
    )
    return Findings(verdict, pictures)


def _estimates(table: pl.DataFrame) -> list[Estimate]:
    """From columns of labels and values, and perhaps of the ends of intervals."""
    return [
        Estimate(label, value, (ends[0], ends[1]) if ends and None not in ends else None)
        for label, value, *ends in table.rows()
        if value is not None
    ]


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
