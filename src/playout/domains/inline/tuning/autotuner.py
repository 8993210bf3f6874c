"""The search's rounds, its time and its folder."""

import math
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import count
from pathlib import Path
from typing import Protocol

from playout.domains.inline import decisions
from playout.domains.inline.builds.export import Replay, save_replays
from playout.domains.inline.config import TuneConfig
from playout.domains.inline.logged import check_trust
from playout.domains.inline.modules import Corpus, digest
from playout.domains.inline.sizes import Sizes
from playout.domains.inline.tuning.by_link import LinkTuner
from playout.domains.inline.tuning.by_module import ModuleTuner
from playout.errors import InputError
from playout.io.files import LOCK, exclusive, make_folder, read_manifest, write_manifest
from playout.io.terminal import logger, progress

log = logger(__name__)


class Tuner(Protocol):
    def round(self, number: int, deadline: float) -> Iterator[str]:
        """Search, store what gains, and now and then say how it stands. Round 0 finds where to start."""

    @property
    def resting(self) -> bool: ...

    def finish(self, show_progress: bool) -> tuple[Sizes, list[Replay]]:
        """What a build with the stored decisions gives."""

    def close(self) -> None: ...


def autotune(config: TuneConfig, out: Path, show_progress: bool = False, trust_code: bool = False) -> Sizes:
    corpus, budget = Corpus.open(config.corpus), math.ceil(config.minutes * 60)
    if corpus.program and not trust_code:
        check_trust(corpus, corpus.program)
    tuner: Tuner
    tuner = (
        LinkTuner(config, corpus, corpus.program, out) if corpus.program else ModuleTuner(config, corpus, out)
    )
    _refuse_if_taken(out, corpus)
    make_folder(out, out)
    with closing(tuner), exclusive(out):
        fields = {"clang": corpus.version, "corpus": _identity(corpus), "linked": bool(corpus.program)}
        write_manifest(out / decisions.MANIFEST, "decisions", fields)
        began, status = time.monotonic(), ""
        deadline = began + config.minutes * 60
        with progress("tuning, in seconds", budget, shown=show_progress) as advance:
            for number in count() if config.rounds is None else range(config.rounds + 1):
                for standing in tuner.round(number, deadline):
                    status = f"round {number}, {standing}"
                    advance(min(int(time.monotonic() - began), budget - 1), status)
                if tuner.resting or time.monotonic() >= deadline:
                    break
            advance(budget, status)
        sizes, replays = tuner.finish(show_progress)
        save_replays(out, replays)
    return sizes


def _identity(corpus: Corpus) -> str:
    link = [corpus.program.key] if corpus.program else []
    return digest(" ".join(sorted(module.digest for module in corpus.modules) + link).encode())


def _refuse_if_taken(out: Path, corpus: Corpus) -> None:
    if (out / decisions.MANIFEST).exists():
        if read_manifest(out / decisions.MANIFEST, "decisions").get("corpus") != _identity(corpus):
            raise InputError(
                f"{out} holds the decisions of another corpus. Choose another --out, or delete it."
            )
        log.info("going on from the decisions in %s", out)
    elif out.is_file() or any(entry.name != LOCK and entry.suffix != ".partial" for entry in out.glob("*")):
        raise InputError(f"{out} exists and is not an empty folder. Choose another --out.")
