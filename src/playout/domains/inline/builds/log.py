"""The log that PLAYOUT_LOG names: a line of JSON for each file that a build makes through the launcher.

A line has the fields of an entry in compile_commands.json, and what came of it.
"""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from playout.errors import InputError
from playout.io.files import check_format
from playout.io.terminal import counted
from playout.io.version import FORMATS

SMALLER = "made smaller"
TUNED = "compiled as tuned"
PAIRED = "compiled both ways, for the link to choose"
NO_GAIN = "clang's own was no larger"
_ACTED = (SMALLER, TUNED, PAIRED)
_NAMED = 3


class Outcome(NamedTuple):
    result: str
    """One of the constants above, or why the launcher did not act."""
    before: int = 0
    after: int = 0
    """The text of clang's own file and of the one that was kept, if they were measured."""
    detail: str = ""


def append(line: Sequence[str], source: str, output: Path, outcome: Outcome) -> None:
    """A link has no `source`."""
    if path := os.environ.get("PLAYOUT_LOG"):
        fields = {"directory": str(Path.cwd()), "file": source, "arguments": line, "output": str(output)}
        fields |= outcome._asdict()
        # One write, so that a parallel build's lines do not mix.
        with Path(path).open("ab", buffering=0) as file:
            file.write(json.dumps({"format": FORMATS["build-log"], **fields}).encode() + b"\n")


def is_log(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(10) == b'{"format":'


def read(path: Path) -> list[dict[str, Any]]:
    """The latest record of each output."""
    if not (path.is_file() and is_log(path)):
        raise InputError(
            f"{path} is not a build's log. Build through playout-cc with PLAYOUT_LOG set, to get one."
        )
    kinds = {"directory": str, "file": str, "arguments": list, "output": str, **Outcome.__annotations__}
    latest = {}
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            record = json.loads(line)
            check_format("build-log", record["format"], path)
            if wrong := [name for name, kind in kinds.items() if not isinstance(record[name], kind)]:
                raise TypeError(wrong)
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, RecursionError):
            raise InputError(
                f"{path}, line {number} is damaged. Delete the log, and build from clean."
            ) from None
        latest[Path(record["directory"], record["output"])] = record
    return list(latest.values())


def summarise(records: Sequence[dict[str, Any]]) -> tuple[dict[str, Any], str]:
    """How many files the launcher acted on, and why not on the others: as fields, and in words."""
    groups = defaultdict(list)
    for record in records:
        if record["file"]:
            groups[record["result"]].append(record)
    files, acted = sum(map(len, groups.values())), sum(len(groups.get(result, ())) for result in _ACTED)
    lines = [f"playout-cc acted on {acted:,} of {counted(files, 'file')}"]
    for result, group in sorted(groups.items(), key=lambda item: (item[0] not in _ACTED, -len(item[1]))):
        names = ", ".join(Path(each["file"]).name for each in group[:_NAMED]) + ", …" * (len(group) > _NAMED)
        lines.append(f"{len(group):>7,}  {result}{_change(group) if result in _ACTED else f' ({names})'}")
    links = [record for record in records if not record["file"]]
    lines += [f"link of {each['output']}: {each['result']}{_change([each])}" for each in links]
    rows = [{key: each[key] for key in ("file", "output", "result", "before", "after")} for each in records]
    return {"files": files, "acted": acted, "outputs": rows}, "\n".join(lines)


def _change(records: Sequence[dict[str, Any]]) -> str:
    before, after = (sum(record[key] for record in records) for key in ("before", "after"))
    return f", text {before:,} → {after:,} ({after / before - 1:+.1%})" if before and after != before else ""
