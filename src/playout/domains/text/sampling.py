"""Setting a model up to continue a file of prompts."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from playout.core.backend import Backend
from playout.core.choose import Sample
from playout.core.types import Setup
from playout.domains.text.config import TextSampleConfig
from playout.domains.text.prompts import read_prompts
from playout.domains.text.queries import PromptFormat
from playout.domains.text.task import Detokenizer, TextTask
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
    prompts = read_prompts(config.prompts, config.prompt_column, quiet=quiet)  # before the slow part
    backend = Backend.of(config.device, config.dtype, ranks=ranks)

    from playout.domains.text.models import Pretrained, context_length, end_tokens
    from playout.domains.text.policy import LanguagePolicy
    from playout.domains.text.sampler import BuiltInSampler
    from playout.domains.text.server_check import check_player
    from playout.domains.text.server_sampler import ServerSampler
    from playout.domains.text.tuned import TunedModel, room_for_query

    form, run = PromptFormat(chat=config.chat), RunFolder(Path(config.model))
    tuned = None
    if run.manifest.exists():  # it has learned to expect its own frame around a prompt
        tuned = TunedModel.from_run(run, config.trust_remote_code, backend)
        policy, tokenizer, own = tuned.policy, tuned.tokenizer, tuned.config
        form = PromptFormat(prefix=own.prefix or "", suffix=own.suffix or "", chat=config.chat or own.chat)
    else:
        source = Pretrained(config.model, config.trust_remote_code)
        policy = LanguagePolicy(source.causal(backend.dtype).requires_grad_(False), backend)
        tokenizer = source.tokenizer()
    model = policy.requires_grad_(False).model
    policy.max_rows = config.batch_size * config.samples_per_problem
    room = room_for_query(
        config.model, context_length(model.config), config.query_length, config.response_length
    )
    queries = replace(form, room=room, query_length=config.query_length).encode(
        prompts, tokenizer, quiet=quiet
    )
    task = TextTask(config.response_length, end_tokens(model, tokenizer) if config.stop_at_eos else ())

    def identity() -> dict[str, Any]:
        files = [run.policy] if run.manifest.exists() else sorted(Path(config.model).glob("*.*"))
        hashes = [file_hash(file) for file in files if file.suffix in (".safetensors", ".bin")]
        settings = {
            name: getattr(config, name) for name in ("query_length", "response_length", "stop_at_eos")
        }
        found: dict[str, Any] = {"model": [config.model, *hashes], "prompts": file_hash(config.prompts)}
        found |= {} if backend.dtype == torch.float32 else {"dtype": str(backend.dtype)}
        found |= {"prompt_column": config.prompt_column} if config.prompt_column else {}
        found |= {"server": True} if config.server else {}
        return found | settings | ({"chat": True} if config.chat else {})

    texts = Detokenizer(task, tokenizer)
    setup = Setup(
        task=task, policy=policy, train=[], dev=[], test=queries, show=texts.show, columns=texts.columns
    )
    player = Player(
        setup,
        config,
        backend,
        Sample(),
        rewarded=False,
        rebuild=partial(make_player, config),
        identity=identity,
        show_progress=show_progress,
    )
    if not config.server:
        return replace(player, sampler=BuiltInSampler(policy, "--batch-size"))
    servers = ServerSampler(config.server, backend, tuned)
    check_player(servers, tuned.reference if tuned else policy, player)
    return servers.serving(player)
