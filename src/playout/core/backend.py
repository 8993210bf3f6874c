"""What a computation runs on: device, precision, threads, ranks and random streams.

Under torchrun the ranks talk through gloo, and through NCCL for tensors on a GPU. Each plays its
share of a batch's problems, and then all hold the joint batch. Whitening, the KL controller and
buffers therefore see what one process would, and need no code of their own. Each rank
differentiates its share of a minibatch, and the gradients are averaged.
"""

import atexit
import os
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from playout.core.batch import to_device
from playout.errors import InputError, PlayoutError
from playout.parallel.ranks import ALONE, Ranks, derive_seed, launched_rank

_PATIENCE = timedelta(hours=6)
"""The other ranks wait while the leader reads a large input, or evaluates the result."""


@dataclass(frozen=True)
class Backend:
    """Made once for a command, and passed down."""

    device: torch.device = torch.device("cpu")
    dtype: torch.dtype = torch.float32
    """Of a large model's frozen weights and products. What learns stays in float32."""
    threads: int = 0
    """On the CPU. Zero leaves the choice to torch."""
    ranks: Ranks = ALONE
    shard: bool = False
    """Whether each rank holds only a part of a large model's weights and optimiser state."""
    asked: tuple[str, str] = ("cpu", "float32")
    """The device and dtype as the user named them."""

    @classmethod
    def of(
        cls,
        device: str = "auto",
        dtype: str = "float32",
        threads: int = 0,
        ranks: Ranks = ALONE,
        shard: bool = False,
    ) -> Self:
        """The dtype `auto` is bfloat16 on a GPU that has it, and otherwise float32."""
        place = pick_device(device)
        gpus, here = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if place.type == "cuda" and ranks.count > 1 and here > gpus:
            raise InputError(
                f"{here} ranks were started on a machine with {gpus} GPU{'s' * (gpus > 1)}, and each needs "
                f"its own. Use --nproc-per-node {gpus}, or --device cpu."
            )
        has_half = place.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = torch.bfloat16 if dtype == "bfloat16" or (dtype == "auto" and has_half) else torch.float32
        return cls(place, precision, threads, ranks, shard and ranks.count > 1, (device, dtype))

    def alone(self) -> Self:
        return replace(self, ranks=ALONE, shard=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker process is no rank."""
        return Backend, (self.device, self.dtype, self.threads, ALONE, False, self.asked)

    def _reduce_for_cluster(self) -> tuple[Any, ...]:
        return _on_this_machine, (*self.asked, self.threads)

    def rng(self, seed: int, *keys: str | int) -> torch.Generator:
        return generator(self.device, seed, *keys)

    def own_rows(self, rows: Tensor) -> Tensor:
        """This rank's share of `rows`, which may be empty."""
        return rows[self.ranks.share(len(rows))]

    def from_all(self, batch: Any) -> list[Any]:
        """Every rank's batch, in order, on this one's device."""
        if self.ranks.count == 1:
            return [batch]
        parts = self.ranks.gather(to_device(batch, torch.device("cpu")))
        return [to_device(part, self.device) for part in parts]

    def average_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """A gradient that only some ranks have is zero on the others. One that none has stays None."""
        if self.ranks.count == 1 or self.shard:  # FSDP averages during the backward pass
            return
        parts = [p.new_zeros(p.numel()) if p.grad is None else p.grad.flatten() for p in parameters]
        flat = torch.cat([*parts, parts[0].new_tensor([p.grad is not None for p in parameters])])
        with _connected():
            dist.all_reduce(flat)
        *means, present = flat.div_(self.ranks.count).split([*map(len, parts), len(parameters)])
        for parameter, mean, used in zip(parameters, means, present.tolist(), strict=True):
            parameter.grad = mean.view(parameter.shape).to(parameter.dtype) if used else None


CPU = Backend()


def _on_this_machine(device: str, dtype: str, threads: int) -> Backend:
    """A cluster's worker knows its own hardware. Only a request for the CPU, or for fewer threads, holds."""
    return Backend.of("cpu" if device == "cpu" else "auto", dtype, min(threads, torch.get_num_threads()))


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a `DTensor`, told without that class, which is slow to import."""
    return hasattr(tensor, "device_mesh")


def whole(tensor: Any) -> Tensor:
    """If `tensor` is sharded, every rank must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def placed_like(tensor: Tensor, weight: Any) -> Tensor:
    """This rank's slice of a whole `tensor`, if it has the shape of a sharded `weight`."""
    if is_sharded(tensor) or not is_sharded(weight) or tensor.shape != weight.shape:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)


def join_ranks(request: str) -> Ranks:
    """The ranks that torchrun started, if any. Ranks with different `request`s each work alone."""
    if launched_rank() is None:
        return ALONE
    if not dist.is_initialized():
        if gpu := torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        with _muted():  # in torch 2.9, gloo announces itself on stdout, where results go
            dist.init_process_group("cpu:gloo,cuda:nccl" if gpu else "gloo", timeout=_PATIENCE)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    agreed = set(_gather(request)) == {request}
    return Ranks(dist.get_rank(), dist.get_world_size(), _gather) if agreed else ALONE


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
    except dist.DistBackendError as error:
        raise PlayoutError(f"the ranks cannot exchange tensors: {error}") from error
    except RuntimeError as error:
        raise PlayoutError("lost the other ranks; if one has failed, its own message says why") from error


def pick_device(name: str) -> torch.device:
    """A device that works here. `auto` is CUDA if there is any, and otherwise the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.Generator(name)
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError):
        raise InputError(
            f"device {name!r} is not available here; expected auto, cpu, or one that torch can use, as cuda:0"
        ) from None


def generator(device: torch.device | str, seed: int, *keys: str | int) -> torch.Generator:
    """The random stream that `seed` and `keys` name."""
    return torch.Generator(device).manual_seed(derive_seed(seed, *keys))


@contextmanager
def limited_threads(count: int) -> Iterator[None]:
    """Have torch use `count` threads inside the block. Zero leaves its own choice."""
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seed the global generators, for code such as a layer's constructor, and restore them afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(devices=gpus):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        for stream in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            stream.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def without_dropout(module: nn.Module) -> None:
    """Put `module` in the mode it both acts and learns in, so that `score` sees the policy that acted."""
    module.eval()
    for part in module.modules():
        if isinstance(part, nn.RNNBase):  # cuDNN will not differentiate these in eval mode
            part.dropout = 0.0
            part.train()
