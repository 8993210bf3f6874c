"""Faster layers on the CPU, without changing the model's classes or weights.

Matrices are multiplied by oneDNN, which on some processors is several times quicker than
torch's default. A decoding step multiplies a few rows by large matrices, and much of its time
goes on rearranging those for the kernel. For frozen weights that is done once, at the price
of a second copy of them in memory.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from playout.parallel.machine import memory_bytes

_ROWS = 32  # the batch size that the layout is tuned for; any other works too
_TILE, ROW_STEP = 512, 16
_SMALL = 2**16  # weights in a matrix for which a call to oneDNN costs more than it saves
Linear = nn.Linear | Conv1D
Forward = Callable[[Tensor], Tensor]


@contextmanager
def standing_in(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    """Give layers other `forward` functions inside the block."""
    before = {layer: vars(layer).get("forward") for layer in forwards}
    for layer, forward in forwards.items():
        vars(layer)["forward"] = forward
    try:
        yield
    finally:
        for layer, own in before.items():
            if own is None:
                del vars(layer)["forward"]
            else:
                vars(layer)["forward"] = own


class FastLayers:
    """Quicker `forward` functions for a model's layers, which stand in for their own during `installed`."""

    def __init__(self, model: nn.Module, *, pack: bool) -> None:
        self.model, self.pack = model, pack
        self.forwards: dict[nn.Module, Forward] | None = None
        self.packed: dict[Linear, tuple[tuple[int, int], Tensor]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(FastLayers, pack=self.pack), (self.model,)  # a copy packs its own

    def installed(self) -> AbstractContextManager[None]:
        if self.forwards is None:
            self.pack = self.pack and _has_room(self.model)
            self.forwards = dict(self._replacements())
        # Someone else may have a hook there.
        return standing_in({x: forward for x, forward in self.forwards.items() if "forward" not in vars(x)})

    def _replacements(self) -> Iterator[tuple[nn.Module, Forward]]:
        for layer in self.model.modules():
            if type(layer) is NewGELUActivation:  # the same function, in one kernel instead of eight
                yield layer, partial(nn.functional.gelu, approximate="tanh")
            elif (type(layer) is nn.Linear or type(layer) is Conv1D) and layer.weight.numel() >= _SMALL:
                yield layer, partial(self._linear, layer)

    def _linear(self, layer: Linear, x: Tensor) -> Tensor:
        matrix = layer.weight.T if type(layer) is Conv1D else layer.weight
        if not _suits(matrix):
            return nn.functional.linear(x, matrix, layer.bias)
        ready = matrix
        # A fused optimiser does not count its writes, so a copy of a trainable weight could not be trusted.
        if self.pack and not layer.weight.requires_grad:
            stamp = (layer.weight.data_ptr(), layer.weight._version)
            if layer not in self.packed or self.packed[layer][0] != stamp:
                self.packed[layer] = (
                    stamp,
                    torch.ops.mkldnn._reorder_linear_weight(matrix.contiguous(), _ROWS),
                )
            ready = self.packed[layer][1]
        if torch.is_grad_enabled():
            return _Product.apply(x, matrix, layer.bias, ready)
        return _product(x, ready, layer.bias)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for a matrix `b`, with no gradient."""
    return _product(a, b.T, None) if _suits(b) else a @ b


def _product(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN compiles and keeps a megabyte of kernel for each shape, so rows go in tiles of a few sizes."""
    parts = []
    for tile in x.flatten(0, -2).split(_TILE):
        spare = -len(tile) % ROW_STEP if len(tile) > _ROWS else 0
        padded = nn.functional.pad(tile, (0, 0, 0, spare)) if spare else tile
        parts.append(torch.ops.mkldnn._linear_pointwise(padded, matrix, bias, "none", [], "")[: len(tile)])
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).unflatten(0, x.shape[:-1])


class _Product(torch.autograd.Function):
    """x·matrixᵀ + bias with its derivatives, which oneDNN's own operator lacks."""

    @staticmethod
    def forward(context: Any, x: Tensor, matrix: Tensor, bias: Tensor | None, ready: Tensor) -> Tensor:
        context.save_for_backward(x if matrix.requires_grad else None, matrix)
        return _product(x, ready, bias).detach()  # as a view, the model could not change it in place

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, matrix), needed, rows = context.saved_tensors, context.needs_input_grad, grad.flatten(0, -2)
        for_x, for_matrix = matmul(grad, matrix) if needed[0] else None, None
        if needed[1]:  # in the layout of the weight, which may be the transpose of `matrix`
            x = x.flatten(0, -2)
            for_matrix = rows.T @ x if matrix.is_contiguous() else (x.T @ rows).T
        return for_x, for_matrix, rows.sum(0) if needed[2] else None, None


_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
)


def _suits(matrix: Tensor) -> bool:
    return _ONEDNN and matrix.is_cpu and matrix.dtype == torch.float32


def _has_room(model: nn.Module) -> bool:
    size = sum(weight.nbytes for weight in model.parameters())
    return 3 * size < memory_bytes()
