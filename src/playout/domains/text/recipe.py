"""`playout text train`: tune a language model against a reward, on prompts that the run splits and keeps."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from playout.algorithms.ppo import KLPenalty
from playout.core.backend import Backend
from playout.core.batch import fingerprint
from playout.core.types import Collector, Episodes, Setup
from playout.domains.text import findings, metrics
from playout.domains.text.chat import plain
from playout.domains.text.comparison import Comparison
from playout.domains.text.config import TextConfig
from playout.domains.text.models import Pretrained, context_length, lasting, weights_hash
from playout.domains.text.prompts import read_prompts, write_prompts
from playout.domains.text.queries import Query
from playout.domains.text.rewards import PythonReward, TextReward, load_reward
from playout.domains.text.server_check import check_servers
from playout.domains.text.server_rollouts import ServerRollouts
from playout.domains.text.server_sampler import ServerSampler
from playout.domains.text.splits import NONE_HELD_OUT, hold_out
from playout.domains.text.task import Detokenizer
from playout.domains.text.tuned import TunedModel, prompt_format
from playout.errors import InputError
from playout.io.terminal import logger
from playout.trainer.config import (
    EvalConfig,
    resolved,
)
from playout.trainer.recipe import (
    Learner,
    Recipe,
    Stage,
    Workspace,
    optimizer_of,
    policy_gradient,
    rollouts_of,
)
from playout.trainer.results import split_of

log = logger(__name__)

_HELD_OUT = {"test": 256, "dev": 64}


def prepare(config: TextConfig, data: Path) -> TextConfig:
    if config.overlap and not config.server:
        raise InputError("overlap needs a server to sample on while this process trains; give --server URL")
    config = resolved(config)
    assert config.response_length is not None
    if config.truncate_text and (config.truncate_after or 0) >= config.response_length:
        raise InputError(
            f"truncate_after should be below response_length, {config.response_length}, or every response "
            f"gets the penalty; found {config.truncate_after}"
        )
    if not data.exists():
        _split(config, data)
        config = replace(config, model=lasting(config.model), reward=lasting(config.reward))
    return config


def _split(config: TextConfig, data: Path) -> None:
    prompts = read_prompts(config.prompts, config.prompt_column)
    tests = config.test_prompts and read_prompts(config.test_prompts, like=config.prompt_column)
    source = Pretrained(config.model, config.trust_remote_code)
    form, tokenizer = prompt_format(config, context_length(source.config())), source.tokenizer()
    usable = [prompts[query.row] for query in form.encode(prompts, tokenizer)]
    splits = hold_out(
        usable, lambda prompt: plain(prompt.text), {"dev": _HELD_OUT["dev"]} if tests else _HELD_OUT
    )
    counts = {name: len(held) for name, held in splits.items()}
    if tests:
        splits["test"], counts["test"] = tests, len(form.encode(tests, tokenizer))
    for name, held in splits.items():
        write_prompts(data / f"{name}.jsonl", held)
    log.info("prompts: %s", ", ".join(f"{counts[name]:,} {name}" for name in ("train", "dev", "test")))


def recipe(config: TextConfig, workspace: Workspace) -> Recipe:
    tuned, device = TunedModel(config, workspace.backend), workspace.backend.device
    texts = Detokenizer(tuned.task(), tuned.tokenizer)
    options: dict[str, Any] = {"label": config.reward_label, "reads": config.reward_reads}
    options |= {"trust_remote_code": config.trust_remote_code, "timeout": config.reward_timeout}
    load = partial(load_reward, config.reward, device, **options)
    reward = TextReward(config, texts, load)
    form = prompt_format(config, context_length(tuned.policy.model.config))

    def read(path: Path, column: str | None = None, quiet: bool = False) -> list[Query]:
        prompts = read_prompts(path, column, like=config.prompt_column, quiet=quiet)
        return form.encode(prompts, tuned.tokenizer, quiet=quiet)

    train, dev, test = (
        read(workspace.folder.data / f"{name}.jsonl", "prompt", quiet=True)
        for name in ("train", "dev", "test")
    )
    setup = Setup(
        task=texts.task,
        policy=tuned.policy,
        train=train,
        dev=dev,
        test=test,
        reward=reward,
        read=read,
        show=texts.show,
        columns=texts.columns,
    )
    comparison = Comparison(tuned, workspace, setup, reward, read)

    def servers(backend: Backend) -> ServerSampler:
        if not (sampler := comparison.servers(config.server, backend)).checked:
            check_servers(sampler, tuned.reference, texts.task, train + dev + test, comparison.choose)
        return sampler

    def collector() -> Collector[Episodes]:
        rollouts = rollouts_of(config, workspace, setup, choose=comparison.choose)
        if config.server:
            return ServerRollouts(rollouts, servers(workspace.backend), (config.steps or 0) * config.overlap)
        return replace(rollouts, sampler=tuned.sampler)

    def start() -> Learner:
        assert config.kl_horizon is not None, "the config is resolved"
        source = collector()  # which checks any servers while the model is whole
        if workspace.backend.shard:
            tuned.shard()
        elif config.shard:
            log.warning("there is one rank, so nothing is sharded; torchrun starts several")
        optimizer = optimizer_of(
            config,
            workspace,
            tuned.policy,
            decay_over=config.steps,
            max_grad_norm=config.max_grad_norm or None,
            epsilon=config.adam_epsilon,
            tensorflow_epsilon=True,
            micro_batch=tuned.policy.micro_batches,
        )
        kl = KLPenalty(tuned.reference.score, config.kl_coef or 0.0, config.kl_target, config.kl_horizon)
        return source, policy_gradient(config, optimizer, kl, scale_rewards=False, rescore=True)

    def inputs() -> dict[str, str]:
        coarsest = torch.float32 if config.dtype == "float32" else torch.bfloat16  # on any device
        return {
            "prompts": fingerprint([train, dev]),
            "model's weights": weights_hash(tuned.policy.model, coarsest),
            "reward's weights": reward.function.digest(),
        }

    def check() -> None:
        """The policy checked itself when it was loaded."""
        if isinstance(reward.function, PythonReward):
            for queries in (train, test):
                reward.function.check(queries[0].prompt)
        if config.server:
            servers(workspace.backend.alone())

    advice = f"set --max-batch-tokens below {tuned.policy.max_tokens}, or lower --response-length"
    few = EvalConfig(nsamples=min(findings.SHOWN, len(test)))
    return Recipe(
        stages=[Stage("training", tuned.policy, config, start, comparison.validate, memory_advice=advice)],
        inputs=inputs,
        check=check,
        setup=lambda: setup,
        evaluate=lambda request: metrics.compare(*comparison.samples(request)),
        player=comparison.player,
        extras=frozenset({"judge", "server", "prompt_column"}),
        export=lambda: tuned.save(workspace.folder.policy.parent),
        describe=lambda result: metrics.in_words(result) + NONE_HELD_OUT * (train == test),
        split=lambda: split_of(*([tuple(query.tokens) for query in part] for part in (train, dev, test))),
        verdict=findings.tuning_verdict,
        pictures=lambda result: findings.tuning_pictures(result, *comparison.samples(few)),
    )
