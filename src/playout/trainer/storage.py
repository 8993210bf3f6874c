"""Checkpoints and policies on disk: safetensors files with a version and a checksum, and no pickle."""

import json
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor, nn

from playout.core.backend import CPU, Backend, is_sharded, whole
from playout.core.types import State
from playout.errors import InputError, NonFiniteError
from playout.io.files import atomic, file_hash
from playout.io.folder import RunFolder
from playout.io.states import DamagedFileError, checksum, filled, read_state
from playout.io.terminal import logger
from playout.io.version import FORMATS
from playout.parallel.ranks import Ranks

log = logger(__name__)

_KEPT = 2  # the newest checkpoint, and one to fall back on


def save_state(path: Path, kind: str, state: State) -> None:
    """Store each tensor under its path in `state`, and all else as JSON in the file's metadata."""
    tensors: dict[str, Tensor] = {}

    def take_out(tensor: Tensor, name: str) -> Any:
        tensors[name] = tensor.detach().to("cpu", copy=True).contiguous()
        return {"$tensor": name}

    outline = _map_tensors(take_out, state)
    header = {"format": FORMATS[kind], "kind": kind, "state": outline, "sha256": checksum(outline, tensors)}
    with atomic(path) as scratch:
        # One key, because several would be written in a random order. And not `save_file`,
        # whose files only their owner can read.
        scratch.write_bytes(save(tensors, metadata={"playout": json.dumps(header)}))


def _map_tensors(change: Callable[[Tensor, str], Any], value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _map_tensors(change, x, f"{name}/{key}".lstrip("/")) for key, x in value.items()}
    if isinstance(value, list):
        return [_map_tensors(change, x, f"{name}/{index}") for index, x in enumerate(value)]
    return change(value, name) if isinstance(value, Tensor) else value


def load_state(path: Path, kind: str, backend: Backend = CPU) -> State:
    outline, tensors = read_state(path, kind, "pt")
    if hashes := outline.get("$shards"):
        from playout.core.sharding import load_shards

        if hashes != _hashes(folder := path.with_suffix(".shards"), backend.ranks):
            raise DamagedFileError(f"{folder} is damaged (its checksums do not match)")
        tensors |= load_shards(folder, backend)
    return filled(outline, tensors)


def copy_weights(policy: nn.Module) -> dict[str, Tensor]:
    """On the CPU, unless they are sharded."""
    weights = policy.state_dict().items()
    return {name: x.clone() if is_sharded(x) else x.to("cpu", copy=True) for name, x in weights}


def save_policy(path: Path, weights: dict[str, Tensor], ranks: Ranks) -> None:
    """Every rank calls this, and the leader gathers the weights one by one."""
    gathered = ((name, whole(weight)) for name, weight in weights.items())
    kept = {name: weight.cpu() for name, weight in gathered if ranks.leads}
    ranks.on_leader(partial(save_state, path, "policy", kept))


def check_weights(policy: nn.Module) -> None:
    for name, parameter in policy.named_parameters():
        if not whole(parameter).isfinite().all():
            raise NonFiniteError(f"the weights of {name} are not finite")


def require_selected(folder: RunFolder) -> None:
    if not folder.policy.exists():
        raise InputError(f"{folder.path} has no policy yet; run: {folder.command('resume')}")


def load_selected(module: nn.Module, folder: RunFolder) -> None:
    """Give `module` the weights that a run or a phase has selected."""
    require_selected(folder)
    load_weights(module, load_state(folder.policy, "policy"), folder.policy)


def load_weights(module: nn.Module, weights: dict[str, Tensor], source: Path) -> None:
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"{source} does not fit the policy: {' '.join(str(error).split())}") from None


def save_checkpoint(folder: Path, step: int, state: State, backend: Backend) -> None:
    """Every rank calls this. Sharded tensors go first, and the leader's file then vouches for them."""
    path = folder / f"step-{step:08d}.safetensors"
    if backend.shard:
        state = _without_shards(state, path.with_suffix(".shards"), backend.ranks)

    def write() -> None:
        save_state(path, "checkpoint", state)
        for old in [found for found in _checkpoints(folder) if found <= path][_KEPT:]:
            old.unlink()
        for shards in folder.glob("step-*.shards"):
            if not shards.with_suffix(path.suffix).exists():
                shutil.rmtree(shards)

    backend.ranks.on_leader(write)


def _without_shards(state: State, folder: Path, ranks: Ranks) -> State:
    """What is left of `state` once the ranks have written its sharded tensors to `folder`."""
    from playout.core.sharding import save_shards

    shards: dict[str, Tensor] = {}

    def take_out(tensor: Tensor, name: str) -> Any:
        if not is_sharded(tensor):
            return tensor
        shards[name] = tensor.detach()
        return {"$tensor": name}

    state = _map_tensors(take_out, state)
    ranks.on_leader(partial(shutil.rmtree, folder, ignore_errors=True))
    save_shards(folder, shards)
    return state | {"$shards": _hashes(folder, ranks)}


def _hashes(folder: Path, ranks: Ranks) -> dict[str, str]:
    files = ranks.on_leader(lambda: sorted(folder.glob("*.safetensors")))
    own = {file.name: file_hash(file) for file in files[ranks.share(len(files))]}
    return {name: digest for each in ranks.gather(own) for name, digest in each.items()}


def load_checkpoint(folder: Path, backend: Backend = CPU) -> State | None:
    """The newest checkpoint that is whole, or None if there has never been one."""
    paths = _checkpoints(folder)
    for path in paths:
        try:
            state = load_state(path, "checkpoint", backend)
            return _from_version_1(state) if "learner" in state else state
        except DamagedFileError as error:
            if path == paths[-1]:
                raise InputError(f"{error}, and there is no earlier checkpoint to fall back on") from None
            log.warning("%s; falling back on the checkpoint before it", error)
    return None


def _from_version_1(state: State) -> State:
    """It had one state for the collector and the algorithm. Each takes its own names from that."""

    def optimizer(weights: State, adam: State) -> State:
        names = ("exp_avg", "exp_avg_sq", "step")
        moments = {key: dict(zip(names, parts, strict=True)) for key, parts in adam["moments"].items()}
        return {"weights": weights, "moments": moments, "steps": adam["steps"]}

    old = state["learner"]
    new = old | old.get("memory", {})
    if "adam" in old:
        new |= {"optimizer": optimizer(old["policy"], old["adam"]), "kl": {"beta": old.get("beta")}}
    if es := old.get("strategy"):
        new |= es | {"module": old["policy"], "adam": optimizer({"0": es["center"]}, es["adam"])}
    if merl := old.get("meta"):
        new |= {"train": old, "dev": {"buffers": merl["dev_buffers"]}, "inner": dict(new)}
        new |= {"meta": optimizer(merl["reward"], merl["adam"]), "log_norms": merl["log_norms"]}
    return {"collector": new, "algorithm": new, "progress": state["loop"]}


def _checkpoints(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*.safetensors"), reverse=True)
