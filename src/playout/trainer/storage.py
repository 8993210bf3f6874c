"""Checkpoints and policies on disk: safetensors files with a version and a checksum, and no pickle."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from playout.core.types import State
from playout.errors import InputError, NonFiniteError
from playout.io.files import atomic
from playout.io.folder import RunFolder
from playout.io.terminal import logger
from playout.io.version import FORMATS, check_format

log = logger(__name__)

_KEPT = 2  # the newest checkpoint, and one to fall back on


class DamagedFileError(InputError):
    pass


def save_state(path: Path, kind: str, state: State) -> None:
    """Store each tensor under its path in `state`, and all else as JSON in the file's metadata."""
    tensors: dict[str, Tensor] = {}

    def split(value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            tensors[name] = value.detach().to("cpu", copy=True).contiguous()
            return {"$tensor": name}
        if isinstance(value, dict):
            return {key: split(item, f"{name}/{key}".lstrip("/")) for key, item in value.items()}
        if isinstance(value, list):
            return [split(item, f"{name}/{index}") for index, item in enumerate(value)]
        return value

    outline = split(state, "")
    header = {"format": FORMATS[kind], "kind": kind, "state": outline, "sha256": _checksum(outline, tensors)}
    with atomic(path) as scratch:
        # One key, because several would be written in a random order. And not `save_file`,
        # whose files only their owner can read.
        scratch.write_bytes(save(tensors, metadata={"playout": json.dumps(header)}))


def load_state(path: Path, kind: str) -> State:
    try:
        with safe_open(path, framework="pt") as file:
            header = json.loads(file.metadata()["playout"])
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if type(header["format"]) is not int or header["format"] < 1:
            raise ValueError("it has no valid version")
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise DamagedFileError(f"{path} is damaged ({error})") from None
    check_format(kind, header["format"], path)
    if header.get("sha256") != _checksum(header.get("state"), tensors):
        raise DamagedFileError(f"{path} is damaged (its checksum does not match)")
    return json.loads(json.dumps(header["state"]), object_hook=lambda o: tensors.get(o.get("$tensor", ""), o))


def _checksum(outline: Any, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(outline).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def copy_weights(policy: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in policy.state_dict().items()}


def check_weights(policy: nn.Module) -> None:
    for name, parameter in policy.named_parameters():
        if not parameter.isfinite().all():
            raise NonFiniteError(f"the weights of {name} are not finite")


def require_selected(folder: RunFolder) -> None:
    if not folder.policy.exists():
        raise InputError(f"{folder.path} has no policy yet; run: playout resume {folder.path}")


def load_selected(module: nn.Module, folder: RunFolder) -> None:
    """Give `module` the weights that a run or a phase has selected."""
    require_selected(folder)
    load_weights(module, load_state(folder.policy, "policy"), folder.policy)


def load_weights(module: nn.Module, weights: dict[str, Tensor], source: Path) -> None:
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"{source} does not fit the policy: {' '.join(str(error).split())}") from None


def save_checkpoint(folder: Path, step: int, state: State) -> None:
    path = folder / f"step-{step:08d}.safetensors"
    save_state(path, "checkpoint", state)
    for old in [found for found in _checkpoints(folder) if found <= path][_KEPT:]:
        old.unlink()


def load_checkpoint(folder: Path) -> State | None:
    """The newest checkpoint that is whole, or None if there has never been one."""
    paths = _checkpoints(folder)
    for path in paths:
        try:
            state = load_state(path, "checkpoint")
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
