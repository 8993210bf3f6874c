"""Setting a model up to continue a file of prompts."""

from functools import partial
from pathlib import Path
from typing import Any

from playout.core.choose import Sample
from playout.core.context import pick_device
from playout.core.types import Episodes
from playout.domains.text.config import TextSampleConfig
from playout.domains.text.prompts import decode_response, encode, read_prompts
from playout.domains.text.task import TextTask
from playout.engine.play import Player, Stage
from playout.engine.setup import Setup
from playout.runtime.config import checked
from playout.runtime.errors import InputError, require_extra
from playout.runtime.files import file_hash


def make_player(config: TextSampleConfig, *, show_progress: bool = False) -> Player:
    config = checked(config)
    return Player(_stage(config), config, Sample(), show_progress=show_progress)


def _stage(config: TextSampleConfig) -> Stage:
    require_extra("transformers", "text")
    prompts, device = read_prompts(config.prompts), pick_device(config.device)  # before the slow part

    from playout.domains.text.models import context_length, end_tokens, load_model
    from playout.domains.text.policy import LanguagePolicy

    model, tokenizer = load_model(config.model, device)
    queries = encode(prompts, tokenizer, _query_length(config, context_length(model)))
    task = TextTask(config.response_length, end_tokens(model, tokenizer) if config.stop_at_eos else ())

    def texts(episodes: Episodes, row: int) -> dict[str, Any]:
        query = episodes.problems[int(episodes.problem[row])]
        written = episodes.actions[row][episodes.valid[row]].tolist()
        response = decode_response(tokenizer, query, [t for t in written if t not in task.stop_tokens])
        return {"query": query.text, "response": response, "query_tokens": query.tokens}

    def columns(episodes: Episodes) -> dict[str, list[Any]]:
        rows = [texts(episodes, row) for row in range(len(episodes))]
        return {name: [row[name] for row in rows] for name in rows[0]}

    def show(episodes: Episodes, row: int) -> str:
        found = texts(episodes, row)
        return "\n".join(["=" * 80, *(found[name].replace("\n", "⏎") for name in ("query", "response"))])

    def identity() -> dict[str, Any]:
        files = sorted(Path(config.model).glob("*.*"))
        names = ("query_length", "response_length", "stop_at_eos")
        found = {
            "model": [config.model, *(file_hash(f) for f in files if f.suffix in (".safetensors", ".bin"))]
        }
        return (
            found | {"prompts": file_hash(config.prompts)} | {name: getattr(config, name) for name in names}
        )

    policy = LanguagePolicy(model.requires_grad_(False))
    setup = Setup(task=task, policy=policy, train=[], dev=[], test=queries, show=show, columns=columns)
    return Stage(setup, device, rewarded=False, rebuild=partial(_stage, config), identity=identity)


def _query_length(config: TextSampleConfig, context: int | None) -> int | None:
    if context is None:
        return config.query_length
    room = context - config.response_length
    if room < (config.query_length or 1):
        raise InputError(
            f"{config.model} has room for {context} tokens, but query_length and response_length add up "
            f"to {(config.query_length or 1) + config.response_length}"
        )
    return config.query_length or room
