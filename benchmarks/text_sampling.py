"""Sampling from a language model: the command beside transformers' `generate`, and exactness.

    python benchmarks/text_sampling.py [speed] [errors]

The prompts are sentences and passages of the book in $PLAYOUT_DATA/text.
"""

import copy
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from _chat import Work
from _process import measure
from _text import GPT2, QUERY, RESPONSE, data, sentences
from _timing import print_table

from playout import Episodes, Sample
from playout.domains.text.data.prompts import Prompt, read_prompts
from playout.domains.text.data.queries import PromptFormat, Query
from playout.domains.text.engine.policy import LanguagePolicy
from playout.domains.text.engine.sampler import BuiltInSampler
from playout.domains.text.models import Pretrained
from playout.domains.text.task import TextTask

BATCH, RESPONSES = 32, 1024
GENERATE = """
import json, sys, torch, transformers
name, (query, response, samples, batch) = sys.argv[1], map(int, sys.argv[2:])
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
prompts = torch.tensor([x[:query] for x in tokenizer(open("prompts.txt").read().splitlines())["input_ids"]])
with open("theirs.jsonl", "w") as out, torch.inference_mode():
    for ids in prompts.split(batch):
        texts = model.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=True, top_k=0, max_new_tokens=response,
            num_return_sequences=samples, eos_token_id=None, pad_token_id=0,
        )
        for text in tokenizer.batch_decode(texts[:, query:]):
            print(json.dumps({"response": text}), file=out)
"""


def speed(samples: int) -> list[object]:
    """Whole processes, from their imports to a file of responses."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "prompts.txt").write_text("\n".join(sentences("train")[: RESPONSES // samples]))
        flags = {"query-length": QUERY, "response-length": RESPONSE, "samples-per-problem": samples}
        flags |= {"batch-size": BATCH // samples, "prompts": "prompts.txt", "out": "ours.jsonl"}
        ours, _ = measure("text", "sample", GPT2, *(f"--{key}={x}" for key, x in flags.items()), cwd=folder)
        start, settings = time.perf_counter(), map(str, (GPT2, QUERY, RESPONSE, samples, BATCH // samples))
        subprocess.run(
            [sys.executable, "-c", GENERATE, *settings], cwd=folder, check=True, capture_output=True
        )
        theirs = time.perf_counter() - start
        assert {len(file.read_text().splitlines()) for file in folder.glob("*.jsonl")} == {RESPONSES}
    return [samples, f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}×"]


@torch.no_grad()
def errors(name: str, prompts: list[Prompt], temperatures: list[float]) -> Iterator[list[str]]:
    """The largest difference from an unpadded, uncached pass, over 32 queries of 1 to 32 tokens.

    A second row gives that pass's own rounding error, against the same model in double precision.
    """
    source = Pretrained(name)
    policy, model = LanguagePolicy(source.causal()), source.causal()
    queries = [x for x in PromptFormat().encode(prompts, source.tokenizer()) if len(x.tokens) >= BATCH]
    queries = [Query(query.tokens[: row + 1]) for row, query in enumerate(queries[:BATCH])]
    models, rollout = (model, copy.deepcopy(model).double()), BuiltInSampler(policy)()
    sampled, rounding = [f"{name}: sampled against plain"], [f"{name}: plain against float64"]
    for temperature in temperatures:
        rng = torch.Generator().manual_seed(0)
        episodes = rollout(TextTask(RESPONSE), policy, queries, choose=Sample(temperature), rng=rng)
        plain, exact = (plain_logprobs(model, episodes) for model in models)
        sampled.append(f"{(episodes.logprobs - plain).abs().max():.1e}")
        rounding.append(f"{(plain - exact).abs().max():.1e}")
    yield from (sampled, rounding)


def plain_logprobs(model: torch.nn.Module, episodes: Episodes) -> torch.Tensor:
    rows = []
    for query, response in zip(episodes.problems, episodes.actions, strict=True):
        logits = model(torch.tensor([query.tokens + response.tolist()])).logits[0, -RESPONSE - 1 : -1]
        rows.append((logits.double() / episodes.temperature).log_softmax(-1)[range(RESPONSE), response])
    return torch.stack(rows)


if __name__ == "__main__":
    cases = sys.argv[1:] or ["speed", "errors"]
    if "speed" in cases:
        print_table(
            f"Seconds for {RESPONSES:,} responses of {RESPONSE} tokens from distilgpt2, {BATCH} at a time",
            ["Samples a prompt", "`playout text sample`", "`generate`", "Ratio"],
            [speed(1)],
        )
    if "errors" in cases:
        passages, temperatures = read_prompts(data("book_passages_test.jsonl")), [0.01, 0.1, 0.7, 1.0, 2.0]
        print_table(
            "Largest error in a sampled token's log-probability, by temperature",
            ["Model", *map(str, temperatures)],
            (row for name in (GPT2, Work.model) for row in errors(name, passages, temperatures)),
        )
