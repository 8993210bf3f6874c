"""Python objects named as MODULE:NAME. Importing one runs its module, so only a user may name one."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from playout.errors import FAILURES, InputError, describe

_IN_MEMORY, _USERS = "<python>", "playout_user_"


class Given(str):
    """An object that a Python program gave in place of a name. A run stores only this text.

    That is MODULE:NAME if the object can be imported so. A script's own cannot, without running it again.
    """

    value: Any

    @classmethod
    def of(cls, value: Any) -> "Given":
        name = getattr(value, "__name__", type(value).__name__).strip("<>")
        home = _home(value)
        home = home if home and not home.startswith(("__main__", "__mp_main__", _USERS)) else _IN_MEMORY
        given = cls(f"{home}:{name if name.isidentifier() else 'object'}")
        given.value = value
        return given

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets the text alone, unless it can look the object up."""
        return (
            (Given.of, (self.value,))
            if _home(self.value) in ("__main__", "__mp_main__")
            else (str, (str(self),))
        )


def _home(value: Any) -> str | None:
    """The module that has it at its top level."""
    module = sys.modules.get(getattr(value, "__module__", ""))
    return (
        module.__name__ if module and getattr(module, getattr(value, "__name__", ""), None) is value else None
    )


def was_given(spec: str) -> bool:
    """Whether a stored name stands for an object that is gone with its program."""
    return spec.startswith(f"{_IN_MEMORY}:") and not isinstance(spec, Given)


def names_object(spec: str) -> bool:
    """Whether a name that could also be a folder or a model has the form MODULE:NAME."""
    source, _, name = spec.rpartition(":")
    return bool(source) and name.isidentifier()


def is_address(spec: str) -> bool:
    return spec.startswith(("http://", "https://"))


def needs_consent(spec: str) -> bool:
    """Whether using it would run code, or send texts and a key to a server."""
    return names_object(spec) or is_address(spec)


def import_object(spec: str) -> Any:
    """Import `package.module:name` (the current folder is searched too) or `path/to/file.py:name`."""
    if isinstance(spec, Given):
        return spec.value
    if was_given(spec):
        raise InputError(f"{spec} cannot be sent to another process; define it at the top level of a module")
    if not names_object(spec):
        raise InputError(f"expected MODULE:NAME or FILE.py:NAME, found {spec!r}")
    source, _, name = spec.rpartition(":")
    module = import_module(source)
    if not hasattr(module, name):
        raise InputError(f"{source} defines nothing called {name!r}")
    return getattr(module, name)


def import_module(source: str) -> ModuleType:
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise InputError(f"{source}: no such file")
    home = str(Path(source).resolve().parent if is_file else Path.cwd())
    if home not in sys.path:
        sys.path.append(home)  # last, so that a user's file never shadows a library
    try:
        return _import_file(Path(source).resolve()) if is_file else importlib.import_module(source)
    except FAILURES as error:
        raise InputError(f"cannot import {source}: {describe(error)}") from error


def _import_file(path: Path) -> ModuleType:
    name = _USERS + path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)  # dataclasses look themselves up
    spec.loader.exec_module(module)
    return module
