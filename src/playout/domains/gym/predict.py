"""A trained policy without its environment: in Python, or as an ONNX file."""

import copy
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from playout.core.choose import legal_logits
from playout.errors import InputError, brief
from playout.io.terminal import logger
from playout.nn.mlp import MLPPolicy, Part, Spaces
from playout.nn.onnx import write_onnx

log = logger(__name__)


@dataclass
class Predictor:
    spaces: Spaces
    policy: MLPPolicy
    warned: bool = False

    @torch.no_grad()
    def __call__(self, observation: Any, mask: Any = None) -> Any:
        spaces, (arrays, batched) = self.spaces, self._read(observation)
        device, counts = self.policy.actor.output.weight.device, spaces.action.counts
        tensors = [torch.from_numpy(x).to(device) for x in arrays]
        legal = _own_mask(spaces, tensors)
        if mask is not None:
            given = torch.from_numpy(self._masks(mask, len(arrays[0]), batched)).to(device)
            legal = given if legal is None else legal & given
        elif legal is None and spaces.masked and not self.warned:
            self.warned = True
            log.warning(
                "this policy learned with an action mask; without `mask` it may pick a forbidden action"
            )
        if legal is not None and not all(part.any(1).all() for part in legal.split(counts, 1)):
            raise InputError("the mask allows no action")
        logits = legal_logits(self.policy.actor(self.policy.standardized(spaces.observed(tensors))), legal)
        actions = spaces.chosen(torch.stack([part.argmax(1) for part in logits.split(counts, 1)], 1))
        return actions if batched else actions[0] if spaces.action.shape else int(actions[0])

    def _read(self, observation: Any) -> tuple[list[NDArray[Any]], bool]:
        """Each part with the batch first, and whether it came so.

        A batch is a list or an array of observations, or a dict or tuple of batches.
        """
        parts = self.spaces.observation
        if isinstance(observation, Tensor):
            observation = observation.detach().cpu().numpy()
        if found := self._arrays(observation, 0):
            return [_checked(x[None], part) for x, part in zip(found, parts, strict=True)], False
        if parts[0].path and isinstance(observation, list | np.ndarray):
            rows = [self._arrays(row, 0) for row in observation] if np.iterable(observation) else []
            found = [np.stack(column) for column in zip(*rows, strict=True)] if all(rows) else []
        else:
            found = self._arrays(observation, 1)
        if not found or len({len(x) for x in found}) > 1:
            wanted = ", ".join(f"{_named(part)} of shape {part.shape}" for part in parts)
            seen = (
                f"shape {[*observation.shape]}" if isinstance(observation, np.ndarray) else brief(observation)
            )
            raise InputError(f"expected {wanted}, or a batch of them; found {seen}")
        return [_checked(x, part) for x, part in zip(found, parts, strict=True)], True

    def _arrays(self, observation: Any, leading: int) -> list[NDArray[Any]]:
        """Its parts, if each has its shape after so many `leading` axes and there are no others."""
        parts = self.spaces.observation
        try:
            arrays = [np.asarray(part.within(observation)) for part in parts]
            if (
                parts[0].path
                and not isinstance(observation, Mapping)
                and len(observation) != int(parts[-1].path[0]) + 1
            ):
                return []
        except (LookupError, TypeError, ValueError):
            return []
        fits = (
            x.dtype.kind in "biuf" and x.ndim >= leading and [*x.shape[leading:]] == part.shape
            for x, part in zip(arrays, parts, strict=True)
        )
        return arrays if all(fits) else []

    def _masks(self, mask: Any, count: int, batched: bool) -> NDArray[np.bool_]:
        if batched and isinstance(mask, tuple) and self.spaces.action.shape and np.ndim(mask[0]) == 2:
            mask = np.concatenate(mask, 1)  # a batch for each part of the action
        if batched and (not np.iterable(mask) or len([*mask]) != count):
            raise InputError(f"expected a mask for each of the {count} observations, found {brief(mask)}")
        rows = [self.spaces.allowed(row, most=1) for row in (mask if batched else [mask])]
        return np.array(rows, bool).reshape(count, sum(self.spaces.action.counts))


def write_policy(spaces: Spaces, policy: MLPPolicy, path: Path) -> None:
    """One part keeps its shape. Several lie side by side in a row of floats."""
    parts, action = spaces.observation, spaces.action
    lowest = [torch.tensor(x.starts or [0] * math.prod(x.shape)) for x in parts]
    example = torch.cat(lowest).repeat(2, 1)
    if len(parts) == 1:
        example = example.reshape(2, *parts[0].shape)
    example = example if len(parts) == 1 and parts[0].counts else example.float()
    metadata = {
        "observation": json.dumps([{"path": x.path, "shape": x.shape} for x in parts]),
        "action": json.dumps({"shape": action.shape, "counts": action.counts, "starts": action.starts}),
    }
    module = _Logits(spaces, copy.deepcopy(policy).cpu())
    write_onnx(path, module, {"observation": example}, ["logits"], metadata=metadata)
    form = (
        f"{str(example.dtype).removeprefix('torch.')} [{', '.join(['batch', *map(str, example.shape[1:])])}]"
    )
    order = ", then ".join(f"{len(x)} from {_named(part)}" for x, part in zip(lowest, parts, strict=True))
    log.info("the input `observation` is %s%s", form, f": {order}" * (len(parts) > 1))


class _Logits(nn.Module):
    def __init__(self, spaces: Spaces, policy: MLPPolicy) -> None:
        super().__init__()
        self.spaces, self.policy = spaces, policy

    def forward(self, observation: Tensor) -> Tensor:
        sizes = [math.prod(part.shape) for part in self.spaces.observation]
        arrays = observation.split(sizes, 1) if len(sizes) > 1 else (observation,)
        logits = self.policy.actor(self.policy.standardized(self.spaces.observed(arrays)))
        return legal_logits(logits, _own_mask(self.spaces, arrays))


def _own_mask(spaces: Spaces, arrays: Sequence[Tensor]) -> Tensor | None:
    """The mask within a batch of observations, [B, A]."""
    found = [
        x.reshape(x.shape[0], math.prod(part.shape))
        for x, part in zip(arrays, spaces.observation, strict=True)
        if part.path[:1] == [spaces.mask_key]
    ]
    return torch.cat(found, 1) != 0 if found else None


def _named(part: Part) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in part.path)


def _checked(batch: NDArray[Any], part: Part) -> NDArray[Any]:
    if not part.counts:
        with np.errstate(over="ignore"):
            numbers = batch.astype(np.float32)
        if not np.isfinite(numbers).all():
            raise InputError(f"{_named(part)} holds a NaN or an infinity")
        return numbers
    flat, starts = batch.reshape(len(batch), len(part.counts)), np.array(part.starts)
    if len(wrong := np.argwhere((flat < starts) | (flat >= starts + part.counts) | (flat != flat.round()))):
        row, entry = wrong[0]
        low, high = starts[entry], starts[entry] + part.counts[entry] - 1
        raise InputError(
            f"{_named(part)} should be a whole number from {low} to {high}, found {flat[row, entry]}"
        )
    return batch.astype(np.int64)
