"""Hugging Face causal language models."""

from typing import TYPE_CHECKING

from playout.domains.text.config import TextSampleConfig

if TYPE_CHECKING:
    import polars as pl

__all__ = ["TextSampleConfig", "sample"]


def sample(config: TextSampleConfig) -> "pl.DataFrame":
    """The table that `playout text sample --out` writes."""
    from playout.domains.text.sampling import make_player

    return make_player(config).table()
