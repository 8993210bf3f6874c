"""`playout text label`: serve the page, and keep questions ready for it until Ctrl-C."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from playout.core.choose import Sample
from playout.domains.text.config import TextSampleConfig
from playout.domains.text.labelling.answers import Answer, Question
from playout.domains.text.labelling.config import LabelConfig
from playout.domains.text.labelling.desk import Desk
from playout.domains.text.labelling.panel import POLL, People, require_page
from playout.domains.text.labelling.store import Store
from playout.domains.text.labelling.writer import AT_ONCE, Writer
from playout.domains.text.sampling import player_and_texts
from playout.errors import InputError, require_extra
from playout.io.tables import check_destination
from playout.io.terminal import counted, deferred_interrupt, logger
from playout.trainer.recipe import configured

log = logger(__name__)

_READY = 24  # questions in stock, beyond two for each labeller


def label(config: LabelConfig) -> list[Answer]:
    """Every answer that `config.out` has by the end."""
    require_page()
    if (out := config.out).suffix != ".jsonl":
        raise InputError(f"{out}: expected a name ending in .jsonl")
    check_destination(out, config.prompts)
    instructions, writers = config._instructions(), _writers(config)
    prompts = len(writers[0].queries)
    goal = config.labels or prompts + int(prompts * config.repeat)
    subject = {key: os.path.normpath(name) for key in ("model", "against") if (name := getattr(config, key))}
    store = Store(out, subject, goal=goal, repeat=config.repeat)
    if given := store.counts().labels:
        log.info("going on from %s in %s", counted(given, "label"), store.path)
    desk = Desk(store, instructions, (config.model, config.against) if config.against else None)
    with closing(People(desk, out.with_name(f".{out.stem}.link"), config.host, config.port)):
        log.info("Every answer is saved as it is given. Stop with Ctrl-C, and go on with the same command.")
        with suppress(KeyboardInterrupt), deferred_interrupt() as interrupted:
            _supply(store, partial(_questions, writers, config.responses), interrupted)
        return store.answers()


def _supply(store: Store, write: Callable[[int, int], list[Question]], stop: threading.Event) -> None:
    complete = False
    while not stop.is_set():
        counts = store.counts()
        if (left := store.goal - counts.labels) <= 0 and not complete:
            log.info("All the labels are in. Ctrl-C closes the page; a larger --labels would ask for more.")
        complete = left <= 0
        if counts.unanswered < min(_READY + 2 * counts.labellers, left):
            store.add(write(counts.questions, min(AT_ONCE, left - counts.unanswered)))
        else:
            time.sleep(POLL)


def _writers(config: LabelConfig) -> list[Writer]:
    """One for each model, with the prompts that all of them can take."""
    writers, models = [], [*filter(None, (config.model, config.against))]
    alike = configured(TextSampleConfig, config, batch_size=32, **_shared_settings(config, models))
    for model in models:
        player, texts = player_and_texts(replace(alike, model=model))
        assert player.sampler is not None
        setup, choose = player.setup, Sample(config.temperature)
        writers.append(
            Writer(setup._policy, player.sampler(), texts, setup.test, choose, player.backend, config.seed)
        )
    rows = set.intersection(*({query.row for query in writer.queries} for writer in writers))
    return [replace(x, queries=[query for query in x.queries if query.row in rows]) for x in writers]


def _shared_settings(config: LabelConfig, models: list[str]) -> dict[str, Any]:
    """A run's settings hold for its rival too, which would otherwise lose by being cut off or misled."""
    require_extra("transformers", "text")
    from playout.domains.text.models import Pretrained

    sources = [config, *(Pretrained(name).run for name in models)]
    shared: dict[str, Any] = {"chat": any(getattr(source, "chat", False) for source in sources)}
    for key in ("query_length", "response_length", "stop_at_eos"):
        shared[key] = next((x for source in sources if (x := getattr(source, key, None)) is not None), None)
    return shared


def _questions(writers: list[Writer], responses: int, first: int, count: int) -> list[Question]:
    if len(writers) == 1:
        return writers[0].questions(first, count, responses)
    ours, theirs = (x.questions(first, count, 1, stream) for x, stream in zip(writers, "ab", strict=True))
    return [a._replace(responses=a.responses + b.responses) for a, b in zip(ours, theirs, strict=True)]
