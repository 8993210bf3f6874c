"""What is installed here, and what works."""

import json
import os
import platform
import re
import textwrap
from dataclasses import dataclass
from typing import Any

from playout.cli.parsing import Command, Options
from playout.errors import describe, printable
from playout.io.version import __version__

_EXTRAS = {
    "cluster": ["distributed"],
    "gym": ["gymnasium"],
    "label": ["starlette", "uvicorn"],
    "math": ["math-verify"],
    "maze": ["optuna"],
    "mlflow": ["mlflow-skinny"],
    "mouselab": ["matplotlib", "numba", "optuna"],
    "onnx": ["onnx", "onnxruntime", "onnxscript", "torch"],
    "text": ["transformers", "peft", "psutil", "urllib3"],
    "wandb": ["wandb"],
}


@dataclass(frozen=True, kw_only=True)
class _Config:
    """Show the versions in use, which extras are installed, the device, and whether clang takes a policy."""


def _version(package: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _device() -> str:
    try:
        import torch

        from playout.core.backend import pick_device

        device = pick_device("auto")
    except Exception as error:
        return f"torch does not work: {describe(error)}"
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)}), one of {torch.cuda.device_count()}"
    reason = "no GPU was found" if torch.version.cuda else "this build of torch has no CUDA"
    return f"cpu, {os.cpu_count()} cores; {reason}"


def _examine() -> dict[str, Any]:
    from importlib import metadata

    from playout.domains.inline.compiler.clang import describe_channel

    required = metadata.requires("playout") if _version("playout") else None
    base = [
        re.split(r"[^\w-]", line)[0] for line in required or ["torch", "polars"] if "extra ==" not in line
    ]
    return {
        "playout": __version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "packages": {name: _version(name) for name in base},
        "extras": {extra: {name: _version(name) for name in names} for extra, names in _EXTRAS.items()},
        "device": _device(),
        "clang": describe_channel(),
    }


def _doctor(config: _Config, options: Options) -> None:
    found = _examine()
    if options.json:
        print(json.dumps(found))
        return

    def listed(versions: dict[str, str | None]) -> str:
        return ", ".join(f"{name} {version or 'is missing'}" for name, version in versions.items())

    lines = {key: found[key] for key in ("playout", "python")} | {"packages": listed(found["packages"])}
    for extra, versions in found["extras"].items():
        lines[f"[{extra}]"] = listed(versions) + f": pip install '.[{extra}]'" * (None in versions.values())
    for label, text in (lines | {key: found[key] for key in ("device", "clang")}).items():
        wrapped = textwrap.wrap(text, 88, break_on_hyphens=False)
        print(printable(f"{label:<12}" + f"\n{'':12}".join(wrapped)))
    lacking = ", ".join(extra for extra, versions in found["extras"].items() if None in versions.values())
    print(f"Install what is missing only if you use: {lacking}." if lacking else "Every extra is installed.")


COMMANDS = {
    "doctor": Command("check the versions, the extras, the device and clang", _Config, Options, _doctor)
}
