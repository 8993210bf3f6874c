"""Faster inference on the CPU, without changing the model's classes or weights.

A decoding step multiplies a few rows by large matrices, and much of its time goes on
rearranging those matrices for the kernel. oneDNN can do that once, ahead of time, at the
price of a second copy of them in memory.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

_ROWS = 32  # the batch size that the layout is tuned for; any other works too
Forward = Callable[[Tensor], Tensor]


class FastLayers:
    """Quicker `forward` functions for a model's layers, which stand in for their own during `installed`."""

    def __init__(self) -> None:
        self.forwards: dict[nn.Module, Forward] = {}
        self.stamps: dict[nn.Module, tuple[int, int] | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return FastLayers, ()  # a copy of the model has other layers, and packs its own

    def refresh(self, model: nn.Module) -> None:
        """Pack the weights that may have changed since the last call."""
        if not _can_pack(model):
            self.forwards.clear()
            self.stamps.clear()
            return
        for layer in model.modules():
            if "forward" in vars(layer):  # someone else has a hook there
                continue
            if type(layer) is NewGELUActivation:  # the same function, in one kernel instead of eight
                self.forwards[layer] = partial(nn.functional.gelu, approximate="tanh")
            elif type(layer) is nn.Linear or type(layer) is Conv1D:
                weight = layer.weight
                # A fused optimiser does not count its writes, so a trainable weight is never trusted.
                stamp = None if weight.requires_grad else (weight.data_ptr(), weight._version)
                if stamp is None or self.stamps.get(layer) != stamp:
                    matrix = weight.detach().T if type(layer) is Conv1D else weight.detach()
                    packed = torch.ops.mkldnn._reorder_linear_weight(matrix.contiguous(), _ROWS)
                    self.forwards[layer], self.stamps[layer] = partial(_linear, packed, layer), stamp

    @contextmanager
    def installed(self) -> Iterator[None]:
        forwards = {} if torch.is_grad_enabled() else self.forwards  # these have no derivatives
        for layer, forward in forwards.items():
            vars(layer)["forward"] = forward
        try:
            yield
        finally:
            for layer in forwards:
                del vars(layer)["forward"]


def _linear(packed: Tensor, layer: nn.Linear | Conv1D, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, packed, layer.bias, "none", [], "")


def _can_pack(model: nn.Module) -> bool:
    weights = list(model.parameters())
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
        and all(weight.is_cpu and weight.dtype == torch.float32 for weight in weights)
        and hasattr(os, "sysconf")
        and 3 * sum(weight.nbytes for weight in weights)
        < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    )
