"""Turn a click log into a list re-ranker, with an honest estimate of its lift."""

import os
from typing import TYPE_CHECKING

from playout.domains.slate.config import SlateConfig, SlateOnlineConfig

if TYPE_CHECKING:
    from playout.domains.slate.serving import Reranker

__all__ = ["SlateConfig", "SlateOnlineConfig", "load"]


def load(path: str | os.PathLike[str], *, device: str = "cpu") -> "Reranker":
    """The re-ranker of a finished run, from its folder or from a copy of `policy/reranker.safetensors`."""
    from playout.domains.slate.serving import open_reranker

    return open_reranker(path, device)
