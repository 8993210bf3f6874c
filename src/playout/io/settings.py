"""Settings are frozen dataclasses. This module checks them and carries them to and from TOML."""

import dataclasses
import difflib
import json
import os
import re
import tomllib
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, TypeVar

from annotated_types import Ge, Gt, Interval

from playout.errors import InputError, brief
from playout.io import limits
from playout.io.files import check_format
from playout.io.objects import Given
from playout.io.text import read_settings
from playout.io.version import FORMATS

Count = Annotated[int, Ge(1)]
Natural = Annotated[int, Ge(0)]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
Fraction = Annotated[float, Interval(ge=0, le=1)]

C = TypeVar("C")
_TAKES_OBJECTS = object()
if TYPE_CHECKING:
    OrObject: TypeAlias = C | Any
else:
    OrObject = Annotated[C, _TAKES_OBJECTS]
    """From Python, the thing itself may stand in place of its name. It is checked by whoever uses it."""

_TOML_TEXT = re.compile(
    r'"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}'
    r"|'''(?:[^']|'(?!''))*+'{0,5}"
    r"""|"(?:[^"\\\n]|\\.)*+"?|'[^'\n]*+'?|#[^\n]*+""",
    re.DOTALL,
)
_LONG_KEY = re.compile(rf"(?:\.[\w \t-]*+){{{limits.NESTING}}}")


def check_values(kind: type, values: Mapping[str, Any], source: Path | None = None) -> dict[str, Any]:
    """Check values for some fields of the dataclass `kind`. An unknown key or a wrong type is an error."""
    import pydantic

    hints = typing.get_type_hints(kind, include_extras=True)
    known = [field.name for field in dataclasses.fields(kind)]
    rules = pydantic.ConfigDict(strict=True, allow_inf_nan=False)
    where = f"{source}: " if source else ""
    checked = {}
    for key, value in values.items():
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"expected one of {', '.join(known)}"
            raise InputError(f"{where}unknown setting {brief(key)}; {hint}")
        if source is None and (given := _with_objects(value, hints[key])) is not None:
            checked[key] = given
            continue
        try:
            # By way of JSON, strict mode takes a string for a path and 1 for 1.0, but not "1" for 1.
            as_json = json.dumps(value, default=_plain)
            checked[key] = pydantic.TypeAdapter(hints[key], config=rules).validate_json(as_json)
        except pydantic.ValidationError as error:
            expected = error.errors()[0]["msg"].removeprefix("Input ")
            if key == "learner" and (reason := getattr(kind, "_why_not", lambda _: None)(value)):
                offered = expected.removeprefix("should be ")
                raise InputError(
                    f"{where}{value} does not suit this task: {reason}. Use one of {offered}."
                ) from None
            raise InputError(f"{where}{key} {expected}, found {brief(value)}") from None
        except (ValueError, RecursionError):
            raise InputError(f"{where}{key} is too large or too deeply nested for a setting") from None
        if key in limits.SETTINGS and (checked[key] or 0) > (most := limits.SETTINGS[key]):
            raise InputError(f"{where}{key} should be at most {most:,}, found {brief(value)}")
    return checked


def _with_objects(value: Any, hint: Any) -> Any:
    """`value` with each object in it `Given`, or None if it has none or may have none."""
    if _TAKES_OBJECTS not in getattr(hint, "__metadata__", ()):
        return None
    several = isinstance(value, list | tuple) and tuple[str, ...] in typing.get_args(hint.__origin__)
    items = [
        os.fspath(x)
        if isinstance(x, os.PathLike)
        else x
        if isinstance(x, str | float | int | None)
        else Given.of(x)
        for x in (value if several else [value])
    ]
    if not any(isinstance(x, Given) for x in items):
        return None
    return tuple(items) if several else items[0]


def with_objects_of(own: C, config: C) -> C:
    """`config`, which another process made of its equal of `own`, with this one's `Given` objects again."""

    def mend(mine: Any, found: Any) -> Any:
        if type(mine) is type(found) is tuple and len(mine) == len(found):
            return tuple(map(mend, mine, found))
        return mine if isinstance(mine, Given) and mine == found else found

    return type(config)(**{key: mend(getattr(own, key), found) for key, found in vars(config).items()})


def each(value: str | Sequence[str] | None) -> tuple[str, ...]:
    """The names in a setting that may have none, one or several."""
    return (value,) if isinstance(value, str) else tuple(value or ())


def _plain(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else str(value)  # numpy's numbers; paths


def checked(config: C) -> C:
    """`config`, once every field has been checked against its annotation."""
    return type(config)(**check_values(type(config), vars(config)))


def read_toml(path: Path) -> dict[str, Any]:
    limits.check_lists(text := read_settings(path), path, _TOML_TEXT)
    if _LONG_KEY.search(_TOML_TEXT.sub("", text)):
        raise limits.too_deep(path)
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    except RecursionError:
        raise limits.too_deep(path) from None


def read_config(path: Path, kind: type) -> dict[str, Any]:
    """The checked settings in a TOML file, which may leave any of them out."""
    values = read_toml(path)
    check_format("config", values.pop("format", FORMATS["config"]), path)
    settings: dict[str, Any] = {}
    for key, value in values.items():
        if settings.setdefault(key.replace("-", "_"), value) is not value:
            raise InputError(f"{path}: {brief(key)} is set twice, with - and with _")
    return check_values(kind, settings, path)


def to_toml(settings: Mapping[str, Any]) -> str:
    """Every setting that has a value. TOML has no null, so a field that can be None must default to it."""
    import tomli_w

    values = {key: value for key, value in settings.items() if value is not None}
    return tomli_w.dumps({"format": FORMATS["config"], **json.loads(json.dumps(values, default=_plain))})
