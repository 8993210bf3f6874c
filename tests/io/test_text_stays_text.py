"""Users' text is never a terminal's command, nor a spreadsheet's formula."""

import csv
import json
import re
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from playout import InputError
from playout.domains.mouselab.pictures import draw_comparison
from playout.errors import printable
from playout.io.tables import read_table, write_table
from playout.io.terminal import progress
from tests.readers import DOCUMENTS, GRID, TABLES, saved

TRICK = "\x1b]0;x\x07\x9b2J\u202e[bold]{x}"
SHOWN = r"\x1b]0;x\x07\x9b2J\u202e[bold]{x}"


@given(st.text(st.characters() | st.characters(categories=["Cc", "Cs"])))
def test_printable_text_has_no_controls_but_newlines_and_tabs(text):
    assert not re.search("[\0-\x08\x0b-\x1f\x7f-\x9f]", printable(text).encode().decode())


def test_errors_and_logs_spell_out_controls_for_a_python_program_too(caplog):
    graph = {"0": {"up": [0, TRICK]}, TRICK: {"up": [5, "2"]}, "2": {}}
    with pytest.raises(InputError, match=re.escape(f"node {SHOWN} has no prior")):
        DOCUMENTS["env.json"][0](saved("a.json", json.dumps({"graph": graph, "nodes": {}})))
    assert f"as from node {SHOWN};" in caplog.messages[0]
    TABLES["prompts"][0](saved(f"{TRICK}.txt", "é".encode("cp1252")))
    assert caplog.messages[1].startswith(f"{SHOWN}.txt is not UTF-8")


def test_a_drawing_and_an_error_spell_out_controls(cli):
    run = Path(__file__).parents[1] / "stored" / "0.1-maze"
    saved("a.jsonl", json.dumps({"name": TRICK, "grid": GRID, "instruction": [1]}))
    assert cli("sample", run, "--problems", "a.jsonl").out.startswith(f"{SHOWN}: ")
    assert (
        f"error: {SHOWN}.csv: no such file" in cli("sample", run, "--problems", f"{TRICK}.csv", status=2).err
    )


def test_a_picture_shows_a_nodes_name_as_text():
    name = TRICK + r"$\nothing$"
    env = {"graph": {"0": {"up": [0, name]}, name: {}}, "levels": [{"sd": 1}]}
    env = DOCUMENTS["env.json"][0](saved("a.json", json.dumps(env)))
    table = pl.DataFrame(np.zeros((1, 5)), ["x", "people", "low", "high", "policy"])
    tables = dict.fromkeys(["node", "depth", "clicks", "value"], table)
    draw_comparison(Path("a.svg"), env, f"Policy: {name}", tables)
    assert Path("a.svg").read_text().count(SHOWN) == 3


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_its_label_and_status_as_they_are(terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setenv("COLUMNS", "200")
    with progress(TRICK, 1) as advance:
        advance(1, TRICK)
    last = re.findall(r"[^\r\n]*1/1.*", capsys.readouterr().err)[-1]
    assert last.count(SHOWN) == 2


@pytest.mark.parametrize("kind", [pl.String, pl.Categorical])
@given(texts=st.lists(st.text("=+-@\t,;'\" a", min_size=1), min_size=2, max_size=3), tabs=st.booleans())
@settings(max_examples=30)
def test_no_header_or_cell_starts_a_formula_whichever_delimiters_split_it(kind, texts, tabs):
    name, *cells = texts
    path, frame = (
        Path("a.tsv" if tabs else "a.csv"),
        pl.DataFrame({name + "x": pl.Series(cells, dtype=kind), "n": 1}),
    )
    write_table(path, frame)
    lines = re.sub("[\t;]", ",", path.read_text()).splitlines()
    assert not [cell for row in csv.reader(lines) for cell in row if cell.startswith(tuple("=+-@"))]
    assert read_table(path, ["n"]).restored(typed=True).to_dict(as_series=False) == frame.to_dict(
        as_series=False
    )
