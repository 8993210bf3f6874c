"""Opening a run executes nothing that it names, until the user names that too, or trusts it."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from playout.domains.registry import config_type
from playout.errors import InputError
from playout.io.folder import RunFolder
from playout.io.objects import is_address, was_given
from playout.io.settings import checked, each
from playout.trainer.config import RunConfig

Code: TypeAlias = str | Sequence[Any] | Callable[..., Any]
"""The Python code that a run names: each by a name, or as the object itself."""


def stored_config(folder: RunFolder, code: Code, trust_code: bool, *, later: bool = False) -> RunConfig:
    """A run's config, if the user trusts the code that it names, or names other code in its place.

    With `later`, a run that is of use without its code is refused only when that is called for.
    """
    config: Any = folder.settings(config_type(folder.read()["domain"]))
    fields, given = config._code(), list(code) if isinstance(code, list | tuple) else [code]
    named = [name for names in fields.values() for name in each(names)]
    if not given:
        if not (refusal := _refusal(folder, named, trust_code)):
            return config
        if later and hasattr(config, "_without_code"):
            return config._without_code(refusal)
        raise refusal
    if len(given) != len(named):
        raise InputError(f"{folder.path} names {len(named)} Python objects, but --code gives {len(given)}")
    for key, old in fields.items():
        new = tuple(given.pop(0) if x in each(old) else x for x in each(getattr(config, key)))
        config = replace(config, **{key: new if isinstance(getattr(config, key), tuple) else new[0]})
    return checked(config)


def _refusal(folder: RunFolder, named: Sequence[str], trust_code: bool) -> InputError | None:
    if any(map(was_given, named)):
        return InputError(
            f"{folder.path} was given Python objects, which it could not store. It needs {', '.join(named)}, "
            "in that order: pass them as code=[...], or name each with --code FILE.py:NAME."
        )
    if trust_code or not named:
        return None
    flags = " ".join(f"--code {shlex.quote(name)}" for name in named)
    needs = "the server or code" if any(map(is_address, named)) else "the Python code"
    return InputError(
        f"{folder.path} needs {needs} {' '.join(named)}, and opening a run runs no code "
        f"by itself. If you trust it, add {flags} or --trust-code (in Python, code= or trust_code=True)."
    )
