"""Tiny random models over a vocabulary of a few words, and rewards for them."""

import json
import os
from pathlib import Path

import polars as pl
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from playout.core.backend import seeded_globals

WORDS = [
    "<end>",
    "?",
    ".",
    "\n",
    " ",
    " good",
    " bad",
    " cat",
    " dog",
    " the",
    " ran",
    "<user>",
    "<assistant>",
]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
PROMPTS = [f" the{a}{b}." for a in WORDS[7:11] for b in WORDS[5:11]]


def tokenizer(words=WORDS, *, opens=False, **more):
    """Its pad token is its end token, as is usual for a causal model."""
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"<\w+>| ?\w+|[\s\S]"), "isolated")
    core.decoder = decoders.Fuse()
    if opens:
        core.post_processor = processors.TemplateProcessing(
            "<end> $A", special_tokens=[("<end>", words.index("<end>"))]
        )
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<end>", **more)


def save_model(folder, family="gpt2", loader=AutoModelForCausalLM, words=WORDS, chat=False, **settings):
    end = words.index("<end>")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    usual = {
        "max_position_embeddings": 32,
        "bos_token_id": end,
        "eos_token_id": end,
        "initializer_range": 0.2,
    }
    with seeded_globals(0):
        config = AutoConfig.for_model(family, vocab_size=len(words), **sizes, **usual | settings)
        loader.from_config(config).save_pretrained(folder)
    tokenizer(words, chat_template=TEMPLATE if chat else None).save_pretrained(folder)
    return str(folder)


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(name)


def logged(run, name):
    return pl.read_ndjson(Path(run, "metrics.jsonl"))[name].drop_nulls().to_list()


def goodness(queries, responses):
    return [response.count("good") - response.count("bad") for response in responses]


def constant(queries, responses):
    return [1.0] * len(responses)


def blankness(queries, responses):
    return [-len(response.strip()) / 4 for response in responses]


def matches(queries, responses, answer, weight):
    return [w * response.count(a) for response, a, w in zip(responses, answer, weight, strict=True)]


def fragile(queries, responses):
    """Once the run has a second checkpoint, it fails as FAULT says on any response with a dog."""
    if (fault := os.environ.get("FAULT")) and len([*Path("run/checkpoints").glob("step-*")]) > 1:
        if fault == "raise":
            return [1 / ("dog" not in response) for response in responses]
        return [json.loads(fault) if "dog" in response else 0 for response in responses]
    return goodness(queries, responses)


def asks_twice(messages):
    """An environment that pays for each good, and leaves a mark of each turn that it answers."""
    with Path("turns.txt").open("a") as file:
        file.write(".")
    return " cat ran" if len(messages) < 3 else None, messages[-1]["content"].count("good")
