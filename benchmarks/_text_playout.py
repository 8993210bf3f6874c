"""Playout on the chat setting, timed as `_text_peers` times the others."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from _chat import Conversation, Turn, Work

from playout.api.run import workspace_of
from playout.core.collectors import Rollouts
from playout.core.types import Algorithm
from playout.domains.text import TextConfig
from playout.domains.text.data.prompts import Prompt, write_prompts
from playout.domains.text.recipe import prepare
from playout.io.folder import RunFolder


def train(work: Work, prompts: Sequence[Conversation], **settings: Any) -> list[Turn]:
    """Whole updates of the recipe of `playout text train`."""
    with learner(work, prompts, **settings) as (collector, algorithm):
        return turns(work, collector, algorithm)


def sample(work: Work, prompts: Sequence[Conversation]) -> list[Turn]:
    """Sampling alone. As for the peers, the weights stay the same, so they are made ready only once."""
    with learner(work, prompts) as (collector, _):
        return turns(work, replace(collector, sampler=cache(collector.sampler)))


def turns(work: Work, collector: Rollouts, algorithm: Algorithm | None = None) -> list[Turn]:
    found = []
    for step, rows in enumerate(torch.arange(len(collector.problems)).split(work.prompts)):
        rng, start = torch.Generator(work.device).manual_seed(step), time.perf_counter()
        batch = collector.play(rows, rng)
        if algorithm:
            algorithm.update(batch, step, rng)
        found.append(Turn(int(batch.lengths.sum()), time.perf_counter() - start))
    return found[1:]


def settings_of(work: Work) -> dict[str, Any]:
    """The fields of a `TextConfig`, but for the prompts."""
    return {
        "model": work.model,
        "reward": f"{Path(__file__).absolute().with_name('_chat.py')}:reward",
        "learner": "grpo",
        "batch_size": work.prompts,
        "samples_per_problem": work.group,
        "micro_batch": work.prompts * work.group,
        "response_length": work.reply_length,
        "stop_at_eos": work.stops,
        "dtype": work.dtype,
        "device": work.device,
        "lora_rank": work.rank,
        "kl_coef": work.beta,
        "learning_rate": work.learning_rate,
    }


@contextmanager
def learner(work: Work, prompts: Sequence[Conversation], **settings: Any) -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as name:
        run = RunFolder(Path(name))
        for split in ("train", "dev", "test"):
            write_prompts(run.data / f"{split}.jsonl", [Prompt(prompt, {}) for prompt in prompts])
        config = TextConfig(prompts=run.data / "train.jsonl", **settings_of(work) | settings)
        recipe = workspace_of("text", prepare(config, run.data), run, work.device).untrained()
        journal, algorithm = recipe.stages[0].start()
        yield journal.source, algorithm
