"""A policy's weights as one flat vector, which is all that black-box search sees of it."""

from typing import Any

import torch
from torch import Tensor, nn

from playout.errors import InputError, brief


def get_vector(policy: object, *, frozen: bool = False) -> Tensor:
    """A copy of the trainable weights of a `torch.nn.Module` or a `Run`, as float32 [D] on the CPU.

    They come in the order of `named_parameters()`, each flattened row by row as torch stores it.
    A tied weight comes once. With `frozen`, those that take no gradient come too.
    """
    parts = [
        part.detach().to("cpu", torch.float32).flatten() for part in _parameters(policy, frozen).values()
    ]
    return torch.cat(parts) if parts else torch.zeros(0, device="cpu")


@torch.no_grad()
def set_vector(policy: object, vector: Any, *, frozen: bool = False) -> None:
    """The inverse of `get_vector`, in place. If anything is wrong, this raises before a weight changes."""
    parameters = _parameters(policy, frozen)
    size = sum(part.numel() for part in parameters.values())
    try:
        values = torch.as_tensor(vector, dtype=torch.float32, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"expected a vector of {size:,} numbers, found {brief(vector)}") from None
    if values.shape != (size,):
        found = f"{len(values):,}" if values.ndim == 1 else f"the shape {list(values.shape)}"
        raise InputError(f"this {type(policy).__name__} takes a vector of {size:,} numbers, found {found}")
    if len(wrong := (~values.isfinite()).nonzero()):
        raise InputError(f"a vector should be finite, found {values[wrong[0, 0]]} at {int(wrong[0, 0])}")
    for name, part in unflatten(policy, values, frozen=frozen).items():
        parameters[name].copy_(part)


def unflatten(policy: object, vectors: Tensor, *, frozen: bool = False) -> dict[str, Tensor]:
    """Views of `vectors` [..., D] as the policy's parameters, each [..., *shape], by name."""
    shapes = {name: part.shape for name, part in _parameters(policy, frozen).items()}
    parts = vectors.split([shape.numel() for shape in shapes.values()], -1) if shapes else ()
    return {
        name: part.reshape((*vectors.shape[:-1], *shape))
        for (name, shape), part in zip(shapes.items(), parts, strict=True)
    }


def _parameters(policy: object, frozen: bool) -> dict[str, nn.Parameter]:
    module = policy if isinstance(policy, nn.Module) else getattr(policy, "_network", None)
    if not isinstance(module, nn.Module):
        raise InputError(
            f"expected a torch.nn.Module or a playout.Run, found the {type(policy).__name__} {brief(policy)}"
        )
    return {name: part for name, part in module.named_parameters() if frozen or part.requires_grad}
