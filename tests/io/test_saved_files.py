"""Every way of saving a file, through every reader."""

import csv
import gzip
import io
import json
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from playout import InputError
from playout.io.tables import delimited, read_table
from tests.readers import CHAT, DOCUMENTS, LONG_ID, TABLES, TEXT, saved


def as_csv(header, rows, delimiter=",", flags=("0", "1"), lists=json.dumps, point=".", whole="", **dialect):
    def cell(value):
        if isinstance(value, bool):
            return flags[value]
        if isinstance(value, list):
            return lists(value)
        if isinstance(value, int):
            return f"{value}{whole}"
        return str(value).replace(".", point) if isinstance(value, float) else value

    file = io.StringIO()
    writer = csv.writer(file, delimiter=delimiter, lineterminator="\n", **dialect)
    writer.writerows([header, *(map(cell, row) for row in rows)])
    return file.getvalue()


def records(header, rows):
    return [dict(zip(header, row, strict=True)) for row in rows]


def as_lines(header, rows):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records(header, rows))


BYTES = {
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-le"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines around": lambda text: f"\n{text}\n \n",
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}
LAYOUTS = {
    "decimal commas": ("csv", lambda h, r: as_csv(h, r, ";", point=",")),
    "tabs": ("tsv", lambda h, r: as_csv(h, r, "\t")),
    "tabs in a csv": ("csv", lambda h, r: as_csv(h, r, "\t")),
    "all quoted": ("csv", lambda h, r: as_csv(h, r, quoting=csv.QUOTE_ALL)),
    "header case": ("csv", lambda h, r: as_csv([f" {name.upper().replace('_', ' ')} " for name in h], r)),
    "title": ("csv", lambda h, r: "Export, 3 May\n\n" + as_csv(h, r)),
    "blank rows": ("csv", lambda h, r: as_csv(h, [r[0], [""] * len(h), [], r[1]])),
    "index": ("csv", lambda h, r: as_csv(["", *h], [[str(n), *row] for n, row in enumerate(r)])),
    "TRUE": ("csv", lambda h, r: as_csv(h, r, flags=("FALSE", "TRUE"))),
    "yes": ("csv", lambda h, r: as_csv(h, r, flags=("no", "yes"))),
    "1.0": ("csv", lambda h, r: as_csv(h, r, flags=("0.0", "1.0"), whole=".0")),
    "python lists": ("csv", lambda h, r: as_csv(h, r, lists=repr)),
    "json lines": ("jsonl", as_lines),
    "json keys": ("jsonl", lambda h, r: as_lines([f"{name.title()} " for name in h], r)),
    "json array": ("jsonl", lambda h, r: json.dumps(records(h, r))),
    "indented json": ("json", lambda h, r: json.dumps(records(h, r), indent=2)),
}


@pytest.mark.parametrize("reader", TABLES)
def test_a_table_as_people_save_it_gives_the_clean_result(reader):
    read, header, *rows = TABLES[reader]
    clean = read(saved("a.csv", as_csv(header, rows)))
    for way, (ending, write) in LAYOUTS.items():
        assert read(saved(f"mes données [1].{ending.upper()}", write(header, rows))) == clean, way
    for way, encode in BYTES.items():
        for ending, write in [("csv", as_csv), ("jsonl", as_lines), LAYOUTS["indented json"]]:
            name = f"a.{ending}" + ".gz" * (way == "gzip")
            assert read(saved(name, encode(write(header, rows)))) == clean, (way, ending)
    if len(header) > 1:
        joined = as_csv(header, rows[:1]) + "\ufeff" + as_csv(header, rows[1:])
        assert read(saved("joined.csv", joined)) == clean
        assert read(saved("titled.csv", f"{header[0].title()}\n{as_csv(header, rows)}")) == clean
    if len(header) > 1 and reader != "beliefs":
        assert read(saved("unicode text.txt", as_csv(header, rows, "\t").encode("utf-16"))) == clean


@pytest.mark.parametrize("name", DOCUMENTS)
def test_any_other_file_as_people_save_it_gives_the_clean_result(name):
    read, text = DOCUMENTS[name]
    clean = read(saved(name, text))
    for way, encode in BYTES.items():
        assert read(saved(f"mes données {name}", encode(text))) == clean, way


