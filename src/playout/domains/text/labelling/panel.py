"""Whoever answers the questions: people on the page, or a model in their place."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from playout.domains.text.labelling.answers import Question
from playout.domains.text.labelling.desk import Desk
from playout.domains.text.labelling.store import Store
from playout.errors import require_extra
from playout.io.terminal import counted, logger

log = logger(__name__)

POLL = 0.1  # seconds
_LINGER = 3.0  # seconds in which the last answer can be undone, and every page hears that it was the last


def require_page() -> None:
    for module in ("starlette", "uvicorn"):
        require_extra(module, "label")


class Panel(ABC):
    """Closing it closes its store."""

    store: Store

    @abstractmethod
    def work_toward(self, labels: int, purpose: str) -> None:
        """It returns soon, whether or not the store has more labels by then."""

    def spare(self) -> int:
        """How many questions to have ready beyond those that are needed, so that nobody waits."""
        return 0

    def linger(self) -> None:  # noqa: B027
        """Called when the last label is in."""

    def close(self) -> None:
        self.store.close()


class People(Panel):
    def __init__(self, desk: Desk, link: Path, host: str | None, port: int | None) -> None:
        from playout.domains.text.labelling.server import Server  # which needs the extra

        self.store, self.purpose = desk.store, ""
        try:
            self.server = Server(desk, link, host, port)
        except BaseException:
            self.store.close()
            raise
        log.warning("label at %s", self.server.url)  # a warning, since Python shows no notes unless asked

    def work_toward(self, labels: int, purpose: str) -> None:
        if purpose != self.purpose and (missing := labels - self.store.counts().labels) > 0:
            self.purpose = purpose
            log.info(
                "waiting for people: %s %s, at %s", counted(missing, "more label"), purpose, self.server.url
            )
        time.sleep(POLL)

    def spare(self) -> int:
        return 8 + 2 * self.store.counts().labellers

    def linger(self) -> None:
        time.sleep(_LINGER)

    def close(self) -> None:
        self.server.close()
        super().close()


class Model(Panel):
    """It picks the response with the highest score. Each call of `scores` is about one question."""

    def __init__(self, store: Store, name: str, scores: Callable[[Question], Tensor]) -> None:
        self.store, self.name, self.scores = store, name, scores

    def work_toward(self, labels: int, purpose: str) -> None:
        store = self.store
        if store.counts().labels < labels and (ticket := store.ticket(self.name, by_model=True)):
            if (scores := self.scores(ticket.question)).min() == scores.max():
                store.answer(ticket.id, self.name, "same")
            else:
                store.answer(ticket.id, self.name, "best", int(scores.argmax()))
