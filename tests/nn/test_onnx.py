from pathlib import Path

import pytest
import torch
from torch import nn

from playout import InputError, PlayoutError
from playout.nn.onnx import session, write_onnx


class Best(nn.Module):
    def forward(self, items, weights):
        scores = (items * weights[:, None]).sum(2)
        return scores, scores.argmax(1)


def test_the_named_axes_take_any_size_and_no_path_is_given_away():
    inputs = {"items": torch.rand(2, 4, 3), "weights": torch.rand(2, 3)}
    axes = {"items": ["batch", "count"], "weights": ["batch"]}
    write_onnx(Path("a.onnx"), Best(), inputs, ["scores", "best"], axes=axes, metadata={"k": "1"})
    runtime, items, weights = session("a.onnx"), torch.rand(5, 7, 3), torch.rand(5, 3)
    [best] = runtime.run(["best"], {"items": items.numpy(), "weights": weights.numpy()})
    assert best.tolist() == Best()(items, weights)[1].tolist()
    assert runtime.get_modelmeta().custom_metadata_map == {"k": "1", "playout_format": "1"}
    assert b".py" not in Path("a.onnx").read_bytes()


def test_a_file_that_would_give_other_numbers_is_not_written():
    class TwoFaced(nn.Module):
        def forward(self, x):
            return x + (1 if torch.compiler.is_exporting() else 2)

    with pytest.raises(PlayoutError, match="disagree on y"):
        write_onnx(Path("a.onnx"), TwoFaced(), {"x": torch.rand(2, 3)}, ["y"])
    with pytest.raises(InputError, match=r"ends in \.onnx"):
        write_onnx(Path("a.pt"), TwoFaced(), {"x": torch.rand(2, 3)}, ["y"])
    assert not list(Path().iterdir())


def test_a_run_with_no_onnx_form_says_so(cli):
    run = Path(__file__).parents[1] / "stored/a0aaa11-maze"
    assert "a maze run has no ONNX form" in cli("export", run, "--out", "a.onnx", status=2).err
