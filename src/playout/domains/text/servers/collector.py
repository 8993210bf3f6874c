"""The collector of a run that samples on servers."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import torch

from playout.core.collectors import Rollouts, Sampler
from playout.core.rollout import rewarded
from playout.core.types import Collector, Episodes, State
from playout.domains.text.servers.sampler import Drawn, ServerSampler
from playout.domains.text.task import TextTask
from playout.errors import UnavailableError
from playout.parallel.ranks import derive_seed


@dataclass
class ServerRollouts(Collector[Episodes]):
    """The batches that `rollouts` describes, drawn by `sampler`."""

    rollouts: Rollouts
    sampler: ServerSampler
    turns: Sampler | None = None
    """Plays whole episodes on `sampler`, if they have several turns."""
    overlap_until: int = 0
    """Each batch before this one is drawn while the last trains, so with weights that are an update old."""

    def __post_init__(self) -> None:
        source = self.rollouts
        self.task, self.counts = cast(TextTask, source.task), [source.samples] * source.batch_size
        self.settings = repr((source.seed, source.batch_size, source.samples, source.choose, self.task))
        self.pending: Callable[[], Drawn] | None = None

    def collect(self, step: int, rng: torch.Generator) -> Episodes:
        source = self.rollouts
        if self.turns:
            return replace(source, sampler=self.turns, backend=source.backend.alone()).collect(step, rng)
        self.pending = self.pending or self._begin(step)
        drawn = self.pending()
        self.pending = self._begin(step + 1) if step + 1 < self.overlap_until else None
        queries = source.problems_at(source.rows(step))
        episodes = self.sampler.episodes(self.task, queries, self.counts, drawn, source.choose)
        return rewarded(episodes, source.reward and partial(self.sampler.shared, source.reward))

    def _begin(self, step: int) -> Callable[[], Drawn]:
        self.sampler()
        source = self.rollouts
        queries, seed = source.problems_at(source.rows(step)), derive_seed(source.seed, "responses", step)
        return self.sampler.begin(self.task, queries, self.counts, source.choose, seed)

    def state_dict(self) -> State:
        """The next batch, since its weights are gone. If it was lost with a server, newer ones draw it."""
        with suppress(UnavailableError):
            if self.pending:
                return {"pending": self.pending(), "settings": self.settings}
        return {}

    def load_state_dict(self, state: State) -> None:
        if state.get("settings") == self.settings:  # the run's config may have been edited
            self.pending = lambda: state["pending"]

    def close(self) -> None:
        self.sampler.close()
