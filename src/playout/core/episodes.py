"""Putting batches of finished episodes together, and picking from them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, cast

import torch
from torch import Tensor

from playout.core.batch import Batch, count_rows, map_leaves
from playout.core.types import Episodes


def join(parts: Sequence[Episodes], problems: Batch) -> Episodes:
    """The episodes that were played on consecutive parts of `problems`, as one batch."""
    length = max(part.valid.shape[1] for part in parts)

    def together(*leaves: Any, fill: bool = False) -> Any:
        found = [leaf for leaf in leaves if leaf is not None]
        if found and isinstance(found[0], list):
            return [note for notes in found for note in notes]
        if found and found[0].ndim > 1:
            found = [
                torch.cat([x, x.new_full((len(x), length - x.shape[1], *x.shape[2:]), fill)], 1)
                for x in found
            ]
        return torch.cat(found) if found else None

    starts = accumulate((count_rows(part.problems) for part in parts), initial=0)
    bare = (
        replace(part, problems=None, problem=part.problem + start, legal=None, temperature=cast(float, None))
        for part, start in zip(parts, starts, strict=False)
    )
    legal = None
    if actions := max(0 if part.legal is None else part.legal.shape[2] for part in parts):
        legal = together(*(_widened(part, actions) for part in parts), fill=True)
    return replace(
        map_leaves(together, *bare), problems=problems, legal=legal, temperature=parts[0].temperature
    )


def _widened(episodes: Episodes, actions: int) -> Tensor:
    """Its `legal` with room for more actions, as when another part has more candidates to pick from."""
    valid, legal = episodes.valid, episodes.legal
    if legal is None:
        return valid.new_ones(*valid.shape, actions)
    return torch.nn.functional.pad(legal, (0, actions - legal.shape[2])) | ~valid[..., None]


def sequences(episodes: Episodes) -> list[tuple[int, ...]]:
    """Each episode's actions, without the padding."""
    rows = zip(episodes.actions.tolist(), episodes.lengths.tolist(), strict=True)
    return [tuple(actions[:length]) for actions, length in rows]


def best_attempts(episodes: Episodes, attempts: int) -> Episodes:
    """Of each `attempts` episodes in a row, the first with the highest return."""
    best = episodes.returns.view(-1, attempts).argmax(1)
    return episodes.select(best + attempts * torch.arange(len(best), device=best.device))
