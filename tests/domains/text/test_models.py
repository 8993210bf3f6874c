"""Precision, memory, multimodal models and what is exported."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import playout
from playout.core.backend import seeded_globals
from playout.domains.text import TextSampleConfig, export, sample
from playout.domains.text.engine import memory
from playout.domains.text.engine.adapters import Adapters
from playout.domains.text.engine.decoder import Decoder
from playout.domains.text.engine.head import Head
from playout.domains.text.engine.policy import LanguagePolicy
from playout.domains.text.engine.sampler import BuiltInSampler
from playout.domains.text.models import Pretrained
from playout.domains.text.task import TextTask
from playout.io.folder import read_metrics
from tests.domains.text.families import BACKEND, QUERIES, assert_plain, nudge, tiny
from tests.tiny_text import TEMPLATE, WORDS, tokenizer

CPU = torch.device("cpu")


@pytest.mark.parametrize("family", ["gpt2", "qwen3", "gemma2", "mistral", "mixtral"])
@pytest.mark.parametrize("rank", [0, 2])
def test_in_bfloat16_the_sampler_and_the_trainer_stay_near_a_plain_pass(family, rank):
    (plain := tiny(family)).save_pretrained("model")
    model = Pretrained("model").causal(torch.bfloat16 if rank else torch.float32)
    if rank:
        Adapters(model, rank)
    policy = LanguagePolicy(model, replace(BACKEND, dtype=torch.bfloat16), entropy_gradient=False)
    assert policy.network.packs_up_to > 100
    episodes = BuiltInSampler(policy)()(TextTask(6), policy, QUERIES, samples=2, rng=BACKEND.rng(0))
    scored = policy.score(episodes).logprobs
    scored.sum().backward()
    assert {x.grad.dtype for x in policy.parameters() if x.requires_grad} == {torch.float32}
    for logprobs in (episodes.logprobs, scored):
        assert_plain(plain.to(BACKEND.device), episodes, logprobs, tolerance=0.2)


def test_a_run_in_bfloat16_logs_its_gap_learns_and_resumes(tune):
    run = tune(dtype="bfloat16", learner="grpo", steps=12, batch_size=16, learning_rate=0.02, kl_coef=0.05)
    kinds = {(x.dtype, x.requires_grad) for x in run.policy.parameters() if x.ndim > 1}
    assert kinds == {(torch.bfloat16, False), (torch.float32, True)}
    first, *_, last = read_metrics(run._workspace.folder)[1:]
    assert 1e-4 < last["train/sampler_gap"] < 0.05
    assert last["train/return"] > first["train/return"] + 1
    playout.resume("run", steps=13, trust_code=True)
    config = TextSampleConfig(model="run", prompts=Path("prompts.txt"), response_length=1, nsamples=4)
    half, single = (sample(replace(config, dtype=x))["logprobs"].explode() for x in ("bfloat16", "float32"))
    assert 0 < (half - single).abs().max() < 0.2


def test_a_run_from_before_dtype_was_a_setting_stays_in_float32(tune):
    tune(dtype="float32")
    config = Path("run/config.toml")
    config.write_text(config.read_text().replace('dtype = "float32"\n', ""))
    assert "dtype" not in config.read_text()
    playout.resume("run", steps=3, trust_code=True)
    assert 'dtype = "float32"' in config.read_text()


def test_the_token_budget_changes_nothing_that_is_learned(tune):
    small, large = (
        tune(f"run{tokens}", max_batch_tokens=tokens, stop_at_eos=True, dtype="float32")
        for tokens in (6, 999)
    )
    torch.testing.assert_close(small.policy.state_dict(), large.policy.state_dict())


@pytest.mark.skipif(not psutil.LINUX, reason="control groups are Linux's")
@pytest.mark.parametrize(
    ("membership", "folder", "names"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/hidden",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_the_budget_follows_a_containers_limit(monkeypatch, membership, folder, names):
    monkeypatch.setattr(memory, "_CGROUPS", Path())
    monkeypatch.setattr(memory, "_MEMBERSHIP", Path("membership"))
    model = tiny("llama")
    roomy = memory.token_budget(model, torch.float32)
    Path("membership").write_text(f"1:cpu:/\n{membership}\n")
    Path(folder).mkdir()
    for name, text in {
        names[0]: "9000000",
        names[1]: "6000000",
        "memory.stat": f"{names[2]} 1000000",
    }.items():
        Path(folder, name).write_text(text)
    assert memory.free_bytes(CPU) == 4_000_000
    assert memory.token_budget(model, torch.float32) < roomy / 10


@pytest.mark.parametrize(
    ("method", "flag"),
    [((Decoder, "run"), "--micro-batch"), ((Head, "_score_with_slope"), "--max-batch-tokens")],
)
def test_running_out_of_memory_gives_one_line_with_what_to_lower(monkeypatch, cli, model, tune, method, flag):
    monkeypatch.setattr(*method, lambda *_: torch.empty(2**60, dtype=torch.uint8))
    task = ["--prompts", "prompts.txt", "--reward", "tests.tiny_text:goodness", "--response-length", 4]
    last = cli("text", "train", "--model", model, *task, status=1).err.splitlines()[-1]
    assert last.startswith("error: out of memory in")
    assert flag in last


@pytest.mark.parametrize("rank", [0, 8])
def test_an_export_keeps_the_base_models_dtype_and_all_its_chat_templates(tune, model, rank):
    shutil.copytree(model, "half")
    AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).save_pretrained("half")
    templates = {"default": TEMPLATE, "tool_use": f"?{TEMPLATE}"}
    tokenizer(chat_template=templates).save_pretrained("half")
    tune(model="half", lora_rank=rank)
    export("run", "merged")
    assert {x.dtype for x in load_file("merged/model.safetensors").values()} == {torch.bfloat16}
    assert json.loads(Path("merged/config.json").read_text())["dtype"] == "bfloat16"
    for folder in ("merged", "run/policy"):
        assert AutoTokenizer.from_pretrained(folder).chat_template == templates


SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
TEXT = SIZES | {"vocab_size": len(WORDS), "num_key_value_heads": 1, "head_dim": 8, "initializer_range": 0.2}
TEXT |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
MULTIMODAL = {
    "mistral3": ({"model_type": "mistral"}, SIZES | {"head_dim": 8}),
    "gemma3": ({}, SIZES),
    "qwen3_5": (
        {"layer_types": ["full_attention"]},
        SIZES | {"depth": 1, "num_heads": 2, "out_hidden_size": 16},
    ),
    "llama4": (
        {"num_local_experts": 2, "intermediate_size_mlp": 32},
        SIZES | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
}


@pytest.mark.filterwarnings("ignore:Found missing adapter keys.*vision_model")
@pytest.mark.parametrize("family", MULTIMODAL)
def test_adapters_for_a_multimodal_model_load_in_its_own_class(tune, family, caplog):
    text, vision = MULTIMODAL[family]
    with seeded_globals(0):
        config = AutoConfig.for_model(family, text_config=TEXT | text, vision_config=dict(vision))
        AutoModelForImageTextToText.from_config(config).save_pretrained("whole")
    tokenizer([*WORDS[:-1], "a"]).save_pretrained("whole")  # Qwen reads it as letters
    Path("whole/chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    run = tune(model="whole", steps=1, device="cpu")
    assert "does not suit" not in caplog.text
    nudge(run.policy)
    run = run.save("nudged")
    episodes = playout.rollout(run.task, run.policy, QUERIES, rng=torch.Generator())
    export("nudged", "merged")
    loaders = [AutoModelForImageTextToText] + [AutoModelForCausalLM] * (family != "mistral3")
    assert_plain(PeftModel.from_pretrained(loaders[0].from_pretrained("whole"), "nudged/policy"), episodes)
    for loader in loaders:
        assert_plain(loader.from_pretrained("nudged/policy"), episodes)
    assert_plain(loaders[-1].from_pretrained("merged"), episodes)
    assert Path("merged/chat_template.json").exists() == (family in ("mistral3", "gemma3"))
