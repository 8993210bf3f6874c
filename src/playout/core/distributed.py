"""Data-parallel work under torchrun: gloo for the CPU, and NCCL for tensors on a GPU.

Each rank plays its share of a batch's problems, and then all hold the joint batch. Whitening, the
KL controller, buffers and replay memories therefore see what one process would, and need no code
of their own. Each rank differentiates its share of a minibatch, and the gradients are averaged.
"""

import atexit
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from playout.core.batch import to_device
from playout.errors import PlayoutError
from playout.parallel.ranks import Ranks, among, launched_rank, ranks

_PATIENCE = timedelta(hours=6)
"""The others wait while the leader reads a large input, or evaluates the result."""


@contextmanager
def together(request: str) -> Iterator[None]:
    """Join the other ranks, if torchrun started any. Ranks with different `request`s each work alone."""
    if launched_rank() is None:
        yield
        return
    if not dist.is_initialized():
        if gpu := torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        with _muted():  # in torch 2.9, gloo announces itself on stdout, where results go
            dist.init_process_group("cpu:gloo,cuda:nccl" if gpu else "gloo", timeout=_PATIENCE)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    agreed = set(_gather(request)) == {request}
    with among(Ranks(dist.get_rank(), dist.get_world_size(), _gather) if agreed else Ranks()):
        yield


@contextmanager
def _muted() -> Iterator[None]:
    """Discard what native code writes to stdout."""
    kept = os.dup(1)
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def _gather(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    with _connected():
        dist.all_gather_object(values, value)
    return values


@contextmanager
def _connected() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PlayoutError("lost the other ranks; if one has failed, its own message says why") from error


def from_all(batch: Any, device: torch.device) -> list[Any]:
    """Every rank's batch, in order, on `device`."""
    group = ranks()
    if group.count == 1:
        return [batch]
    return [to_device(part, device) for part in group.gather(to_device(batch, torch.device("cpu")))]


def summed(figures: dict[str, float]) -> dict[str, float]:
    """Each figure's sum over the ranks that have it."""
    every = ranks().gather(dict(figures))
    return {name: sum(each.get(name, 0) for each in every) for each in every for name in each}


def own_rows(rows: Tensor) -> Tensor:
    """This rank's share of `rows`, which may be empty."""
    return rows[ranks().share(len(rows))]


def average_gradients(parameters: Sequence[nn.Parameter]) -> None:
    """A gradient that only some ranks have counts as zero on the others. One that none has stays None."""
    if (count := ranks().count) == 1:
        return
    parts = [p.new_zeros(p.numel()) if p.grad is None else p.grad.flatten() for p in parameters]
    flat = torch.cat([*parts, parts[0].new_tensor([p.grad is not None for p in parameters])])
    with _connected():
        dist.all_reduce(flat)
    *means, present = flat.div_(count).split([*map(len, parts), len(parameters)])
    for parameter, mean, used in zip(parameters, means, present.tolist(), strict=True):
        parameter.grad = mean.view(parameter.shape).to(parameter.dtype) if used else None
