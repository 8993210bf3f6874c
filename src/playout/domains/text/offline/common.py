"""What `playout text sft` and `playout text dpo` share: a model that learns from rows which the run keeps."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from playout.algorithms.optimizer import Optimizer
from playout.core.batch import fingerprint
from playout.core.choose import Sample
from playout.core.collectors import Rows
from playout.core.types import Algorithm, Collector, Episodes, Setup
from playout.domains.text import findings
from playout.domains.text.config import DPOConfig, SFTConfig
from playout.domains.text.data.chat import plain
from playout.domains.text.data.labels import Label, Labels, read_labels, write_labels
from playout.domains.text.data.prompts import Prompt, read_prompts
from playout.domains.text.data.queries import Query, check_vocabulary
from playout.domains.text.data.splits import NONE_HELD_OUT, hold_out_labels
from playout.domains.text.data.template import Template
from playout.domains.text.defaults import response_defaults
from playout.domains.text.engine.policy import LanguagePolicy
from playout.domains.text.inputs import pinned
from playout.domains.text.models import context_length, vocabulary_size
from playout.domains.text.offline.examples import Encoder, Example, as_episodes
from playout.domains.text.task import Detokenizer
from playout.domains.text.tools import Tools
from playout.domains.text.tuned import TunedModel, prompt_format, source_of
from playout.errors import InputError
from playout.io.files import file_hash
from playout.io.terminal import logger
from playout.trainer.config import EvalConfig, RunPlayConfig
from playout.trainer.defaults import defaults_of, with_defaults
from playout.trainer.play import Player
from playout.trainer.recipe import Learner, Recipe, Stage, Workspace
from playout.trainer.results import Evaluation, Picture, Verdict, split_of

log = logger(__name__)

C = TypeVar("C", bound=SFTConfig | DPOConfig)
Reader = Callable[[C, Path, str | None], list[Label]]
"""From a file, and its prompts' column if named: rows with one response, or with the chosen one first."""

_HELD_OUT, _LONGEST, _PREVIEW, _OPENING_WORDS = {"test": 256, "dev": 64}, 2048, 64, 8
_FILLED_ON_A_CPU = 0.4
"""With no group of responses to a long prompt, a smaller pass is as quick, and takes less memory."""
_SHARED = 16  # first tokens, such as a system message's, for which rows share a pass


