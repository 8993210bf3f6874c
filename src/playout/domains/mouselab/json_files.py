"""Reading users' JSON, with errors that name the place."""

import json
import math
from pathlib import Path
from typing import Any

from playout.runtime.errors import InputError, brief
from playout.runtime.text import read_text


def read_json(path: Path) -> Any:
    def refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, value in pairs:
            if fields.setdefault(key, value) is not value:
                raise InputError(f"{path}: the key {brief(key)} occurs twice in one object")
        return fields

    try:
        return json.loads(read_text(path), object_pairs_hook=refuse_repeats)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg} at column {error.colno})"
        ) from None
    except RecursionError:
        raise InputError(f"{path} is too deeply nested") from None


def number(value: object, what: str) -> float:
    """A finite number, or text that spells one."""
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        try:
            found = float(value.replace("−", "-") if isinstance(value, str) else value)
        except (ValueError, OverflowError):
            found = math.nan
        if math.isfinite(found):
            return found
    raise InputError(f"{what} should be a number, found {brief(value)}")


def name_of(value: object) -> str:
    """An id as text, so that 3, "3" and 3.0 name one thing."""
    text = str(value).strip()
    whole = text.removesuffix(".0")
    return whole if whole.removeprefix("-").isdecimal() else text
