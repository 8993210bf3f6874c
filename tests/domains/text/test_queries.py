from pathlib import Path

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from playout import InputError
from playout.domains.text.data.prompts import Prompt, read_prompts, write_prompts
from playout.domains.text.data.queries import PromptFormat
from playout.domains.text.data.splits import hold_out
from tests.tiny_text import TEMPLATE, WORDS, tokenizer, write_rows

TOKENIZER = tokenizer(chat_template=TEMPLATE)
CHAT = [
    {"role": "user", "content": " cat"},
    {"role": "assistant", "content": " dog"},
    {"role": "user", "content": " ran"},
]


def seen(texts, using=TOKENIZER, **form):
    """For each query: its place, what the policy sees, and what the reward sees."""
    queries = PromptFormat(**form).encode([Prompt(text, {}) for text in texts], using)
    return [(query.row, using.decode(query.tokens), query.text) for query in queries]


def test_a_query_is_whole_sentences_from_after_the_first(caplog):
    texts = [" cat. dog ran. the. cat ran.", " the cat", " the cat.", " cat. the dog ran the cat ran."]
    assert seen(texts, start_text=".", end_text=".", query_length=6) == [
        (0, " dog ran. the.", " dog ran. the."),
        (2, " the cat.", " the cat."),  # its only start token is its last
    ]
    assert "1 of 4 prompts were skipped, having no token '.' to start after" in caplog.text
    assert "1 of 4 prompts were skipped, having no token '.' to end on" in caplog.text
    assert "1 of 4 prompts were cut to their first 6 tokens" in caplog.text


def test_only_the_policy_sees_the_prefix_and_suffix_and_they_are_never_cut():
    frame = {"prefix": " good\n", "suffix": "\n bad"}
    assert seen([" the cat ran"], query_length=2, **frame) == [(0, " good\n the cat\n bad", " the cat")]
    assert seen([" the cat ran"], room=5, **frame) == [(0, " good\n the\n bad", " the")]


def test_a_tokenisers_opening_token_comes_first_and_counts():
    opening = tokenizer(opens=True)
    assert seen([" cat. dog ran"], opening, start_text=".", prefix=" the", query_length=2) == [
        (0, "<end> the dog", " dog")
    ]


def test_conversations_go_through_the_template_and_plain_text_on_request():
    assert seen([CHAT, " cat"], suffix=".") == [
        (
            0,
            "<user> cat<end><assistant> dog<end><user> ran.<end><assistant>",
            "user:  cat\n\nassistant:  dog\n\nuser:  ran",
        ),
        (1, " cat.", " cat"),
    ]
    assert seen([" cat ran"], chat=True, query_length=1) == [(0, "<user> cat<end><assistant>", " cat")]
    assert seen([CHAT], room=4)[0][1] == "<user> ran<end><assistant>"


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"start_text": " the cat"}, "start_text should be one token, but ' the cat' is 2"),
        ({"end_text": "."}, "all 1 prompts were skipped, having no token '.' to end on"),
        ({"prefix": " the cat ran", "room": 2}, "prefix and suffix alone exceed"),
        ({"chat": True}, "has no chat template"),
    ],
)
def test_a_framing_that_cannot_work_is_refused(form, message):
    with pytest.raises(InputError, match=message):
        seen([" cat"], tokenizer(), **form)


@given(st.lists(st.sampled_from(WORDS[2:4] + WORDS[5:11]), max_size=20), st.integers(1, 12))
def test_a_query_is_a_stretch_of_its_prompt_that_fits(words, length):
    text = "".join(words)
    found = PromptFormat(start_text="\n", end_text=".", query_length=length).encode(
        [Prompt(text, {}), Prompt("\n.", {})], TOKENIZER, quiet=True
    )
    for query in found[:-1]:
        assert text.partition("\n")[2].startswith(query.text) or text.startswith(query.text)
        assert query.text.endswith(".")
        assert len(query.tokens) <= length


def test_other_columns_keep_their_types_through_a_runs_own_copy():
    rows = [
        {"Prompt": CHAT, "id": "007", "n": 5, "tests": [1, 2]},
        {"Prompt": "[1]", "id": "8", "n": None, "tests": []},
    ]
    expected = [Prompt(row.pop("Prompt"), row) for row in map(dict, rows)]
    assert read_prompts(write_rows("a.jsonl", rows)) == expected
    write_prompts(Path("b.jsonl"), expected)
    assert read_prompts(Path("b.jsonl")) == expected
    pl.DataFrame(rows[:1]).write_parquet("a.parquet")
    assert read_prompts(Path("a.parquet")) == expected[:1]


@given(st.lists(st.integers(0, 30), min_size=10, max_size=300).filter(lambda keys: len(set(keys)) >= 10))
def test_splits_lose_nothing_and_share_no_key(keys):
    splits = hold_out(keys, lambda key: key, {"test": 20, "dev": 5})
    assert sorted(key for split in splits.values() for key in split) == sorted(keys)
    assert sum(len(set(split)) for split in splits.values()) == len(set(keys))
    assert all(splits.values())
