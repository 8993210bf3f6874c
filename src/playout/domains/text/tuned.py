"""The policy of a text run: made ready to learn, read back, and saved for use without Playout."""

import math
import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from playout.core.backend import CPU, Backend, seeded_globals
from playout.domains.text.adapters import Adapters, store_only_what_learns, unadapted
from playout.domains.text.config import TextConfig
from playout.domains.text.layers import blocks
from playout.domains.text.models import Pretrained, end_tokens, saving
from playout.domains.text.policy import LanguagePolicy
from playout.domains.text.queries import PromptFormat
from playout.domains.text.sampler import BuiltInSampler
from playout.domains.text.task import TextTask
from playout.errors import InputError
from playout.io.folder import RunFolder, draft_run, publish
from playout.trainer.storage import load_selected


class TunedModel:
    """A run's model with its tokeniser and adapters, as a policy."""

    def __init__(self, config: TextConfig, backend: Backend = CPU) -> None:
        self.config, self.backend = config, backend
        self.source = Pretrained(config.model, config.trust_remote_code)
        model = self.source.causal(backend.dtype if config.lora_rank else torch.float32)
        self.tokenizer = self.source.tokenizer()
        self.adapters = Adapters(model, config.lora_rank, "CAUSAL_LM") if config.lora_rank else None
        self.policy = self._policy(
            model, value_head=config.learner == "ppo", entropy_gradient=bool(config.entropy)
        )
        store_only_what_learns(self.policy)

    @cached_property
    def reference(self) -> LanguagePolicy:
        """The model as it was before tuning."""
        if self.adapters:
            return unadapted(self.policy)
        return self._policy(self.source.causal(self.backend.dtype).requires_grad_(False))

    @cached_property
    def sampler(self) -> BuiltInSampler:
        return BuiltInSampler(self.policy)

    @cached_property
    def reference_sampler(self) -> BuiltInSampler:
        return BuiltInSampler(self.reference)

    def shard(self) -> None:
        """Every rank calls this. The sampler works on a whole copy, so it comes first."""
        from playout.core.sharding import shard

        self.sampler.has_room = True
        for policy in (self.reference, self.policy):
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
        if (domain := folder.read()["domain"]) != "text":
            hint = "eval" if domain == "text-reward" else "sample"
            raise InputError(
                f"{folder.path} is a {domain} run, with no language model; try: {folder.command(hint)}"
            )
        with seeded_globals(0):
            tuned = cls(replace(folder.settings(TextConfig), trust_remote_code=trust_remote_code), backend)
        load_selected(tuned.policy, folder)
        return tuned

    def task(self) -> TextTask:
        assert self.config.response_length is not None, "the config is resolved"
        stops = end_tokens(self.policy.model, self.tokenizer) if self.config.stop_at_eos else ()
        return TextTask(self.config.response_length, stops)

    def save(self, folder: Path) -> None:
        with saving(folder, self.tokenizer) as scratch:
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


def prompt_format(config: TextConfig, context: int | None) -> PromptFormat:
    assert config.response_length is not None, "the config is resolved"
    texts = {name: getattr(config, name) or "" for name in ("prefix", "suffix", "start_text", "end_text")}
    room = room_for_query(config.model, context, config.query_length, config.response_length)
    return PromptFormat(room=room, query_length=config.query_length, chat=config.chat, **texts)


def room_for_query(
    model: str, context: int | None, query_length: int | None, response_length: int
) -> int | None:
    if context is not None and context - response_length < (query_length or 1):
        raise InputError(
            f"{model} has room for {context} tokens, but query_length and response_length add up "
            f"to {(query_length or 1) + response_length}"
        )
    return context and context - response_length


def export_merged(run: str | os.PathLike[str], out: str | os.PathLike[str], trust_remote_code: bool) -> None:
    with draft_run(Path(out)) as draft:
        tuned = TunedModel.from_run(RunFolder(Path(run)), trust_remote_code)
        model = tuned.adapters.wrapper.merge_and_unload() if tuned.adapters else tuned.policy.model
        dtype = tuned.source.config().dtype or torch.float32
        for weight in model.parameters():
            weight.data = weight.data.to(dtype)
        with saving(draft.path, tuned.tokenizer) as scratch:
            model.save_pretrained(scratch)
            if model.config.sub_configs:
                tuned.source.copy_processor(scratch)
        publish(draft, Path(out))
