"""Holding out prompts or labels."""

import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

from playout.domains.text.data.chat import plain
from playout.domains.text.data.labels import Label
from playout.io.terminal import logger

log = logger(__name__)

T = TypeVar("T")
FEWEST = 10
"""With fewer distinct cases than this, none can be spared."""
NONE_HELD_OUT = "\nThe run's own test cases are those that it trained on."


def hold_out(rows: Sequence[T], key: Callable[[T], Hashable], most: Mapping[str, int]) -> dict[str, list[T]]:
    """`train`, and for each name in `most` a tenth of the rows, or about that many if it is fewer.

    Rows with one key stay together, and in their order. No seed changes the split, so that
    runs can be compared.
    """
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        groups[key(row)].append(index)
    if len(groups) < FEWEST:
        log.warning("with only %d distinct cases, none is held out for %s", len(groups), " or ".join(most))
        return {name: list(rows) for name in ("train", *most)}
    left = list(groups.values())
    random.Random(0).shuffle(left)
    left.sort(key=lambda group: len(group) <= len(rows) // 10)  # one too large for a tenth is taken last
    chosen: dict[str, list[int]] = {name: [] for name in most}
    for name, taken in chosen.items():
        goal = len(left) - len(groups) // 3
        while len(taken) < min(most[name], len(rows) // 10) and len(left) > goal:
            taken += left.pop()
    chosen["train"] = [index for group in left for index in group]
    return {name: [rows[index] for index in sorted(taken)] for name, taken in chosen.items()}


def hold_out_labels(rows: Sequence[Label], most: Mapping[str, int]) -> dict[str, list[Label]]:
    """The labels of one prompt stay on one side, unless there are too few prompts to part that way."""
    by_prompt = len({plain(label.prompt) for label in rows}) >= FEWEST
    return hold_out(rows, lambda x: (by_prompt and plain(x.prompt)) or (plain(x.prompt), *x.texts), most)
