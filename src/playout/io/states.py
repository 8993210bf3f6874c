"""Reading a stored state: a safetensors file with a version and a checksum. It needs no torch."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from safetensors import SafetensorError, safe_open

from playout.errors import InputError
from playout.io.files import check_format


class DamagedFileError(InputError):
    pass


def read_state(path: Path, kind: str, framework: Literal["pt", "np"]) -> tuple[Any, dict[str, Any]]:
    """The state's outline, and its tensors by name, as torch's or as NumPy's."""
    try:
        with safe_open(path, framework=framework) as file:
            header = json.loads(file.metadata()["playout"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            tensors = {name: x.clone() if framework == "pt" else x.copy() for name, x in tensors.items()}
        if type(header["format"]) is not int or header["format"] < 1:
            raise ValueError("it has no valid version")
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise DamagedFileError(f"{path} is damaged ({error})") from None
    check_format(kind, header["format"], path)
    if header.get("sha256") != checksum(header.get("state"), tensors):
        raise DamagedFileError(f"{path} is damaged (its checksum does not match)")
    return header["state"], tensors


def filled(outline: Any, tensors: Mapping[str, Any]) -> Any:
    return json.loads(json.dumps(outline), object_hook=lambda o: tensors.get(o.get("$tensor", ""), o))


def checksum(outline: Any, tensors: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(outline).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(
            f"{name} torch.{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}".encode()
        )
        flat = tensor.reshape(-1)
        if not isinstance(flat, np.ndarray):  # by way of bytes, since NumPy has no bfloat16
            flat = flat.view(flat.new_empty(0).byte().dtype).numpy()
        digest.update(flat.data)
    return digest.hexdigest()
