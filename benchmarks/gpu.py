"""The language-model tests and GRPO's speed on a GPU, in under ten minutes and with no network.

    python benchmarks/gpu.py [--tiny]

The models are random Llamas in the shapes of Qwen2.5, in bfloat16. An update has 32 prompts of 128 tokens,
with 8 replies of up to 256 to each. The most telling measurements come first, and those that time does not
allow are reported as such. The 7B model needs 15 GB of disk. `--tiny` tries the script itself on any device.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing import TimeoutError, get_context
from pathlib import Path
from typing import Any, NamedTuple

import _text_peers as peers
import _text_playout as ours
import torch
from _chat import Conversation, Work, rate
from _timing import print_table
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

SECONDS = 570
TESTS = [f"tests/domains/text/test_{name}.py" for name in ("policy", "sampler", "models")]
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


class Shape(NamedTuple):
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    vocabulary: int
    trl_rows: int
    """TRL's micro-batch: by arithmetic, the most that fit in 80 GB without activation checkpointing."""
    limit: float
    """The milliseconds in which an H100 reads the weights and the KV cache of a step of 256 rows."""


SHAPES = {
    "0.5B": Shape(24, 896, 4864, 14, 2, 151_936, 32, 0.6),
    "1.5B": Shape(28, 1536, 8960, 12, 2, 151_936, 16, 1.7),
    "7B": Shape(28, 3584, 18_944, 28, 4, 152_064, 8, 6.0),
}
TINY = {"tiny": Shape(2, 32, 64, 4, 2, 500, 4, float("nan"))}


def word(number: int) -> str:
    """With a share of vowels that varies, since that is the reward."""
    return str(number).translate(str.maketrans("0123456789", "aeioubcdfg"))


def save_model(work: Work, shape: Shape) -> None:
    config = LlamaConfig(
        num_hidden_layers=shape.layers,
        hidden_size=shape.width,
        intermediate_size=shape.inner,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        vocab_size=shape.vocabulary,
        tie_word_embeddings=shape.width < 2048,
        eos_token_id=0,
    )
    with torch.device(work.device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(work.model)
    words = Tokenizer(models.WordLevel({"<end>": 0} | {word(n): n for n in range(1, shape.vocabulary)}, "e"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": "<end>", "pad_token": "<end>", "chat_template": TEMPLATE}
    PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(work.model)


def prompts(work: Work, shape: Shape, updates: int) -> list[Conversation]:
    rng = random.Random(0)
    texts = (
        rng.choices(range(1, shape.vocabulary), k=work.prompt_length) for _ in range(updates * work.prompts)
    )
    return [[{"role": "user", "content": " ".join(map(word, text))}] for text in texts]


def playout(work: Work, shape: Shape) -> dict[str, float]:
    """A decoding step is what a reply's later tokens add to the time of its first."""
    with ours.learner(work, prompts(work, shape, 3)) as (collector, algorithm):
        speed, seconds = rate(ours.turns(work, collector, algorithm)), []
        for horizon in (work.reply_length, 1):
            sampling = replace(collector, task=replace(collector.task, horizon=horizon), reward=None)
            seconds.append(min(turn.seconds for turn in ours.turns(work, sampling)))
    step = 1e3 * (seconds[0] - seconds[1]) / (work.reply_length - 1)
    return {"speed": speed, "step": step, "peak": torch.cuda.max_memory_reserved() / 1e9}


def trl(work: Work, shape: Shape) -> dict[str, float]:
    options = {"use_transformers_continuous_batching": True}
    return {"trl": rate(peers.trl(work, prompts(work, shape, 2), shape.trl_rows, **options))}


def alone(deadline: float, function: Callable, *arguments: object) -> Any:
    """In a new process, which gives the GPU's memory back. A failure is reported, and the script goes on."""
    with get_context("spawn").Pool(1) as pool:
        try:
            found = pool.apply_async(function, arguments).get(max(deadline - time.monotonic(), 0)) or {}
        except Exception as error:
            reason = "no time was left" if isinstance(error, TimeoutError) else repr(error)
            print(f"{function.__name__} failed: {reason}", error.__cause__ or "", flush=True)
            return {"failed": True}
    print(function.__name__, found, flush=True)
    return found


def row(name: str, shape: Shape, found: dict[str, float]) -> list[str]:
    speed, peer, step, peak = (found.get(key, float("nan")) for key in ("speed", "trl", "step", "peak"))
    times = [f"{step:.1f}", f"{step / shape.limit:.1f}×"]
    return [name, f"{speed:,.0f}", f"{peer:,.0f}", f"{speed / peer:.1f}×", *times, f"{peak:.1f}"]


def main(tiny: bool) -> int:
    if not (gpu := torch.cuda.is_available()) and not tiny:
        print("Skipped: there is no GPU. With --tiny, the script tries itself on the CPU.")
        return 0
    os.environ["HF_HUB_OFFLINE"] = "1"
    deadline, shapes = time.monotonic() + SECONDS, TINY if tiny else SHAPES
    line = [sys.executable, "-m", "pytest", "-q", "--tb=short", *TESTS, *["-k", "bfloat16_the"] * tiny]
    try:
        failed = subprocess.run(line, cwd=Path(__file__).parents[1], timeout=SECONDS / 3).returncode != 0
    except subprocess.TimeoutExpired:
        failed = True

    sizes = (
        {"prompts": 2, "prompt_length": 8, "reply_length": 16}
        if tiny
        else {"prompts": 32, "reply_length": 256}
    )
    usual = Work(dtype="bfloat16", device="cuda" if gpu else "cpu", **sizes)
    found: dict[str, dict[str, float]] = {name: {} for name in shapes}
    with tempfile.TemporaryDirectory() as folder:
        for functions in ((save_model, playout), (trl,)):
            for name, shape in shapes.items():
                print(name, flush=True)
                for function in functions:
                    found[name] |= alone(deadline, function, replace(usual, model=f"{folder}/{name}"), shape)
    print_table(
        f"GRPO with LoRA on {torch.cuda.get_device_name() if gpu else 'the CPU'}",
        [
            "Model",
            "Tokens/s",
            "TRL's",
            "Ratio (2.5×)",
            "Decoding step, ms",
            "Of the limit (2×)",
            "Peak GB (80)",
        ],
        (row(name, shape, found[name]) for name, shape in shapes.items()),
    )
    return int(failed or any("failed" in each for each in found.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--tiny", action="store_true")
    sys.exit(main(parser.parse_args().tiny))
