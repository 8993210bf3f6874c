"""Layers that take the place of a model's own for good, and copies of a model that share its weights.

On an x86 CPU, torch's default matrix routine is slow for a few rows, and on AMD's AVX-512 for any
number. oneDNN takes those products. It is quicker still with a matrix packed for it in advance.
"""

import copy
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.activations import NewGELUActivation
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

M = TypeVar("M", bound=nn.Module)

_CAPABILITY = torch.backends.cpu.get_cpu_capability()
_ONEDNN = _CAPABILITY.startswith("AVX") and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
_ONEDNN_ROWS = torch.inf if _CAPABILITY == "AVX512" else 128
_SMALL = 2**16  # weights in a matrix for which a call to oneDNN costs more than it saves
_TILE, _FEW, ROW_STEP = 512, 32, 16
_CHECKPOINTING = ContextVar("checkpointing", default=False)


def twin(module: M, replaced: Iterable[tuple[object, object]] = ()) -> M:
    """A module tree of its own with the same parameters, but for the parts that are `replaced`."""
    memo: dict[int, Any] = {id(weight): weight for weight in module.parameters()}
    with Exclusive.lock:
        return copy.deepcopy(module, memo | {id(old): new for old, new in replaced})


def blocks(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]


def extend(module: Any, mixin: type) -> None:
    """Put the `forward` of `mixin` around the module's own."""
    if not isinstance(module, mixin):
        module.__class__ = _extended(type(module), mixin)


@cache
def _extended(kind: type, mixin: type) -> type[Any]:
    return type(kind.__name__, (mixin, kind), {})


class Checkpointable(nn.Module):
    """Within `checkpointing`, a block keeps only its inputs, and runs again in the backward pass."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not _CHECKPOINTING.get():
            return super().forward(*args, **kwargs)
        return checkpoint(super().forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)


@contextmanager
def checkpointing(enabled: bool) -> Iterator[None]:
    """Other threads are not affected."""
    token = _CHECKPOINTING.set(enabled)
    try:
        yield
    finally:
        _CHECKPOINTING.reset(token)


class Exclusive(nn.Module):
    """For a layer that changes itself during its `forward`, which two threads must not do at once."""

    lock = threading.RLock()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self.lock:
            return super().forward(*args, **kwargs)


def speed_up(model: M) -> M:
    """Weights and their names stay as they are."""
    for parent in [*model.modules()]:
        for name, layer in parent.named_children():
            if type(layer) is NewGELUActivation:  # the same function, in one kernel instead of eight
                setattr(parent, name, nn.GELU("tanh"))
            elif type(layer) is nn.Linear and layer.weight.numel() >= _SMALL:
                layer.__class__ = _Linear
            elif type(layer) is Conv1D and layer.weight.numel() >= _SMALL:
                layer.__class__ = _Conv1D
    return model


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class _Conv1D(Conv1D):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight if self.weight.is_mkldnn else self.weight.T, self.bias)


def pack(layer: nn.Module) -> None:
    """Rearrange a layer's matrix for decoding, if that pays. It can then only be called, with no gradient."""
    if isinstance(layer, _Linear | _Conv1D) and _suits(layer.weight) and not layer.weight.is_mkldnn:
        matrix = layer.weight.T if isinstance(layer, _Conv1D) else layer.weight
        packed = torch.ops.mkldnn._reorder_linear_weight(matrix.contiguous(), _FEW)
        layer.weight = nn.Parameter(packed, requires_grad=False)


def linear(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """x·matrixᵀ + bias"""
    if matrix.is_mkldnn:
        return _onednn(x, matrix, bias)
    if _suits(matrix) and x.numel() <= _ONEDNN_ROWS * x.shape[-1]:
        return _Product.apply(x, matrix, bias)
    return nn.functional.linear(x, matrix, bias)


def _suits(matrix: Tensor) -> bool:
    return (
        _ONEDNN and matrix.is_cpu and matrix.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    )


def _onednn(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN compiles and keeps a megabyte of kernel for each shape, so rows go in tiles of a few sizes."""
    if x.numel() <= _FEW * x.shape[-1]:
        return torch.ops.mkldnn._linear_pointwise(x, matrix, bias, "none", [], "")
    parts = []
    for tile in x.flatten(0, -2).split(_TILE):
        padded = nn.functional.pad(tile, (0, 0, 0, spare)) if (spare := -len(tile) % ROW_STEP) else tile
        parts.append(torch.ops.mkldnn._linear_pointwise(padded, matrix, bias, "none", [], "")[: len(tile)])
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).unflatten(0, x.shape[:-1])


class _Product(torch.autograd.Function):
    """oneDNN's product with its derivatives, which its own operator lacks."""

    @staticmethod
    def forward(context: Any, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x if matrix.requires_grad else None, matrix)
        return _onednn(x, matrix, bias).detach()  # as a view, the model could not change it in place

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, matrix), needed, rows = context.saved_tensors, context.needs_input_grad, grad.flatten(0, -2)
        for_x, for_matrix = _onednn(grad, matrix.T, None) if needed[0] else None, None
        if needed[1]:  # in the layout of the weight, which may be the transpose of `matrix`
            x = x.flatten(0, -2)
            for_matrix = rows.T @ x if matrix.is_contiguous() else (x.T @ rows).T
        return for_x, for_matrix, rows.sum(0) if needed[2] else None
