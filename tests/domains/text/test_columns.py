"""Which column holds the prompts, and what the others keep."""

import json
import logging
from pathlib import Path

import polars as pl
import pytest

import playout
from playout import InputError
from playout.domains.text.data.labels import Label, read_labels
from playout.domains.text.data.prompts import Prompt, read_prompts, write_prompts
from tests.readers import CHAT, saved
from tests.tiny_text import PROMPTS, save_model, write_rows

PAIR = {"chosen": " good", "rejected": " bad"}


@pytest.mark.parametrize("name", ["prompt", "query", "Question", "instruction", "problem"])
def test_the_usual_names_are_taken_and_said(name, caplog):
    path = write_rows("a.jsonl", [{"id": 1, name: "Is 0 even?", **PAIR}])
    with caplog.at_level(logging.INFO):
        assert read_prompts(path) == [Prompt("Is 0 even?", {"id": 1, **PAIR})]
        assert read_labels(path).rows == [Label("Is 0 even?", (" good", " bad"), 0)]
    said = f"a.jsonl: the prompts are in the column '{name}'. The model does not see ['id'"
    assert [message[: len(said) + 1] for message in caplog.messages] == [f"{said},", f"{said}]"]


def test_a_rival_column_is_a_warning_until_one_is_chosen(caplog):
    path = saved("a.csv", "query,text\nWho built the pier?,A local firm.\n")
    assert read_prompts(path, "Text") == [Prompt("A local firm.", {"query": "Who built the pier?"})]
    assert "WARNING" not in caplog.text
    assert read_prompts(path)[0].text == "Who built the pier?"
    assert "does not see ['text']; to take one of those, give --prompt-column" in caplog.text
    with pytest.raises(InputError, match="expected a column named 'ask'"):
        read_prompts(path, "ask")


def test_labels_with_no_usual_name_say_that_they_have_no_prompts(caplog):
    path = write_rows("a.jsonl", [{"problem": 7, "ask": "Well?", **PAIR}])
    assert read_labels(path).rows[0].prompt == ""
    assert "no column has prompts. The model does not see ['problem', 'ask']" in caplog.text
    assert read_labels(path, column="ask").rows[0].prompt == "Well?"


def test_pairs_that_repeat_their_prompt_have_it_once():
    path = write_rows("a.jsonl", [{"question": "Well?", "chosen": "Well? Yes", "rejected": "Well? No"}])
    assert read_labels(path).rows == [Label("Well?", (" Yes", " No"), 0)]


def test_a_lone_column_is_the_prompts(caplog):
    path = saved("a.csv", "Prompts\nThe harbour was\nA good soup needs\n")
    assert read_prompts(path) == [Prompt("The harbour was", {}), Prompt("A good soup needs", {})]
    assert "'Prompts' is taken as the header" in caplog.text


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
def test_json_lines_are_read_as_such_under_another_name(name):
    path = write_rows(name, [{"prompt": "The harbour was", **PAIR}])
    assert read_prompts(path) == [Prompt("The harbour was", PAIR)]
    assert read_labels(path).rows == [Label("The harbour was", (" good", " bad"), 0)]


def test_lines_of_json_with_other_keys_stay_prompts_with_a_warning(caplog):
    path = write_rows("a.txt", [{"ask": "Well?"}])
    assert read_prompts(path)[0].text == '{"ask": "Well?"}'
    assert "give --prompt-column" in caplog.text
    assert read_prompts(path, "ask")[0].text == "Well?"


def test_each_cell_of_a_mixed_column_keeps_its_type(monkeypatch):
    monkeypatch.setattr("playout.io.tables.files._RECORDS", 2)
    answers = [4, 0.5, "4", True, None, "true", [4], "[4]", {"a": 1}, ""]
    texts = [CHAT, *"abcdefghi"]
    path = write_rows("a.jsonl", [{"prompt": x, "answer": y} for x, y in zip(texts, answers, strict=True)])
    write_prompts(Path("kept.jsonl"), read_prompts(path))
    assert Path("kept.jsonl").read_text() == path.read_text()


def test_a_parquet_map_is_a_dict():
    pl.DataFrame(
        {"prompt": ["a"], "facts": pl.Series([{"k": 1}], dtype=pl.Map(pl.String, pl.Int64))}
    ).write_parquet("a.parquet")
    assert read_prompts(Path("a.parquet")) == [Prompt("a", {"facts": {"k": 1}})]


def test_the_flag_reaches_every_command(cli):
    model, flag = save_model(Path("model")), ("--prompt-column", "ask")
    write_rows("a.jsonl", [{"prompt": " cat", "ask": text, "other": " dog", **PAIR} for text in PROMPTS[:3]])
    short = ("--model", model, "--response-length", 2, "--steps", 1, *flag)
    cli("text", "reward", "a.jsonl", *short, "--normalize-samples", 2, "--out", "reward")
    assert json.loads(Path("reward/data/train.jsonl").read_text().split("\n")[0])["query"] in PROMPTS
    assert "column 'other'" in cli("eval", "reward", "--problems", "a.jsonl", "--prompt-column", "other").err
    cli("text", "train", "--prompts", "a.jsonl", "--reward", "reward", *short, "--out", "run")
    run = playout.load("run")
    assert sorted(run.sample()["query"]) == sorted(PROMPTS[:3])
    assert run.sample(problems="a.jsonl")["query"].to_list() == PROMPTS[:3]
    assert run.sample(problems="a.jsonl", prompt_column="other")["query"].to_list() == [" dog"] * 3
    printed = cli(
        "text", "sample", model, "--prompts", "a.jsonl", *flag, "--response-length", 2, "--json"
    ).out
    assert [row["query"] for row in json.loads(printed)["samples"]] == PROMPTS[:3]
