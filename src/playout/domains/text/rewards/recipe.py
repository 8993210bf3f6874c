"""`playout text reward`: fit a reward model to labels that the run splits and keeps."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase as Tokenizer

from playout.algorithms.optimizer import Optimizer
from playout.algorithms.supervised import Supervised
from playout.core.collectors import Rows
from playout.domains.text.config import RewardConfig, TextSampleConfig
from playout.domains.text.data.chat import plain
from playout.domains.text.data.labels import Kind, Label, Labels, read_labels, write_labels
from playout.domains.text.data.prompts import Prompt, read_prompts, write_prompts
from playout.domains.text.data.splits import NONE_HELD_OUT, hold_out_labels
from playout.domains.text.inputs import as_file, lasting
from playout.domains.text.models import Pretrained
from playout.domains.text.rewards import findings
from playout.domains.text.rewards.metrics import agreement, in_words, losses
from playout.domains.text.rewards.model import RewardModel, earlier_run
from playout.domains.text.sampling import make_player
from playout.errors import InputError
from playout.io.files import file_hash
from playout.io.terminal import logger
from playout.trainer.config import EvalConfig
from playout.trainer.defaults import defaults_of, with_defaults
from playout.trainer.recipe import Learner, Recipe, Stage, Workspace
from playout.trainer.results import Evaluation, split_of

log = logger(__name__)

_GPT2, _GPT2_SIZE = "openai-community/gpt2", 50257
_HELD_OUT = {"test": 1000, "dev": 256}
_AT_ONCE = 256  # labels that are tokenised together


def prepare(config: RewardConfig, data: Path) -> RewardConfig:
    if not data.exists():
        policy = config.policy and lasting(config.policy, data / "policy")
        _split(config := replace(config, model=lasting(config.model, data / "model"), policy=policy), data)
    count = len(read_labels(data / "train.jsonl", quiet=True).rows)
    steps = -(-config.epochs * count // config.batch_size)
    return with_defaults(config, **defaults_of(config, steps=steps))


def _split(config: RewardConfig, data: Path) -> None:
    kind, rows = read_given_labels(config, config.labels, config.prompt_column)
    rows, most = rows[: config.max_labels], {"dev": _HELD_OUT["dev"]} if config.test_labels else _HELD_OUT
    if kind != "best" and len({label.value for label in rows}) == 1:
        raise InputError(f"{config.labels}: every {kind} is {rows[0].value:g}, so there is nothing to learn")
    splits = hold_out_labels(rows, most)
    if config.test_labels:
        splits["test"] = read_given_labels(config, config.test_labels, like=kind).rows
    for name, held in splits.items():
        write_labels(data / f"{name}.jsonl", Labels(kind, held))
    log.info("labels: %s", ", ".join(f"{len(splits[name]):,} {name}" for name in ("train", "dev", "test")))
    write_labels(data / "samples.jsonl", Labels("score", _samples(_first(config), splits["train"], data)))


def _first(config: RewardConfig) -> RewardConfig:
    """With the base of any runs that it continues, and their policy unless it has its own."""
    while folder := earlier_run(config):
        before = folder.settings(RewardConfig)
        config = replace(config, model=before.model, policy=config.policy or before.policy)
    return config


def read_given_labels(config: Any, path: Path, column: str | None = None, like: Kind | None = None) -> Labels:
    """For a command's `config`, from a file or an object. Token ids are GPT-2's unless it says otherwise."""

    @cache
    def tokenizer() -> Tokenizer:
        named = getattr(config, "label_tokenizer", None)
        own = Pretrained(named or _first(config).model, config.trust_remote_code).tokenizer()
        return own if named or len(own) == _GPT2_SIZE else Pretrained(_GPT2).tokenizer()

    with as_file(path) as file:
        labels = read_labels(file, tokenizer, column, like=config.prompt_column)
    if like not in (None, labels.kind):
        raise InputError(f"{path} has labels of the kind {labels.kind!r}; expected {like!r}, as in training")
    return labels


def _samples(config: RewardConfig, train: Sequence[Label], data: Path) -> list[Label]:
    """What the initial policy writes. If there is none to ask, some of the labelled responses stand in."""
    rng, count = random.Random(config.seed), config.normalize_samples
    source = Pretrained(config.policy or config.model, config.trust_remote_code)
    if not config.policy and not source.writes():
        if config.prompts:
            raise InputError(f"{config.model} cannot write responses to {config.prompts}; name a --policy")
        log.info("with no --policy, rewards are normalised on the labels' own texts")
        texts = [x._replace(responses=(response,), value=0) for x in train for response in x.responses]
        return rng.sample(texts, min(count, len(texts)))

    known = [x.prompt for x in train]
    if config.prompts:
        with as_file(config.prompts) as file:
            known = [x.text for x in read_prompts(file, like=config.prompt_column)]
    prompts, chats = rng.sample(known, min(count, len(known))), bool(source.tokenizer().chat_template)
    write_prompts(data / "prompts.jsonl", [Prompt(text if chats else plain(text), {}) for text in prompts])
    log.info("drawing %d samples of %s to normalise the rewards on", count, source.name)
    request = TextSampleConfig(
        model=source.name,
        prompts=data / "prompts.jsonl",
        nsamples=count,
        batch_size=config.micro_batch,
        response_length=config.response_length,
        temperature=config.temperature,
        seed=config.seed,
        device=config.device,
        trust_remote_code=config.trust_remote_code,
    )
    drawn = make_player(request, quiet=True).table().select("problem", "response")
    request.prompts.unlink()
    return [Label(prompts[row], (response,), 0) for row, response in drawn.iter_rows()]


def recipe(config: RewardConfig, workspace: Workspace) -> Recipe:
    model = RewardModel(config)
    kind, train = read_labels(workspace.folder.data / "train.jsonl", quiet=True)
    dev, test, samples = (
        read_labels(workspace.folder.data / f"{name}.jsonl", quiet=True).rows
        for name in ("dev", "test", "samples")
    )

    def loss(rows: Tensor, step: int) -> dict[str, Tensor]:
        labels = [train[row] for row in rows.tolist()]
        return {"loss": losses(kind, labels, _rewards(model, labels)).mean()}

    def start() -> Learner:
        assert config.learning_rate is not None, "the config is resolved"
        model.adopt(any(x.prompt for x in train), any(isinstance(x.prompt, list) for x in train))
        if not (model.earlier and kind == "best"):  # then its scale is already that of log-odds
            _start_on_the_labels_scale(model, kind, train, samples)
        optimizer = Optimizer(
            model,
            config.learning_rate,
            backend=workspace.backend,
            decay_over=config.steps,
            max_grad_norm=None,
            epsilon=config.adam_epsilon,
            tensorflow_epsilon=True,
        )
        return Rows(len(train), config.batch_size, config.seed), Supervised(
            optimizer, loss, micro_batch=config.micro_batch
        )

    def measure(labels: Sequence[Label]) -> Evaluation:
        return agreement(kind, labels, _predict(model, labels), train)

    def validate() -> Evaluation:
        """Selects by the loss. It also normalises the model, so any weights that are kept come normalised."""
        centre, spread = _moments(_predict(model, samples))
        model.centre.fill_(centre)
        model.spread.fill_(spread)
        found = measure(dev)
        return replace(found, mean_return=-found.metrics["loss"], ci95=None)

    def evaluate(request: EvalConfig) -> Evaluation:
        labels = (
            read_given_labels(config, request.problems, request.prompt_column, kind).rows
            if request.problems
            else test
        )
        return measure(labels[: request.nsamples or None])

    def inputs() -> dict[str, str]:
        labels = "".join(file_hash(workspace.folder.data / f"{name}.jsonl") for name in ("train", "dev"))
        return {"labels": labels, "model's weights": model.digest()}

    return Recipe(
        stages=[Stage("training", model, config, start, validate)],
        inputs=inputs,
        evaluate=evaluate,
        extras=frozenset({"prompt_column"}),
        describe=lambda result: in_words(result) + NONE_HELD_OUT * (train == test),
        split=lambda: split_of(*([(plain(x.prompt), *x.texts) for x in part] for part in (train, dev, test))),
        verdict=lambda result: findings.reward_verdict(kind, test, _predict(model, test), train),
        pictures=lambda result: findings.reward_pictures(
            kind, test[:_AT_ONCE], _predict(model, test[:_AT_ONCE])
        ),
    )


@torch.no_grad()
def _start_on_the_labels_scale(
    model: RewardModel, kind: Kind, train: Sequence[Label], samples: Sequence[Label]
) -> None:
    values = torch.tensor([label.value for label in train], dtype=torch.float64)
    mean, deviation = (
        (0.0, 1.0) if kind == "best" else _moments(values / 2 if kind == "difference" else values)
    )
    centre, spread = _moments((_predict(model, samples) - model.bias) / model.gain)
    model.gain.fill_(deviation / spread)
    model.bias.fill_(mean - centre * deviation / spread)


def _rewards(model: RewardModel, labels: Sequence[Label]) -> Tensor:
    pairs = [(label.prompt, response, label.columns) for label in labels for response in label.responses]
    return model(*zip(*pairs, strict=True))


@torch.no_grad()
def _predict(model: RewardModel, labels: Sequence[Label]) -> Tensor:
    return torch.cat([_rewards(model, labels[n : n + _AT_ONCE]) for n in range(0, len(labels), _AT_ONCE)])


def _moments(values: Tensor) -> tuple[float, float]:
    """The mean, and a deviation that is safe to divide by."""
    deviation = float(values.std(correction=0))
    return float(values.mean()), deviation if deviation > 1e-6 else 1.0