def test_the_clean_results_hold_what_the_files_say():
    def clean(reader):
        read, header, *rows = TABLES[reader]
        return read(saved("a.csv", as_csv(header, rows)))

    assert clean("prompts") == [
        (TEXT, {"id": "007", "target": "1.5"}),
        (CHAT, {"id": LONG_ID, "target": "-2.25"}),
    ]
    assert [x[:3] for x in clean("choices").rows] == [(TEXT, ("a", "b"), 1), ("q", ("c", "d"), 0)]
    assert clean("cases")[0] == {"text": TEXT, "hard": True, "tags": ["é", "007"]}
    assert clean("seeds") == [2**63 - 1, 7]
    assert clean("trials") == ([LONG_ID, "007"], [[0, 0, 1], [0, 1, 1]])


def ratings(text):
    return [(label.responses[0], label.value) for label in TABLES["ratings"][0](saved("a.csv", text)).rows]


@pytest.mark.parametrize("block", [1, 2**23])
@pytest.mark.parametrize(
    "end", ["Total,55", "SUM:,55.0\n,\n", "Average,1.83", "\nGrand Total,55\nMean,1.8\nCount,30"]
)
def test_a_spreadsheets_totals_are_no_ratings(end, block, monkeypatch, caplog):
    monkeypatch.setattr(delimited, "_BLOCK", block)
    rows = [("good", 2), ("bad", -1.5), ("Total", 5)] * 10
    assert ratings(as_csv(["text", "score"], rows) + end) == rows
    assert "left out the summary row" in caplog.text


def test_a_last_row_that_sums_up_nothing_stays(caplog):
    assert ratings("text,score\ngood,2\nbad,1\naverage,2\n")[-1] == ("average", 2)
    assert "line 4: 'average' is no sum or mean of the rows above" in caplog.text


def test_a_single_column_needs_no_quotes_for_its_commas():
    table = read_table(saved("a.csv", 'Prompt\nOnce, upon; a time,\n"a, ""b"""\n'), ["prompt"])
    assert table.texts("prompt").to_list() == ["Once, upon; a time,", 'a, "b"']


@pytest.mark.parametrize(
    ("reader", "text", "warning"),
    [
        ("prompts", "prompt,id\na,1\n,2\n", "line 3: prompt is empty"),
        ("prompts", "prompt\n[{'role': 'user'} {'role': 'user'}]\n", "line 2: prompt starts like a list of"),
        ("people", 'state_rewards,clicks,score\n"[0,2,2]",[],(3)\n', "line 2: score '(3)' is no number"),
    ],
)
def test_a_doubtful_cell_is_read_with_a_warning(reader, text, warning, caplog):
    TABLES[reader][0](saved("a.csv", text))
    assert warning in caplog.text


def test_a_flag_is_true_or_false():
    with pytest.raises(InputError, match="line 2: flag should be true or false, found 2"):
        TABLES["problems"][0](saved("a.csv", "x,flag,id\n1,2,a\n"))


PARTS = [
    *"\"'\\,;\t\n\r[]{}():=@_#.-\0é",
    "",
    "null",
    "true",
    "NaN",
    "1e999",
    "9" * 30,
    "9" * 5000,
    "\\ud800",
]
EDITS = st.lists(
    st.tuples(
        st.integers(0, 999), st.integers(0, 4), st.sampled_from(PARTS).map(str.encode) | st.binary(max_size=3)
    ),
    min_size=1,
    max_size=3,
)


def survives(read, name, content, edits):
    """Damage gives a result or an `InputError` that names the file. Any other exception fails the test."""
    for place, cut, new in edits:
        place %= len(content) + 1
        content = content[:place] + new + content[place + cut :]
    try:
        return read(saved(name, content)) is not None
    except InputError as error:
        return name in str(error)


@pytest.mark.parametrize("reader", TABLES)
@given(edits=EDITS, layout=st.sampled_from(["decimal commas", "python lists", "json lines", "json array"]))
@settings(max_examples=25)
def test_a_damaged_table_gives_a_result_or_an_input_error(reader, edits, layout):
    (read, header, *rows), (ending, write) = TABLES[reader], LAYOUTS[layout]
    assert survives(read, f"a.{ending}", write(header, rows).encode(), edits)


@pytest.mark.parametrize("name", DOCUMENTS)
@given(edits=EDITS)
@settings(max_examples=25)
def test_any_other_damaged_file_gives_a_result_or_an_input_error(name, edits):
    read, text = DOCUMENTS[name]
    assert survives(read, name, text.encode(), edits)


@given(place=st.integers(0, 9999), byte=st.binary(min_size=1, max_size=1))
def test_a_damaged_parquet_file_gives_a_result_or_an_input_error(place, byte):
    read, header, *rows = TABLES["mazes"]
    pl.DataFrame(records(header, rows)).write_parquet("clean.parquet")
    assert survives(read, "a.parquet", Path("clean.parquet").read_bytes(), [(place, 1, byte)])
