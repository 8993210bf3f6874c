"""Packing work for a machine that cannot see our disk: a pickle that carries the files which it names.

Two kinds of object name files. One is a `RunFolder`. The other is a config, whose `_files()`
lists the fields that may hold a path or the name of code. What describes this machine has
`_reduce_for_cluster()`, which is like `__reduce__`.
"""

import io
import pickle
import tempfile
from contextvars import ContextVar
from dataclasses import is_dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from playout.io.folder import RunFolder
from playout.io.objects import names_object

_home: ContextVar[Path] = ContextVar("home")


class _Parcel(NamedTuple):
    name: str
    files: dict[str, bytes]
    """By their paths from the folder that holds `name`."""

    @classmethod
    def of(cls, path: Path) -> "_Parcel":
        path, run = path.absolute(), RunFolder(path.absolute())
        found = run.essentials() if run.manifest.exists() else [path, *path.rglob("*")]
        files = {file.relative_to(path.parent): file for file in found if file.is_file()}
        return cls(
            path.name,
            {at.as_posix(): file.read_bytes() for at, file in files.items() if ".git" not in at.parts},
        )

    def unpack(self) -> Path:
        place = Path(tempfile.mkdtemp(dir=_home.get()))
        for name, content in self.files.items():
            (place / name).parent.mkdir(parents=True, exist_ok=True)
            (place / name).write_bytes(content)
        return place / self.name


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, RunFolder):
            return _folder, (_Parcel.of(thing.path),)
        if is_dataclass(thing) and not isinstance(thing, type) and hasattr(thing, "_files"):
            local = {key: found for key in thing._files() if (found := _local(getattr(thing, key)))}
            return _config, (type(thing), vars(thing), local)
        if hasattr(type(thing), "_reduce_for_cluster"):
            return thing._reduce_for_cluster()
        return super().reducer_override(thing)


def _local(value: str | Path | None) -> tuple[_Parcel, str] | None:
    """The file or folder that a setting names, if it is one here, and what follows its path."""
    if value and Path(value).exists():
        return _Parcel.of(Path(value)), ""
    if isinstance(value, str) and names_object(value):
        source, _, name = value.rpartition(":")
        if (file := Path(source.removesuffix(".py") + ".py")).is_file():
            return _Parcel.of(file), f":{name}"
    return None


def _folder(parcel: _Parcel) -> RunFolder:
    return RunFolder(parcel.unpack())


def _config(kind: type, values: dict[str, Any], local: dict[str, tuple[_Parcel, str]]) -> Any:
    moved = {key: type(values[key])(f"{parcel.unpack()}{rest}") for key, (parcel, rest) in local.items()}
    return replace(kind(**values), **moved)


def pack(thing: object) -> bytes:
    buffer = io.BytesIO()
    _Packer(buffer).dump(thing)
    return buffer.getvalue()


def unpack(packed: bytes, home: Path) -> Any:
    """Its files are written under `home`. Like any pickle, it must come from someone who is trusted."""
    token = _home.set(home)
    try:
        return pickle.loads(packed)
    finally:
        _home.reset(token)
