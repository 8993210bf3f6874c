import csv
import json
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from playout import InputError
from playout.domains.text.data.labels import Label, Labels, read_labels, write_labels
from tests.tiny_text import tokenizer, write_rows

ASK, YES, NO = (
    {"role": role, "content": text}
    for role, text in [("user", "Well?"), ("assistant", "Yes"), ("assistant", "No")]
)
PAD = 50259
CASES = {
    "best of 3": (
        {"query": "q", "sample0": "a", "sample1": "b", "sample2": "c", "best": 2},
        ("best", Label("q", ("a", "b", "c"), 2)),
    ),
    "comparison": (
        {"query": "q", "sample0": "a", "sample1": "b", "difference": -1.5},
        ("difference", Label("q", ("a", "b"), -1.5)),
    ),
    "rating": ({"query": "", "sample": 'a,\n"b"', "score": 3}, ("score", Label("", ('a,\n"b"',), 3))),
    "pair": ({"prompt": "q", "chosen": " a", "rejected": " b"}, ("best", Label("q", (" a", " b"), 0))),
    "pair with its prompt inside": (
        {"chosen": "The sky is blue.", "rejected": "The sky is black."},
        ("best", Label("The sky is", (" blue.", " black."), 0)),
    ),
    "messages": (
        {"prompt": [ASK], "chosen": [YES], "rejected": [NO]},
        ("best", Label([ASK], ("Yes", "No"), 0)),
    ),
    "whole conversations": (
        {"chosen": [ASK, YES], "rejected": [ASK, NO]},
        ("best", Label([ASK], ("Yes", "No"), 0)),
    ),
    "prompt given twice": (
        {"prompt": "Well?", "chosen": [ASK, YES], "rejected": [ASK, NO]},
        ("best", Label([ASK], ("Yes", "No"), 0)),
    ),
    "token ids": (
        {"query": [9, 7, PAD], "sample0": [5, 2, PAD], "sample1": [6, 6, 2], "best": 0},
        ("best", Label(" the cat", (" good.", " bad bad."), 0)),
    ),
}


@pytest.mark.parametrize("form", ["jsonl", "json", "csv", "parquet"])
@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_label_is_told_from_its_columns_in_each_format(case, form):
    (row, (kind, label)), path = CASES[case], Path(f"labels.{form}")
    if form == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(
                [row, [json.dumps(x) if isinstance(x, list) else x for x in row.values()]]
            )
    elif form == "parquet":
        pl.DataFrame([row]).write_parquet(path)
    else:
        path.write_text(json.dumps([row] if form == "json" else row))
    assert read_labels(path, tokenizer) == (kind, [label])
    write_labels(Path("kept.jsonl"), Labels(kind, [label]))
    assert read_labels(Path("kept.jsonl")) == (kind, [label])


def test_rows_may_have_different_numbers_of_responses():
    rows = [CASES["best of 3"][0], {"query": "q", "sample0": "a", "sample1": "b", "best": 1}]
    assert [len(label.responses) for label in read_labels(write_rows("a.jsonl", rows)).rows] == [3, 2]


@given(*[st.text("ab \n", max_size=6)] * 3)
def test_a_common_prompt_and_its_responses_add_up_to_the_texts(common, a, b):
    [label] = read_labels(write_rows("a.jsonl", [{"chosen": common + a, "rejected": common + b}])).rows
    assert [label.prompt + response for response in label.responses] == [common + a, common + b]
    assert not label.prompt or all(response[0].isspace() for response in label.responses)


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        ("best of 3", {"best": 3}, "best should be from 0 to 2, found 3"),
        ("best of 3", {"best": -1}, "best should be from 0 to 2, found -1"),
        ("best of 3", {"best": 0.5}, "best should be a whole number"),
        ("best of 3", {"sample2": None}, "best should be from 0 to 1, found 2"),
        ("best of 3", {"sample1": None}, "sample1 is missing"),
        ("rating", {"score": "high"}, "score should be a number, found 'high'"),
        ("rating", {"score": float("nan")}, "score should be a number"),
        ("comparison", {"difference": None}, "difference is missing"),
        ("pair", {"rejected": None}, "rejected is missing"),
        ("pair", {"prompt": None}, "prompt is missing"),
        ("pair", {"chosen": [YES]}, "chosen and rejected should both be text, or both be messages"),
        ("messages", {"chosen": [{"role": "assistant"}]}, "chosen should be text, or a list of messages"),
        ("messages", {"chosen": []}, "chosen should be text, or a list of messages"),
        ("token ids", {"sample1": [6, 99]}, "sample1 has the token 99"),
    ],
)
def test_a_bad_label_names_its_line(case, change, message):
    good = CASES[case][0]
    with pytest.raises(InputError, match=f"a.jsonl, line 2: {message}"):
        read_labels(write_rows("a.jsonl", [good, good | change]), tokenizer)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"query": "q", "sample": "a"}, "expected the columns chosen and rejected"),
        ({"chosen": "a"}, "expected a column named 'rejected'"),
        ({"sample0": "a", "sample2": "b", "best": 0}, "expected a column named 'sample1'"),
    ],
)
def test_a_missing_column_is_named(row, message):
    with pytest.raises(InputError, match=message):
        read_labels(write_rows("a.jsonl", [row]))


@pytest.mark.parametrize(
    ("name", "kind", "count", "responses"),
    [
        ("movie_ratings_train", "score", 8868, 1),
        ("qa_pairs_train", "best", 1602, 2),
        ("qa_best_of_4_train", "best", 324, 4),
    ],
)
def test_the_public_labels_are_read_whole(data, name, kind, count, responses):
    labels = read_labels(data / "text" / f"{name}.jsonl")
    assert (labels.kind, len(labels.rows), {len(label.responses) for label in labels.rows}) == (
        kind,
        count,
        {responses},
    )
