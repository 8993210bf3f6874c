"""Adam, with gradient clipping, a linear schedule, and a refusal to apply a non-finite gradient."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim.adam import adam

from playout.core.distributed import average_gradients
from playout.errors import InputError, NonFiniteError

_BETA1, _BETA2 = 0.9, 0.999


@dataclass(frozen=True, kw_only=True)
class AdamSettings:
    learning_rate: float
    decay_over: int | None = None
    """The number of updates over which the rate falls linearly to zero. None keeps it constant."""
    max_grad_norm: float | None = 1.0
    epsilon: float = 1e-8
    tensorflow_epsilon: bool = False
    """Add ε before the bias correction, as TensorFlow 1 did. It damps the first few hundred steps."""
    micro_batch: int | None = None
    """The most episodes to score at once. Their gradients add up to the whole batch's."""

    def rate(self, update: int) -> float:
        return self.learning_rate * (max(1 - update / self.decay_over, 0) if self.decay_over else 1)


class Adam:
    """Calls torch's functional Adam: its optimiser classes import the compiler, which takes over a second."""

    def __init__(self, module: nn.Module, settings: AdamSettings) -> None:
        self.settings = settings
        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        if not self.parameters:
            raise InputError("the policy has no parameter to train")
        self.moments = {
            name: [torch.zeros_like(p), torch.zeros_like(p), p.new_zeros((), dtype=torch.float32)]
            for name, p in self.parameters.items()
        }
        self.steps = 0

    @torch.no_grad()
    def step(self, update: int) -> dict[str, float]:
        """Apply the ranks' mean gradients so far, at the rate for `update`, and clear them."""
        settings = self.settings
        average_gradients([*self.parameters.values()])
        grads = {name: p.grad for name, p in self.parameters.items() if p.grad is not None}
        parameters = [self.parameters[name] for name in grads]
        norm = nn.utils.get_total_norm(grads.values())
        if not norm.isfinite():
            worst = max(grads, key=lambda name: grads[name].abs().nan_to_num(torch.inf).max().item())
            raise NonFiniteError(f"the gradient of {worst} is not finite, though the loss is")
        if settings.max_grad_norm is not None:
            nn.utils.clip_grads_with_norm_(parameters, settings.max_grad_norm, norm)

        self.steps += 1
        rate = settings.rate(update)
        correction = (1 - _BETA2**self.steps) ** 0.5 if settings.tensorflow_epsilon else 1
        first, second, counts = map(list, zip(*(self.moments[name] for name in grads), strict=True))
        adam(
            [*parameters],
            [*grads.values()],
            first,
            second,
            [],
            counts,
            fused=all(p.is_contiguous() for p in parameters),
            amsgrad=False,
            beta1=_BETA1,
            beta2=_BETA2,
            lr=rate,
            weight_decay=0.0,
            eps=settings.epsilon / correction,
            maximize=False,
        )
        for parameter in parameters:
            parameter.grad = None
        return {"grad_norm": norm.item(), "learning_rate": rate}

    def state_dict(self) -> dict[str, Any]:
        return {"moments": self.moments, "steps": self.steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        for name, tensors in self.moments.items():
            for ours, stored in zip(tensors, state["moments"][name], strict=True):
                ours.copy_(stored)
