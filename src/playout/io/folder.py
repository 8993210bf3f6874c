"""The run folder: where each file lies, how a run comes into being, its manifest and its metrics."""

import dataclasses
import importlib.metadata
import importlib.util
import json
import math
import os
import platform
import secrets
import shlex
import shutil
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from playout.errors import InputError
from playout.io.files import (
    LOCK,
    exclusive,
    make_folder,
    read_manifest,
    write_manifest,
    write_text,
    writing_to,
)
from playout.io.settings import C, read_config, to_toml
from playout.io.terminal import shell_path
from playout.io.version import __version__

_RUNS, _DRAFT = Path("runs"), ".playout-draft-"
_ADDRESSES = ("scheduler", "server", "host", "port")
_OWN_DATA = "RUN:data"
"""How config.toml names the run's own `data/`, as for a model that was given in Python."""
_RECORDED_PACKAGES = ("torch", "numpy", "polars", "gymnasium", "transformers", "peft", "numba", "optuna")


@dataclass(frozen=True)
class RunFolder:
    """Nothing in a run refers to the run's own path, so it can be moved."""

    path: Path

    @property
    def manifest(self) -> Path:
        return self.path / "run.json"

    @property
    def config(self) -> Path:
        return self.path / "config.toml"

    @property
    def data(self) -> Path:
        return self.path / "data"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def completions(self) -> Path:
        return self.path / "completions.jsonl"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def policy(self) -> Path:
        return self.path / "policy" / "weights.safetensors"

    @property
    def findings(self) -> Path:
        return self.path / "findings.json"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    def command(self, verb: str, *flags: str) -> str:
        """A command on this run, as it can be pasted into a shell."""
        return " ".join(["playout", verb, shell_path(self.path), *map(shlex.quote, flags)])

    def phase(self, name: str) -> "RunFolder":
        """Where training that comes before the run's own keeps its checkpoints, metrics and weights."""
        return RunFolder(self.path / "phases" / name)

    def essentials(self) -> list[Path]:
        """The files that opening the run reads. The others serve resuming, or tell of its training."""
        own = [
            self.manifest,
            self.config,
            self.metrics,
            *self.data.rglob("*"),
            *self.policy.parent.rglob("*"),
        ]
        phases = [file for path in self.path.glob("phases/*") for file in RunFolder(path).essentials()]
        return [file for file in own if file.is_file() and not file.name.startswith(".")] + phases

    def read(self) -> dict[str, Any]:
        """The manifest."""
        if not self.manifest.is_file():
            reason = "it has no run.json" if self.path.is_dir() else "there is no such folder"
            raise InputError(f"{self.path} is not a run: {reason}")
        fields = read_manifest(self.manifest, "run")
        for key, kind in (("domain", str), ("status", str), ("inputs", dict)):
            if not isinstance(fields.get(key), kind):
                raise InputError(f"{self.manifest} is damaged: it has no {key}")
        return fields

    def settings(self, kind: type[C]) -> C:
        """The run's config, which is a `kind`. For a setting newer than the run, that says what held then."""
        values = getattr(kind, "_formerly", {}) | read_config(self.config, kind)
        values = getattr(kind, "_formerly_for", {}).get(values.get("learner"), {}) | values
        for field in dataclasses.fields(kind):  # type: ignore[arg-type]
            if field.name not in values and field.default is dataclasses.MISSING:
                raise InputError(f"{self.config} is damaged: it has no {field.name}")
        values = moved(values, _OWN_DATA, self.data.resolve())
        return kind(**{key: value for key, value in values.items() if key not in _ADDRESSES})

    def start(self, domain: str, inputs: dict[str, str]) -> None:
        """Write the first manifest. `inputs` maps each thing the run learns from to its hash."""
        versions = {"playout": __version__, "python": platform.python_version()}
        versions |= {
            p: importlib.metadata.version(p) for p in _RECORDED_PACKAGES if importlib.util.find_spec(p)
        }
        fields = {"domain": domain, "status": "running", "versions": versions, "inputs": inputs}
        write_manifest(self.manifest, "run", fields)

    def store(self, config: Any) -> None:
        write_text(self.config, to_toml(moved(stored_settings(config), self.data.resolve(), _OWN_DATA)))

    def mark_running(self, config: Any, ranks: int) -> None:
        self.update(status="running", error=None, result=None, ranks=ranks if ranks > 1 else None)
        self.store(config)

    def update(self, **changes: Any) -> None:
        """Change fields of the manifest. None removes one."""
        fields = self.read() | changes
        write_manifest(self.manifest, "run", {k: v for k, v in fields.items() if v is not None})


def stored_settings(config: Any) -> dict[str, Any]:
    """A run never names a server: whoever answers there later may not be trusted."""
    return {key: value for key, value in vars(config).items() if key not in _ADDRESSES}


