import gzip
import json
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from playout import InputError
from playout.io.tables import check_destination, delimited, read_table, write_table

CLEAN = 'id,text,score\n007,"café, ""two""\nlines",1.5\n9223372036854775807,plain,-2\n'
ROWS = [["007", 'café, "two"\nlines', 1.5], ["9223372036854775807", "plain", -2]]
RECORDS = [dict(zip(["id", "text", "score"], row, strict=True)) for row in ROWS]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def table(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(Path(name), expect=["id", "text", "score"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN),
        ("é b[1].CSV", CLEAN.encode("utf-8-sig")),
        ("a.csv", CLEAN.encode("utf-16")),
        ("a.csv", CLEAN.encode("utf-16-be")),
        ("a.csv", CLEAN.encode("cp1252")),
        ("a.csv", CLEAN.replace("\n", "\r\n")),
        ("a.csv", CLEAN.replace("\n", "\r")),
        ("a.csv.gz", gzip.compress(CLEAN.encode())),
        ("a.csv", CLEAN.replace("id,text,score", " ID ,Text,SCORE ")),
        ("a.csv", "Export, December\n\n" + CLEAN.replace("1.5\n", "1.5\n\n,,\n") + "\n"),
        ("a.csv", ',id,text,score\n0,007,"café, ""two""\nlines",1.5\n1,9223372036854775807,plain,-2'),
        ("a.csv", 'sep=;\nid;text;score\n007;"café, ""two""\nlines";1,5\n9223372036854775807;plain;-2\n'),
        ("a.tsv", 'id\ttext\tscore\n007\t"café, ""two""\nlines"\t1.5\n9223372036854775807\tplain\t-2\n'),
        ("a.csv", 'id, text, score\n007, "café, ""two""\nlines", 1.5\n9223372036854775807, plain, -2\n'),
        ("a.jsonl", LINES),
        ("a.jsonl", "\n" + LINES.replace('"9223372036854775807"', "9223372036854775807") + " \n"),
        ("a.jsonl", json.dumps(RECORDS, indent=2)),
        ("a.jsonl.gz", gzip.compress(LINES.encode("utf-8-sig"))),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(name, content):
    found = table(name, content)
    assert [
        *map(list, zip(found.texts("id"), found.texts("text"), found.numbers("score"), strict=True))
    ] == ROWS
    assert found.integers("id").to_list() == [7, 2**63 - 1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CLEAN + "3,x\n", "a.csv, line 5: found 2 cells, expected 3"),
        ("a.csv", CLEAN + "3,x,y,1\n", "line 5: found 4 cells"),
        ("a.csv", CLEAN + '3,"x,1\n4,y,2\n', "line 5: unexpected end of data"),
        ("a.csv", "Title\n" + CLEAN + "3,x,high\n", "line 6: score should be a number, found 'high'"),
        ("a.csv", CLEAN + "3,x,nan\n", "line 5: score should be a number"),
        ("a.csv", CLEAN + "3,x,\n", "line 5: score is missing"),
        ("a.csv", "id;score\n1;1.234\n", "line 2: score should be a number with no thousands separator"),
        ("a.csv", "id,grade\n1,2\n", r"expected a column named 'score', found \['id', 'grade'\]"),
        ("a.csv", "score,Score\n1,2\n", "2 columns are named 'score'"),
        ("a.csv", "id,score\n", "has no rows"),
        ("a.csv", "", "has no rows"),
        ("a.csv", b"PK\x03\x04rest", "workbook"),
        ("a.csv", "text\né\n".encode() + "é\n".encode("cp1252"), "line 3: not UTF-8"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-9], "damaged gzip"),
        ("a.jsonl", LINES + '\n{"score": \n', "line 4: not valid JSON"),
        ("a.jsonl", LINES + "3\n", "line 3: expected a JSON object"),
        ("a.jsonl", LINES + '{"id": 1}\n', "line 3: score is missing"),
        ("a.jsonl", LINES + '{"score": "\\ud83d"}\n', "line 3: score holds half"),
        ("a.jsonl", "[" * 200_000, "too deeply nested"),
        ("a.json", '[{"score": 1}, {"score": [2]}]', r"row 2: score should be a number, found '\[2\]'"),
        ("a.parquet", CLEAN, "not a readable Parquet file"),
        ("a.xlsx", CLEAN, "expected a table ending in"),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_a_fault_is_named_with_its_row(name, content, message):
    with pytest.raises(InputError, match=message):
        table(name, content).numbers("score")


def test_flags_and_whole_floats_count_as_integers():
    assert table("a.csv", "score\nTRUE\nno\n1.0\n 3 \n5E+01\n").integers("score").to_list() == [
        1,
        0,
        1,
        3,
        50,
    ]
    with pytest.raises(InputError, match="should be a whole number"):
        table("a.csv", "score\n9.22337E+18\n").integers("score")
    with pytest.raises(InputError, match=r"line 2: score should be a whole number, found '1\.5'"):
        table("a.csv", "score\n1.5\n").integers("score")


def test_a_column_first_seen_after_many_rows_is_kept():
    found = table("a.jsonl", '{"id": 1}\n' * 30_000 + '{"id": 2, "score": 5}\n')
    assert found.numbers("score", optional=True).to_list() == [None] * 30_000 + [5]


TEXT = st.text(
    st.characters(codec="utf-8", exclude_characters="\0\r") | st.sampled_from("='+\",;\t\n"), min_size=1
)


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.parquet", "a.csv.gz", "a.jsonl.gz"])
@given(
    rows=st.lists(
        st.tuples(TEXT, st.lists(st.integers(-9, 9)), st.floats(-1e30, 1e30)), min_size=1, max_size=4
    )
)
def test_what_is_written_reads_back(name, rows):
    schema = {"text": pl.String, "items": pl.List(pl.Int64), "score": pl.Float64}
    write_table(Path(name), pl.DataFrame(rows, schema=schema, orient="row"))
    found = read_table(Path(name), expect=["text"])
    assert (
        list(zip(found.texts("text"), found.values("items", list[int]), found.numbers("score"), strict=True))
        == rows
    )


def test_text_never_starts_a_formula():
    write_table(Path("a.csv"), pl.DataFrame({"text": ["=1+1", "@x", "-y", "a=b"], "n": [-1, 2, 3, 4]}))
    assert Path("a.csv").read_text() == "text,n\n'=1+1,-1\n'@x,2\n'-y,3\na=b,4\n"


def test_a_failed_write_keeps_the_old_file():
    Path("a.csv").write_text("old")
    with pytest.raises(pl.exceptions.InvalidOperationError):
        write_table(Path("a.csv"), pl.LazyFrame({"n": ["x"]}).cast(pl.Int64))
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("a.csv", "old")]


