"""The policy of a text run: made ready to learn, read back, and saved for use without Playout."""

import os
from dataclasses import replace
from pathlib import Path

from playout.core.backend import seeded_globals
from playout.domains.text.adapters import Adapters, save_pretrained, store_only_what_learns
from playout.domains.text.config import TextConfig
from playout.domains.text.models import Source, end_tokens
from playout.domains.text.policy import LanguagePolicy
from playout.domains.text.queries import Framing
from playout.domains.text.task import TextTask
from playout.errors import InputError
from playout.io.folder import RunFolder, draft_run, publish
from playout.trainer.storage import load_selected


class Tuned:
    """A run's model with its tokeniser and adapters, as a policy."""

    def __init__(self, config: TextConfig) -> None:
        self.config, self.source = config, Source(config.model, config.trust_remote_code)
        model, self.tokenizer = self.source.causal(), self.source.tokenizer()
        self.adapters = Adapters(model, config.lora_rank, "CAUSAL_LM") if config.lora_rank else None
        self.policy = LanguagePolicy(
            model, value_head=config.learner == "ppo", entropy_gradient=bool(config.entropy)
        )
        store_only_what_learns(self.policy)

    @classmethod
    def from_run(cls, folder: RunFolder, trust_remote_code: bool) -> "Tuned":
        """This needs no consent for the run's reward, which it does not load."""
        if (domain := folder.read()["domain"]) != "text":
            hint = "eval" if domain == "text-reward" else "sample"
            raise InputError(
                f"{folder.path} is a {domain} run, with no language model; try: playout {hint} {folder.path}"
            )
        with seeded_globals(0):
            tuned = cls(replace(folder.settings(TextConfig), trust_remote_code=trust_remote_code))
        load_selected(tuned.policy, folder)
        return tuned

    def task(self) -> TextTask:
        assert self.config.response_length is not None, "the config is resolved"
        stops = end_tokens(self.policy.model, self.tokenizer) if self.config.stop_at_eos else ()
        return TextTask(self.config.response_length, stops)

    def save(self, folder: Path) -> None:
        """The adapters alone if there are any, and otherwise the whole model."""
        if self.adapters:
            save_pretrained(self.adapters.wrapper, self.tokenizer, folder, save_embedding_layers=False)
        else:
            save_pretrained(self.policy.model, self.tokenizer, folder)


def framing_of(config: TextConfig, context: int | None) -> Framing:
    assert config.response_length is not None, "the config is resolved"
    texts = {name: getattr(config, name) or "" for name in ("prefix", "suffix", "start_text", "end_text")}
    room = room_for_query(config.model, context, config.query_length, config.response_length)
    return Framing(room=room, query_length=config.query_length, chat=config.chat, **texts)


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
        tuned = Tuned.from_run(RunFolder(Path(run)), trust_remote_code)
        model = tuned.adapters.wrapper.merge_and_unload() if tuned.adapters else tuned.policy.model
        save_pretrained(model, tuned.tokenizer, draft.path)
        publish(draft, Path(out))
