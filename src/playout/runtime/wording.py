"""Figures as the commands print them."""

from collections.abc import Sequence


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def interval_words(interval: Sequence[float] | None, form: str) -> str:
    """What follows a figure, if its 95% interval is known."""
    return f" (95% interval {interval[0]:{form}} to {interval[1]:{form}})" if interval else ""


def aligned(rows: Sequence[Sequence[str]], sides: str) -> str:
    """A table whose columns keep to their `sides`, each < or >."""
    forms = [
        f"{side}{max(map(len, cells))}" for side, cells in zip(sides, zip(*rows, strict=True), strict=True)
    ]
    return "\n".join("  ".join(map(format, row, forms)).rstrip() for row in rows)
