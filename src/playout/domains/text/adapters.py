"""Tuning a model through LoRA adapters (Hu et al. 2021, arXiv 2106.09685), or in all its weights."""

import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from playout.core.types import Episodes, Output, Policy, Scores
from playout.domains.text.models import quiet
from playout.errors import InputError, require_extra
from playout.io.files import system_errors


class Adapters:
    """Puts an adapter, scaled by 2, on each matrix of a model's blocks, and freezes all else."""

    def __init__(self, model: PreTrainedModel, rank: int, task: str | None = None) -> None:
        require_extra("peft", "text")
        from peft import LoraConfig, get_peft_model
        from peft.tuners.lora import LoraLayer

        config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type=task)
        try:
            with warnings.catch_warnings(action="ignore"):  # of GPT-2's transposed matrices, which it handles
                self.wrapper: Any = get_peft_model(model, config)
        except ValueError as error:
            raise InputError(
                f"LoRA does not suit {model.name_or_path} ({error}); try --lora-rank 0"
            ) from None
        self.layers = [layer for layer in model.modules() if isinstance(layer, LoraLayer)]

    @contextmanager
    def off(self) -> Iterator[None]:
        for layer in self.layers:
            layer.enable_adapters(False)
        try:
            yield
        finally:
            for layer in self.layers:
                layer.enable_adapters(True)


class Unadapted:
    """A policy as it was before tuning, with no second copy of its weights."""

    def __init__(self, policy: Policy, adapters: Adapters) -> None:
        self.policy, self.off = policy, adapters.off
        self.select = getattr(policy, "select")  # noqa: B009 (the protocol leaves it optional)

    def begin(self, problems: Any) -> Any:
        with self.off():
            return self.policy.begin(problems)

    def step(self, memory: Any, obs: Tensor) -> tuple[Output, Any]:
        with self.off():
            return self.policy.step(memory, obs)

    def score(self, episodes: Episodes) -> Scores:
        with self.off():
            return self.policy.score(episodes)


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


def save_pretrained(model: Any, tokenizer: PreTrainedTokenizerBase, folder: Path, **options: Any) -> None:
    """Save in transformers' own format. Each file arrives whole, and the one that names the model last."""
    scratch = folder / ".saving"
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        with quiet(), system_errors(folder):
            model.save_pretrained(scratch, **options)
            tokenizer.save_pretrained(scratch)
        (scratch / "README.md").unlink(missing_ok=True)  # an empty model card
        mode = (scratch / "tokenizer_config.json").stat().st_mode  # the weights are written owner-only
        for file in sorted(
            scratch.iterdir(), key=lambda file: file.name in ("config.json", "adapter_config.json")
        ):
            if file.is_file():
                file.chmod(mode)
                file.replace(folder / file.name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
