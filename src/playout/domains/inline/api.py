"""The inline commands as functions, which take their flags as keywords."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypedDict, Unpack

import polars as pl

from playout.domains.inline.builds import export as exporting
from playout.domains.inline.builds import log as build_log
from playout.domains.inline.config import CorpusConfig, TuneConfig
from playout.domains.inline.extraction import make_corpus
from playout.domains.inline.tuning.autotuner import autotune
from playout.errors import blaming_excess
from playout.io.settings import check_values

_Path = str | os.PathLike[str]


class _Shared(TypedDict, total=False):
    seed: int
    timeout: float
    workers: int


class _CorpusSettings(_Shared, total=False):
    program: str | None
    flags: str
    project: str | None
    exclude: Sequence[str]
    clang: str | None
    split: Literal["auto", "project", "module"]
    dev_share: float
    test_share: float


class _TuneSettings(_Shared, total=False):
    minutes: float
    rounds: int | None
    policy: _Path | None
    code_weight: float
    scheduler: str | None


def corpus(*sources: _Path, out: _Path, **settings: Unpack[_CorpusSettings]) -> pl.DataFrame:
    """Make a corpus in the folder `out`, and return a row for each module.

    The columns are `project`, `module`, `split`, and clang's own `decisions`, `text` and `code`.
    """
    config = CorpusConfig(**check_values(CorpusConfig, {"sources": sources, **settings}))
    with blaming_excess(settings):
        return pl.DataFrame([module.row() for module in make_corpus(config, Path(out)).modules])


def tune(
    corpus: _Path, *, out: _Path, trust_code: bool = False, **settings: Unpack[_TuneSettings]
) -> pl.DataFrame:
    """Search for decisions, store them in the folder `out`, and return a row for each project.

    The columns are `project`, and in bytes `text`, `code`, `linked_text` and `linked_code`.
    Each of those has a `default_…` beside it. A corpus with its own link has only the linked ones.
    """
    with blaming_excess(settings):
        config = TuneConfig(**check_values(TuneConfig, {"corpus": corpus, **settings}))
        sizes = autotune(config, Path(out), trust_code=trust_code)
    if not sizes.modules:
        return pl.DataFrame(sizes.projects)
    modules = pl.DataFrame(sizes.modules).group_by("project", maintain_order=True)
    totals = modules.agg(pl.col("default_text", "text", "default_code", "code").sum())
    linked = dict.fromkeys(
        ("default_linked_text", "linked_text", "default_linked_code", "linked_code"), pl.Int64
    )
    projects = pl.DataFrame(sizes.projects, {"project": pl.String, **linked})
    return totals.join(projects, "project", "left", maintain_order="left")


def export(tuned: _Path, *, out: _Path) -> Path:
    """Write tuned decisions as a shell script and its answers in the folder `out`, and return the script."""
    exporting.export(Path(tuned), Path(out))
    return Path(out, "cc")


def summary(log: _Path) -> pl.DataFrame:
    """A row for each file in a build's log: `file`, `output`, `result`, and its text `before` and `after`."""
    fields, _ = build_log.summarise(build_log.read(Path(log)))
    return pl.DataFrame(fields["outputs"])
