"""Mouselab-MDP (Callaway et al. 2017): which rewards in a tree to look at, at a price, before taking a path.

Each function is the command of its name. It takes the command's flags as keywords, and returns its table.
"""

import importlib
import inspect
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec

from playout.domains.mouselab import config
from playout.domains.mouselab.config import MouselabConfig
from playout.errors import blaming_excess, require_extra
from playout.io.settings import checked

if TYPE_CHECKING:
    import polars as pl

__all__ = [
    "MouselabConfig",
    "compare",
    "features",
    "fit",
    "q",
    "rank",
    "recover",
    "simulate",
    "solve",
    "yoked",
]

_Settings = ParamSpec("_Settings")


def _checked(settings: Any) -> Any:
    """Data frames are no settings, so they pass unchecked."""
    given = {key: getattr(settings, key, None) for key in ("data", "fits")}
    several = given["data"] if isinstance(given["data"], list | tuple) else ()
    frames = {key: x for key, x in given.items() if config.is_frame(x)}
    frames |= {"data": several} if any(map(config.is_frame, several)) else {}
    return replace(checked(replace(settings, **dict.fromkeys(frames, Path()))), **frames)


def _function(module: str, name: str, kind: Callable[_Settings, Any]) -> "Callable[_Settings, pl.DataFrame]":
    def function(*arguments: _Settings.args, **settings: _Settings.kwargs) -> "pl.DataFrame":
        require_extra("numba", "mouselab")
        command = getattr(importlib.import_module(f"{__name__}.{module}"), name)
        with blaming_excess(vars(given := _checked(kind(*arguments, **settings)))):
            result = command(given)
            return result.table() if hasattr(result, "table") else result

    function.__name__ = function.__qualname__ = name
    function.__doc__ = kind.__doc__
    vars(function)["__signature__"] = inspect.signature(kind).replace(return_annotation="polars.DataFrame")
    return function


solve = _function("values", "solve", config.SolveConfig)
features = _function("values", "features", config.FeaturesConfig)
q = _function("values", "q", config.QConfig)
simulate = _function("rollouts", "simulate", config.SimulateConfig)
yoked = _function("rollouts", "yoked", config.YokedConfig)
compare = _function("fitting.comparison", "compare", config.CompareConfig)
fit = _function("fitting.fits", "fit", config.FitConfig)
rank = _function("fitting.ranking", "rank", config.RankConfig)
recover = _function("fitting.recovery", "recover", config.RecoverConfig)
