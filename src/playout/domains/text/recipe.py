"""`playout text train`: tune a language model against a reward, on prompts that the run splits and keeps."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from playout.algorithms.ppo import KLPenalty
from playout.core.batch import fingerprint
from playout.core.types import Policy, Setup
from playout.domains.text import findings, quality
from playout.domains.text.adapters import Unadapted
from playout.domains.text.chat import plain
from playout.domains.text.comparison import Comparison
from playout.domains.text.config import TextConfig
from playout.domains.text.defaults import resolve
from playout.domains.text.judges import Function, load_judge
from playout.domains.text.models import Source, context_length, lasting, weights_hash
from playout.domains.text.policy import LanguagePolicy
from playout.domains.text.prompts import read_prompts, write_prompts
from playout.domains.text.queries import Query
from playout.domains.text.scoring import TextReward
from playout.domains.text.splits import NONE_HELD_OUT, hold_out
from playout.domains.text.task import Transcriber
from playout.domains.text.tuned import Tuned, framing_of
from playout.io.terminal import logger
from playout.trainer.config import (
    EvalConfig,
)
from playout.trainer.findings import split_of
from playout.trainer.learners import (
    optimizer_of,
    policy_gradient,
    rollouts_of,
)
from playout.trainer.recipe import Learner, Recipe, Stage, Workspace

log = logger(__name__)

_HELD_OUT = {"test": 256, "dev": 64}


def prepare(config: TextConfig, data: Path) -> TextConfig:
    config = resolve(config)
    if not data.exists():
        _split(config, data)
        config = replace(config, model=lasting(config.model), reward=lasting(config.reward))
    return config


def _split(config: TextConfig, data: Path) -> None:
    prompts = read_prompts(config.prompts)
    tests = config.test_prompts and read_prompts(config.test_prompts)
    source = Source(config.model, config.trust_remote_code)
    framing, tokenizer = framing_of(config, context_length(source.config())), source.tokenizer()
    usable = [prompts[query.row] for query in framing.encode(prompts, tokenizer)]
    splits = hold_out(
        usable, lambda prompt: plain(prompt.text), {"dev": _HELD_OUT["dev"]} if tests else _HELD_OUT
    )
    counts = {name: len(held) for name, held in splits.items()}
    if tests:
        splits["test"], counts["test"] = tests, len(framing.encode(tests, tokenizer))
    for name, held in splits.items():
        write_prompts(data / f"{name}.jsonl", held)
    log.info("prompts: %s", ", ".join(f"{counts[name]:,} {name}" for name in ("train", "dev", "test")))


def recipe(config: TextConfig, workspace: Workspace) -> Recipe:
    tuned, device = Tuned(config), workspace.backend.device
    texts = Transcriber(tuned.task(), tuned.tokenizer)
    options: dict[str, Any] = {"label": config.reward_label, "reads": config.reward_reads}
    load = partial(load_judge, config.reward, device, trust_remote_code=config.trust_remote_code, **options)
    reward, framing = (
        TextReward(config, texts, load),
        framing_of(config, context_length(tuned.policy.model.config)),
    )

    def read(path: Path, quiet: bool = False) -> list[Query]:
        return framing.encode(read_prompts(path), tuned.tokenizer, quiet=quiet)

    train, dev, test = (
        read(workspace.folder.data / f"{name}.jsonl", quiet=True) for name in ("train", "dev", "test")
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

    @cache
    def reference() -> Policy:
        if tuned.adapters:
            return Unadapted(tuned.policy, tuned.adapters)
        return LanguagePolicy(tuned.source.causal().requires_grad_(False).to(device))

    comparison = Comparison(config, workspace, setup, reward, reference)

    def start() -> Learner:
        assert config.kl_horizon is not None, "the config is resolved"
        optimizer = optimizer_of(
            config,
            workspace,
            tuned.policy,
            decay_over=config.steps,
            max_grad_norm=config.max_grad_norm or None,
            epsilon=config.adam_epsilon,
            tensorflow_epsilon=True,
            micro_batch=config.micro_batch,
        )
        kl = KLPenalty(reference().score, config.kl_coef or 0.0, config.kl_target, config.kl_horizon)
        algorithm = policy_gradient(config, optimizer, kl, scale_rewards=False, rescore=True)
        return rollouts_of(config, workspace, setup, choose=comparison.choose), algorithm

    def inputs() -> dict[str, str]:
        return {
            "prompts": fingerprint([train, dev]),
            "model's weights": weights_hash(tuned.policy.model),
            "reward's weights": reward.judge.digest(),
        }

    def check() -> None:
        """The policy checked itself when it was loaded."""
        if isinstance(reward.judge, Function):
            for queries in (train, test):
                reward.judge.check(queries[0].prompt)

    few = EvalConfig(nsamples=min(findings.SHOWN, len(test)))
    return Recipe(
        stages=[Stage("training", tuned.policy, config, start, comparison.validate)],
        inputs=inputs,
        check=check,
        setup=lambda: setup,
        evaluate=lambda request: quality.compare(*comparison.samples(request)),
        player=comparison.player,
        extras=frozenset({"judge"}),
        export=lambda: tuned.save(workspace.folder.policy.parent),
        describe=lambda result: quality.in_words(result) + NONE_HELD_OUT * (train == test),
        split=lambda: split_of(*([tuple(query.tokens) for query in part] for part in (train, dev, test))),
        verdict=findings.tuning_verdict,
        pictures=lambda result: findings.tuning_pictures(result, *comparison.samples(few)),
    )
