"""The policy of a text run: made ready to learn, read back, and saved for use without Playout."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from playout.core.backend import CPU, Backend, seeded_globals
from playout.domains.text.config import ModelConfig
from playout.domains.text.data.queries import PromptFormat
from playout.domains.text.data.template import Template
from playout.domains.text.engine.adapters import Adapters, merged_weights, store_only_what_learns, unadapted
from playout.domains.text.engine.layers import blocks
from playout.domains.text.engine.policy import LanguagePolicy
from playout.domains.text.engine.sampler import BuiltInSampler
from playout.domains.text.models import Pretrained, context_length, saving, vocabulary_size
from playout.domains.text.task import TextTask
from playout.errors import InputError
from playout.io.folder import RunFolder, draft_run, publish
from playout.io.terminal import logger
from playout.trainer.recipe import configured
from playout.trainer.storage import load_selected

log = logger(__name__)


class TunedModel:
    """A run's model with its tokeniser and adapters, as a policy."""

    def __init__(self, config: ModelConfig, backend: Backend = CPU) -> None:
        self.config, self.backend, self.source = config, backend, source_of(config)
        model = self.source.causal(backend.dtype if config.lora_rank else torch.float32)
        self.tokenizer = self.source.tokenizer()
        self.template = Template(self.tokenizer, config.template_date)
        self.adapters = Adapters(model, config.lora_rank, "CAUSAL_LM") if config.lora_rank else None
        learner, entropy = (getattr(config, name, None) for name in ("learner", "entropy"))
        self.policy = self._policy(model, value_head=learner == "ppo", entropy_gradient=bool(entropy))
        store_only_what_learns(self.policy)

    @cached_property
    def initial(self) -> LanguagePolicy:
        """The model as it was before tuning."""
        if self.adapters:
            return unadapted(self.policy)
        return self._policy(self.source.causal(self.backend.dtype).requires_grad_(False))

    @cached_property
    def reference(self) -> LanguagePolicy:
        """The model that KL is measured from."""
        if (source := self._reference_source) is None:
            return self.initial
        ours, theirs = self.tokenizer.get_vocab(), source.tokenizer().get_vocab()
        if any(theirs.get(token) != number for token, number in ours.items()):
            raise InputError(f"the reference {source.name} has other tokens than {self.source.name}")
        return self._policy(source.causal(self.backend.dtype).requires_grad_(False))

    @cached_property
    def _reference_source(self) -> Pretrained | None:
        name = getattr(self.config, "reference", None)
        return Pretrained(name, self.config.trust_remote_code) if name else None

    def digests(self) -> dict[str, str]:
        """Of the untrained models, for `Recipe.inputs`."""
        coarsest = torch.float32 if self.config.dtype == "float32" else torch.bfloat16  # on any device
        found = {"model's weights": self.source.digest(self.policy.model, coarsest)}
        if source := self._reference_source:
            found["reference's weights"] = source.digest(self.reference.model, coarsest)
        return found

    @property
    def memory_advice(self) -> str:
        return f"set --max-batch-tokens below {self.policy.max_tokens}"

    @cached_property
    def sampler(self) -> BuiltInSampler:
        return BuiltInSampler(self.policy)

    @cached_property
    def initial_sampler(self) -> BuiltInSampler:
        return BuiltInSampler(self.initial)

    def shard(self, with_reference: bool = True) -> None:
        """If the run is to be sharded. The sampler works on a whole copy, so it comes first."""
        if not self.backend.shard:
            if self.config.shard:
                log.warning("there is one rank, so nothing is sharded; torchrun starts several")
            return
        from playout.core.sharding import shard

        self.sampler.has_room = True
        for policy in (self.reference, self.policy) if with_reference else (self.policy,):
            # With LongRoPE, how often a block runs depends on the texts, which differ between ranks.
            shard(
                policy, blocks(policy.model) if policy.network.rope_switch == math.inf else [], self.backend
            )

    def whole_reference(self) -> AbstractContextManager[None]:
        """Within it, each rank may use the reference model on its own."""
        if not self.backend.shard:
            return nullcontext()
        from playout.core.sharding import unsharded

        return unsharded(self.reference)

    def _policy(self, model: PreTrainedModel, **options: bool) -> LanguagePolicy:
        config = self.config
        return LanguagePolicy(
            model, self.backend, max_rows=config.micro_batch, max_tokens=config.max_batch_tokens, **options
        )

    @classmethod
    def from_run(cls, folder: RunFolder, trust_remote_code: bool, backend: Backend = CPU) -> "TunedModel":
        """This needs no consent for the run's reward, which it does not load."""
        folder.read()
        config = Pretrained(str(folder.path)).run
        assert config is not None
        with seeded_globals(0):
            tuned = cls(replace(config, trust_remote_code=trust_remote_code), backend)
        load_selected(tuned.policy, folder)
        return tuned

    def task(self) -> TextTask:
        assert self.config.response_length is not None, "the config is resolved"
        stops = self.source.end_tokens(self.tokenizer) if getattr(self.config, "stop_at_eos", True) else ()
        return TextTask(self.config.response_length, stops)

    def save(self, folder: Path) -> None:
        """For plain transformers. That cannot put one adapter on another, so then it gets the whole model."""
        with saving(folder, self.tokenizer) as scratch:
            if self.adapters and self.source.base:
                bare = unadapted(model := self.policy.model)
                bare.save_pretrained(scratch, state_dict=bare.state_dict() | dict(merged_weights(model)))
            else:
                self.write(scratch)

    def write(self, folder: Path, weights: dict[str, Tensor] | None = None) -> None:
        """The adapters alone if there are any, and otherwise the whole model. By default, its own weights."""
        if self.adapters:
            self.adapters.save(folder, self._moved_trunk, weights)
        else:
            self.policy.model.save_pretrained(folder, state_dict=weights)

    @cached_property
    def _moved_trunk(self) -> tuple[str, str] | None:
        return self.source.moved_trunk(self.policy.model)


def source_of(config: ModelConfig) -> Pretrained:
    return Pretrained(config.model, config.trust_remote_code, config.tokenizer)


def prompt_format(
    config: Any, model: PreTrainedConfig, tools: list[dict[str, Any]] | None = None
) -> PromptFormat:
    """By those settings of a `PromptFormat` that `config` has."""
    context, query_length = context_length(model), getattr(config, "query_length", None)
    if context is not None and context < (needed := (query_length or 1) + config.response_length):
        raise InputError(
            f"{config.model} has room for {context} tokens, "
            f"but query_length and response_length add up to {needed}"
        )
    room, date = context and context - config.response_length, getattr(config, "template_date", None)
    return configured(
        PromptFormat, config, room=room, date=date, tools=tools, vocabulary=vocabulary_size(model)
    )


def export_merged(name: str, out: Path, trust_remote_code: bool) -> None:
    """A run, or an adapter, as a model of its own."""
    with draft_run(out) as draft:
        source = Pretrained(name, trust_remote_code)
        if source.run:
            tuned = TunedModel.from_run(RunFolder(Path(name)), trust_remote_code)
            model = tuned.adapters.wrapper.merge_and_unload() if tuned.adapters else tuned.policy.model
            source = tuned.source
        else:
            model = source.causal()
        dtype = source.config().dtype or torch.float32
        for weight in model.parameters():
            weight.data = weight.data.to(dtype)
        with saving(draft.path, source.tokenizer()) as scratch:
            model.save_pretrained(scratch)
            if model.config.sub_configs:
                source.copy_processor(scratch)
        publish(draft, out)
