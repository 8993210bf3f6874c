"""Reading back a table of fits, which a user may also have written by hand. This needs no numba."""

from collections.abc import Iterable, Sequence
from typing import Any

import polars as pl

from playout.domains.mouselab.config import COSTS
from playout.domains.mouselab.people import id_column
from playout.domains.mouselab.sources import names_in, table_of
from playout.errors import brief

LEVELS = (*COSTS, "aspiration", "pruning")
FIGURES = ("decisions", "parameters", "loglik", "bic", "r2")


def parameters_among(columns: Iterable[str]) -> list[str]:
    return [x for x in columns if x in (*LEVELS, "temperature", "lapse") or x.startswith(("beta_", "theta_"))]


def read_fits(source: Any, needed: Sequence[str] = ()) -> pl.DataFrame:
    """The models, people, parameters and figures that a file or a frame has. It must have the `needed`."""
    table = table_of(source, ["model", *FIGURES], "the frame of fits")
    columns = {"pid": id_column("pid", names_in(table, "pid"))} if "pid" in table else {}
    columns |= {
        name: table.texts(name) for name in ("true_model", "model") if name in table or name == "model"
    }
    spelled = [table.headers.get(key, key) if "beta_" in key else key for key in table.frame.columns]
    numeric = [x for x in spelled if parameters_among([x.removeprefix("true_")]) or x in FIGURES]
    for name in dict.fromkeys([*numeric, *map(table.find, needed), "heldout_loglik"]):
        cells, columns[name] = table.texts(name, optional=True), table.floats(name, optional=True)
        if len(wrong := (columns[name].is_null() & (cells.str.strip_chars() != "")).arg_true()):
            raise table.error(wrong[0], f"{name} should be a number, found {brief(cells[wrong[0]])}")
    columns |= {name: table.numbers(name).cast(pl.Int64) for name in FIGURES[:2] if name in needed}
    if "pid" in table:
        if columns["pid"].has_nulls():
            raise table.error(columns["pid"].is_null().arg_true()[0], "pid is missing")
        again = pl.DataFrame(columns).select(~pl.struct("pid", "model").is_first_distinct()).to_series()
        if again.any():
            raise table.error(again.arg_true()[0], "an earlier row has the same pid and model")
    return pl.DataFrame(columns)
