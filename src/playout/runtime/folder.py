"""The run folder: where each file lies, how a run comes into being, and its manifest."""

import importlib.metadata
import itertools
import platform
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from playout.runtime.errors import InputError
from playout.runtime.files import read_manifest, write_manifest
from playout.runtime.version import __version__

_RECORDED_PACKAGES = ("torch", "numpy", "polars", "gymnasium", "transformers")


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
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def policy(self) -> Path:
        return self.path / "policy" / "weights.safetensors"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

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

    def start(self, domain: str, inputs: dict[str, str]) -> None:
        """Write the first manifest. `inputs` maps each thing the run learns from to its hash."""
        versions = {"playout": __version__, "python": platform.python_version()}
        versions |= {p: importlib.metadata.version(p) for p in _RECORDED_PACKAGES if sys.modules.get(p)}
        fields = {"domain": domain, "status": "running", "versions": versions, "inputs": inputs}
        write_manifest(self.manifest, "run", fields)

    def update(self, **changes: Any) -> None:
        """Change fields of the manifest. None removes one."""
        fields = self.read() | changes
        write_manifest(self.manifest, "run", {k: v for k, v in fields.items() if v is not None})


def unused_path(label: str) -> Path:
    """`runs/LABEL-1`, or the next number that is free."""
    return next(path for n in itertools.count(1) if not (path := Path("runs", f"{label}-{n}")).exists())


@contextmanager
def new_run(path: Path) -> Iterator[RunFolder]:
    """Yield a hidden folder to fill. If the block succeeds it becomes `path`; if not, nothing is left."""
    _refuse_if_taken(path)
    in_place = path.exists()  # an empty folder may be a mount point or someone's current folder
    home = next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists())
    if not home.is_dir():
        raise InputError(f"{home} is a file, so {path} cannot be made")
    draft = RunFolder(home / f".playout-draft-{secrets.token_hex(4)}")
    draft.path.mkdir()
    try:
        yield draft
        _refuse_if_taken(path)
        if in_place:
            for entry in sorted(draft.path.iterdir(), key=lambda entry: entry == draft.manifest):
                entry.rename(path / entry.name)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.path.rename(path)  # fails if another run got there first
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)


def _refuse_if_taken(path: Path) -> None:
    if RunFolder(path).manifest.exists():
        raise InputError(f"{path} already holds a run. Choose another --out, or: playout resume {path}")
    if path.is_file() or (path.is_dir() and {*path.iterdir()} - {*path.glob(".playout-draft-*")}):
        raise InputError(f"{path} exists and is not an empty folder. Choose another --out.")
