"""Setting a model up to continue a file of prompts."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from playout.core.backend import Backend
from playout.core.choose import Sample
from playout.core.types import Setup
from playout.domains.text.config import TextSampleConfig
from playout.domains.text.data.prompts import has_conversations, read_prompts
from playout.domains.text.defaults import response_defaults
from playout.domains.text.journal import CutOffs
from playout.domains.text.task import Detokenizer, TextTask
from playout.errors import require_extra
from playout.io.files import file_hash
from playout.io.folder import RunFolder
from playout.io.settings import checked
from playout.parallel.ranks import ALONE, Ranks
from playout.trainer.play import Player

_OWN = ("prefix", "suffix", "chat", "template_date", "query_length", "response_length", "stop_at_eos")


def make_player(
    config: TextSampleConfig, ranks: Ranks = ALONE, *, show_progress: bool = False, quiet: bool = False
) -> Player:
    return player_and_texts(config, ranks, show_progress=show_progress, quiet=quiet)[0]


def player_and_texts(
    config: TextSampleConfig, ranks: Ranks = ALONE, *, show_progress: bool = False, quiet: bool = False
) -> tuple[Player, Detokenizer]:
    config = checked(config)
    require_extra("transformers", "text")
    prompts = read_prompts(config.prompts, config.prompt_column, quiet=quiet)  # before the slow part
    backend = Backend.of(config.device, config.dtype, ranks=ranks)

    from playout.domains.text.engine.policy import LanguagePolicy
    from playout.domains.text.engine.sampler import BuiltInSampler
    from playout.domains.text.models import Pretrained, context_length
    from playout.domains.text.servers.check import check_player
    from playout.domains.text.servers.sampler import ServerSampler
    from playout.domains.text.tuned import TunedModel, prompt_format

    source, run, tuned = (
        Pretrained(config.model, config.trust_remote_code),
        RunFolder(Path(config.model)),
        None,
    )
    if source.run:
        tuned = TunedModel.from_run(run, config.trust_remote_code, backend)
        policy, source = tuned.policy, tuned.source
    else:
        policy = LanguagePolicy(source.causal(backend.dtype).requires_grad_(False), backend)
    model, tokenizer = policy.requires_grad_(False).model, source.tokenizer()
    policy.max_rows = config.batch_size * config.samples_per_problem

    # A run has learned to expect its own frame around a prompt.
    own = {key: x for key in _OWN if (x := getattr(tuned and tuned.config, key, None)) is not None}
    chat = config.chat or own.pop("chat", False)
    usual = response_defaults(chat or has_conversations(prompts), context_length(model.config))
    given = {key: x for key, x in vars(config).items() if x is not None or key not in (*own, *usual)}
    settings = SimpleNamespace(**usual | own | given | {"chat": chat})
    queries = prompt_format(settings, model.config).encode(prompts, tokenizer, quiet=quiet)
    task = TextTask(settings.response_length, source.end_tokens(tokenizer) if settings.stop_at_eos else ())

    def identity() -> dict[str, Any]:
        files = [run.policy] if run.manifest.exists() else sorted(Path(config.model).glob("*.*"))
        hashes = [file_hash(file) for file in files if file.suffix in (".safetensors", ".bin")]
        lengths = {key: getattr(settings, key) for key in ("query_length", "response_length", "stop_at_eos")}
        found: dict[str, Any] = {"model": [config.model, *hashes], "prompts": file_hash(config.prompts)}
        found |= {} if backend.dtype == torch.float32 else {"dtype": str(backend.dtype)}
        found |= {"prompt_column": config.prompt_column} if config.prompt_column else {}
        found |= {"server": True} if config.server else {}
        return found | lengths | ({"chat": True} if config.chat else {})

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
    if config.server:
        servers = ServerSampler(config.server, backend, tuned)
        check_player(servers, tuned.initial if tuned else policy, player)
        player = servers.serving(player)
    sampler = player.sampler or BuiltInSampler(policy, "--batch-size")
    player.sampler = sampler if quiet else CutOffs(task).watching(sampler)
    return player, texts
