"""Layers that take the place of a model's own for good, and copies of a model that share its weights.

On an x86 CPU, torch's default matrix routine is slow for a few rows, and on AMD's AVX-512 for any
number. oneDNN takes those products. It is quicker still with a matrix packed for it in advance.
"""

import copy
import inspect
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
_FEW, ROW_STEP, _MANY = 32, 64, 2048
_TILE, _TILE_STEP = 512, 16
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
        kind: type = type(module)
        module.__class__ = _extended(kind, mixin)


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
            elif _is_plain_rms_norm(layer):
                extend(layer, _FusedNorm)
            elif type(layer) is nn.Linear and layer.weight.numel() >= _SMALL:
                layer.__class__ = _Linear
            elif type(layer) is Conv1D and layer.weight.numel() >= _SMALL:
                layer.__class__ = _Conv1D
    return model


@torch.no_grad()
def _is_plain_rms_norm(layer: Any) -> bool:
    """Many models have a copy of Llama's. Others of that name add 1 to their weights, or take a gate."""
    if not type(layer).__name__.endswith("RMSNorm") or not hasattr(layer, "variance_epsilon"):
        return False
    if len(inspect.signature(layer.forward).parameters) != 1 or [x.ndim for x in layer.parameters()] != [1]:
        return False
    x = torch.linspace(-1, 2, len(layer.weight), device=layer.weight.device)[None, None]
    return torch.allclose(layer(x), _FusedNorm.forward(layer, x), atol=1e-6)


class _FusedNorm(nn.Module):
    def forward(self: Any, x: Tensor) -> Tensor:
        weight = self.weight
        return nn.functional.rms_norm(x.to(weight.dtype), weight.shape, weight, self.variance_epsilon)


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _linear(input, self)


class _Conv1D(Conv1D):
    def forward(self, x: Tensor) -> Tensor:
        return _linear(x, self)


def pack(layer: nn.Module) -> None:
    """Rearrange a layer's matrix for decoding, if that pays. It can then be called only with no gradient."""
    if isinstance(layer, _Linear | _Conv1D) and _suits(layer.weight) and not layer.weight.is_mkldnn:
        packed = torch.ops.mkldnn._reorder_linear_weight(_matrix(layer).contiguous(), _FEW)
        layer.weight = nn.Parameter(packed, requires_grad=False)


def is_plain_linear(layer: nn.Module) -> bool:
    return type(layer) in (nn.Linear, Conv1D, _Linear, _Conv1D)


def with_low_rank(x: Tensor, layer: nn.Linear | Conv1D, down: Tensor, up: Tensor) -> Tensor:
    """layer(x) + x·downᵀ·upᵀ, in the dtype of the layer's matrix."""
    x, down, up = (part.to(layer.weight.dtype) for part in (x, down, up))
    found = _Product.apply(x.flatten(0, -2), _matrix(layer), layer.bias, down, up)
    return found.unflatten(0, x.shape[:-1])


def _linear(x: Tensor, layer: nn.Linear | Conv1D) -> Tensor:
    if not (torch.is_grad_enabled() and _suits(layer.weight)):
        return product(x, _matrix(layer), layer.bias)
    return _Product.apply(x.flatten(0, -2), _matrix(layer), layer.bias, None, None).unflatten(0, x.shape[:-1])


def _matrix(layer: nn.Linear | Conv1D) -> Tensor:
    """[outputs, inputs]"""
    return layer.weight.T if isinstance(layer, Conv1D) and not layer.weight.is_mkldnn else layer.weight


def _suits(matrix: Tensor) -> bool:
    single = matrix.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return _ONEDNN and matrix.is_cpu and single


def product(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """x·matrixᵀ + bias, with no gradient.

    oneDNN compiles and keeps a megabyte of kernel for each shape, so odd counts of rows go in padded tiles.
    """
    rows = x.numel() // x.shape[-1]
    if not (matrix.is_mkldnn or (_suits(matrix) and rows <= _ONEDNN_ROWS)):
        return nn.functional.linear(x, matrix, bias)
    if _is_usual(rows):
        return _onednn(x, matrix, bias)
    parts = []
    for tile in x.flatten(0, -2).split(_TILE):
        padded = nn.functional.pad(tile, (0, 0, 0, spare)) if (spare := -len(tile) % _TILE_STEP) else tile
        parts.append(_onednn(padded, matrix, bias)[: len(tile)])
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).unflatten(0, x.shape[:-1])


def _summed_outer(a: Tensor, b: Tensor) -> Tensor:
    """aᵀ·b"""
    return _onednn(a.T, b.T, None) if _suits(b) and _is_usual(len(b)) and len(b) <= _ONEDNN_ROWS else a.T @ b


def _is_usual(rows: int) -> bool:
    return rows <= _FEW or (rows % ROW_STEP == 0 and rows <= _MANY)


def _onednn(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, matrix, bias, "none", [], "")


class _Product(torch.autograd.Function):
    """x·(matrix + up·down)ᵀ + bias with its derivatives. Any low-rank part is added in place."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, matrix: Tensor, bias: Tensor | None, down: Tensor | None, up: Tensor
    ) -> Tensor:
        found, low = product(x, matrix, bias), None
        if down is not None:
            found.addmm_(low := product(x, down), up.T)
        context.save_for_backward(
            x if matrix.requires_grad or down is not None else None, matrix, down, up, low
        )
        return found.detach()  # as a view, the model could not change it in place

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, matrix, down, up, low), needed = context.saved_tensors, context.needs_input_grad
        for_x = product(grad, matrix.T) if needed[0] else None
        for_matrix = for_down = for_up = None
        if needed[1]:  # in the layout of the weight, which may be the transpose of `matrix`
            for_matrix = _summed_outer(grad, x) if matrix.is_contiguous() else _summed_outer(x, grad).T
        if down is not None:
            for_low = product(grad, up.T)
            for_down, for_up = _summed_outer(for_low, x), _summed_outer(low, grad).T
            if for_x is not None:
                for_x.addmm_(for_low, down)
        return for_x, for_matrix, grad.sum(0) if needed[2] else None, for_down, for_up