def prepared(config: C, data: Path, read: Reader[C], source: Path, tests: Path | None) -> C:
    if not data.exists():
        given = read(config, source, config.prompt_column), read(config, tests, None) if tests else []
        config = pinned(config, data)
        if config.tools:  # their schemas are all that is needed, so the run names no code
            tools = {"tools": Tools(config.tools).schemas}
            given = tuple([x._replace(columns=tools | {**x.columns}) for x in part] for part in given)  # type: ignore[assignment]
        context = context_length(source_of(config).config())
        if context and (config.max_length or 0) > context:
            raise InputError(
                f"{config.model} has room for {context} tokens, but max_length is {config.max_length}"
            )
        conversations = config.chat or any(isinstance(row.prompt, list) for row in given[0])
        length = min(response_defaults(conversations, context)["response_length"], (context or _LONGEST) // 2)
        config = with_defaults(
            replace(config, tools=None), max_length=min(context or _LONGEST, _LONGEST), response_length=length
        )

        splits = hold_out_labels(
            _usable(config, given[0], source), {"dev": _HELD_OUT["dev"]} if tests else _HELD_OUT
        )
        splits |= {"test": _usable(config, given[1], tests)} if tests else {}
        for name, rows in splits.items():
            write_labels(
                data / f"{name}.jsonl", Labels("score" if isinstance(config, SFTConfig) else "best", rows)
            )
        log.info("rows: %s", ", ".join(f"{len(splits[name]):,} {name}" for name in ("train", "dev", "test")))
    config = with_defaults(config, **defaults_of(config))
    count = len(read_labels(data / "train.jsonl", quiet=True).rows)
    return with_defaults(config, steps=-(-(config.epochs or 1) * count // min(config.batch_size, count)))


def _encoder(config: C, template: Template) -> Encoder:
    if (config.max_length or 0) < 2:
        raise InputError(f"max_length should be 2 or more, found {config.max_length}")
    return Encoder(
        template, source_of(config).end_tokens(template.tokenizer), config.max_length or 0, config.chat
    )


def _usable(config: C, rows: Sequence[Label], path: object) -> list[Label]:
    """Those with something to learn. What befell them is logged."""
    source, usable, fates = source_of(config), [], Counter[str]()
    encoder = _encoder(config, Template(tokenizer := source.tokenizer(), config.template_date))
    size = vocabulary_size(source.config())
    for number, row in enumerate(rows, 1):
        encoder.fates.clear()
        try:
            examples = encoder.examples(row)
        except InputError as error:
            raise InputError(f"{path}, row {number}: {error}") from None
        for example in examples:
            check_vocabulary(example.tokens, size, tokenizer, f"{path}, row {number}")
        usable += [row] * bool(examples)
        fates.update(encoder.fates.keys())
    if not usable:
        raise InputError(f"{path}: all {len(rows)} rows {next(fate for fate in fates if 'skipped' in fate)}")
    for fate, count in fates.items():
        log.warning("%d of %d rows %s", count, len(rows), fate)
    return usable


@dataclass
class _Batches(Collector[Episodes]):
    rows: Rows
    encode: Callable[[Tensor], Episodes]

    def collect(self, step: int, rng: torch.Generator) -> Episodes:
        return self.encode(self.rows.collect(step, rng)[0])


class Offline(Generic[C]):
    """A run's model and rows, and the parts of its recipe that do not depend on the loss."""

    def __init__(self, config: C, workspace: Workspace, read: Reader[C]) -> None:
        self.config, self.read = config, read
        self.workspace, self.tuned = workspace, TunedModel(config, workspace.backend)
        self.encoder, self.paired = _encoder(config, self.tuned.template), isinstance(config, DPOConfig)
        self.train, self.dev, self.test = (
            read_labels(self._file(x), quiet=True).rows for x in ("train", "dev", "test")
        )

    def episodes(self, rows: Sequence[Label]) -> tuple[Episodes, Tensor]:
        """Also the row that each episode comes from."""
        groups, owners = defaultdict[object, list[Example]](list), defaultdict[object, list[int]](list)
        for number, row in enumerate(rows):
            for example in self.encoder.examples(row):
                groups[key := number if self.paired else tuple(example.tokens[:_SHARED])].append(example)
                owners[key].append(number)
        episodes = as_episodes([*groups.values()], self.workspace.backend.device)
        return episodes, torch.tensor([*chain(*owners.values())])

    @cached_property
    def optimizer(self) -> Optimizer:
        config, policy = self.config, self.tuned.policy
        assert config.learning_rate is not None, "the config is resolved"
        if policy.model.device.type == "cpu" and not config.max_batch_tokens:
            policy.filled = _FILLED_ON_A_CPU
        self.tuned.shard(with_reference=self.paired)
        return Optimizer(
            policy,
            config.learning_rate,
            backend=self.workspace.backend,
            decay_over=config.steps,
            max_grad_norm=config.max_grad_norm or None,
            micro_batch=partial(policy.micro_batches, whole=self.paired),
            together=2 if self.paired else 1,
        )

    def shared_logprobs(self, policy: LanguagePolicy, episodes: Episodes) -> Tensor:
        """During training, when the ranks divide the work."""
        return self.optimizer.scores(episodes, policy.score).logprobs

    def cases(self, request: EvalConfig) -> list[Label]:
        if not (path := request.problems):
            return self.test[: request.nsamples or None]
        rows = self.read(self.config, path, request.prompt_column)[: request.nsamples or None]
        return _usable(self.config, rows, path)

    def recipe(
        self,
        algorithm: Callable[[Optimizer], Algorithm[Episodes]],
        validate: Callable[[], Evaluation],
        evaluate: Callable[[EvalConfig], Evaluation],
        describe: Callable[[Evaluation], str],
        verdict: Callable[[Evaluation], Verdict],
        pictures: Sequence[Picture],
    ) -> Recipe:
        config, tuned, seen = self.config, self.tuned, self.train == self.test

        def start() -> Learner:
            rows = Rows(len(self.train), config.batch_size, config.seed)
            return _Batches(rows, lambda x: self.episodes([self.train[n] for n in x.tolist()])[0]), algorithm(
                self.optimizer
            )

        def inputs() -> dict[str, str]:
            tokens = fingerprint([x.tokens for row in self.dev for x in self.encoder.examples(row)])
            return tuned.digests() | {"rows": file_hash(self._file("train")), "rows' tokens": tokens}

        def judged(result: Evaluation) -> Verdict:
            doubt = "A tuned model always does well on its own rows. Test it on others."
            return replace(verdict(result), gain=None, doubt=doubt) if seen else verdict(result)

        def drawn(result: Evaluation) -> list[Picture]:
            few = EvalConfig(nsamples=min(findings.SHOWN, len(self.test)))
            return [
                *pictures,
                findings.before_and_after(*(self.player(few, x).table() for x in (False, True))),
            ]

        return Recipe(
            stages=[
                Stage("training", tuned.policy, config, start, validate, memory_advice=tuned.memory_advice)
            ],
            inputs=inputs,
            evaluate=evaluate,
            player=self.player,
            extras=frozenset({"prompt_column"}),
            export=lambda: tuned.save(self.workspace.folder.policy.parent),
            describe=lambda result: describe(result) + NONE_HELD_OUT * seen,
            split=lambda: split_of(
                *([(plain(x.prompt), *x.texts) for x in part] for part in (self.train, self.dev, self.test))
            ),
            verdict=judged,
            pictures=drawn,
        )

    def player(self, request: RunPlayConfig, initial: bool = False) -> Player:
        """For `playout sample`. The few samples that a result shows are only the start of each response."""
        tuned, task = self.tuned, self.tuned.task()
        if request.best_of > 1:
            raise InputError("best_of picks by a reward, and this run has none")
        if isinstance(request, EvalConfig):
            task = replace(task, horizon=min(task.horizon, _PREVIEW))
        texts, form = (
            Detokenizer(task, tuned.tokenizer),
            prompt_format(self.config, tuned.policy.model.config),
        )

        def read(path: Path) -> list[Query]:
            return form.encode(
                read_prompts(path, request.prompt_column, like=self.config.prompt_column), tuned.tokenizer
            )

        starts = [(x.prompt or " ".join(x.texts[0].split(" ")[:_OPENING_WORDS]), x) for x in self.test]
        prompts = [*{plain(start): Prompt(start, {**row.columns}) for start, row in starts}.values()]
        parts: dict[str, Any] = {
            "show": texts.show,
            "columns": texts.columns,
            "read": read,
            "train": [],
            "dev": [],
        }
        test = form.encode(prompts, tuned.tokenizer, quiet=True)
        setup = Setup(task=task, policy=tuned.initial if initial else tuned.policy, test=test, **parts)
        sampler = tuned.initial_sampler if initial else tuned.sampler
        return replace(
            self.workspace.player(setup, request, Sample(), sampler, initial=initial), rewarded=False
        )

    def _file(self, split: str) -> Path:
        return self.workspace.folder.data / f"{split}.jsonl"
