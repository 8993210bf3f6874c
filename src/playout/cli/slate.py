"""The slate commands."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, arg

from playout.cli.parsing import Command, Options
from playout.domains.slate.config import Columns, EvaluateConfig, File
from playout.errors import printable
from playout.io.settings import Count
from playout.io.terminal import counted, logger

log = logger(__name__)


@dataclass(frozen=True, kw_only=True)
class _RerankConfig:
    k: Count | None = None
    """The most items in a list. By default, as in training."""
    best_of: Count | None = None
    """Serve the evaluator's pick of this many lists: the beam's width. By default, as in training."""
    rules: File = None
    """A TOML file of items to pin, values to exclude and categories to cap. By default, as in training."""
    items: File = None
    """A table with a row for each item, for the columns that the candidates lack. By default, the run's."""
    users: File = None
    """The same for each user. By default, the run's."""
    backfill: bool = False
    """Add a column with the order of the candidates that were not chosen."""
    text_columns: Columns = ()
    """Codes that look like numbers, to give back as typed. Ids and categories always are."""
    allow_pickle: bool = False
    """Read the pickled arrays in npz shards."""


@dataclass(frozen=True, kw_only=True)
class _Rerank(Options):
    """Order each list's candidates, and give back their rows with a rank and a score.

    The rank is empty for a candidate that was not chosen. With no --out, the rows are printed as CSV.
    """

    run: Annotated[Positional[Path], arg(metavar="RUN")]
    """A slate run, or a copy of its policy/reranker.safetensors."""
    candidates: Annotated[Positional[Path], arg(metavar="CANDIDATES")]
    """A table with the list, item and feature columns of the training log, or a file in its layout."""
    out: Path | None = None
    """Write a .parquet, .csv, .tsv or .jsonl table."""
    device: str = "auto"
    """A torch device, for a run with a generator. auto is CUDA if there is any, and otherwise the CPU."""


def _rerank(config: _RerankConfig, options: _Rerank) -> None:
    from playout.domains.slate.reranker import load, rerank_file
    from playout.io.tables import as_csv, as_json_lines, check_destination, write_table

    out = options.out
    form = check_destination(out, options.candidates) if out else "jsonl" if options.json else "csv"
    reranker = load(
        options.run, device=options.device, rules=config.rules, items=config.items, users=config.users
    )
    rows = rerank_file(
        reranker,
        options.candidates,
        config.k,
        config.best_of,
        backfill=config.backfill,
        typed=form not in ("csv", "tsv"),
        text_columns=config.text_columns,
        allow_pickle=config.allow_pickle,
    )
    lists = int((rows["rank"] == 1).sum())
    summary = {"lists": lists, "rows": len(rows)}
    if out is not None:
        write_table(out, rows)
        said = f"Wrote {counted(len(rows), 'row')} of {counted(lists, 'list')} to {out}, with new ranks."
        options.show(summary | {"out": str(out)}, said)
    elif options.json:
        candidates = [json.loads(line) for line in as_json_lines(rows).split("\n")[:-1]]
        print(json.dumps(summary | {"candidates": candidates}))
    else:
        print(printable(as_csv(rows)), end="", flush=True)
        log.info("Ranked %s. To keep the rows, add --out FILE.csv.", counted(lists, "list"))


def _evaluate(config: EvaluateConfig, options: Options) -> None:
    from playout.domains.slate.evaluation import judged
    from playout.domains.slate.findings import in_words

    result, words = judged(config, progress=True)
    options.show(result._as_dict(), in_words(result, words))


COMMANDS = {
    "slate evaluate": Command(
        "estimate the clicks of any ranking of a log", EvaluateConfig, Options, _evaluate
    ),
    "slate rerank": Command("order new candidates with a run's re-ranker", _RerankConfig, _Rerank, _rerank),
}
