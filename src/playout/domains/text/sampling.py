"""Setting a model up to continue a file of prompts."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from playout.core.backend import Backend
from playout.core.choose import Sample
from playout.core.types import Setup
from playout.domains.text.config import TextSampleConfig
from playout.domains.text.prompts import read_prompts
from playout.domains.text.queries import Framing
from playout.domains.text.task import TextTask, Transcriber
from playout.errors import require_extra
from playout.io.files import file_hash
from playout.io.folder import RunFolder
from playout.io.settings import checked
from playout.parallel.ranks import ALONE, Ranks
from playout.trainer.play import Player


def make_player(
    config: TextSampleConfig, ranks: Ranks = ALONE, *, show_progress: bool = False, quiet: bool = False
) -> Player:
    config = checked(config)
    require_extra("transformers", "text")
    prompts, backend = (
        read_prompts(config.prompts),
        Backend.of(config.device, ranks=ranks),
    )  # before the slow part

    from playout.domains.text.models import Source, context_length, end_tokens
    from playout.domains.text.policy import LanguagePolicy
    from playout.domains.text.tuned import Tuned, room_for_query

    framing, run = Framing(chat=config.chat), RunFolder(Path(config.model))
    if run.manifest.exists():  # it has learned to expect its own frame around a prompt
        tuned = Tuned.from_run(run, config.trust_remote_code)
        policy, tokenizer, own = tuned.policy.to(backend.device), tuned.tokenizer, tuned.config
        framing = Framing(prefix=own.prefix or "", suffix=own.suffix or "", chat=config.chat or own.chat)
    else:
        source = Source(config.model, config.trust_remote_code)
        policy, tokenizer = LanguagePolicy(source.causal().to(backend.device)), source.tokenizer()
    model = policy.requires_grad_(False).model
    room = room_for_query(
        config.model, context_length(model.config), config.query_length, config.response_length
    )
    queries = replace(framing, room=room, query_length=config.query_length).encode(
        prompts, tokenizer, quiet=quiet
    )
    task = TextTask(config.response_length, end_tokens(model, tokenizer) if config.stop_at_eos else ())

    def identity() -> dict[str, Any]:
        files = [run.policy] if run.manifest.exists() else sorted(Path(config.model).glob("*.*"))
        hashes = [file_hash(file) for file in files if file.suffix in (".safetensors", ".bin")]
        settings = {
            name: getattr(config, name) for name in ("query_length", "response_length", "stop_at_eos")
        }
        found = {"model": [config.model, *hashes], "prompts": file_hash(config.prompts)}
        return found | settings | ({"chat": True} if config.chat else {})

    texts = Transcriber(task, tokenizer)
    setup = Setup(
        task=task, policy=policy, train=[], dev=[], test=queries, show=texts.show, columns=texts.columns
    )
    return Player(
        setup,
        config,
        backend,
        Sample(),
        rewarded=False,
        rebuild=partial(make_player, config),
        identity=identity,
        show_progress=show_progress,
    )
