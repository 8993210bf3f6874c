"""What a pass-or-fail run reports and stores beyond its returns."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from playout.algorithms.auxiliary import (
    AuxiliaryReward,
    Context,
    checked_context,
    checked_features,
    weights_of,
)
from playout.algorithms.buffers import succeeded
from playout.core.batch import Batch
from playout.core.types import Episodes
from playout.errors import InputError, brief
from playout.io.files import write_manifest
from playout.io.folder import RunFolder
from playout.io.json_text import read_json
from playout.io.metrics import read_metrics
from playout.io.version import FORMATS, check_format
from playout.trainer.setup import Setup

_AUXILIARY = "auxiliary.json"


def empty_buffers(folder: RunFolder) -> dict[str, float]:
    """The share of training problems that have no known solution yet, if the run keeps buffers."""
    shares = [row["train/empty_buffers"] for row in read_metrics(folder) if "train/empty_buffers" in row]
    return {"empty_buffers": shares[-1]} if shares else {}


def with_unseen(setup: Setup) -> Setup:
    """Also measure the problems whose context never occurs in training, where memory is of no use."""
    if (context := setup.context) is None:
        return setup
    seen = set(_descriptions(context, setup.train))

    def metrics(episodes: Episodes) -> Mapping[str, Tensor]:
        own = setup.metrics(episodes) if setup.metrics else {}
        new = [tokens not in seen for tokens in _descriptions(context, episodes.problems)]
        unseen = episodes.valid.new_tensor(new)[episodes.problem]
        figures = {"success": succeeded(episodes), **own}
        return {**own, "unseen": unseen} | {
            f"unseen_{name}": figures[name].to(episodes.rewards).where(unseen, torch.nan)
            for name in ("success", "exact_match")
            if name in figures
        }

    return replace(setup, metrics=metrics)


def _descriptions(context: Context, problems: Batch) -> list[tuple[int, ...]]:
    return [tuple(filter(None, row)) for row in checked_context(context, problems).tolist()]


def with_features(setup: Setup) -> Setup:
    """Add the column `features` to the table of sampled episodes."""
    if (features := setup.features) is None:
        raise InputError("this run's task has no `features` to add")

    def columns(episodes: Episodes) -> Mapping[str, Sequence[Any]]:
        own = setup.columns(episodes) if setup.columns else {}
        return {**own, "features": _decimals(checked_features(features, episodes))}

    return replace(setup, columns=columns)


def _decimals(table: Tensor) -> list[list[float]]:
    """Each number as the shortest decimal that its precision allows: 0.05, and not 0.0500000007."""
    values, places = (
        (table if table.dtype == torch.float64 else table.float()).cpu().unique(return_inverse=True)
    )
    return values.numpy().astype(str).astype(float)[places.numpy()].tolist()


def write_auxiliary(folder: RunFolder, reward: AuxiliaryReward) -> None:
    write_manifest(folder.path / _AUXILIARY, "auxiliary", {"weights": weights_of(reward)})


def read_auxiliary(path: Path) -> list[float]:
    """The weights of an auxiliary reward, from a MeRL or BoRL run or from a file like the one they leave."""
    import pydantic

    if path.is_dir() and not (path := path / _AUXILIARY).exists():
        raise InputError(f"{path.parent} has no {_AUXILIARY}; expected a finished run of merl or borl")
    try:
        fields = read_json(path)
        check_format("auxiliary", fields.get("format", FORMATS["auxiliary"]), path)
        return pydantic.TypeAdapter(list[pydantic.FiniteFloat]).validate_python(fields["weights"])
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        part = "weights" + "".join(f"[{index}]" for index in first["loc"])
        raise InputError(f"{path}: {part}: {first['msg']}, found {brief(first['input'])}") from None
    except (AttributeError, KeyError):
        raise InputError(f'{path}: expected a JSON object such as {{"weights": [0.5, 1, ...]}}') from None
