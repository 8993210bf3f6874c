"""What a model is shown, against `apply_chat_template` with real families' templates, which TRL ships."""

import datetime
import importlib.util
import json
import re
from functools import cache
from pathlib import Path

import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from playout import InputError
from playout.domains.text import TextSampleConfig, sample
from playout.domains.text.data.labels import Label
from playout.domains.text.data.prompts import Prompt, read_prompts, write_prompts
from playout.domains.text.data.queries import PromptFormat
from playout.domains.text.data.template import Template
from playout.domains.text.inputs import _template
from playout.domains.text.offline.examples import Encoder, as_episodes
from playout.domains.text.task import notes
from playout.domains.text.tools import CallReader, Tools, tool_call
from playout.io.objects import Given
from tests.tiny_text import TEMPLATE, WORDS, save_model, tokenizer, write_rows

ENDS = {
    "chatml": "</s>",
    "smollm2": "<|im_end|>",
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "qwen3_coder": "<|im_end|>",
    "llama3_2": "<|eot_id|>",
    "gemma3": "<end_of_turn>",
    "mistral": "</s>",
    "phi3_5": "<|end|>",
}
WITH_TOOLS = ["chatml", "qwen2_5", "qwen3", "qwen3_coder", "llama3_2"]


def said(*contents, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def tide(port: str) -> str:
    """Height of the tide.

    Args:
        port: Where.
    """
    return "4.1 m"


TOOLS = Tools(Given.of([tide]))
CALL = {"role": "assistant", "content": None, "tool_calls": [tool_call("tide", {"port": "Leith"})]}
CALLING = [*said("How high?"), CALL, {"role": "tool", "name": "tide", "content": "4.1 m"}]


@cache
def family(name):
    """A token for each byte, and for the template's special ones. It puts <s> before plain text."""
    shipped = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    source = _template(name if name == "chatml" else str(shipped / f"{name}.jinja"))
    core = Tokenizer(
        models.BPE({x: n for n, x in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", *sorted({*re.findall(r"<\|\w+\|>|<\w+_of_turn>", source)})])
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=source
    )


def shown(row, using, **form):
    """By way of a run's own copy of the prompts."""
    write_prompts(Path("copy.jsonl"), read_prompts(write_rows("a.jsonl", [row])))
    [query] = PromptFormat(**form).encode(read_prompts(Path("copy.jsonl"), "prompt"), using)
    return query


def expected(using, messages, **options):
    options = options if "continue_final_message" in options else {"add_generation_prompt": True} | options
    return using.apply_chat_template(messages, return_dict=False, **options)


@pytest.mark.parametrize("name", ENDS)
def test_a_prompt_has_exactly_the_ids_that_the_template_gives(name):
    using, chat = family(name), said("Hi", "Hello", "Name a river.", system="Be brief.")
    parts = [
        *chat[:-1],
        {"role": "user", "content": [{"type": "text", "text": x} for x in ("Name a ", "river.")]},
    ]
    assert (
        shown({"messages": chat}, using).tokens
        == expected(using, chat)
        == shown({"messages": parts}, using).tokens
    )
    assert shown({"prompt": "Hi"}, using, chat=True).tokens == expected(using, said("Hi"))

    answered = shown({"messages": said("2 + 5?", "It is 7.")}, using)
    assert (answered.tokens, answered.prompt.columns["answer"]) == (
        expected(using, said("2 + 5?")),
        "It is 7.",
    )
    prefill = said("A colour?", '{"colour": "')
    assert shown({"prompt": prefill}, using).tokens == expected(using, prefill, continue_final_message=True)
    assert using.decode([Template(using).end_of_turn]) == ENDS[name]


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_tools_and_calls_reach_the_template_and_a_call_is_read_back(name):
    using = family(name)
    messages = [x | {"content": x["content"] or ""} for x in CALLING]
    found = shown({"messages": CALLING, "tools": TOOLS.schemas}, using).tokens
    assert found == expected(using, messages, tools=[tide])
    assert "Leith" in using.decode(found)

    template = Template(using)
    [example] = Encoder(template, [template.end_of_turn], 10**4).examples(Label(CALLING[:1], ([CALL],), 0))
    reader, start = CallReader(template, TOOLS, [template.end_of_turn]), example.learned[0].start
    assert reader.read(example.tokens[:start], example.tokens[start:])["tool_calls"] == CALL["tool_calls"]
    assert "tool_calls" not in reader.read([], template.tokens('The "name" is {"port": 1}'))


def test_a_template_that_drops_tools_is_not_left_to_do_so_quietly(caplog):
    using, row = family("smollm2"), {"messages": CALLING, "tools": TOOLS.schemas}
    assert shown(row, using).tokens == expected(using, [x | {"content": x["content"] or ""} for x in CALLING])
    assert "chat template leaves out" in caplog.text
    with pytest.raises(InputError, match="--chat-template"):
        CallReader(Template(using), TOOLS, [])
    with pytest.raises(InputError, match="--chat-template"):
        Encoder(Template(using), [], 999).examples(Label(CALLING[:1], ([CALL],), 0))


def test_keywords_reach_the_template():
    using, keywords = family("qwen3"), {"enable_thinking": False}
    found = shown({"messages": said("Hi"), "chat_template_kwargs": keywords}, using).tokens
    assert found == expected(using, said("Hi"), **keywords) != expected(using, said("Hi"))


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_calls_and_tools_survive_every_format(form):
    rows = [{"messages": CALLING, "tools": TOOLS.schemas}, {"messages": said("Hi"), "tools": None}]
    if form == "csv":
        pl.DataFrame([{key: x and json.dumps(x) for key, x in row.items()} for row in rows]).write_csv(
            "a.csv"
        )
    else:
        pl.read_ndjson(write_rows("b.jsonl", rows)).write_parquet("a.parquet")
    assert read_prompts(Path(f"a.{form}")) == read_prompts(write_rows("a.jsonl", rows))


def test_an_image_is_refused_by_name():
    with pytest.raises(InputError, match="line 1: messages has a part of the type 'image_url'"):
        shown({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, None)


def test_a_run_fixes_the_date_that_a_template_writes(tune):
    using = family("llama3_2")
    assert shown({"messages": said("Hi")}, using, date="2020-02-09").tokens == expected(
        using, said("Hi"), date_string="09 Feb 2020"
    )
    tune(chat=True, steps=1)
    assert re.search(r'template_date = "(.*)"', Path("run/config.toml").read_text())[1] >= str(
        datetime.date.today() - datetime.timedelta(1)
    )


def test_no_opening_token_comes_twice():
    using = family("llama3_2")
    assert (
        shown({"prompt": "<s>Hi"}, using).tokens
        == shown({"prompt": "Hi"}, using).tokens
        == using("Hi").input_ids
    )


@given(st.lists(st.text("ab", min_size=1, max_size=30), min_size=1, max_size=9), st.integers(80, 300))
def test_a_long_conversation_loses_the_fewest_whole_turns_and_keeps_its_system_message(texts, length):
    using, texts = family("chatml"), texts if len(texts) % 2 else texts[:-1]
    endings = [expected(using, said(*texts[n:], system="S")) for n in range(0, len(texts), 2)]
    for form in ({"query_length": length}, {"room": length}):
        [query] = PromptFormat(**form).encode([Prompt(said(*texts, system="S"), {})], using, quiet=True)
        assert query.tokens == next(tokens for tokens in endings if len(tokens) <= length)


def test_a_last_turn_that_is_too_long_loses_its_end_and_not_the_template():
    using = family("chatml")
    fitting = expected(using, said("abc", system="S"))
    assert shown({"messages": said("abcdefgh", system="S")}, using, room=len(fitting)).tokens == fitting
    with pytest.raises(InputError, match="not even their last turn fits"):
        shown({"messages": said("abc", system="S")}, using, room=5)


@pytest.mark.parametrize("name", ENDS)
def test_sft_learns_each_reply_with_its_end_of_turn_and_nothing_else(name):
    using, chat = family(name), said("Hi", "Hello", "A river?", "The Tay", system="Be brief.")
    template = Template(using)
    examples = Encoder(template, [template.end_of_turn], 999).examples(Label(chat[:2], (chat[2:],), 0))
    episodes = as_episodes([[x] for x in examples], torch.device("cpu"))
    learned = using.decode(episodes.flatten(episodes.actions)).replace("<think>\n\n</think>\n\n", "")
    assert (
        learned.replace(" Hello", "Hello").replace(" The", "The") == f"Hello{ENDS[name]}The Tay{ENDS[name]}"
    )
    last = episodes.actions[-1][episodes.valid[-1]].tolist()
    whole = episodes.problems[-1].tokens + notes(episodes)[-1].spliced(last)[0]
    assert whole == expected(using, chat, add_generation_prompt=False)[: len(whole)]
    assert len(examples) == 1 or name in ("qwen3", "mistral")  # which rewrite their earlier turns


def test_a_chat_prompt_stops_and_has_room_unless_told_otherwise(tune, model, caplog):
    Path("prompts.txt").write_text(" cat\n dog")

    def lengths(name, **settings):
        table = sample(TextSampleConfig(model=name, prompts=Path("prompts.txt"), nsamples=64, **settings))
        return {len(x) if x[-1] else 0 for x in table["actions"].to_list()} - {0}, min(
            map(len, table["actions"])
        )

    assert lengths(model) == ({24}, 24)
    assert lengths(model, chat=True) == ({16}, 1)  # half its room
    assert lengths(model, chat=True, stop_at_eos=False, response_length=5) == ({5}, 5)
    caplog.clear()
    run = tune(chat=True, response_length=3)
    assert "were cut off at 3 tokens" in caplog.text
    assert 0.25 < run.evaluate(samples_per_problem=16).metrics["cut_off"] < 1
    assert lengths("run") == ({3}, 1)


def test_a_reward_sees_no_special_tokens(tune):
    seen = []
    run = tune(reward=lambda queries, responses: seen.extend(responses) or [0] * len(responses))
    assert "<end>" in "".join(run.sample(nsamples=40)["response"])
    assert "<end>" not in "".join(seen)


def test_a_token_that_the_model_lacks_is_named_with_its_line():
    save_model("model")
    tokenizer([*WORDS, " owl"], chat_template=TEMPLATE).save_pretrained("model")
    Path("a.txt").write_text(" cat\n\n the owl")
    with pytest.raises(InputError, match=r"a\.txt, line 3 has the token ' owl', number 13"):
        sample(TextSampleConfig(model="model", prompts=Path("a.txt")))
