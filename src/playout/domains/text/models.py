"""Loading models and tokenisers. Code that comes with a model runs only if it is trusted."""

import hashlib
import json
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
from transformers.utils.hub import cached_file
from transformers.utils.peft_utils import find_adapter_config_file

from playout.domains.registry import config_type
from playout.domains.text.config import ModelConfig
from playout.domains.text.data.template import Template
from playout.errors import InputError, require_extra
from playout.io.files import system_errors
from playout.io.folder import RunFolder

_NO_LIMIT = 10**9  # a tokeniser that has none reports a number above this
_OWN_HEAD = re.compile(r"^base_model\.model\.(score|classifier)\.(?!.*lora_)")
_HEADED = {"CAUSAL_LM": AutoModelForCausalLM, "SEQ_CLS": AutoModelForSequenceClassification}
_PROCESSOR_FILES = ("chat_template.json", "processor_config.json", "preprocessor_config.json")


@dataclass(frozen=True)
class Pretrained:
    """A name on the Hugging Face hub, a folder, an adapter of peft's in either place, or a run.

    An adapter is merged into its base. A run stands for the model that it ended with.
    """

    name: str
    trusted: bool = False
    tokenizer_name: str | None = None

    @cached_property
    def run(self) -> ModelConfig | None:
        """The settings of the run, if it is one."""
        if not (folder := RunFolder(Path(self.name))).manifest.exists():
            return None
        if not issubclass(kind := config_type(domain := folder.read()["domain"]), ModelConfig):
            hint = "eval" if domain == "text-reward" else "sample"
            raise InputError(
                f"{self.name} is a {domain} run, with no language model; try: {folder.command(hint)}"
            )
        return folder.settings(kind)

    @cached_property
    def location(self) -> str:
        """Where its own files are."""
        if self.run is None:
            return self.name
        if (folder := RunFolder(Path(self.name))).read()["status"] != "finished":
            raise InputError(f"{self.name} is not finished; run: {folder.command('resume')}")
        return str(folder.policy.parent)

    @cached_property
    def base(self) -> "Pretrained | None":
        """What it adapts, if it is an adapter."""
        location = self.location
        with self._loading("model"):
            if not (file := find_adapter_config_file(location)) or _has(location, "config.json"):
                return None
            name = (
                self.run.model if self.run else json.loads(Path(file).read_bytes())["base_model_name_or_path"]
            )
        if not name or name == self.name:
            raise InputError(f"{file} names no base model; set its base_model_name_or_path")
        return Pretrained(name, self.trusted)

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
                if found := cached_file((self.base or self).location, name):
                    shutil.copyfile(found, folder / name)

    def classifier(self) -> PreTrainedModel:
        return self._model(AutoModelForSequenceClassification, "text classifier")

    def scorer(self) -> PreTrainedModel:
        """A classifier with one output, whose head may be new."""
        options: dict[str, Any] = {
            "num_labels": 1,
            "ignore_mismatched_sizes": True,
            "problem_type": "regression",
        }
        return self._model(AutoModelForSequenceClassification, "encoder model", new_head=True, **options)

    def trunk(self) -> PreTrainedModel:
        """Without any head."""
        return self._model(AutoModel, "causal or encoder model")

    def config(self) -> PreTrainedConfig:
        return self.base.config() if self.base else self._load(AutoConfig, "model")

    def end_tokens(self, tokenizer: PreTrainedTokenizerBase) -> list[int]:
        """Those of its generation config, its tokeniser and its chat template."""
        try:
            named = GenerationConfig.from_pretrained((self.base or self).location).eos_token_id
        except OSError:  # it need not have one
            named = GenerationConfig.from_model_config(self.config()).eos_token_id
        found = {*(named if isinstance(named, list) else [named]), tokenizer.eos_token_id}
        return sorted(token for token in {*found, Template(tokenizer).end_of_turn} if token is not None)

    def digest(self, model: nn.Module, dtype: torch.dtype = torch.float32) -> str:
        """What tells the loaded `model` from a changed one. A merge rounds otherwise on another processor."""
        return self.adapter_digest() if self.base else weights_hash(model.parameters(), dtype)

    def adapter_digest(self) -> str:
        return weights_hash(_adapter_weights(self.location).values())

    def writes(self) -> bool:
        """Whether it was saved as a causal language model."""
        return any(
            name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() for name in self.config().architectures or ()
        )

    def tokenizer(self) -> PreTrainedTokenizerBase:
        if self.tokenizer_name:
            return Pretrained(self.tokenizer_name, self.trusted).tokenizer()
        if self.base and not _has(self.location, "tokenizer_config.json"):
            return self.base.tokenizer()
        tokenizer = self._load(AutoTokenizer, "model with a tokenizer")
        if not tokenizer("a", add_special_tokens=False)["input_ids"]:
            raise InputError(f"{self.name} has no tokenizer files; save its tokenizer into the same folder")
        return tokenizer

    def _model(
        self,
        loader: Any,
        kind: str,
        dtype: torch.dtype = torch.float32,
        new_head: bool = False,
        **options: Any,
    ) -> PreTrainedModel:
        if self.base:
            return self._merged(self.base, loader, kind, new_head, options).to(dtype)
        model, loading = self._load(loader, kind, dtype=dtype, output_loading_info=True, **options)
        unused = "pooler." if loader is AutoModel else ()
        missing = [
            x
            for x in loading["missing_keys"]
            if not (x.startswith(unused) or (new_head and is_head(model, x)))
        ]
        if missing:
            raise InputError(f"{self.name} is not a whole {kind}: it has no weights for {min(missing)}")
        if model.config.is_encoder_decoder and loader is AutoModel:
            return model.get_encoder()
        return model

    def _merged(
        self, base: "Pretrained", loader: Any, kind: str, new_head: bool, options: dict[str, Any]
    ) -> PreTrainedModel:
        require_extra("peft", "text")
        import peft

        with self._loading("adapter"):
            config, weights = peft.PeftConfig.from_pretrained(self.location), _adapter_weights(self.location)
        heads = [x.shape[0] for name, x in weights.items() if x.ndim == 2 and _OWN_HEAD.search(name)]
        if loader is AutoModelForSequenceClassification and heads:
            new_head, options = True, {"num_labels": min(heads), "ignore_mismatched_sizes": True} | options
        if loader is AutoModel and config.task_type in _HEADED:  # the weights are named as under that head
            headed: Any = self._merged(base, _HEADED[config.task_type], kind, True, {})
            return headed.base_model
        model = base._model(loader, kind, new_head=new_head, **options)
        if loader is AutoModelForCausalLM and (moved := base.moved_trunk(model)):
            here, there = (f"base_model.model.{name}." for name in moved)
            weights = {name.replace(there, here): weight for name, weight in weights.items()}
        with self._loading(f"adapter of {base.name}"), warnings.catch_warnings(action="ignore"):
            wrapper: Any = peft.get_peft_model(model, config)
            loaded: Any = peft.set_peft_model_state_dict(wrapper, weights)
            if unused := loaded.unexpected_keys:
                raise ValueError(f"the model has no place for {unused[0]}")
            merged = wrapper.merge_and_unload()
        vars(merged).pop("peft_config", None)
        return merged.requires_grad_(True)

    def _load(self, loader: Any, kind: str, **options: Any) -> Any:
        location = self.location
        with self._loading(kind):
            return loader.from_pretrained(location, trust_remote_code=self.trusted, **options)

    @contextmanager
    def _loading(self, kind: str) -> Iterator[None]:
        try:
            with quiet():
                yield
        except Exception as error:  # the hub, the network and each file format have their own kinds
            reason = str(error).strip().partition("\n")[0]
            if "trust_remote_code" in str(error):
                reason = "it comes with custom code. If you trust that, add --trust-remote-code."
            raise InputError(
                f"cannot load {self.name!r} as a {kind} from a folder or the Hugging Face hub: {reason}"
            ) from error


