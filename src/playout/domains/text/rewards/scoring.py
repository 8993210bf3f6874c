"""What scores a response: a reward run, a Hugging Face classifier or a function; and the sum of several."""

import math
import threading
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from playout.core.types import Episodes
from playout.domains.text.config import TextConfig
from playout.domains.text.data.prompts import Prompt
from playout.domains.text.data.queries import Query, one_token
from playout.domains.text.engine.layers import speed_up
from playout.domains.text.models import Pretrained, input_limit
from playout.domains.text.rewards.functions import (
    Parts,
    PythonReward,
    Response,
    RewardFunction,
    Style,
    sample_words,
)
from playout.domains.text.rewards.model import FORMAT_KEY, PairEncoder, RewardModel, in_length_buckets
from playout.domains.text.rewards.verifiers import SHIPPED, Judge, is_shipped
from playout.domains.text.task import Detokenizer, Note, notes, written
from playout.errors import InputError, NonFiniteError, UnavailableError
from playout.io.files import file_hash
from playout.io.folder import RunFolder
from playout.io.objects import import_object, is_address, names_object
from playout.io.settings import each
from playout.io.terminal import logger
from playout.parallel.threads import at_once

log = logger(__name__)

_POSITIVE = ("positive", "pos")


def load_reward(
    name: str,
    device: torch.device,
    *,
    label: str | None = None,
    reads: str | None = None,
    trust_remote_code: bool = False,
    timeout: float | None = None,
    style: Style | None = None,
    judge_model: str | None = None,
    judge_prompt: str | None = None,
) -> RewardFunction:
    if is_address(name):
        return _Shipped(name, Judge(name, judge_model, judge_prompt), timeout, "text")
    if RunFolder(Path(name)).manifest.exists():
        return _TrainedReward(RunFolder(Path(name)), device, reads, trust_remote_code)
    if is_shipped(name):
        return _Shipped(name, SHIPPED[name], timeout, "text")
    if names_object(name):
        return PythonReward(name, import_object(name), timeout, style)
    return ClassifierReward(Pretrained(name, trust_remote_code), device, label, reads)


class _Shipped(PythonReward):
    def check(self, prompt: Prompt) -> None:
        """By trying it."""
        try:
            self.parts([prompt], [Response("Yes.")])
        except UnavailableError as error:
            raise InputError(str(error)) from None


class _TrainedReward(RewardFunction):
    def __init__(self, folder: RunFolder, device: torch.device, reads: str | None, trusted: bool) -> None:
        self.model, self.weights = RewardModel.from_run(folder, trusted).to(device), folder.policy
        if reads is not None:
            self.model.encoder.prompts = reads == "both"

    @torch.no_grad()
    def parts(self, prompts: Sequence[Prompt], responses: Sequence[Response]) -> Parts:
        texts, columns = [x.text for x in prompts], [x.columns for x in prompts]
        return _finite(self.model.normalized(texts, [x.said for x in responses], columns).cpu())

    def digest(self) -> str:
        return file_hash(self.weights)


class ClassifierReward(RewardFunction):
    """With one output, that is the score. With classes, it is a quarter of one class's log-odds.

    A quarter is the slope of the probability at even odds, so the score starts out in the same units.
    """

    def __init__(
        self, source: Pretrained, device: torch.device, label: str | None, reads: str | None
    ) -> None:
        self.source, self.model = (
            source,
            speed_up(source.classifier().requires_grad_(False).eval()).to(device),
        )
        config, tokenizer = self.model.config, source.tokenizer()
        self.pad, self.lock = config.get_text_config().pad_token_id, threading.Lock()
        self.has_classes = config.num_labels > 1
        self.label = _pick_class(source.name, config.id2label, label)
        self.independent = config.problem_type == "multi_label_classification"
        fitted = getattr(config, FORMAT_KEY, {})  # an exported reward run says how it read its labels
        self.offset = fitted.get("offset", 0.0)
        prompts = reads == "both" if reads else fitted.get("prompts", not self.has_classes)
        chat = fitted.get("chat", (prompts and bool(tokenizer.chat_template)) or None)
        self.encoder = PairEncoder(tokenizer, input_limit(self.model, tokenizer), prompts=prompts, chat=chat)
        self.encoder.pairs = fitted.get("pairs", tokenizer.sep_token is not None)

    @torch.no_grad()
    def parts(self, prompts: Sequence[Prompt], responses: Sequence[Response]) -> Parts:
        texts = self.encoder.encode(
            [x.text for x in prompts], [x.said for x in responses], [x.columns for x in prompts]
        )
        pad = self.pad
        if pad is None:  # a causal model finds the end of a text by this id, so no text may end on it
            pad = min(set(range(len(texts) + 1)) - {text["input_ids"][-1] for text in texts})
        with self.lock:
            self.model.config.get_text_config().pad_token_id = pad
            logits = in_length_buckets(
                lambda **x: self.model(**x).logits, texts, pad, self.model.device
            ).cpu()
        score = logits[:, self.label]
        if not self.has_classes:
            return _finite(score + self.offset)
        others = logits.index_fill(1, torch.tensor(self.label), -torch.inf).logsumexp(1)
        return _finite((score if self.independent else score - others) / 4)

    def probabilities(self, scores: Tensor) -> Tensor:
        return (4 * scores).sigmoid()

    def digest(self) -> str:
        return self.source.digest(self.model)


