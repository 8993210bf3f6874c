"""The reward model of `playout text loop`: a frozen trunk, and a head that is fitted afresh to the labels.

Ziegler et al. train the whole network at each fit. A head alone needs few labels, is fitted before
any labeller has to wait, and can say how sure it is.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path

import torch
from torch import Tensor, nn

from playout.core.backend import Backend, seeded_globals
from playout.domains.text.data.chat import Text
from playout.domains.text.data.prompts import Prompt
from playout.domains.text.engine.layers import blocks, speed_up
from playout.domains.text.labelling.answers import Answer, Question
from playout.domains.text.labelling.head import Choices, Head, cross_validated
from playout.domains.text.models import Pretrained, input_limit
from playout.domains.text.rewards.functions import Parts, Response, RewardFunction
from playout.domains.text.rewards.model import PairEncoder, in_length_buckets
from playout.errors import NonFiniteError
from playout.trainer.storage import load_state, save_state

_DEPTH = 2 / 3  # the last blocks serve the trunk's own task, and tell a linear head less
_REMEMBERED = 50_000  # questions whose features are kept


class _DeepEnough(Exception):
    """Ends a pass through the trunk, and carries its states."""


class Features:
    """The mean state of a response's tokens, read after its prompt, two thirds of the way up a trunk."""

    def __init__(self, source: Pretrained, backend: Backend) -> None:
        with seeded_globals(0):  # for a pooler that its file lacks
            self.trunk = source.trunk().eval().requires_grad_(False)
        self.tokenizer, self.digest = source.tokenizer(), source.digest(self.trunk)
        for weight in speed_up(self.trunk).parameters():  # buffers, such as RoPE's, keep their precision
            weight.data = weight.data.to(backend.dtype)
        self.trunk.to(backend.device)
        self.encoder = PairEncoder(self.tokenizer, input_limit(self.trunk, self.tokenizer))
        if found := blocks(self.trunk):
            found[round(_DEPTH * len(found)) - 1].register_forward_hook(_stop)

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Text], responses: Sequence[str]) -> Tensor:
        own = self.tokenizer(list(responses), add_special_tokens=False, verbose=False)["input_ids"]
        texts = []
        for prompt, response, tokens in zip(prompts, responses, own, strict=True):
            self.encoder.chat = isinstance(prompt, list)
            [text] = self.encoder.encode([prompt], [response])
            length = len(text["input_ids"])  # one more token is for any that closes the text
            texts.append(text | {"counts": [int(length - n <= len(tokens) + 1) for n in range(length)]})
        return in_length_buckets(
            self._means, texts, self.tokenizer.pad_token_id or 0, self.trunk.device
        ).cpu()

    def _means(self, counts: Tensor, **inputs: Tensor) -> Tensor:
        try:
            states = self.trunk(**inputs).last_hidden_state
        except _DeepEnough as stop:
            [states] = stop.args
        states = nn.functional.layer_norm(states.float(), states.shape[-1:])  # a first token's is often huge
        return (states * counts[..., None]).sum(1) / counts.sum(1, keepdim=True)


def _stop(block: nn.Module, inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
    raise _DeepEnough(output[0] if isinstance(output, tuple) else output)


class LearnedReward(RewardFunction):
    """It is 0 until it is fitted or loaded. Then the initial policy's responses have mean 0, deviation 1."""

    def __init__(self, source: Pretrained, backend: Backend) -> None:
        self.source, self.backend = source, backend
        self.head: Head | None = None
        self.line: dict[str, Tensor] = {}
        # A question has a pass of its own, so its features are the same whenever they are computed.
        self._of = lru_cache(_REMEMBERED)(
            lambda prompt, texts: self.features([json.loads(prompt)] * len(texts), texts)
        )

    @cached_property
    def features(self) -> Features:
        return Features(self.source, self.backend)

    def parts(self, prompts: Sequence[Prompt], responses: Sequence[Response]) -> Parts:
        if not self.line:
            return {"": torch.zeros(len(responses))}
        features = self.features([x.text for x in prompts], [x.text for x in responses])
        if not features.isfinite().all():  # which would pass for responses that were not judged
            raise NonFiniteError("the reward model's states are not finite")
        return {"": (features.double() @ self.line["weights"] + self.line["bias"]).float()}

    def digest(self) -> str:
        return self.features.digest

    def fit(self, labels: Sequence[Answer], initial: int) -> None:
        """The first `initial` labels are about the initial policy. "All bad" says nothing of any order."""
        if not (ranking := _ranking(labels)):
            return
        self.head = Head(self._choices(ranking))
        scores = torch.cat([self._features(*label.question[:2]) for label in labels[:initial]]).double()
        scores = scores @ self.head.weights
        spread = float(scores.std(correction=0)) or 1.0
        self.line = {"weights": self.head.weights / spread, "bias": -scores.mean() / spread}

    def most_informative(self, questions: Sequence[Question], count: int) -> list[Question]:
        if self.head is None or count == len(questions):
            return list(questions[:count])
        features = [self._features(*question[:2]) for question in questions]
        worth = self.head.information(Choices.of(features, [None] * len(features)))
        return [questions[index] for index in worth.argsort(descending=True, stable=True)[:count].tolist()]

    def hits(self, labels: Sequence[Answer], among: int | None = None) -> tuple[list[Answer], Tensor]:
        """The labels that name a best response, and whether a head that never saw their prompts picks it.

        Such heads are fitted to the others of the first `among` labels, or of all.
        """
        ranking = _ranking(labels)
        if not (chosen := [label for label in ranking if label.choice is not None]):
            return [], torch.zeros(0)
        prompts: dict[str, int] = {}
        groups = torch.tensor([prompts.setdefault(repr(x.question.prompt), len(prompts)) for x in ranking])
        if len(prompts) == 1:
            groups = torch.tensor([label.number for label in ranking])
        found = cross_validated(self._choices(ranking), groups, len(_ranking(labels[:among])))
        return chosen, found[[label.choice is not None for label in ranking]]

    def save(self, path: Path) -> None:
        save_state(path, "policy", self.line)

    def load(self, path: Path) -> None:
        with suppress(FileNotFoundError):
            self.line = load_state(path, "policy")

    def _choices(self, labels: Sequence[Answer]) -> Choices:
        features = [self._features(label.question.prompt, label.ranked[0]) for label in labels]
        return Choices.of(features, [label.ranked[1] for label in labels])

    def _features(self, prompt: Text, responses: tuple[str, ...]) -> Tensor:
        return self._of(json.dumps(prompt), responses)


def _ranking(labels: Sequence[Answer]) -> list[Answer]:
    return [label for label in labels if label.verdict != "bad"]