def test_an_input_is_never_the_output():
    Path("a.csv").write_text(CLEAN)
    with pytest.raises(InputError, match="also the input"):
        check_destination(Path("a.csv"), Path("a.csv").absolute())


def test_a_newer_parquet_table_is_refused():
    pl.DataFrame({"n": [1]}).write_parquet("a.parquet", metadata={"playout.table_format": "2"})
    with pytest.raises(InputError, match="Upgrade Playout"):
        read_table(Path("a.parquet"))


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
@given(content=st.binary(max_size=30) | st.text('id,score;"\n\t{}[]:1', max_size=30))
def test_any_bytes_give_a_table_or_an_input_error(name, content):
    try:
        found = table(name, content)
    except InputError:
        return
    assert len(found) == len(found.places) > 0


def outcome(content):
    try:
        found = table("a.csv", "id,,score\n" + content)
    except InputError as error:
        return str(error)
    return found.frame.rows(), list(found.places)


CELL = st.sampled_from(["", " ", "1", " 2 ", "x^", "'=1", "é", "#", '"a,b"', '"c\nd"', '""', '"'])


@given(rows=st.lists(st.lists(CELL, min_size=3, max_size=3) | st.lists(CELL, max_size=4), max_size=5))
def test_small_blocks_through_polars_read_like_one_block_through_the_plain_parser(rows):
    content = "\n".join(map(",".join, rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "_BLOCK", 1)
        fast = outcome(content)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited._Cursor, "plain_rows", lambda *_: None)
        assert fast == outcome(content)


@pytest.mark.parametrize(
    ("name", "content", "last"),
    [
        ("a.csv", "ID,Code,My Score,more\n1,007,-0.50,x\n2,8,,y\n", ["x", "y"]),
        (
            "a.jsonl",
            '{"ID": 1, "Code": "007", "My Score": -0.5, "more": [1]}\n{"ID": 2, "Code": "8", "more": []}',
            [[1], []],
        ),
    ],
    ids=["csv", "jsonl"],
)
def test_a_table_is_restored_with_its_own_headers_and_types(name, content, last):
    restored = table(name, content).restored(typed=True).to_dict(as_series=False)
    assert restored == {"ID": [1, 2], "Code": ["007", "8"], "My Score": [-0.5, None], "more": last}


def test_a_negative_number_held_as_text_is_written_as_a_number():
    write_table(Path("a.csv"), pl.DataFrame({"a": ["-1.5", "-1+1"], "b": ["-2e-3", "'-2"]}))
    assert Path("a.csv").read_text() == "a,b\n-1.5,-2e-3\n'-1+1,''-2\n"


def test_a_parquet_file_larger_than_a_read_buffer_reads():
    frame = pl.DataFrame({"n": range(200_000)})
    frame.write_parquet("a.parquet", compression="uncompressed")
    assert read_table(Path("a.parquet")).frame.equals(frame)
