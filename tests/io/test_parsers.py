"""The parsers that we wrote agree with the libraries' own, and damage ends in nothing but an InputError."""

import io
import json
import pickle
from collections import OrderedDict
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from playout import InputError
from playout.domains.gym.config import GymConfig
from playout.domains.mouselab.beliefs import belief_texts, parse_belief
from playout.io import json_text, limits
from playout.io.pickles import load_pickle
from playout.io.settings import read_config, to_toml
from playout.io.tables import read_table, write_table
from tests.readers import DOCUMENTS, ENV, TABLES, saved

TEXT = st.text("\"'\\[]{},.# \né😀", max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda parts: st.lists(parts, max_size=3) | st.dictionaries(TEXT, parts, max_size=3),
    max_leaves=8,
)


@given(values=st.lists(VALUES, max_size=4), indent=st.sampled_from([None, 1]), data=st.data())
def test_an_array_read_in_parts_is_the_array_read_whole(values, indent, data):
    text = json.dumps(values, indent=indent)
    if data.draw(st.booleans()):
        cut = data.draw(st.integers(1, len(text) - 1))
        text = text[:cut] + text[cut + 1 :]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_text, "_CHUNK", data.draw(st.integers(1, 40)))
        found = json_text.read_records(Path("a.json"), io.StringIO(text))[1]
        try:
            expected = json.loads(text)
        except json.JSONDecodeError as error:
            with pytest.raises(InputError, match=rf"line {error.lineno}: .* column {error.colno}\)"):
                list(found)
        else:
            assert list(found) == list(enumerate(expected, 1))


@given(value=VALUES)
def test_a_cell_reads_back_from_json_and_from_python(value):
    assert (
        json_text.parse_cell(json.dumps(value), "a") == value == json_text.parse_cell(repr([value]), "a")[0]
    )


@given(text=TEXT, steps=st.integers(1, 2**62))
def test_settings_read_back_whatever_their_text_holds(text, steps):
    config = GymConfig(env_id=text * 150, steps=steps)
    assert GymConfig(**read_config(saved("a.toml", to_toml(vars(config))), GymConfig)) == config


@given(outcomes=st.lists(st.integers(-1, 1), min_size=2, max_size=2))
def test_a_belief_reads_back(outcomes):
    belief = [0, *outcomes, 0]
    assert parse_belief(ENV, belief_texts(ENV, np.array([belief]))[0]) == belief


def unpickled(content):
    return load_pickle(io.BytesIO(content), "a.pkl", limits.Size(10**6, "bytes"))


@given(
    value=VALUES,
    protocol=st.integers(0, 5),
    dtype=st.sampled_from(["<f4", ">i8", "u1", "?", "O"]),
    shape=st.lists(st.integers(0, 3), max_size=3),
    order=st.sampled_from("CF"),
)
def test_a_pickle_reads_back(value, protocol, dtype, shape, order):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype, order=order)
    found = unpickled(pickle.dumps(OrderedDict(a=[value, np.int8(3)], b=(array, array)), protocol))
    assert found["a"] == [value, 3]
    assert [(part.shape, part.tolist()) for part in found["b"]] == [(array.shape, array.tolist())] * 2


@given(protocol=st.sampled_from([0, 2, 5]), place=st.integers(0, 400), new=st.binary(max_size=4))
def test_a_damaged_pickle_gives_data_or_an_input_error(protocol, place, new):
    content = pickle.dumps({"a": np.array([np.ones(2), None], object)}, protocol)
    try:
        unpickled(content[:place] + new + content[place + 1 :])
    except InputError as error:
        assert str(error).startswith("a.pkl")  # noqa: PT017


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"cnumpy\ndtype\n}Va\nNsb.", "sets the state of something that is no array"),
        (b"cnumpy\ndtype\n.", "a function or a class"),
        (b"(ios\ngetcwd\n.", "damaged or something else"),
        (b"\x96" + (2**40).to_bytes(8, "little"), "cut short"),
        (pickle.dumps(np.empty((10**9, 0))), "over 1,000,000 bytes"),
        (pickle.dumps(np.zeros(1, "i4,O")), "where numbers were expected"),
    ],
    ids=range(6),
)
def test_a_pickle_can_call_change_and_allocate_nothing_of_its_choosing(content, message):
    with pytest.raises(InputError, match=message):
        unpickled(content)


@pytest.mark.parametrize(
    ("reader", "name", "content", "message"),
    [
        (TABLES["trials"], "a.csv", f"stateRewards\n[0x{'f' * 5000}]", "should be JSON or a Python literal"),
        (TABLES["trials"], "a.csv", "stateRewards\n['\\ud800']", "half of a UTF-16"),
        (TABLES["prompts"], "a.jsonl", '{"prompt": "a", "\\ud800": 1}', "half of a UTF-16"),
        (
            TABLES["prompts"],
            "a.jsonl",
            '{"prompt": [{"role": "a", "content": "\\ud800"}]}',
            "half of a UTF-16",
        ),
        (DOCUMENTS["env.json"], "a.json", '{"initial": "\\uD800"}', "half of a UTF-16"),
        (DOCUMENTS["env.json"], "a.json", "9" * 5000, "thousands of digits"),
        (DOCUMENTS["config.toml"], "a.toml", f"steps = 0x{'f' * 5000}", "steps is too large"),
        (DOCUMENTS["config.toml"], "a.toml", f"format = 0x{'f' * 5000}", "thousands of digits"),
        (DOCUMENTS["config.toml"], "a.toml", "stop-at = 1\nstop_at = 2", "set twice"),
        (DOCUMENTS["scorer.json"], "a.json", '{"weights": [1, NaN]}', r"weights\[1\]: .* found nan"),
    ],
    ids=range(10),
)
def test_a_value_that_python_cannot_carry_further_is_refused(reader, name, content, message):
    with pytest.raises(InputError, match=message):
        reader[0](saved(name, content))


@pytest.mark.parametrize("ending", ["csv", "jsonl", "parquet"])
def test_a_header_is_never_a_pattern(ending):
    frame = pl.DataFrame({"*": ["x"], "^a.*$": ["y"], "ab": ["z"]})
    write_table(Path(f"a.{ending}"), frame)
    assert read_table(Path(f"a.{ending}")).restored(typed=True).equals(frame)


@pytest.mark.parametrize("reader", TABLES)
def test_a_parquet_column_of_any_type_gives_a_result_or_an_input_error(reader):
    read, header, row, _ = TABLES[reader]
    clean = pl.DataFrame([dict(zip(header, row, strict=True))], strict=False)
    odd = [
        None,
        b"\xff",
        date(2020, 1, 1),
        timedelta(1),
        Decimal("1.5"),
        {"a": 1},
        [date(2020, 1, 1)],
        [],
        [None],
    ]
    for name in header:
        for cell in odd:
            clean.with_columns(pl.Series(name, [cell])).write_parquet("a.parquet")
            try:
                read(Path("a.parquet"))
            except InputError as error:
                assert "a.parquet" in str(error)  # noqa: PT017
