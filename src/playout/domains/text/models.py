"""Loading models and tokenisers. Code that comes with a model runs only if it is trusted."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
from transformers.utils.hub import cached_file

from playout.errors import InputError
from playout.io.files import system_errors
from playout.io.folder import RunFolder

_NO_LIMIT = 10**9  # a tokeniser that has none reports a number above this
_PROCESSOR_FILES = ("chat_template.json", "processor_config.json", "preprocessor_config.json")


@dataclass(frozen=True)
class Pretrained:
    """A name on the Hugging Face hub, or a folder."""

    name: str
    trusted: bool = False

    def causal(self, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
        """Its matrices are in `dtype`, and its biases and norms in float32."""
        config = self.config()
        multimodal = _is_multimodal(config) and config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        loader = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
        model = self._model(loader, "causal language model", dtype)
        for weight in model.parameters():
            weight.data = weight.data.float() if weight.ndim < 2 else weight.data
        return model

    def moved_trunk(self, model: PreTrainedModel) -> tuple[str, str] | None:
        """If `model` is the text part of a multimodal one, the names of its trunk in each."""
        if not _is_multimodal(config := self.config()) or _is_multimodal(model.config):
            return None
        with torch.device("meta"), quiet():
            whole = AutoModelForImageTextToText.from_config(config)
        kind = next(type(part) for part in model.children() if isinstance(part, PreTrainedModel))
        here, there = (next(n for n, x in each.named_modules() if type(x) is kind) for each in (model, whole))
        return here, there

    def copy_processor(self, folder: Path) -> None:
        """What a multimodal model has beside its tokeniser, which may include a chat template."""
        for name in _PROCESSOR_FILES:
            with suppress(OSError):
                if found := cached_file(self.name, name):
                    shutil.copyfile(found, folder / name)

    def classifier(self) -> PreTrainedModel:
        return self._model(AutoModelForSequenceClassification, "text classifier")

    def trunk(self) -> PreTrainedModel:
        """Without any head."""
        return self._model(AutoModel, "causal or encoder model")

    def config(self) -> PreTrainedConfig:
        return self._load(AutoConfig, "model")

    def writes(self) -> bool:
        """Whether it was saved as a causal language model."""
        return any(
            name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() for name in self.config().architectures or ()
        )

    def tokenizer(self) -> PreTrainedTokenizerBase:
        tokenizer = self._load(AutoTokenizer, "model with a tokenizer")
        if not tokenizer("a", add_special_tokens=False)["input_ids"]:
            raise InputError(f"{self.name} has no tokenizer files; save its tokenizer into the same folder")
        return tokenizer

    def _model(self, loader: Any, kind: str, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
        model, loading = self._load(loader, kind, dtype=dtype, output_loading_info=True)
        unused = "pooler." if loader is AutoModel else ()
        if missing := sorted(key for key in loading["missing_keys"] if not key.startswith(unused)):
            raise InputError(f"{self.name} is not a whole {kind}: it has no weights for {missing[0]}")
        if model.config.is_encoder_decoder and loader is AutoModel:
            return model.get_encoder()
        return model

    def _load(self, loader: Any, kind: str, **options: Any) -> Any:
        if (folder := RunFolder(Path(self.name))).manifest.exists():
            domain = folder.read()["domain"]
            hint = "; `playout text export` makes a model of it" if domain == "text" else ""
            raise InputError(f"{self.name} is a {domain} run, not a {kind}{hint}")
        try:
            with quiet():
                return loader.from_pretrained(self.name, trust_remote_code=self.trusted, **options)
        except Exception as error:  # the hub, the network and each file format have their own kinds
            reason = str(error).strip().partition("\n")[0]
            if "trust_remote_code" in str(error):
                reason = "it comes with custom code. If you trust that, add --trust-remote-code."
            raise InputError(
                f"cannot load {self.name!r} as a {kind} from a folder or the Hugging Face hub: {reason}"
            ) from error


def _is_multimodal(config: PreTrainedConfig) -> bool:
    return config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and not config.is_encoder_decoder


def lasting(name: str) -> str:
    """A name for a model that holds from any working folder."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def context_length(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase | None = None) -> int | None:
    """The most tokens that a model can attend to, if it or its `tokenizer` says."""
    text = config.get_text_config()
    limits = [getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)]
    limits.append(tokenizer.model_max_length if tokenizer is not None else None)
    return min((limit for limit in limits if limit and 0 < limit < _NO_LIMIT), default=None)


def end_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    named = model.generation_config.eos_token_id if model.generation_config else None
    found = {*(named if isinstance(named, list) else [named]), tokenizer.eos_token_id}
    return sorted(token for token in found if token is not None)


def weights_hash(model: nn.Module, dtype: torch.dtype = torch.float32) -> str:
    """Of the weights rounded to `dtype`."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(weight.detach().to("cpu", dtype).reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


@contextmanager
def quiet() -> Iterator[None]:
    """Hide the library's own bars and reports. What matters in them is checked here."""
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


@contextmanager
def saving(folder: Path, tokenizer: PreTrainedTokenizerBase) -> Iterator[Path]:
    """A place to save a model in. Each file reaches `folder` whole, and the one that names the model last."""
    scratch = folder / ".saving"
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        with quiet(), system_errors(folder):
            tokenizer.save_pretrained(scratch)
            yield scratch
        mode = (scratch / "tokenizer_config.json").stat().st_mode  # the weights are written owner-only
        files = [file for file in scratch.rglob("*") if file.is_file()]
        for file in sorted(files, key=lambda file: file.name in ("config.json", "adapter_config.json")):
            (target := folder / file.relative_to(scratch)).parent.mkdir(exist_ok=True)
            file.chmod(mode)
            file.replace(target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
