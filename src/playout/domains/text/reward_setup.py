"""A reward run: its labels, split once and kept in the run, and the fitting of a model to them."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase as Tokenizer

from playout.algorithms.adam import AdamSettings
from playout.algorithms.supervised import Supervised
from playout.domains.text import findings
from playout.domains.text.agreement import agreement, by_length, in_words, losses
from playout.domains.text.chat import plain
from playout.domains.text.config import RewardConfig, TextSampleConfig
from playout.domains.text.labels import Kind, Label, Labels, read_labels, write_labels
from playout.domains.text.models import Source, lasting, weights_hash
from playout.domains.text.prompts import Prompt, read_prompts, write_prompts
from playout.domains.text.reward_model import RewardModel
from playout.domains.text.sampling import make_player
from playout.domains.text.splits import FEWEST, NONE_HELD_OUT, hold_out
from playout.errors import InputError
from playout.io.files import file_hash
from playout.io.terminal import logger
from playout.trainer.config import EvalConfig
from playout.trainer.evaluation import Evaluation
from playout.trainer.findings import Picture, Split, Verdict, split_of
from playout.trainer.job import Job

log = logger(__name__)

_GPT2, _GPT2_SIZE = "openai-community/gpt2", 50257
_HELD_OUT = {"test": 1000, "dev": 256}
_AT_ONCE = 256  # labels that are tokenised together


def prepare(config: RewardConfig, data: Path) -> RewardConfig:
    if not data.exists():
        _split(config, data)
        config = replace(config, model=lasting(config.model), policy=config.policy and lasting(config.policy))
    count = len(read_labels(data / "train.jsonl").rows)
    steps = -(-config.epochs * count // config.batch_size)
    return config._with_defaults(steps=steps, learning_rate=1e-3 if config.lora_rank else 5e-5)


def _split(config: RewardConfig, data: Path) -> None:
    kind, rows = _read(config, config.labels)
    rows, most = rows[: config.max_labels], {"dev": _HELD_OUT["dev"]} if config.test_labels else _HELD_OUT
    if kind != "best" and len({label.value for label in rows}) == 1:
        raise InputError(f"{config.labels}: every {kind} is {rows[0].value:g}, so there is nothing to learn")
    # The labels of one prompt stay on one side, unless there are too few prompts to part that way.
    by_prompt = len({plain(label.prompt) for label in rows}) >= FEWEST
    splits = hold_out(
        rows, lambda x: (by_prompt and plain(x.prompt)) or (plain(x.prompt), *x.responses), most
    )
    if config.test_labels:
        splits["test"] = _read(config, config.test_labels, like=kind).rows
    for name, held in splits.items():
        write_labels(data / f"{name}.jsonl", Labels(kind, held))
    log.info("labels: %s", ", ".join(f"{len(splits[name]):,} {name}" for name in ("train", "dev", "test")))
    write_labels(data / "samples.jsonl", Labels("score", _samples(config, splits["train"], data)))


def _read(config: RewardConfig, path: Path, like: Kind | None = None) -> Labels:
    @cache
    def tokenizer() -> Tokenizer:
        own = Source(config.label_tokenizer or config.model, config.trust_remote_code).tokenizer()
        return own if config.label_tokenizer or len(own) == _GPT2_SIZE else Source(_GPT2).tokenizer()

    labels = read_labels(path, tokenizer)
    if like not in (None, labels.kind):
        raise InputError(f"{path} has labels of the kind {labels.kind!r}; expected {like!r}, as in training")
    return labels


def _samples(config: RewardConfig, train: Sequence[Label], data: Path) -> list[Label]:
    """What the initial policy writes. If there is none to ask, some of the labelled responses stand in."""
    rng, count = random.Random(config.seed), config.normalize_samples
    source = Source(config.policy or config.model, config.trust_remote_code)
    if not config.policy and not source.writes():
        if config.prompts:
            raise InputError(f"{config.model} cannot write responses to {config.prompts}; name a --policy")
        log.info("with no --policy, rewards are normalised on the labels' own texts")
        texts = [Label(label.prompt, (response,), 0) for label in train for response in label.responses]
        return rng.sample(texts, min(count, len(texts)))

    known = [x.text for x in read_prompts(config.prompts)] if config.prompts else [x.prompt for x in train]
    prompts, chats = rng.sample(known, min(count, len(known))), bool(source.tokenizer().chat_template)
    write_prompts(data / "prompts.jsonl", [Prompt(text if chats else plain(text), {}) for text in prompts])
    log.info("drawing %d samples of %s to normalise the rewards on", count, source.name)
    request = TextSampleConfig(
        model=source.name,
        prompts=data / "prompts.jsonl",
        nsamples=count,
        stop_at_eos=chats and not isinstance(prompts[0], str),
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


def build(config: RewardConfig, data: Path) -> "RewardJob":
    return RewardJob(config, data)


class RewardJob(Job[RewardConfig]):
    def __init__(self, config: RewardConfig, data: Path) -> None:
        self.model = RewardModel(config)
        super().__init__(config, self.model)
        self.kind, self.train = read_labels(data / "train.jsonl")
        self.held = {name: read_labels(data / f"{name}.jsonl").rows for name in ("dev", "test", "samples")}

    def inputs(self) -> dict[str, str]:
        labels = "".join(file_hash(self.folder.data / f"{name}.jsonl") for name in ("train", "dev"))
        return {"labels": labels, "model's weights": weights_hash(self.model.trunk)}

    def learner(self) -> Supervised:
        config, prompts = self.config, [label.prompt for label in self.train]
        assert config.learning_rate is not None, "the config is resolved"
        self.model.adopt(any(prompts), any(isinstance(prompt, list) for prompt in prompts))
        self._start_on_the_labels_scale()

        def loss(rows: Tensor) -> dict[str, Tensor]:
            labels = [self.train[row] for row in rows.tolist()]
            return {"loss": losses(self.kind, labels, self._rewards(labels)).mean()}

        adam = AdamSettings(
            learning_rate=config.learning_rate,
            decay_over=config.steps,
            max_grad_norm=None,
            epsilon=config.adam_epsilon,
            tensorflow_epsilon=True,
            micro_batch=config.micro_batch,
        )
        return Supervised(
            self.model, adam, loss, rows=len(self.train), batch_size=config.batch_size, seed=config.seed
        )

    @torch.no_grad()
    def _start_on_the_labels_scale(self) -> None:
        values = torch.tensor([label.value for label in self.train], dtype=torch.float64)
        values = values / 2 if self.kind == "difference" else values
        mean, deviation = (0.0, 1.0) if self.kind == "best" else _moments(values)
        centre, spread = _moments(self._judge(self.held["samples"]))
        self.model.gain.fill_(deviation / spread)
        self.model.bias.fill_(mean - centre * deviation / spread)

    def dev(self) -> Evaluation:
        """Selects by the loss. It also normalises the model, so any weights that are kept come normalised."""
        centre, spread = _moments(self._judge(self.held["samples"]))
        self.model.centre.fill_(centre)
        self.model.spread.fill_(spread)
        found = self._agreement(self.held["dev"])
        return replace(found, mean_return=-found.metrics["loss"], ci95=None)

    def evaluate(self, config: EvalConfig, show_progress: bool = False) -> Evaluation:
        labels = _read(self.config, config.problems, self.kind).rows if config.problems else self.held["test"]
        return self._agreement(labels[: config.nsamples or None])

    def describe(self, result: Evaluation) -> str:
        return in_words(result) + NONE_HELD_OUT * (self.train == self.held["test"])

    def split(self) -> Split:
        splits = self.train, self.held["dev"], self.held["test"]
        return split_of(*([(plain(x.prompt), *x.responses) for x in labels] for labels in splits))

    def verdict(self, result: Evaluation) -> Verdict:
        labels = self.held["test"]
        naive = agreement(self.kind, labels, by_length(self.kind, labels, self.train), self.train)
        return findings.reward_verdict(result, naive)

    def pictures(self, result: Evaluation) -> list[Picture]:
        labels = self.held["test"][:_AT_ONCE]
        return findings.reward_pictures(self.kind, labels, self._judge(labels))

    def _agreement(self, labels: Sequence[Label]) -> Evaluation:
        return agreement(self.kind, labels, self._judge(labels), self.train)

    def _rewards(self, labels: Sequence[Label]) -> Tensor:
        pairs = [(label.prompt, response) for label in labels for response in label.responses]
        return self.model(*zip(*pairs, strict=True))

    @torch.no_grad()
    def _judge(self, labels: Sequence[Label]) -> Tensor:
        return torch.cat([self._rewards(labels[n : n + _AT_ONCE]) for n in range(0, len(labels), _AT_ONCE)])


def _moments(values: Tensor) -> tuple[float, float]:
    """The mean, and a deviation that is safe to divide by."""
    deviation = float(values.std(correction=0))
    return float(values.mean()), deviation if deviation > 1e-6 else 1.0
