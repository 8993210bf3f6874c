"""The Mouselab commands. Only `train` imports torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from playout.cli.parsing import Command, Options
from playout.cli.runs import TableOptions, TrustOptions
from playout.domains.mouselab import config as settings
from playout.errors import require_extra
from playout.io.terminal import aligned, counted, interval_words

if TYPE_CHECKING:
    import polars as pl

    from playout.domains.mouselab.rollouts import ShardedTable

Fields = dict[str, Any]
_INPUTS = ("env", "priors", "policy", "beliefs", "trials", "data", "fits")
_KEEP = "To keep the whole table, add --out FILE.csv."


@dataclass(frozen=True, kw_only=True)
class _Table(Options):
    out: Path | None = None
    """Write the table to a .parquet, .csv, .tsv or .jsonl file."""


@dataclass(frozen=True, kw_only=True)
class _Modelled(_Table, TrustOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class _Simulated(TableOptions, TrustOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class _Yoked(Options):
    out: Path = Path("yoked.parquet")
    """A .parquet, .csv, .tsv or .jsonl table. If writing it is cut short, the same command goes on."""


def _solve(config: settings.SolveConfig, out: Path | None) -> tuple[Fields, str]:
    from playout.domains.mouselab.values import solve

    table = solve(config, show_progress=True)
    written = "".join(f"\nWrote {path}" for path in (config.tutor, config.picture) if path)
    if config.beliefs or table["state"].n_unique() > 1:
        fields, text = _deliver(table, out)
        return fields, text + written
    state, value = table.select("state", "value").row(0)
    fields, text = _save(table, out) if out else ({}, _shown(table.drop("state", "value")))
    fields |= {"state": state, "value": value, "q": dict(table.select("action", "q").iter_rows())}
    meaning = "V* is the expected return of the best planning from here, and q that of each first action."
    return fields, f"V* = {value:.10g} at {state}\n{text}{written}\n{meaning}"


def _features(config: settings.FeaturesConfig, out: Path | None) -> tuple[Fields, str]:
    from playout.domains.mouselab.values import features

    return _deliver(features(config), out)


def _q(config: settings.QConfig, out: Path | None) -> tuple[Fields, str]:
    from playout.domains.mouselab.values import q

    return _deliver(q(config, show_progress=True), out)


def _simulate(config: settings.SimulateConfig, out: Path | None) -> tuple[Fields, str]:
    import polars as pl

    from playout.core.intervals import mean_interval
    from playout.domains.mouselab.rollouts import simulate

    episodes = simulate(config, show_progress=True)
    if out:
        return _stream(episodes, out)
    table = episodes.table()
    returns, trials = table["util"].to_numpy(), table["trial_id"].rank("dense").to_numpy()
    mean, clicks = table.select(pl.mean("util", "observations")).row(0)
    ci95 = mean_interval(returns, trials)
    interval = interval_words(ci95, ".5g")
    return (
        {"episodes": len(table), "mean_return": mean, "ci95": ci95, "mean_observations": clicks},
        f"mean return {mean:.5g}{interval} over {counted(len(table), 'episode')}, "
        f"with {clicks:.3f} clicks each.\n{_KEEP}",
    )


def _yoked(config: settings.YokedConfig, out: Path) -> tuple[Fields, str]:
    from playout.domains.mouselab.rollouts import yoked

    return _stream(yoked(config, show_progress=True), out)


def _compare(config: settings.CompareConfig, out: Path | None) -> tuple[Fields, str]:
    from playout.domains.mouselab.fitting.comparison import compare

    table, scores = compare(config, show_progress=True)
    fields, text = _deliver(table, out)
    means = ", ".join(f"{who} {score:.2f}" for who, score in scores.items() if score is not None)
    drawn = f"\nWrote {config.picture}" if config.picture else ""
    return fields | {"mean_score": scores}, f"{text}{drawn}\nThe mean scores are: {means}."


def _fit(config: settings.FitConfig, out: Path | None) -> tuple[Fields, str]:
    from playout.domains.mouselab.fitting.fits import fit
    from playout.domains.mouselab.fitting.ranking import ranking

    table = fit(config, show_progress=True)
    models, (fields, text) = ranking(table), _deliver(table, out)
    note = f"\n{text}" if out else "\nTo keep each person's fits, add --out FILE." * config.per_person
    return fields | {"models": _records(models)}, _ranked(models) + note


def _rank(config: settings.RankConfig, out: Path | None) -> tuple[Fields, str]:
    from playout.domains.mouselab.fitting.ranking import rank

    models = rank(config)
    fields, text = _deliver(models, out)
    return fields, _ranked(models) + f"\n{text}" * bool(out)


def _ranked(models: "pl.DataFrame") -> str:
    """The figures as a table, and the many parameters of two-stage models as a line for each."""
    weights = [name for name in models.columns if name.startswith(("beta_", "theta_"))]
    rounded = [x.round(3) for x in models if x.name.startswith(("frequency", "pxp", "difference"))]
    lines = [_shown(models.with_columns(rounded).drop(*weights, "bor", strict=False))]
    for row in models.iter_rows(named=True):
        if own := [f"{name} {row[name]:.4g}" for name in weights if row[name] is not None]:
            lines.append(f"{row['model']}: {', '.join(own)}")
    lines.append("The model with the lowest BIC explains the clicks best.")
    if "bor" in models:
        lines.append(
            "frequency is a model's share of people, and pxp the chance that it is the most frequent."
            f"\nThe chance that all are equally frequent is {models['bor'][0]:.2g}."
        )
        if models["difference"].count():
            lines.append("difference is the held-out log-likelihood of a decision, less the first model's.")
    return "\n".join(lines)


def _recover(config: settings.RecoverConfig, out: Path | None) -> tuple[Fields, str]:
    from playout.domains.mouselab.fitting.ranking import model_recovery, parameter_recovery, winners
    from playout.domains.mouselab.fitting.recovery import recover

    table = recover(config, show_progress=True)
    models, parameters, right = model_recovery(table), parameter_recovery(table), winners(table)["recovered"]
    fields, text = _deliver(table, out)
    fields |= {"recovered": right.mean(), "models": _records(models), "parameters": _records(parameters)}
    shown = [_shown(models), *([_shown(parameters)] if len(parameters) else [])]
    verdict = f"The lowest BIC is their own model's for {right.sum()} of {len(right)} simulated people."
    return fields, "\n\n".join([*shown, f"{verdict}\n{text if out else _KEEP}"])


def _deliver(table: "pl.DataFrame", out: Path | None) -> tuple[Fields, str]:
    return _save(table, out) if out else ({"table": _records(table)}, f"{_shown(table)}\n{_KEEP}")


def _save(table: "pl.DataFrame", out: Path) -> tuple[Fields, str]:
    from playout.io.files import make_folder
    from playout.io.tables import write_table

    make_folder(out.parent, out)
    write_table(out, table)
    return _written(len(table), out)


def _stream(table: "ShardedTable", out: Path) -> tuple[Fields, str]:
    table.write(out)
    return _written(table.rows, out)


def _written(rows: int, out: Path) -> tuple[Fields, str]:
    return {"rows": rows, "out": str(out)}, f"Wrote {counted(rows, 'row')} to {out}."


def _records(table: "pl.DataFrame") -> list[Fields]:
    """JSON has no infinity, which is the log-likelihood of what a model rules out."""
    return [
        {name: None if isinstance(x, float) and math.isinf(x) else x for name, x in row.items()}
        for row in table.iter_rows(named=True)
    ]


def _shown(table: "pl.DataFrame") -> str:
    """Aligned columns, without those that are empty."""
    filled = table.select(column for column in table if column.null_count() < len(table))
    rows = (
        ["" if x is None else f"{x:.6g}" if type(x) is float else str(x) for x in row]
        for row in filled.rows()
    )
    return aligned([filled.columns, *rows], "".join(">" if x.is_numeric() else "<" for x in filled.dtypes))


def _command(
    summary: str, config: type, job: Callable[[Any, Any], tuple[Fields, str]], options: type[Options] = _Table
) -> Command:
    def run(config: Any, options: _Table) -> None:
        require_extra("numba", "mouselab")
        from playout.domains.mouselab.kernels.jit import announcing
        from playout.io.tables import check_destination

        if options.out:
            given = [getattr(config, key, None) for key in _INPUTS]
            inputs = [x for each in given if each for x in (each if isinstance(each, tuple) else [each])]
            check_destination(options.out, *map(Path, inputs))
        with announcing():
            fields, text = job(config, options.out)
        options.show(fields, text)

    return Command(summary, config, options, run)


COMMANDS = {
    "mouselab solve": _command("solve a planning task exactly", settings.SolveConfig, _solve),
    "mouselab features": _command(
        "tabulate the BMPS features of beliefs", settings.FeaturesConfig, _features
    ),
    "mouselab simulate": _command("play a planning policy", settings.SimulateConfig, _simulate, _Simulated),
    "mouselab q": _command("tabulate a planning policy's Q values", settings.QConfig, _q),
    "mouselab yoked": _command(
        "roll a policy out from people's clicks", settings.YokedConfig, _yoked, _Yoked
    ),
    "mouselab compare": _command(
        "set people's clicks beside a policy's", settings.CompareConfig, _compare, _Modelled
    ),
    "mouselab fit": _command(
        "fit and compare models of people's clicks", settings.FitConfig, _fit, _Modelled
    ),
    "mouselab rank": _command("compare fitted models over people", settings.RankConfig, _rank),
    "mouselab recover": _command(
        "test whether fits give back simulated people's models", settings.RecoverConfig, _recover, _Modelled
    ),
}
