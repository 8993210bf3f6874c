"""Devices, threads and generators: the conditions that a computation runs under."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from playout.errors import InputError
from playout.seeds import derive_seed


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