def _finite(scores: Tensor) -> Parts:
    """A model's NaN must not pass for a response that it did not judge."""
    if not scores.isfinite().all():
        raise NonFiniteError("a reward model gave a score that is not finite")
    return {"": scores}


def _pick_class(model: str, classes: Any, label: str | None) -> int:
    wanted = _POSITIVE if label is None else (label.lower(),)
    for index, name in classes.items():
        if name.lower() in wanted:
            return int(index)
    if label is None and [*classes.values()] in (["LABEL_0", "LABEL_1"], [classes[0]]):
        return len(classes) - 1
    names = ", ".join(classes.values())
    raise InputError(f"{model} has no class {label or _POSITIVE[0]!r}; give --reward-label, one of {names}")


class TextReward:
    """The weighted sum of a run's rewards, whose parts it notes on each episode.

    A response is judged up to its first truncate token. If it has none, the penalty replaces its score.
    """

    def __init__(self, config: TextConfig, texts: Detokenizer, device: torch.device) -> None:
        self.config, self.texts, self.warned = config, texts, False
        self.token = one_token(texts.tokenizer, "truncate_text", config.truncate_text or "")
        options: dict[str, Any] = {"timeout": config.reward_timeout, "style": config.reward_style}
        options |= {"judge_model": config.judge_model, "judge_prompt": config.judge_prompt}
        self.load = partial(load_reward, device=device, **options)

    @cached_property
    def functions(self) -> dict[str, RewardFunction]:
        """By the names that they are logged under."""
        config, found, counts = self.config, {}, Counter[str]()
        options: dict[str, Any] = {"label": config.reward_label, "reads": config.reward_reads}
        for name in each(config.reward):
            counts[short := "judge" if is_address(name) else Path(name.rpartition(":")[2]).name] += 1
            short += f"-{counts[short]}" * (counts[short] > 1)
            found[short] = self.load(name=name, trust_remote_code=config.trust_remote_code, **options)
        if config.reward_label and not any(isinstance(x, ClassifierReward) for x in found.values()):
            raise InputError(
                f"reward_label picks a classifier's class, and {' '.join(found)} is no classifier"
            )
        return found

    @cached_property
    def classifier(self) -> ClassifierReward | None:
        """The reward, if it is one classifier with classes and nothing else."""
        functions, config = [*self.functions.values()], self.config
        if len(functions) != 1 or config.environment or config.reward_weights or self.token is not None:
            return None
        return only if isinstance(only := functions[0], ClassifierReward) and only.has_classes else None

    def __call__(self, episodes: Episodes) -> Tensor:
        noted, counted = (
            notes(episodes),
            [(query, self._counted(tokens)) for query, tokens in written(episodes)],
        )
        rows = [row for row, (_, tokens) in enumerate(counted) if tokens is not None]
        rewards = torch.full((len(counted),), self.config.penalty or 0.0, device="cpu")
        if rows:
            prompts = [counted[row][0].prompt for row in rows]
            responses = [self._response(*counted[row], noted[row]) for row in rows]
            rewards[rows] = self.config.reward_scale * self._total(
                prompts, responses, [noted[row] for row in rows]
            )
        return rewards

    def responses(self, episodes: Episodes) -> list[Response]:
        """Whole, whatever the truncate token."""
        return [
            self._response(*pair, note) for pair, note in zip(written(episodes), notes(episodes), strict=True)
        ]

    def penalized(self, episodes: Episodes) -> list[bool]:
        return [self._counted(tokens) is None for _, tokens in written(episodes)]

    def _response(self, query: Query, tokens: Any, note: Note) -> Response:
        if note.messages is None:
            return Response(self.texts.response(query, tokens, special=False), tokens)
        last = next(x for x in reversed(note.messages) if x["role"] == "assistant")
        return Response(last["content"] or "", note.spliced(tokens)[0], note.messages)

    def _total(self, prompts: list[Prompt], responses: list[Response], noted: list[Note]) -> Tensor:
        calls = {name: partial(x.parts, prompts, responses) for name, x in self.functions.items()}
        waiting = [name for name, x in self.functions.items() if x.waits and len(calls) > 1]
        pending = at_once([calls[name] for name in waiting]) if waiting else None
        found = {name: call() for name, call in calls.items() if name not in waiting}
        found |= zip(waiting, pending.get() if pending else (), strict=True)

        weights = dict(zip(calls, self.config.reward_weights or [1.0] * len(calls), strict=True))
        parts = {
            f"{name}/{key}".removesuffix("/"): (weights[name], x)
            for name in calls
            for key, x in found[name].items()
        }
        if self.config.environment:
            parts["environment"] = 1.0, torch.tensor([x.rewards.get("environment", math.nan) for x in noted])
        scores = torch.stack([x.float().cpu() for _, x in parts.values()], 1)
        for prompt, response, note, row in zip(prompts, responses, noted, scores.tolist(), strict=True):
            judged = {name: x for name, x in zip(parts, row, strict=True) if not math.isnan(x)}
            note.rewards = judged if [*parts] != [*calls][:1] else {}  # a lone reward is the return itself
            if not judged and not self.warned:
                self.warned = True
                log.warning(
                    "no reward judged %s, so it gets 0, as will any other such",
                    sample_words(prompt, response),
                )
        return (scores * scores.new_tensor([weight for weight, _ in parts.values()])).nansum(1)

    def _counted(self, tokens: list[int]) -> list[int] | None:
        after = self.config.truncate_after or 0
        if self.token is None:
            return tokens
        return tokens[: tokens.index(self.token, after) + 1] if self.token in tokens[after:] else None
