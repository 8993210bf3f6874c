"""`playout text train`: tune a language model against a reward, on prompts that the run splits and keeps."""

from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from playout.algorithms.ppo import KLPenalty
from playout.core.backend import Backend
from playout.core.batch import fingerprint
from playout.core.collectors import Informative
from playout.core.types import Collector, Episodes, Setup
from playout.domains.text import findings, metrics
from playout.domains.text.comparison import Comparison
from playout.domains.text.config import TextConfig
from playout.domains.text.data.chat import plain
from playout.domains.text.data.prompts import Prompt, has_conversations, read_prompts, write_prompts
from playout.domains.text.data.queries import Query
from playout.domains.text.data.splits import NONE_HELD_OUT, hold_out
from playout.domains.text.defaults import is_verified, response_defaults
from playout.domains.text.dialogue import Dialogue
from playout.domains.text.inputs import as_file, is_model, lasting, pinned
from playout.domains.text.journal import Journal
from playout.domains.text.models import context_length
from playout.domains.text.rewards.scoring import TextReward
from playout.domains.text.rewards.verifiers import is_shipped
from playout.domains.text.servers.check import check_servers
from playout.domains.text.servers.collector import ServerRollouts
from playout.domains.text.servers.sampler import ServerSampler
from playout.domains.text.task import Detokenizer
from playout.domains.text.tools import Tools
from playout.domains.text.tuned import TunedModel, prompt_format, source_of
from playout.errors import InputError
from playout.io.settings import each
from playout.io.terminal import counted, logger
from playout.trainer.config import EvalConfig
from playout.trainer.defaults import resolved
from playout.trainer.recipe import (
    Learner,
    Recipe,
    Stage,
    Workspace,
    optimizer_of,
    policy_gradient,
    rollouts_of,
)
from playout.trainer.results import Evaluation, split_of

log = logger(__name__)

C = TypeVar("C", bound=TextConfig)
_MOST_TESTS = 256


def prepare(config: TextConfig, data: Path) -> TextConfig:
    if not each(config.reward) and not config.environment:
        raise InputError("give a --reward, or an --environment that gives rewards")
    return prepared(config, data)


def prepared(config: C, data: Path, dev: int = 64) -> C:
    """For any run that samples prompts as this one does. About `dev` of them are kept for validation."""
    _refuse_clashes(config)
    if data.exists():
        return _resolved(config)
    resolved(config)  # for its complaints, before the slow part
    prompts = _read(config.prompts, config.prompt_column)
    tests = _read(config.test_prompts, like=config.prompt_column) if config.test_prompts else None
    config = pinned(config, data)
    rewards = [
        lasting(x, data / f"reward-{n}") if is_model(x) and not is_shipped(x) else x
        for n, x in enumerate(each(config.reward))
    ]
    if rewards:
        config = replace(config, reward=rewards[0] if len(rewards) == 1 else tuple(rewards))
    config = replace(config, chat=(chat := config.chat or bool(config.tools or config.environment)))

    source, conversations = source_of(config), chat or has_conversations(prompts)
    model, tokenizer = source.config(), source.tokenizer()
    found = response_defaults(conversations, context_length(model))
    config = _resolved(config, **found if conversations and not config.preset else {})
    if tokenizer.chat_template and not conversations:
        log.info("the prompts are continued as plain text; --chat would make each a user's message")

    form = prompt_format(config, model, Tools(config.tools).schemas if config.tools else None)
    usable = [prompts[query.row] for query in form.encode(prompts, tokenizer)]
    splits = hold_out(
        usable,
        lambda prompt: plain(prompt.text),
        {"dev": dev} if tests else {"test": _MOST_TESTS, "dev": dev},
    )
    counts = {name: len(held) for name, held in splits.items()}
    if tests:
        splits["test"], counts["test"] = tests, len(form.encode(tests, tokenizer))
    for name, held in splits.items():
        write_prompts(data / f"{name}.jsonl", held)
    log.info("prompts: %s", ", ".join(f"{counts[name]:,} {name}" for name in ("train", "dev", "test")))
    return config


def _refuse_clashes(config: TextConfig) -> None:
    rewards, turns = each(config.reward), config.tools or config.environment
    if config.reward_weights and len(config.reward_weights) != len(rewards):
        found = counted(len(config.reward_weights), "weight")
        raise InputError(
            f"reward_weights should have one for each of {counted(len(rewards), 'reward')}, found {found}"
        )
    if config.overlap and not config.server:
        raise InputError("overlap needs a server to sample on while this process trains; give --server URL")
    if config.overlap and (turns or config.learner == "dapo"):
        raise InputError(
            "overlap draws a whole batch ahead, which cannot be done with several turns or with dapo"
        )
    if turns and (config.truncate_text or config.preset or config.stop_at_eos is False):
        raise InputError(
            "with tools or an environment a turn ends at its own end, "
            "so leave out --preset, --truncate-text and --no-stop-at-eos"
        )


