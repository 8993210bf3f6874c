"""Sampling from a language model: speed beside transformers' `generate`, and exactness beside a plain pass.

The prompts are the passages in $PLAYOUT_DATA/text/book_passages_test.jsonl, or the file given as argument.
"""

import copy
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from _timing import median_seconds, print_table

from playout import Episodes, Sample, rollout
from playout.domains.text.models import Pretrained
from playout.domains.text.policy import LanguagePolicy
from playout.domains.text.prompts import Prompt, read_prompts
from playout.domains.text.queries import PromptFormat, Query
from playout.domains.text.task import TextTask

GPT2, LLAMA = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, QUERY, RESPONSE = 32, 16, 24


def load(name: str, prompts: list[Prompt], length: int) -> tuple[LanguagePolicy, list[Query]]:
    model, tokenizer = Pretrained(name).causal(), Pretrained(name).tokenizer()
    queries = [query for query in PromptFormat().encode(prompts, tokenizer) if len(query.tokens) >= length]
    return LanguagePolicy(model.requires_grad_(False)), [Query(q.tokens[:length]) for q in queries]


def speed(name: str, prompts: list[Prompt], samples: int, threads: int) -> list[object]:
    torch.set_num_threads(threads)
    policy, queries = load(name, prompts, QUERY)
    queries = queries[: BATCH // samples]
    tokens, rng = torch.tensor([query.tokens for query in queries]), torch.Generator().manual_seed(0)

    def ours() -> None:
        episodes = rollout(TextTask(RESPONSE), policy, queries, samples=samples, rng=rng)
        assert episodes.actions.shape == (BATCH, RESPONSE)

    def generate() -> None:
        texts = policy.model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            do_sample=True,
            top_k=0,
            max_new_tokens=RESPONSE,
            num_return_sequences=samples,
            eos_token_id=None,
            pad_token_id=0,
        )
        assert texts.shape == (BATCH, QUERY + RESPONSE)

    seconds = median_seconds({"ours": ours, "generate": generate}, repeats=5)
    rates = [f"{BATCH * RESPONSE / seconds[who]:,.0f}" for who in ("ours", "generate")]
    return [name, samples, threads, *rates, f"{seconds['generate'] / seconds['ours']:.1f}×"]


@torch.no_grad()
def errors(name: str, prompts: list[Prompt], temperatures: list[float]) -> Iterator[list[str]]:
    """The largest difference from an unpadded, uncached pass, over 32 queries of 1 to 32 tokens.

    A second row gives that pass's own rounding error, against the same model in double precision.
    """
    policy, queries = load(name, prompts, BATCH)
    queries = [Query(query.tokens[: row + 1]) for row, query in enumerate(queries[:BATCH])]
    models = policy.model, copy.deepcopy(policy.model).double()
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


def main() -> None:
    if len(sys.argv) < 2 and "PLAYOUT_DATA" not in os.environ:
        print("Skipped: set PLAYOUT_DATA, or name a file with 32 or more prompts of 32 or more tokens.")
        return
    default = Path(os.environ.get("PLAYOUT_DATA", ""), "text", "book_passages_test.jsonl")
    prompts = read_prompts(Path(sys.argv[1]) if sys.argv[1:] else default)

    cases = [(GPT2, 1, 1), (GPT2, 4, 1), (GPT2, 1, 2), (GPT2, 4, 2), (LLAMA, 1, 2), (LLAMA, 4, 2)]
    print_table(
        f"Tokens a second: batch {BATCH}, queries of {QUERY}, responses of {RESPONSE}",
        ["Model", "Samples a prompt", "Threads", "Playout", "`generate`", "Ratio"],
        (speed(name, prompts, samples, threads) for name, samples, threads in cases),
    )
    temperatures = [0.01, 0.1, 0.3, 0.7, 1.0, 2.0]
    print_table(
        "Largest error in a sampled token's log-probability, by temperature",
        ["Model", *map(str, temperatures)],
        (row for name in (GPT2, LLAMA) for row in errors(name, prompts, temperatures)),
    )


if __name__ == "__main__":
    main()
