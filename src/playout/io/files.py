"""Atomic writes, exclusive folders and file hashes."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from playout.errors import InputError, PlayoutError, brief
from playout.io.version import FORMATS, __version__

LOCK = ".lock"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write to. It replaces `path` whole if the block succeeds, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name[:50]}.{os.urandom(4).hex()}.partial")  # a name has 255 bytes
    try:
        with system_errors(path):
            yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def system_errors(path: Path) -> Iterator[None]:
    """Raise a full disk or the like as an `OSError` about `path`, however a library in Rust reports it."""
    try:
        yield
    except Exception as error:
        found = re.search(r"\(os error (\d+)\)", str(error))
        if isinstance(error, PlayoutError) or not (
            number := int(found[1]) if found else getattr(error, "errno", 0)
        ):
            raise
        raise OSError(number, os.strerror(number), str(getattr(error, "filename", None) or path)) from None


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_manifest(path: Path, kind: str, fields: dict[str, Any]) -> None:
    """Write a JSON object that carries the current version of format `kind`."""
    write_text(path, json.dumps({**fields, "format": FORMATS[kind]}, indent=2) + "\n")


def read_manifest(path: Path, kind: str) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    check_format(kind, fields.get("format") if isinstance(fields, dict) else None, path)
    return fields


def make_folder(path: Path, purpose: Path) -> None:
    """Make the folder `path`, which writing to the place that a user chose, `purpose`, needs."""
    with writing_to(purpose):
        path.mkdir(parents=True, exist_ok=True)


@contextmanager
def writing_to(purpose: Path) -> Iterator[None]:
    """Blame the place that a user chose for whatever the system refuses inside the block."""
    try:
        yield
    except OSError as error:
        reason = "not a directory" if isinstance(error, FileExistsError) else error.strerror or str(error)
        raise InputError(f"cannot write to {purpose}: {reason.lower()}") from None


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Be the only writer of `folder`. The system drops the lock when the process dies."""
    from filelock import FileLock, Timeout  # slow to import, and the compiler launcher takes no lock

    lock = FileLock(folder / LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"another process is writing {folder}; wait for it or stop it") from None
    try:
        for leftover in folder.rglob(".*.partial"):
            leftover.unlink()
        yield
    finally:
        lock.release()


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_format(kind: str, found: object, path: Path) -> None:
    """Refuse a file whose format version this release cannot read."""
    if type(found) is not int or found < 1:
        raise InputError(f"{path}: expected a {kind} format version such as 1, found {brief(found)}")
    if found > FORMATS[kind]:
        raise InputError(
            f"{path} has {kind} format {brief(found)}, but Playout {__version__} reads up to "
            f"{FORMATS[kind]}. Upgrade Playout to open it."
        )