def _resolved(config: C, **found: object) -> C:
    config = resolved(config, **found)
    assert config.response_length is not None
    if config.truncate_text and (config.truncate_after or 0) >= config.response_length:
        raise InputError(
            f"truncate_after should be below response_length, {config.response_length}, or every response "
            f"gets the penalty; found {config.truncate_after}"
        )
    return config


def _read(source: Path, column: str | None = None, like: str | None = None) -> list[Prompt]:
    with as_file(source) as path:
        return read_prompts(path, column, like=like)


def recipe(config: TextConfig, workspace: Workspace) -> Recipe:
    return recipe_and_comparison(config, workspace)[0]


def recipe_and_comparison(config: TextConfig, workspace: Workspace) -> tuple[Recipe, Comparison]:
    """The second has the model, the prompts and the reward, for a recipe that builds on this one."""
    tuned = TunedModel(config, workspace.backend)
    texts = Detokenizer(tuned.task(), tuned.tokenizer)
    reward, dialogue = TextReward(config, texts, workspace.backend.device), Dialogue(config, tuned, texts)
    form = prompt_format(
        config, tuned.policy.model.config, dialogue.tools.schemas if dialogue.tools else None
    )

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
    comparison = Comparison(config, tuned, workspace, setup, reward, read, dialogue)
    journal = Journal(texts, config.samples_per_problem or 1)

    def servers(backend: Backend) -> ServerSampler:
        if not (sampler := comparison.servers(config.server, backend)).checked:
            check_servers(sampler, tuned.initial, texts.task, train + dev + test, comparison.choose)
        return sampler

    def collector() -> Collector[Episodes]:
        rollouts = rollouts_of(config, workspace, setup, choose=comparison.choose)
        source: Collector[Episodes] = replace(rollouts, sampler=dialogue.around(lambda: tuned.sampler()))
        if config.server:
            sampler = servers(workspace.backend)
            turns = dialogue.around(sampler, sampler) if dialogue.answers else None
            source = ServerRollouts(rollouts, sampler, turns, (config.steps or 0) * config.overlap)
        source = journal.following(
            source, workspace.folder.completions if workspace.backend.ranks.leads else None
        )
        return Informative(source, rollouts.samples) if config.learner == "dapo" else source

    def start() -> Learner:
        assert config.kl_horizon is not None, "the config is resolved"
        source = collector()  # which checks any servers while the model is whole
        tuned.shard()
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
        if not config.kl_coef and (config.learner in ("dapo", "dr-grpo", "gspo") or is_verified(config)):
            kl = KLPenalty()  # which spares a pass; validation still measures the KL
        more = {"horizon": texts.task.horizon} if config.learner == "dr-grpo" else {}
        return source, policy_gradient(config, optimizer, kl, scale_rewards=False, rescore=True, **more)

    def inputs() -> dict[str, str]:
        found = tuned.digests() | {"reward's weights": "".join(x.digest() for x in reward.functions.values())}
        if config.template_date:  # a run from before that setting made some prompts into other tokens
            found["prompts"] = fingerprint([(x.tokens, x.prompt.text, x.prompt.columns) for x in train + dev])
        return found

    def check() -> None:
        """The policy checked itself when it was loaded."""
        for function in reward.functions.values():
            for queries in (train, test):
                function.check(queries[0].prompt)
        if config.server:
            servers(workspace.backend.alone())

    def remarks(result: Evaluation) -> tuple[str, ...]:
        return findings.remarks(result, workspace.folder, any(query.is_chat for query in test))

    def describe(result: Evaluation) -> str:
        return "\n".join([metrics.in_words(result) + NONE_HELD_OUT * (train == test), *remarks(result)])

    advice = f"{tuned.memory_advice}, or lower --response-length"
    few = EvalConfig(nsamples=min(findings.SHOWN, len(test)))
    return Recipe(
        stages=[Stage("training", tuned.policy, config, start, comparison.validate, journal.figures, advice)],
        inputs=inputs,
        check=check,
        setup=lambda: setup,
        evaluate=lambda request: metrics.compare(*comparison.samples(request), request.samples_per_problem),
        player=comparison.player,
        extras=frozenset({"judge", "server", "prompt_column"}),
        export=lambda: tuned.save(workspace.folder.policy.parent),
        describe=describe,
        split=lambda: split_of(*([tuple(query.tokens) for query in part] for part in (train, dev, test))),
        verdict=lambda result: findings.tuning_verdict(result, remarks(result)),
        pictures=lambda result: findings.tuning_pictures(result, *comparison.samples(few), workspace.folder),
    ), comparison
