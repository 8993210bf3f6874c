"""How much memory is free, and how many tokens a training pass may have in it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from transformers import PreTrainedModel

_CPU_ACTIVATIONS, _CPU_TOKENS = 1.1e9, 768
"""A CPU gains little from a larger pass than the larger of these."""
_GPU_TOKENS, _STEP = 16384, 128
_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_CGROUP_NAMES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
"""In versions 2 and 1: the limit, the use, and the part of that which is only cached files."""


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return min([psutil.virtual_memory().available, *(_room_under_limits() if psutil.LINUX else ())])
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def _room_under_limits() -> Iterator[int]:
    """Those of `ulimit -v`, and of the control groups by which containers and batch systems bound a job."""
    process = psutil.Process()
    if (most := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        yield most - process.memory_info().vms
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, kind, own = line.split(":", 2)
        for group in (Path(own), *Path(own).parents) if kind in _CGROUP_NAMES else ():
            folder, (limit, used, cached) = _CGROUPS / kind / group.relative_to("/"), _CGROUP_NAMES[kind]
            with suppress(OSError, ValueError):  # the group is hidden, or its limit is "max"
                parts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                room = int((folder / limit).read_text()) - int((folder / used).read_text())
                yield room + int(parts.get(cached, 0))


def token_budget(model: PreTrainedModel, dtype: torch.dtype) -> int:
    """The tokens whose activations take half the memory that learning and sampling will leave free."""
    config = model.config.get_text_config()
    width = model.get_output_embeddings().weight.shape[1]
    inner = getattr(config, "intermediate_size", None) or 2 * width
    inner = max(inner) if isinstance(inner, list) else inner
    inner *= getattr(config, "num_experts_per_tok", None) or 1
    per_layer = 8 * width + (8 * width + 4 * inner) * dtype.itemsize
    per_token = getattr(config, "num_hidden_layers", 1) * per_layer
    # The sampler copies every weight. One that learns also has a gradient, two moments and a reference.
    to_come = sum(x.numel() * (dtype.itemsize + 16 * x.requires_grad) for x in model.parameters())
    free = free_bytes(model.device)
    most = _GPU_TOKENS if model.device.type == "cuda" else max(_CPU_ACTIVATIONS / per_token, _CPU_TOKENS)
    fitting = max(free - to_come, free / 4) / 2 / per_token
    return max(int(min(fitting, most, _GPU_TOKENS)) // _STEP, 1) * _STEP
