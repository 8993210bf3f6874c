"""The file itself."""

from collections.abc import Sequence
from importlib.resources import files
from xml.etree.ElementTree import tostring

from playout.report.comparison import comparison
from playout.report.markup import tag
from playout.report.records import Record
from playout.report.single import single

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def page(records: Sequence[Record]) -> str:
    alone = len(records) == 1
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"Playout: {records[0].name if alone else f'{len(records)} runs'}"),
        tag("link", rel="icon", href="data:,"),  # or a browser asks the server for one
        tag("style", files("playout.report").joinpath("style.css").read_text("utf-8")),
    )
    body = tag("body", tag("main", single(records[0]) if alone else comparison(records)))
    return f"<!doctype html>\n{tostring(tag('html', head, body, lang='en'), 'unicode', method='html')}\n"
