"""A tiny run of every kind, as the command that trains it. Each writes its inputs into the current folder."""

import json
import os
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open

from playout.trainer.storage import load_checkpoint
from tests.toys import named

_SCHEDULE = "--steps 5 --checkpoint-every 2 --threads 1 --device cpu"


def _gym():
    return "gym train FrozenLake-v1 --learner double-q --batch-size 4 --width 8"


def _custom():
    return f"task train {named('slippery')} --batch-size 6 --width 8 --kl-coef 0.1 --kl-target 0.01"


def _es():
    return f"task train {named('slippery')} --learner es --batch-size 3 --width 8 --population-batch 8"


def _passfail():
    return f"task train {named('terms')} --learner merl --batch-size 8 --width 8 --explore 2"


def _maze():
    return (
        "maze train --learner mapox --explore 3 --train-mazes 8 --dev-mazes 4 --test-mazes 4 --batch-size 8"
    )


def _text():
    from tests.tiny_text import PROMPTS, save_model

    Path("prompts.txt").write_text("\n".join(PROMPTS))
    flags = "--reward tests.tiny_text:goodness --response-length 4 --batch-size 3 --lora-rank 0"
    return f"text train --model {save_model(Path('model').absolute())} --prompts prompts.txt {flags}"


def _text_sft():
    from tests.tiny_text import PROMPTS, save_model, write_rows

    write_rows(
        "rows.jsonl", [{"prompt": x, "completion": " good" * (1 + n % 3)} for n, x in enumerate(PROMPTS)]
    )
    flags = "--batch-size 3 --lora-rank 0 --response-length 2"
    return f"text sft rows.jsonl --model {save_model(Path('model').absolute())} {flags}"


def _text_dpo():
    from tests.tiny_text import PROMPTS, save_model, write_rows

    write_rows("labels.jsonl", [{"prompt": x, "chosen": " good", "rejected": " bad cat"} for x in PROMPTS])
    flags = "--batch-size 3 --lora-rank 0 --response-length 2 --learning-rate 0.001"
    return f"text dpo labels.jsonl --model {save_model(Path('model').absolute())} {flags}"


def _text_reward():
    from tests.tiny_text import PROMPTS, save_model, write_rows

    write_rows("labels.jsonl", [{"prompt": x, "chosen": " good", "rejected": " bad"} for x in PROMPTS])
    flags = "--batch-size 4 --normalize-samples 8 --response-length 2"
    return f"text reward labels.jsonl --model {save_model(Path('model').absolute())} {flags}"


def _text_loop():
    from tests.tiny_text import PROMPTS, save_model

    Path("prompts.txt").write_text("\n".join(PROMPTS))
    flags = "--labeller tests.tiny_text:goodness --labels 10 --comparisons 3"
    flags += " --response-length 4 --batch-size 3 --lora-rank 0"
    return f"text loop --model {save_model(Path('model').absolute())} --prompts prompts.txt {flags}"


def _slate(command="train --evaluators 1"):
    from examples.slate import click_log

    click_log(60).drop("propensity").write_csv("clicks.csv")
    return f"slate {command} clicks.csv --width 4 --fit-steps 4 --judges 2 --batch-size 8"


def _slate_search():
    return _slate("train --learner search --score-column rating")


def _slate_online():
    return _slate("online --round-batches 2")


def _inline():
    from examples.inline import write_project
    from playout.domains import inline

    if not shutil.which("clang-22") and not os.environ.get("PLAYOUT_REQUIRE_CLANG"):
        pytest.skip("clang-22 is not installed")
    inline.corpus(*write_project(Path("shop"), parts=2), out="corpus", clang="clang-22")
    return "inline train corpus --hidden 4 --quantiles 8 --search-steps 1 --directions 2"


def _mouselab():
    Path("tree.json").write_text(
        json.dumps({"branching": [2, 1], "levels": [{"values": [-4, 4]}, {"values": [-8, 8]}]})
    )
    return "mouselab train --env tree.json --batch-size 50"


KINDS = {
    make.__name__[1:].replace("_", "-"): make
    for make in (
        _gym,
        _custom,
        _es,
        _passfail,
        _maze,
        _text,
        _text_sft,
        _text_dpo,
        _text_reward,
        _text_loop,
        _slate,
        _slate_search,
        _slate_online,
        _inline,
        _mouselab,
    )
}


def command(kind):
    validation = "" if kind == "text-loop" else "--eval-every 2"
    return f"{KINDS[kind]()} {_SCHEDULE} {validation}".split()


def learned(run):
    """The states of the collector and the algorithm in a run's newest checkpoint."""
    state = load_checkpoint(Path(run, "checkpoints"))
    return state["collector"], state["algorithm"]


def outcome(run):
    """All that a run and its phases have learned and found, apart from how long they took."""
    found = {}
    for manifest in sorted(Path(run).rglob("run.json")):
        folder = manifest.parent
        with safe_open(max(folder.glob("checkpoints/step-*")), "np") as newest:
            tensors = {name: newest.get_tensor(name).tobytes() for name in newest.keys()}  # noqa: SIM118
        lines = (folder / "metrics.jsonl").read_text().splitlines()
        found[str(folder.relative_to(run))] = {
            "manifest": json.loads(manifest.read_text()),
            "policy": (folder / "policy/weights.safetensors").read_bytes(),
            "checkpoint": tensors,
            "metrics": [json.loads(line) | {"seconds": 0} for line in lines],
        }
    return found