def moved(settings: dict[str, Any], old: Path | str, new: Path | str) -> dict[str, Any]:
    """With each name that leads into the folder `old` leading into `new`."""

    def move(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(move, value))
        inside = isinstance(value, str) and value.startswith(f"{old}/")
        return f"{new}{value.removeprefix(str(old))}" if inside else value

    return {key: move(value) for key, value in settings.items()}


@contextmanager
def draft_run(path: Path | None) -> Iterator[RunFolder]:
    """A hidden folder in which to make the run for `path`. Unless it is published, nothing is left of it."""
    if path is not None:
        _refuse_if_taken(path)
    near = (path or _RUNS).absolute()
    home = next(folder for folder in (near, *near.parents) if folder.exists())
    # Only this machine's drafts are swept up, since a shared disk may not show another's locks.
    ours = f"{_DRAFT}{zlib.crc32(platform.node().encode()):08x}-"
    for abandoned in home.glob(f"{ours}*{LOCK}"):
        with suppress(OSError), FileLock(abandoned, blocking=False):
            _discard(abandoned.with_suffix(""))
    draft = home / f"{ours}{secrets.token_hex(4)}"
    with writing_to(path or _RUNS):
        lock = FileLock(draft.with_name(draft.name + LOCK)).acquire()
    try:
        with lock:
            make_folder(draft, path or _RUNS)
            yield RunFolder(draft)
    finally:
        _discard(draft)


def _discard(draft: Path) -> None:
    shutil.rmtree(draft, ignore_errors=True)
    draft.with_name(draft.name + LOCK).unlink(missing_ok=True)


def publish(draft: RunFolder, path: Path) -> RunFolder:
    """Move a draft to `path`, which is a run from the moment that it has a manifest."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        draft.path.rename(path)  # fails if another run gets there first
    else:  # an empty folder may be a mount point or someone's current folder, so it stays
        with exclusive(path):
            _refuse_if_taken(path)
            for entry in sorted(draft.path.iterdir(), key=lambda entry: entry == draft.manifest):
                entry.rename(path / entry.name)
    return RunFolder(path)


def publish_numbered(draft: RunFolder, label: str) -> RunFolder:
    """Move a draft to `runs/LABEL-1`, or to the next number that is free."""
    number = 1
    while True:
        try:
            (path := _RUNS / f"{label}-{number}").mkdir(parents=True)
            return publish(draft, path)
        except FileExistsError:
            number += 1


def _refuse_if_taken(path: Path) -> None:
    if RunFolder(path).manifest.exists():
        raise InputError(
            f"{path} already holds a run. Choose another --out, or: {RunFolder(path).command('resume')}"
        )
    if path.is_file() or any(not entry.name.startswith((_DRAFT, LOCK)) for entry in path.glob("*")):
        raise InputError(f"{path} exists and is not an empty folder. Choose another --out.")


def read_metrics(folder: RunFolder) -> list[dict[str, Any]]:
    """Every whole line. A kill may have torn the last."""
    lines = folder.metrics.read_bytes().split(b"\n")[:-1] if folder.metrics.exists() else []
    rows = []
    for line in lines:
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict) and type(row.get("step")) is int:
            rows.append(row)
    return rows


class MetricsLog:
    """One JSON line for each update, mirrored to TensorBoard.

    It opens as it stood after update `last_step`, dropping whatever a killed run wrote later.
    """

    def __init__(self, folder: RunFolder, last_step: int) -> None:
        # TensorBoard's own writer has a thread, which answers a full disk with a traceback.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        rows = [row for row in read_metrics(folder) if row["step"] <= last_step]
        write_text(folder.metrics, "".join(json.dumps(row) + "\n" for row in rows))
        self.file = folder.metrics.open("a", encoding="utf-8")
        shutil.rmtree(folder.tensorboard, ignore_errors=True)
        folder.tensorboard.mkdir(exist_ok=True)
        # A new name, so that a TensorBoard that is watching reads it from the start.
        events = folder.tensorboard / f"events.out.tfevents.{time.time():.6f}"
        self.board, self.event = RecordWriter(events.open("wb")), Event
        self.board.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        for row in rows:
            self._mirror(row)

    def write(self, step: int, metrics: dict[str, float]) -> None:
        row = {"step": step} | {name: x if math.isfinite(x) else None for name, x in metrics.items()}
        print(json.dumps(row), file=self.file, flush=True)
        self._mirror(row)

    def sync(self) -> None:
        os.fsync(self.file.fileno())

    def close(self) -> None:
        with self.file:
            self.board.close()

    def _mirror(self, row: dict[str, Any]) -> None:
        event = self.event(wall_time=time.time(), step=row["step"])
        for name, value in row.items():
            if name != "step" and value is not None:
                event.summary.value.add(tag=name, simple_value=value)
        self.board.write(event.SerializeToString())
        self.board.flush()
