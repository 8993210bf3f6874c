"""What a policy saves, in each object and once they are linked."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from playout.domains.inline.compiler.clang import Advisor, Clang
from playout.domains.inline.compiler.elf import Size
from playout.domains.inline.compiler.flags import back_end, parse, words
from playout.domains.inline.compiler.objects import read_object
from playout.domains.inline.compiler.process import CompileError, run
from playout.domains.inline.config import TIMEOUT
from playout.domains.inline.modules import Module, by_project
from playout.domains.inline.units import Advised, CompilePool, Unit
from playout.errors import PlayoutError
from playout.io.terminal import aligned, counted, logger, progress

log = logger(__name__)

_LINK = [
    "-nostdlib",
    "-static",
    "-Wl,--unresolved-symbols=ignore-all,--allow-multiple-definition,--noinhibit-exec",
    "-Wl,--eh-frame-hdr,--build-id=none,--entry=0",
]
_LINK_WASM = ["-nostdlib", "-Wl,--no-entry,--allow-undefined,--no-gc-sections,--allow-multiple-definition"]
METRICS = {
    "linked_text": "linked text",
    "linked_code": "linked machine code",
    "text": "object text",
    "code": "object machine code",
}


@dataclass(frozen=True)
class Sizes:
    """Bytes with clang's own heuristic (`default_…`), and of the objects that playout-cc would keep."""

    level: str
    modules: list[dict[str, Any]]
    """`project`, `module`, `decisions`, `text`, `code`, and `policy_text`: the text even if it is larger."""
    projects: list[dict[str, Any]]
    """`project`, `linked_text` and `linked_code`, for each that could be linked."""
    failed: int
    """A program with its own link is the one project, and has no `modules`."""

    def savings(self) -> NDArray[np.float64]:
        """The share of each module's text that is saved."""
        return np.array(
            [1 - row["text"] / row["default_text"] if row["text"] else 0.0 for row in self.modules]
        )

    def totals(self) -> dict[str, float]:
        """Each metric's sum, its default's, and the `…_change` between them as a share."""
        totals: dict[str, float] = {}
        for metric in METRICS:
            if rows := self.projects if metric.startswith("linked") else self.modules:
                before, after = (sum(row[key] for row in rows) for key in (f"default_{metric}", metric))
                change = after / before - 1 if before else 0.0
                totals |= {f"default_{metric}": before, metric: after, f"{metric}_change": change}
        return totals

    def __str__(self) -> str:
        totals, count = self.totals(), len(self.modules)
        changes = [f"{name} {totals[f'{key}_change']:+.1%}" for key, name in METRICS.items() if key in totals]
        over = f"over {counted(count, 'module')}" if count else "which is what a rebuild will give"
        verdict = f"{', '.join(changes[:2])} against {self.level}, {over}"
        rows = [["bytes", f"text at {self.level}", "now", "", f"code at {self.level}", "now", ""]]
        rows += [_row(f"{row['project']}/{row['module']}", row) for row in self.modules]
        rows += [_row("all objects", totals)] if count else []
        rows += [_row(f"{row['project']}, linked", row, "linked_") for row in self.projects]
        rows += [_row("all projects, linked", totals, "linked_")] if len(self.projects) > 1 else []
        failures = [f"{self.failed:,} more failed to compile, and are left out."] if self.failed else []
        return "\n".join([verdict, aligned(rows, "<>>>>>>"), *failures])


def _row(name: str, figures: dict[str, Any], prefix: str = "") -> list[str]:
    cells = [name]
    for metric in ("text", "code"):
        before, after = figures[f"default_{prefix}{metric}"], figures[prefix + metric]
        change = f"{after / before - 1:+.1%}" if after != before and before else ""
        cells += [f"{before:,}", f"{after:,}", change]
    return cells


def measure(
    compiler: CompilePool,
    modules: Sequence[Module],
    advisor: Callable[[Module], Advisor],
    *,
    with_default: bool,
    show_progress: bool = False,
) -> Sizes:
    """Compile each module both ways, and link each project's objects both ways."""
    ordered = [module for members in by_project(modules).values() for module in members]
    jobs = (
        (each, partial(_both, advisor(each) if each.decisions else None, with_default)) for each in ordered
    )
    rows: list[dict[str, Any]] = []
    linked: list[dict[str, Any]] = []
    with progress("measuring", len(modules), shown=show_progress) as advance:
        results = enumerate(zip(ordered, compiler.map(jobs), strict=True), 1)
        for project, members in groupby(results, lambda result: result[1][0].project):
            plain, kept = [], []
            for done, (module, result) in members:
                if result is not None:
                    own, advised, decisions = result
                    before, tried = read_object(own).size(), read_object(advised).size()
                    plain.append(own)
                    kept.append(advised if tried.text < before.text else own)
                    row = {"project": project, "module": module.name, "decisions": decisions}
                    rows.append(
                        row | _figures(before, read_object(kept[-1]).size()) | {"policy_text": tried.text}
                    )
                advance(done, "")
            try:
                if plain:
                    before, after = (link(compiler.corpus.clang(), module, each) for each in (plain, kept))
                    linked.append({"project": project} | _figures(before, after, "linked_"))
            except CompileError as error:
                log.warning("%s could not be linked, so it has no linked size: %s", project, error)
    if not rows:
        raise PlayoutError(f"none of the {len(modules)} modules compiled")
    level = " and ".join(sorted({module.level for module in modules}))
    return Sizes(level, rows, linked, len(modules) - len(rows))


def relinked(level: str, program: str, before: Size, after: Size) -> Sizes:
    return Sizes(level, [], [{"project": program} | _figures(before, after, "linked_")], 0)


def _both(advisor: Advisor | None, with_default: bool, unit: Unit) -> tuple[bytes, bytes, int]:
    plain, _ = unit.compile()
    if advisor is None:
        return plain, plain, 0
    advised, asked = unit.compile(Advised(advisor, with_default))
    return plain, advised, len(asked.answers)


def _figures(before: Size, after: Size, prefix: str = "") -> dict[str, Any]:
    text = {f"default_{prefix}text": before.text, f"{prefix}text": after.text}
    return text | {f"default_{prefix}code": before.code, f"{prefix}code": after.code}


def link(clang: Clang, like: Module, objects: Sequence[bytes]) -> Size:
    """The size of one program made of `objects` alone, with no library, for the target of `like`."""
    own = parse(back_end(like.flags))
    target = words(flag for flag in own.flags if flag[0].startswith(("--target=", "-target", "-m32")))
    alone = _LINK_WASM if own.target.startswith("wasm") else _LINK
    with tempfile.TemporaryDirectory(prefix="playout-") as folder:
        for number, data in enumerate(objects):
            Path(folder, f"{number}.o").write_bytes(data)
        Path(folder, "objects").write_text(" ".join(f"{number}.o" for number in range(len(objects))))
        command = [clang.path, *target, *alone, "@objects", "-o", "linked"]
        try:
            run(command, TIMEOUT, folder=folder)
        except CompileError:  # the system's linker knows only its own target
            run([*command, "-fuse-ld=lld"], TIMEOUT, folder=folder)
        return read_object(Path(folder, "linked").read_bytes()).size()
