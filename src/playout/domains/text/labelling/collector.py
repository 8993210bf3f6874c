"""The collector of `playout text loop`: it gets the labels that an update needs, and then its rollouts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from statistics import fmean

import torch

from playout.core.types import Collector, Episodes, Metrics, State
from playout.domains.text.labelling.learned import LearnedReward
from playout.domains.text.labelling.panel import Panel
from playout.domains.text.labelling.schedule import Schedule
from playout.domains.text.labelling.writer import AT_ONCE, Writer
from playout.errors import UnavailableError
from playout.io.terminal import deferred_interrupt
from playout.parallel.ranks import Ranks


class StoppedWaiting(UnavailableError, KeyboardInterrupt):
    """Ctrl-C between two updates. The trainer saves where it stands, as it does when a server has gone."""


@dataclass(kw_only=True)
class Asking(Collector[Episodes]):
    """Questions and answers are in the panel's store, which only the leader has, and not in a checkpoint.

    The store may be ahead of a checkpoint. A fit takes the first labels, as many as the schedule says,
    so a run that resumes from there still does what it would have done.
    """

    rollouts: Collector[Episodes]
    schedule: Schedule
    open_panel: Callable[[], Panel]
    reward: LearnedReward
    saved_reward: Path
    writer: Callable[[], Writer]
    """For the policy as it is now."""
    responses: int
    candidates: int
    ranks: Ranks
    fitted: int = 0
    news: Metrics = field(default_factory=dict)
    """About the fit that came before the latest batch, if one did."""

    @cached_property
    def panel(self) -> Panel:
        return self.open_panel()

    def collect(self, step: int, rng: torch.Generator) -> Episodes:
        schedule, writer, self.news = self.schedule, cache(self.writer), {}
        if self.fitted and self.reward.head is None:  # it is in no checkpoint, and it chooses the questions
            self._fit(self.fitted)
        if self._lacks(needed := schedule.needed(step)):
            self._wait(needed, f"before update {step + 1}", writer)
        if (fitted := schedule.fitted(step)) > self.fitted:  # it may be less if the run has been lengthened
            self._fit(fitted)
        while self._ask(schedule.wanted(step), writer):
            pass
        return self.rollouts.collect(step, rng)

    def _wait(self, labels: int, purpose: str, writer: Callable[[], Writer]) -> None:
        with deferred_interrupt() as interrupted:
            while self._lacks(labels) and not any(self.ranks.gather(interrupted.is_set())):
                if not self._ask(labels, writer):
                    self.ranks.on_leader(lambda: self.panel.work_toward(labels, purpose))
        if any(self.ranks.gather(interrupted.is_set())):
            raise StoppedWaiting("it was waiting for labels")

    def _lacks(self, labels: int) -> bool:
        return self.ranks.on_leader(lambda: self.panel.store.counts().labels < labels)

    def _ask(self, labels: int, writer: Callable[[], Writer]) -> bool:
        """Add a few questions, unless those that there are will bring this many labels."""
        counts, spare = self.ranks.on_leader(lambda: (self.panel.store.counts(), self.panel.spare()))
        count = min(min(labels + spare, self.schedule.total) - counts.labels - counts.unanswered, AT_ONCE)
        if count > 0:
            factor = self.candidates if self.reward.head else 1
            drawn = writer().questions(counts.questions * self.candidates, count * factor, self.responses)
            self.ranks.on_leader(lambda: self.panel.store.add(self.reward.most_informative(drawn, count)))
        return count > 0

    def _fit(self, count: int) -> None:
        labels = self.ranks.on_leader(
            lambda: [x for x in self.panel.store.answers() if x.verdict != "skip"][:count]
        )
        self.reward.fit(labels, self.schedule.first)
        self.ranks.on_leader(lambda: self.reward.save(self.saved_reward))
        if count > self.fitted:
            self.fitted, self.news = count, {"/reward/labels": count}
            chosen, hits = self.reward.hits(labels)
            if chosen:
                self.news["/reward/accuracy"] = float(hits.mean())
                self.news["/reward/chance"] = fmean(1 / len(label.ranked[0]) for label in chosen)

    def state_dict(self) -> State:
        return {"rollouts": self.rollouts.state_dict(), "fitted": self.fitted}

    def load_state_dict(self, state: State) -> None:
        self.rollouts.load_state_dict(state["rollouts"])
        self.fitted = state["fitted"]

    def close(self) -> None:
        try:
            self.rollouts.close()
        finally:
            if "panel" in vars(self):
                self.panel.close()
