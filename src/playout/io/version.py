"""The version of the package, and of each format it stores.

A format's number goes up when older code would misread it. The reader then keeps
accepting every earlier number, and a stored example of each stays under tests/.
"""

from pathlib import Path

from playout.errors import InputError, brief

__version__ = "0.1.0"

FORMATS = {
    "run": 1,
    "config": 1,
    "checkpoint": 2,
    "policy": 1,
    "findings": 1,
    "shards": 1,
    "table": 1,
    "auxiliary": 1,
    "environment": 1,
    "weights": 1,
    "slate-log": 2,
    "reranker": 2,
    "corpus": 1,
    "inliner": 1,
    "decisions": 1,
}


def check_format(kind: str, found: object, path: Path) -> None:
    """Refuse a file whose format version this release cannot read."""
    if type(found) is not int or found < 1:
        raise InputError(f"{path}: expected a {kind} format version such as 1, found {brief(found)}")
    if found > FORMATS[kind]:
        raise InputError(
            f"{path} has {kind} format {brief(found)}, but Playout {__version__} reads up to "
            f"{FORMATS[kind]}. Upgrade Playout to open it."
        )
