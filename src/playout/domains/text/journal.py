"""What a run notes of its responses as it trains, and the warnings that come of that."""

import json
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import torch

from playout.algorithms.optimizer import statistics
from playout.core.collectors import Rollout, Sampler, varied
from playout.core.types import Collector, Episodes, Metrics, State
from playout.domains.text.task import Detokenizer, TextTask, notes
from playout.io.files import atomic
from playout.io.terminal import logger
from playout.io.version import FORMATS

log = logger(__name__)

MANY_CUT_OFF, MOSTLY_FLAT = 0.25, 0.8
_KEPT, _LATELY = 64, 10


@dataclass
class CutOffs:
    """Warns, once, when many replies in a batch of conversations run out of room."""

    task: TextTask
    warned: bool = False

    def share(self, episodes: Episodes) -> float:
        share = (cut := self.task.cut_off(episodes)).float().mean().item()
        if share >= MANY_CUT_OFF and not self.warned and any(query.is_chat for query in episodes.problems):
            self.warned = True
            said = f"{int(cut.sum())} of {len(cut)} replies were cut off at {self.task.horizon} tokens"
            log.warning("%s; --response-length gives them more room", said)
        return share

    def watching(self, sampler: Sampler) -> Sampler:
        def watched() -> Rollout:
            rollout = sampler()

            def play(*arguments: Any, **options: Any) -> Episodes:
                self.share(episodes := rollout(*arguments, **options))
                return episodes

            return play

        return watched


class Journal(Collector[Episodes]):
    """Passes on the batches of another collector, with responses that were cut off marked as truncated.

    `figures` then covers all that was drawn for the update, even if some is not learned from.
    """

    def __init__(self, texts: Detokenizer, group_size: int) -> None:
        self.texts, self.group_size, self.drawn = texts, group_size, list[Episodes]()
        self.cut_offs, self.flat = CutOffs(self.texts.task), deque[float](maxlen=_LATELY)
        self.opened = self.warned = False

    def following(self, source: Collector[Episodes], path: Path | None) -> Self:
        """The first responses of each update are saved in `path`."""
        self.source, self.path = source, path
        return self

    def collect(self, step: int, rng: torch.Generator) -> Episodes:
        self.drawn.append(batch := self.source.collect(step, rng))
        return replace(batch, truncated=self.texts.task.cut_off(batch))

    def figures(self, metrics: Metrics, step: int) -> Metrics:
        drawn, self.drawn = self.drawn, []
        found = statistics(drawn) | noted_means(note.named for batch in drawn for note in notes(batch))
        if self.texts.task.stop_tokens:
            found["cut_off"] = fmean(map(self.cut_offs.share, drawn))
        if self.group_size > 1:
            found["no_variance"] = (
                1 - torch.cat([varied(x, self.group_size) for x in drawn]).float().mean().item()
            )
            self.flat.append(found["no_variance"])
        if len(self.flat) == _LATELY and min(self.flat) == 1 and not self.warned:
            self.warned = True
            log.warning("%s", no_variance_words(1, found["return"], f"the last {_LATELY} updates"))
        if self.path:
            self._save(self.path, step + 1, drawn[0])
        return found

    def _save(self, path: Path, step: int, batch: Episodes) -> None:
        if not self.opened and path.exists():  # a run that was killed may have gone beyond its checkpoint
            with atomic(path) as scratch, scratch.open("w", encoding="utf-8") as file:
                file.writelines(
                    json.dumps(row) + "\n" for row in read_completions(path) if row["step"] < step
                )
        self.opened = True
        batch = batch.select(torch.arange(min(len(batch), _KEPT)))
        found = self.texts.columns(batch)
        with path.open("a", encoding="utf-8") as file:
            for *texts, reward, note in zip(
                found["query"], found["response"], batch.returns.tolist(), notes(batch), strict=True
            ):
                row = {
                    "format": FORMATS["completions"],
                    "step": step,
                    "prompt": texts[0],
                    "completion": texts[1],
                }
                print(json.dumps(row | {"reward": reward} | note.named), file=file)

    def state_dict(self) -> State:
        return self.source.state_dict()

    def load_state_dict(self, state: State) -> None:
        self.source.load_state_dict(state)

    def close(self) -> None:
        self.source.close()


def read_completions(path: Path) -> Iterator[dict[str, Any]]:
    """Every whole line. A kill may have torn the last."""
    if path.exists():
        with path.open(encoding="utf-8") as file:
            yield from (json.loads(line) for line in file if line.endswith("\n"))


def noted_means(noted: Iterable[Metrics]) -> Metrics:
    """Of each figure, over the episodes that have it."""
    values = defaultdict(list)
    for figures in noted:
        for name, value in figures.items():
            values[name].append(value)
    return {name: fmean(found) for name, found in values.items()}


def no_variance_words(share: float, reward: float, when: str) -> str:
    return (
        f"In {share:.0%} of the groups of {when}, every response got the same reward, and such a group "
        f"teaches nothing. The mean reward was {reward:.3g}. If the prompts are too hard, begin with "
        "`playout text sft`, add easier ones or raise --group-size; if they are too easy, add harder ones."
    )
