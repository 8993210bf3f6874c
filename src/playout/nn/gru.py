"""A GRU for small networks, whose time goes on the number of tensor operations more than on their size.

It computes what `torch.nn.GRU` does, and is faster on a CPU: one matrix product serves every gate
and direction of a step, the batch comes last so that each gate is a contiguous block, and the
backward pass is written out. Shapes: T steps, D directions, E inputs, H units, B sequences.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

_SHUT = 1e4
"""Added to the update gate's logit, this carries the state over unchanged."""


class GRU(nn.Module):
    """`directions` separate GRUs that run side by side. `inputs` may be 0."""

    def __init__(self, inputs: int, width: int, directions: int = 1) -> None:
        super().__init__()

        def uniform(rows: int, columns: int) -> nn.Parameter:
            return nn.Parameter((2 * torch.rand(directions, rows, columns) - 1) / width**0.5)

        # The last column of each is its bias.
        self.gates = uniform(2 * width, width + inputs + 1)
        self.recall = uniform(width, width + 1)
        self.drive = uniform(width, inputs + 1)

    def forward(self, inputs: Tensor, state: Tensor, valid: Tensor | None = None) -> Tensor:
        """The state after each step, [T, D, H, B], from `inputs` [T, D, E, B] and `state` [D, H, B].

        A step that is not `valid`, bool [T, D, B], leaves the state as it was.
        """
        (steps, directions, count, batch), width = inputs.shape, state.shape[1]
        # The rows of one matrix for [h, x, 1, skipped]. Doubling makes tanh(y) out of 2σ(2y) − 1.
        recall = torch.cat([pad(self.recall[..., :-1], (0, count)), self.recall[..., -1:]], 2)
        weight = pad(torch.cat([self.gates, 2 * recall, 2 * pad(self.drive, (width, 0))], 1), (0, 1))
        weight[:, width : 2 * width, -1] = _SHUT
        one = inputs.new_ones(steps, directions, 1, batch)
        skipped = one * (False if valid is None else ~valid[:, :, None])
        return _Scan.apply(torch.cat([inputs, one, skipped], 2), state, weight)


class _Scan(torch.autograd.Function):
    """With (r, z, recall, drive) = W·[h, x]:  n = 2σ(drive + σ(r)·recall) − 1,  h′ = n + σ(z)·(h − n)."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, first: Tensor, weight: Tensor) -> Tensor:
        (steps, directions, count, batch), width = inputs.shape, first.shape[1]
        seen = first.new_empty(steps + 1, directions, width + count, batch)
        seen[0, :, :width], seen[:-1, :, width:] = first, inputs
        gates = first.new_empty(steps, directions, 4 * width, batch)
        states, minus_one = seen[:, :, :width].unbind(), first.new_full((), -1)
        parts = zip(seen, gates, gates[:, :, : 2 * width], *gates.chunk(4, 2), strict=False)
        for t, (given, whole, both, reset, update, recall, new) in enumerate(parts):
            torch.bmm(weight, given, out=whole)
            both.sigmoid_()
            torch.add(minus_one, new.addcmul_(reset, recall).sigmoid_(), alpha=2, out=new)
            torch.lerp(new, states[t], update, out=states[t + 1])
        ctx.save_for_backward(seen, gates, weight)
        return seen[1:, :, :width]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, to_outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        seen, gates, weight = ctx.saved_tensors
        width, (reset, update, recall, new) = to_outputs.shape[2], gates.chunk(4, 2)
        # How h′ moves with each gate's logit does not depend on later steps, so it is found for all at once.
        to_gates = torch.empty_like(gates)
        by_reset, by_update, by_recall, by_drive = to_gates.chunk(4, 2)
        torch.addcmul(new.new_full((), 0.5), new, new, value=-0.5, out=by_drive)
        by_drive.addcmul_(by_drive, update, value=-1)
        torch.mul(by_drive, reset, out=by_recall)
        torch.mul(by_recall, recall, out=by_reset).addcmul_(by_reset, reset, value=-1)
        torch.sub(seen[1:, :, :width], new, out=by_update).addcmul_(by_update, update, value=-1)

        to_seen = torch.zeros_like(seen)
        to_seen[1:, :, :width] = to_outputs
        to_states, back = to_seen[:, :, None, :width].unbind(), weight.mT.contiguous()
        parts = zip(to_seen, to_gates, to_gates.unflatten(2, (4, width)), update[:, :, None], strict=False)
        for t, (to_given, whole, each, kept) in reversed([*enumerate(parts)]):
            each.mul_(to_states[t + 1])
            to_given.baddbmm_(back, whole)
            to_states[t].addcmul_(to_states[t + 1], kept)
        return to_seen[:-1, :, width:], to_seen[0, :, :width], (to_gates @ seen[:-1].mT).sum(0)
