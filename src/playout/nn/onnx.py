"""A module as an ONNX file, which is written only if onnxruntime gets from it what torch gets."""

import logging
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from playout.errors import InputError, PlayoutError, require_extra
from playout.io.files import atomic, writing_to
from playout.io.version import FORMATS

_OPSET = 18
_TOLERANCE = 1e-3


def write_onnx(
    path: Path,
    module: nn.Module,
    inputs: Mapping[str, Tensor],
    outputs: Sequence[str],
    *,
    axes: Mapping[str, Sequence[str]] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write `module`, whose `forward` takes the `inputs` in order and gives the `outputs`, all on the CPU.

    `axes` names the leading axes of each input that may have any size; by default the first is "batch".
    In the examples such an axis needs a size of 2 or more, or torch takes it for a constant.
    """
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise InputError(f"{path}: expected the name of a file that ends in .onnx")
    for package in ("onnx", "onnxscript", "onnxruntime"):
        require_extra(package, "onnx")
    free = {name: ["batch"] for name in inputs} if axes is None else axes
    with _quiet():
        program = torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            input_names=[*inputs],
            output_names=outputs,
            dynamic_shapes=tuple(dict(enumerate(free.get(name, ()))) for name in inputs),
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        node.ClearField("metadata_props")  # stack traces, with this machine's paths
    for key, value in {**(metadata or {}), "playout_format": str(FORMATS["onnx"])}.items():
        model.metadata_props.add(key=key, value=value)
    content = model.SerializeToString()

    first = {name: x[:1] if "batch" in free.get(name, ())[:1] else x for name, x in inputs.items()}
    for example in (inputs, first):
        _compare(session(content), module, example)
    with writing_to(path), atomic(path) as scratch:
        scratch.write_bytes(content)


def session(model: bytes | Path | str) -> Any:
    """An onnxruntime session. Always get it here: a plain import starts sending usage data to Microsoft."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])


@torch.no_grad()
def _compare(runtime: Any, module: nn.Module, inputs: Mapping[str, Tensor]) -> None:
    ours = module(*inputs.values())
    theirs = runtime.run(None, {x.name: inputs[x.name].numpy() for x in runtime.get_inputs()})
    for output, wanted, found in zip(
        runtime.get_outputs(), [ours] if isinstance(ours, Tensor) else ours, theirs, strict=True
    ):
        if wanted.shape != found.shape or not np.allclose(found, wanted.numpy(), _TOLERANCE, _TOLERANCE):
            raise PlayoutError(f"onnxruntime and torch disagree on {output.name}, so nothing was written")


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter remarks on its own insides, such as that torchvision is missing."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
