"""A module as an ONNX file, which is written only if onnxruntime gets from it what torch gets."""

import inspect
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
    texts: Mapping[str, Sequence[str]] | None = None,
) -> None:
    """Write `module`, whose `forward` takes the `inputs` in order and gives the `outputs`, all on the CPU.

    `axes` names the leading axes of each input that may have any size; by default the first is "batch".
    In the examples such an axis needs a size of 2 or more, or torch takes it for a constant.
    An input in `texts` takes strings, which reach the module as their places in its vocabulary there.
    Other strings become negative numbers, the same for the same string.
    """
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise InputError(f"{path}: expected the name of a file that ends in .onnx")
    for package in ("onnx", "onnxscript", "onnxruntime"):
        require_extra(package, "onnx")
    free = {name: ["batch"] for name in inputs} if axes is None else axes
    shapes = tuple(dict(enumerate(free.get(name, ()))) for name in inputs)
    with _quiet():
        program = torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            input_names=[*inputs],
            output_names=outputs,
            dynamic_shapes=(shapes,) if inspect.getfullargspec(module.forward).varargs else shapes,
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
    for source in model.graph.input:
        if texts and source.name in texts:
            _take_text(model, source, texts[source.name])
    with writing_to(path), atomic(path) as scratch:
        scratch.write_bytes(model.SerializeToString())


def _take_text(model: Any, source: Any, vocabulary: Sequence[str]) -> None:
    """torch knows no strings, so these nodes go in front of its graph."""
    from onnx import TensorProto
    from onnx.helper import make_node, make_opsetid

    text, nodes = source.name, model.graph.node
    known, values, which, shape, others, last, unknown, is_known, token = (f"{text}/{n}" for n in range(9))
    for node in nodes:
        node.input[:] = [token if name == text else name for name in node.input]
    table = {"keys_strings": vocabulary, "values_int64s": range(len(vocabulary)), "default_int64": -1}
    steps = [
        make_node("LabelEncoder", [text], [known], domain="ai.onnx.ml", **table),  # type: ignore[arg-type]
        make_node("Unique", [text], [values, "", which]),
        make_node("Shape", [text], [shape]),
        make_node("Reshape", [which, shape], [others]),
        make_node("Constant", [], [last], value_int=-1),
        make_node("Sub", [last, others], [unknown]),
        make_node("Greater", [known, last], [is_known]),
        make_node("Where", [is_known, known, unknown], [token]),
    ]
    for step in reversed(steps):
        nodes.insert(0, step)
    source.type.tensor_type.elem_type = TensorProto.STRING
    if all(opset.domain != "ai.onnx.ml" for opset in model.opset_import):
        model.opset_import.append(make_opsetid("ai.onnx.ml", 2))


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
