"""FSDP2: each rank holds a slice of every weight, gradient and moment, as a `DTensor`.

A block's weights are gathered for as long as it computes. So every rank must make the same passes
in the same order, unless the model is `unsharded`. This module is slow to import.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import Shard
from torch.distributed.tensor import empty as empty_shard

from playout.core.backend import Backend, placed_like
from playout.core.types import State
from playout.io.files import system_errors


def shard(policy: nn.Module, blocks: Sequence[nn.Module], backend: Backend) -> None:
    """What is in none of the `blocks` is gathered for the whole of `policy.score`."""
    for part in (*blocks, policy):
        fully_shard(part, mesh=_mesh(backend.device.type), reshard_after_forward=True)
    register_fsdp_forward_method(policy, "score")
    policy.register_load_state_dict_pre_hook(_slice_whole_weights)


def _slice_whole_weights(policy: nn.Module, state: State, *_: Any) -> None:
    state |= {name: placed_like(state[name], x) for name, x in policy.named_parameters() if name in state}


@contextmanager
def unsharded(policy: nn.Module) -> Iterator[None]:
    """Every rank enters and leaves this together. In between each may score, with no gradient, on its own."""
    parts = [part for part in policy.modules() if isinstance(part, FSDPModule)]
    for part in parts:
        part.set_reshard_after_forward(False, recurse=False)
        part.unshard()
    yield
    for part in parts:
        part.set_reshard_after_forward(True, recurse=False)
        part.reshard()


def save_shards(folder: Path, tensors: dict[str, Tensor]) -> None:
    """Each rank writes its slices to a safetensors file. torch's default format would need pickle."""
    with system_errors(folder), _first_failure():
        dcp.save(tensors, storage_writer=dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True))


def load_shards(folder: Path, backend: Backend) -> dict[str, Tensor]:
    """Sliced for today's ranks, however many wrote them; or whole, if `backend` does not shard."""
    reader, tensors = dcp.HuggingFaceStorageReader(str(folder)), dict[str, Tensor]()
    for name, found in reader.read_metadata().state_dict_metadata.items():
        assert isinstance(found, dcp.TensorStorageMetadata)
        if backend.shard:
            layout: Any = {"device_mesh": _mesh(backend.device.type), "placements": [Shard(0)]}
            tensors[name] = empty_shard(found.size, dtype=found.properties.dtype, **layout)
        else:
            tensors[name] = torch.empty(found.size, dtype=found.properties.dtype)
    with _first_failure():
        dcp.load(tensors, storage_reader=reader, no_dist=not backend.shard)
    return tensors


@cache
def _mesh(device_type: str) -> DeviceMesh:
    return init_device_mesh(device_type, (dist.get_world_size(),))


@contextmanager
def _first_failure() -> Iterator[None]:
    """torch wraps the ranks' errors in one that is no `Exception`."""
    try:
        yield
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None
