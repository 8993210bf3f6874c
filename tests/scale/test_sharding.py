"""FSDP2 on gloo ranks, against one process and against ranks that each hold the whole model."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from playout.algorithms.optimizer import Optimizer
from playout.core.backend import CPU, Backend, join_ranks, seeded_globals, whole
from playout.domains.text import TextConfig
from playout.domains.text.data.queries import Query
from playout.domains.text.task import TextTask
from playout.domains.text.tuned import TunedModel
from playout.trainer.storage import load_checkpoint, load_state
from tests import kinds
from tests.scale.ranks import run
from tests.tiny_text import logged, save_model

pytestmark = pytest.mark.slow

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 4,
    "long_factor": [3.0] * 4,
    "original_max_position_embeddings": 8,
}
MODELS = {
    "gpt2": ({"lora_rank": 0, "learner": "ppo"}, {}),
    "llama": ({"lora_rank": 3, "max_batch_tokens": 8}, {}),  # some passes need activation checkpointing
    "mixtral": ({"lora_rank": 3}, {"num_key_value_heads": 2, "num_local_experts": 3}),
    "phi3": (
        {"lora_rank": 0},
        {"pad_token_id": 0, "original_max_position_embeddings": 8, "rope_parameters": LONGROPE},
    ),
}
QUERIES = [Query([5, 6]), Query([7, 8, 9, 5, 6, 7]), Query([9])]


def gradient_and_samples(family, backend):
    """The ranks get unequal numbers of micro-batches."""
    config = TextConfig(model=family, prompts=Path(), reward="", micro_batch=2, **MODELS[family][0])
    with seeded_globals(0):
        tuned = TunedModel(config, backend)
        for weight in tuned.policy.state_dict().values():
            weight += 0.1 * torch.randn_like(weight) * (weight.ndim > 1)
    if backend.shard:
        tuned.shard()
    episodes = tuned.sampler()(TextTask(5), None, QUERIES, rng=CPU.rng(0), samples=3)
    options = {"backend": backend, "max_grad_norm": 0.01, "micro_batch": tuned.policy.micro_batches}
    optimizer = Optimizer(tuned.policy, 0.1, **options)
    reference = optimizer.scores(episodes, tuned.reference.score).logprobs

    def terms(scores, rows):
        values = 0 if scores.values is None else scores.values
        return {"loss": (scores.logprobs - reference[rows] + values - rows[:, None]).square()}

    metrics = optimizer.descend(episodes, terms, 0)
    moments = [each["exp_avg"] for each in optimizer.state_dict()["moments"].values()]
    if backend.shard:
        assert 0.3 < sum(x.to_local().numel() for x in moments) / sum(x.numel() for x in moments) < 0.7
    gradient = torch.cat([whole(moment).flatten() for moment in moments]) * 1000  # 0.1 of it, clipped to 0.01
    assert gradient.norm() == pytest.approx(1, rel=1e-3)
    return gradient, metrics, episodes.logprobs, reference


def compare_with_one_process():
    backend = Backend(ranks=join_ranks(""), shard=True)
    for family in MODELS:
        found, expected = gradient_and_samples(family, backend), gradient_and_samples(family, CPU)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
        print(family)


def test_the_gradient_and_the_samples_equal_one_process():
    for family, (_, settings) in MODELS.items():
        save_model(family, family, **settings)
    for ending in run(function=compare_with_one_process):
        assert ending.out.split()[-len(MODELS) :] == [*MODELS]


def learned(folder):
    return load_checkpoint(Path(folder, "checkpoints"))["algorithm"]


def test_a_sharded_run_equals_a_whole_one_and_resumes_on_any_number_of_ranks(cli):
    train = [*kinds.command("text"), "--learner", "ppo", "--learning-rate", 0.01]
    run(*train, "--out", "whole")
    leader, follower = run(*train, "--shard", "--out", "run", "--json")
    assert (json.loads(leader.out)["steps"], follower.out, follower.err) == (5, "", "")
    torch.testing.assert_close(learned("run"), learned("whole"), rtol=1e-3, atol=1e-4)

    newest = Path("run/checkpoints/step-00000005.shards")
    assert sorted(Path("run/checkpoints").glob("*.shards"))[1:] == [newest]
    sizes = [file.stat().st_size for file in newest.iterdir()]
    assert len(sizes) == 2
    assert max(sizes) < 0.55 * sum(sizes)
    exported, selected = (
        AutoModelForCausalLM.from_pretrained("run/policy"),
        load_state(Path("run/policy/weights.safetensors"), "policy"),
    )
    assert exported.transformer.wte.weight.equal(selected["model.transformer.wte.weight"])

    unbroken = learned("run")
    for copy in ("one", "three"):
        shutil.copytree("run", copy)
    max(newest.iterdir()).write_bytes(b"damaged")
    assert "falling back" in run("resume", "run", "--trust-code", "--steps", 5)[0].err
    torch.testing.assert_close(learned("run"), unbroken, rtol=0, atol=0)

    run("resume", "three", "--trust-code", "--steps", 6, count=3)
    assert "nothing is sharded" in cli("resume", "one", "--trust-code", "--steps", 6).err
    run("resume", "one", "--trust-code", "--steps", 7)
    for copy, steps in (("three", 6), ("one", 7)):
        before, after = unbroken["optimizer"], learned(copy)["optimizer"]
        assert after["steps"] == before["steps"] // 5 * steps
        for name, moments in before["moments"].items():  # which only ever decay by a thousandth a step
            assert (after["moments"][name]["exp_avg_sq"] >= 0.9 * moments["exp_avg_sq"]).all()
        torch.testing.assert_close(after["weights"], before["weights"], rtol=0, atol=0.1)


@pytest.mark.parametrize("kind", ["text-sft", "text-dpo"])
def test_sft_and_dpo_learn_the_same_sharded_as_in_one_process(cli, kind):
    """The ranks get unequal numbers of rows, and a pair stays on one."""
    train = [*kinds.command(kind), "--max-batch-tokens", 8]
    cli(*train, "--out", "one")
    run(*train, "--shard", "--out", "two")
    for name in ("train/loss", "train/grad_norm", "dev/loss"):
        assert logged("two", name) == pytest.approx(logged("one", name), rel=1e-3)