def _has(location: str, file: str) -> bool:
    return bool(
        cached_file(
            location,
            file,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
    )


def _adapter_weights(location: str) -> dict[str, Tensor]:
    from peft import load_peft_weights

    return load_peft_weights(location, device="cpu")


def is_head(model: PreTrainedModel, name: str) -> bool:
    return not name.startswith(f"{model.base_model_prefix}.") or ".pooler." in name


def _is_multimodal(config: PreTrainedConfig) -> bool:
    return config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and not config.is_encoder_decoder


def context_length(config: PreTrainedConfig) -> int | None:
    """The most tokens that a model can attend to, if it says."""
    text = config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    return limit if limit and 0 < limit < _NO_LIMIT else None


def input_limit(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> int | None:
    """The most tokens that a reward model can read. RoBERTa's positions start after its padding's."""
    limits = [context_length(model.config), tokenizer.model_max_length]
    for name, part in model.named_modules():
        if name.endswith("position_embeddings") and getattr(part, "padding_idx", None) is not None:
            limits.append(part.num_embeddings - part.padding_idx - 1)
    return min((limit for limit in limits if limit and 0 < limit < _NO_LIMIT), default=None)


def vocabulary_size(config: PreTrainedConfig) -> int:
    return config.get_text_config().vocab_size


def weights_hash(weights: Iterable[Tensor], dtype: torch.dtype = torch.float32) -> str:
    """Of the weights rounded to `dtype`."""
    digest = hashlib.sha256()
    for weight in weights:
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
