"""Hugging Face language models: SFT, DPO, reward models, tuning against rewards, and sampling."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from playout.domains.text.config import DPOConfig, RewardConfig, SFTConfig, TextConfig, TextSampleConfig
from playout.domains.text.labelling.config import LoopConfig
from playout.errors import InputError, blaming_excess, require_extra

if TYPE_CHECKING:
    import polars as pl

__all__ = [
    "DPOConfig",
    "LoopConfig",
    "RewardConfig",
    "SFTConfig",
    "TextConfig",
    "TextSampleConfig",
    "export",
    "sample",
    "score",
]


def sample(config: TextSampleConfig) -> "pl.DataFrame":
    """The table that `playout text sample --out` writes."""
    from playout.domains.text.sampling import make_player

    with blaming_excess(vars(config)):
        return make_player(config).table()


def export(
    run: str | os.PathLike[str], out: str | os.PathLike[str], *, trust_remote_code: bool = False
) -> None:
    """Write a run's language model or reward model to the new folder `out`, for plain transformers."""
    require_extra("transformers", "text")
    from playout.domains.text.rewards.model import RewardModel
    from playout.domains.text.tuned import export_merged
    from playout.io.folder import RunFolder

    if (folder := RunFolder(Path(run))).read()["domain"] == "text-reward":
        RewardModel.from_run(folder, trust_remote_code).export(Path(out))
    else:
        export_merged(os.fspath(run), Path(out), trust_remote_code)


def score(
    reward: str | os.PathLike[str], queries: Sequence[str], responses: Sequence[str], *, device: str = "auto"
) -> list[float]:
    """What `reward`, named as for `playout text train --reward`, gives each response."""
    require_extra("transformers", "text")
    from playout.core.backend import pick_device
    from playout.domains.text.data.prompts import Prompt
    from playout.domains.text.rewards.scoring import load_reward

    if isinstance(responses, str) or len(queries) != len(responses) or not responses:
        raise InputError("expected a list of one or more responses, and a list with a query for each")
    with blaming_excess({}):
        function = load_reward(os.fspath(reward), pick_device(device))
        return function([Prompt(query, {}) for query in queries], responses).tolist()
