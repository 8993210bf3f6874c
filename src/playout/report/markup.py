"""Pages are built as trees of elements and never from strings, so users' text cannot become markup."""

import math
from collections.abc import Callable, Iterable
from typing import TypeAlias
from xml.etree.ElementTree import Element

from playout.errors import printable

Content: TypeAlias = "Element | str | Iterable[Content] | None"
Format = Callable[[float], str]


def tag(name: str, /, *content: Content, **attributes: object) -> Element:
    """`name` may end in classes, as in "p.note". An underscore in an attribute stands for a hyphen."""
    name, *classes = name.split(".")
    attributes |= {"class": " ".join(classes).strip() or None}
    known = {key.replace("_", "-"): printable(str(x)) for key, x in attributes.items() if x is not None}
    _fill(element := Element(name, known), content)
    return element


def _fill(element: Element, content: Content) -> None:
    if isinstance(content, Element):
        element.append(content)
    elif isinstance(content, str):
        if len(element):
            element[-1].tail = (element[-1].tail or "") + printable(content)
        else:
            element.text = (element.text or "") + printable(content)
    elif content is not None:
        for part in content:
            _fill(element, part)


def figure(title: str, caption: str, *content: Content, wide: bool = False) -> Element:
    heading = tag("figcaption", tag("h3", title), tag("p", caption) if caption else None)
    return tag("figure" + ".wide" * wide, heading, content)


def section(title: str, *content: Content) -> Element:
    return tag("section", tag("h2", title), content)


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def format_for(values: Iterable[float], percent: bool = False, *, signed: bool = False) -> Format:
    """One way to write all of `values`, which gives the largest four digits."""
    top = max((abs(x) for x in values if math.isfinite(x)), default=0) or 1
    places = min(max(3 - math.floor(math.log10(top)), 0), 3 if top >= 0.1 else 9)
    form = ".1%" if percent else f",.{places}f" if 1e-6 < top < 1e12 else ".3g"
    return lambda x: f"{x:{'+' * signed}z{form}}".replace("-", "−")


def plain(value: float) -> str:
    """A figure on its own."""
    whole = abs(value) < 1e12 and (value == round(value) or abs(value) >= 1000)
    return f"{value:z{',.0f' if whole else '.4g'}}".replace("-", "−")
