"""Tuning a model through LoRA adapters (Hu et al. 2021, arXiv 2106.09685), or in all its weights."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from playout.core.backend import is_sharded, whole
from playout.domains.text.engine.layers import Exclusive, M, extend, is_plain_linear, twin, with_low_rank
from playout.errors import InputError, require_extra

_ADAPTER = "default"


class Adapters:
    """Puts an adapter, scaled by 2, on each matrix of a model's blocks, and freezes all else."""

    def __init__(self, model: PreTrainedModel, rank: int, task: str | None = None) -> None:
        require_extra("peft", "text")
        from peft import LoraConfig, get_peft_model
        from peft.tuners.lora import Linear, ParamWrapper

        # Some routers are linear layers by their class, but return their choice of experts too.
        linear = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
        routers = [name for name, layer in linear if "Router" in type(layer).__name__]
        targets: Any = {"target_modules": "all-linear", "exclude_modules": routers or None}
        config = LoraConfig(r=rank, lora_alpha=2 * rank, task_type=task, **targets)
        try:
            with warnings.catch_warnings(action="ignore"):  # of GPT-2's transposed matrices, which it handles
                self.wrapper: Any = get_peft_model(model, config)
        except ValueError as error:
            raise InputError(
                f"LoRA does not suit {model.name_or_path} ({error}); try --lora-rank 0"
            ) from None
        for layer in model.modules():
            if isinstance(layer, ParamWrapper):  # it swaps the experts' weights for the length of a call
                extend(layer, Exclusive)
            elif type(layer) is Linear and is_plain_linear(layer.get_base_layer()):
                extend(layer, _Fused)

    @property
    def untouched(self) -> bool:
        """Whether the adapters still add nothing. Every rank must ask."""
        ups = (weight for name, weight in self.wrapper.named_parameters() if ".lora_B." in name)
        return not any(whole(weight).any() for weight in ups)

    def save(
        self, folder: Path, moved: tuple[str, str] | None, weights: dict[str, Tensor] | None = None
    ) -> None:
        """In peft's format. `moved` names the language model here, and in the multimodal class it is from."""
        from peft import get_peft_model_state_dict

        config = replace(self.wrapper.peft_config[_ADAPTER], inference_mode=True)
        weights = get_peft_model_state_dict(self.wrapper, weights, save_embedding_layers=False)
        if moved:
            here, there = (f"base_model.model.{name}." for name in moved)
            weights = {there + name.removeprefix(here): weight for name, weight in weights.items()}
            config.target_modules = {name.removeprefix(f"{moved[0]}.") for name in config.target_modules}
        config.save_pretrained(str(folder))
        save_file(weights, folder / "adapter_model.safetensors", metadata={"format": "pt"})


class _Fused(nn.Module):
    """peft's linear layer as one operation, which spares three copies of its output."""

    def forward(self: Any, x: Tensor) -> Tensor:
        if self.merged or self.disable_adapters:
            return super().forward(x)
        down, up = self.lora_A[_ADAPTER].weight, self.lora_B[_ADAPTER].weight
        return with_low_rank(x, self.base_layer, down * self.scaling[_ADAPTER], up)


def unadapted(module: M) -> M:
    """A twin that lacks the adapters: the module as it was before tuning, with no copy of its weights."""
    return twin(module, [(layer, twin(layer.get_base_layer())) for layer in _adapted_layers(module)])


def merged_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Each weight with its adapter added, by its name in `unadapted`. One that can change is a copy."""
    adapters = defaultdict(list)
    with Exclusive.lock:
        weights = [(name, weight) for name, weight in model.named_parameters() if ".lora_" not in name]
        for layer in _adapted_layers(model):
            target = getattr(layer, "parameter_name", "weight")  # the experts' have names of their own
            adapters[getattr(layer.get_base_layer(), target)].append(layer)
    for name, weight in weights:
        merged = whole(weight.detach().clone() if weight.requires_grad else weight.detach())
        for layer in adapters[weight]:
            with torch.no_grad():
                merged = _gathered(layer).get_delta_weight(_ADAPTER).add_(merged)
        yield name.replace(".base_layer", ""), merged


def _gathered(layer: Any) -> Any:
    """With its adapter whole, if that is sharded."""
    factors = [x for x in (*layer.lora_A.parameters(), *layer.lora_B.parameters()) if is_sharded(x)]
    return twin(layer, [(x, nn.Parameter(whole(x))) for x in factors]) if factors else layer


def _adapted_layers(module: nn.Module) -> list[Any]:
    """Told without peft, which takes seconds to import."""
    return [layer for layer in module.modules() if hasattr(layer, "lora_A")]


def store_only_what_learns(module: nn.Module) -> None:
    """Leave frozen weights, and second names for tied ones, out of `module.state_dict()` and its loading."""
    kept = {name for name, weight in module.named_parameters() if weight.requires_grad}
    left_out = {name for name, _ in module.named_parameters(remove_duplicate=False)} - kept

    def on_saving(_: nn.Module, state: dict[str, Tensor], prefix: str, metadata: Mapping[str, Any]) -> None:
        for name in left_out:
            del state[prefix + name]

    def on_loading(_: nn.Module, faults: Any) -> None:
        faults.missing_keys[:] = [name for name in faults.missing_keys if name not in left_out]

    module.register_state_dict_post_hook(on_saving)
    module.register_load_state_dict_post_hook(on_loading)
