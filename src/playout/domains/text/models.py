"""Loading a model and its tokeniser. No code that comes with a model is ever run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from playout.runtime.errors import InputError
from playout.runtime.folder import RunFolder


def load_model(name: str, device: torch.device) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """In single precision: in half, a cached step and a full pass disagree by too much to learn from."""
    if RunFolder(Path(name)).manifest.exists():
        domain = RunFolder(Path(name)).read()["domain"]
        raise InputError(f"{name} is a {domain} run, with no language model; try: playout sample {name}")
    try:
        with _quiet():
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub, the network and each file format have their own kinds
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"cannot load {name!r} as a causal language model from a folder or the Hugging Face hub: {reason}"
        ) from error
    model, loading = loaded
    if missing := sorted(loading["missing_keys"]):
        raise InputError(f"{name} is not a whole causal language model: it has no weights for {missing[0]}")
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise InputError(f"{name} has no tokenizer files; save its tokenizer into the same folder")
    return model.to(device), tokenizer


def context_length(model: PreTrainedModel) -> int | None:
    """The most tokens that `model` can attend to, if it says."""
    config = model.config.get_text_config()
    length = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return length if length and length > 0 else None


def end_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    named = model.generation_config.eos_token_id if model.generation_config else None
    found = {*(named if isinstance(named, list) else [named]), tokenizer.eos_token_id}
    return sorted(token for token in found if token is not None)


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the loader's own bar and report. What matters in them is checked here."""
    control = transformers.utils.logging
    verbosity, bars = control.get_verbosity(), control.is_progress_bar_enabled()
    control.set_verbosity_error()
    control.disable_progress_bar()
    try:
        yield
    finally:
        control.set_verbosity(verbosity)
        if bars:
            control.enable_progress_bar()
