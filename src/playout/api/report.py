"""Writing the report of any runs. It imports no torch, loads no model and runs no code of the user's."""

import os
from collections.abc import Sequence
from pathlib import Path

from playout.errors import InputError
from playout.io.files import write_text, writing_to
from playout.io.folder import RunFolder
from playout.report.comparison import comparison_page
from playout.report.page import run_page
from playout.report.records import Record, read_record


def write_report(*runs: str | os.PathLike[str], out: str | os.PathLike[str] | None = None) -> Path:
    """Write one self-contained HTML page about run folders, or tables of Mouselab fits, and return its path.

    Several are compared side by side. By default the page of one run replaces its own
    `report.html`, and any other is `report.html` in the current folder.
    """
    paths = list({Path(run).resolve(): Path(run) for run in runs}.values())
    if not paths:
        raise InputError("expected at least one run to report on")
    if out is None:
        out = RunFolder(paths[0]).report if len(paths) == 1 and paths[0].is_dir() else "report.html"
    if (target := Path(out)).suffix.lower() not in (".html", ".htm") or target.is_dir():
        raise InputError(f"{target}: expected the name of a file that ends in .html")
    records = [_read(path, name) for path, name in zip(paths, _names(paths), strict=True)]
    text = run_page(records[0]) if len(records) == 1 else comparison_page(records)
    with writing_to(target):
        write_text(target, text)
    return target


def _read(path: Path, name: str) -> Record:
    if not path.is_file():
        return read_record(RunFolder(path), name)
    from playout.domains.mouselab.fitting.findings import findings_in

    kind, found = findings_in(path)
    return Record(name=name, kind=kind, verdict=found.verdict, pictures=found.pictures)


def _names(paths: Sequence[Path]) -> list[str]:
    """The ends of the paths, as short as still tells them apart."""
    parts = [path.resolve().parts for path in paths]
    length = next(n for n in range(1, max(map(len, parts)) + 1) if len({x[-n:] for x in parts}) == len(parts))
    return [str(Path(*each[-length:])) for each in parts]
