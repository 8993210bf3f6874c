"""SFT and DPO, the naming of models, and all the losses beside TRL's."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import playout
from playout import InputError
from playout.algorithms.grpo import GRPO
from playout.algorithms.optimizer import Optimizer
from playout.core.backend import CPU, seeded_globals
from playout.domains import text
from playout.domains.text import (
    DPOConfig,
    RewardConfig,
    SFTConfig,
    TextConfig,
    TextSampleConfig,
    export,
    sample,
    score,
)
from playout.domains.text.data.labels import Label
from playout.domains.text.data.queries import Query
from playout.domains.text.data.template import Template
from playout.domains.text.models import Pretrained
from playout.domains.text.offline.dpo import read_pairs
from playout.domains.text.offline.examples import Encoder, as_episodes
from playout.domains.text.offline.sft import read_demonstrations
from playout.domains.text.task import TextTask
from playout.domains.text.tuned import TunedModel
from tests import kinds
from tests.domains.text.test_conversations import said
from tests.domains.text.test_reward import QUICK, labelled
from tests.tiny_text import PROMPTS, TEMPLATE, WORDS, logged, save_model, tokenizer, write_rows

FEW = PROMPTS[:5]  # so none is held out, and the first update has them all
SHORT = {"threads": 1, "response_length": 4}
TOKENS = torch.tensor([[9, 7, 5, 2, 8]])
PAIRS = [
    {"prompt": x, "chosen": " good" * (1 + n % 2), "rejected": " bad" * (1 + n % 3)}
    for n, x in enumerate(PROMPTS)
]


@pytest.fixture(autouse=True)
def _no_vllm(monkeypatch):
    """Once a user's file has put tests/ on the path, TRL would take tests/vllm for the library."""
    monkeypatch.setitem(sys.modules, "vllm", None)


def trl_trainer(kind, model, rows, more=(), **settings):
    import datasets
    import trl

    settings |= {"output_dir": "trl", "use_cpu": True, "bf16": False, "report_to": "none"}
    return getattr(trl, f"{kind}Trainer")(
        model=AutoModelForCausalLM.from_pretrained(model),
        args=getattr(trl, f"{kind}Config")(**settings),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(model),
        **dict(more),
    )


def trl_loss(trainer):
    batch = trainer.data_collator([*trainer.train_dataset])
    return trainer.compute_loss(trainer.model.eval(), batch).item()


@pytest.mark.parametrize(
    "rows",
    [
        [{"text": x * (1 + n % 2)} for n, x in enumerate(FEW)],
        [{"prompt": x, "completion": " good" * (1 + n)} for n, x in enumerate(FEW)],
        [{"prompt": said(x), "completion": said("", " ran" * (1 + n))[1:]} for n, x in enumerate(FEW)],
    ],
    ids=["text", "completion", "conversation"],
)
def test_the_sft_loss_is_trls(model, rows):
    playout.train(SFTConfig(model=model, data=rows, steps=1, max_batch_tokens=12, **SHORT), "run")
    assert logged("run", "train/loss") == pytest.approx([trl_loss(trl_trainer("SFT", model, rows))], rel=1e-5)


@pytest.mark.parametrize("chat", [False, True])
def test_the_dpo_loss_is_trls_with_another_reference(model, chat):
    rows = PAIRS[:5]
    if chat:
        rows = [
            {key: said(x) if key == "prompt" else said("", x)[1:] for key, x in row.items()} for row in rows
        ]
    other = save_model("other", chat=True, initializer_range=0.3)
    settings = {"reference": other, "beta": 0.3, "steps": 1, "max_batch_tokens": 4}
    playout.train(DPOConfig(model=model, pairs=rows, **settings, **SHORT), "run")
    trainer = trl_trainer(
        "DPO", model, rows, {"ref_model": AutoModelForCausalLM.from_pretrained(other)}, beta=0.3
    )
    assert logged("run", "train/loss") == pytest.approx([trl_loss(trainer)], rel=1e-5)


@pytest.mark.parametrize(
    ("method", "clips", "theirs"),
    [
        ("dapo", (0.2, 0.28), {"loss_type": "dapo"}),
        ("dr-grpo", (0.2, 0.2), {"loss_type": "dr_grpo"}),
        ("gspo", (0.05, 0.1), {"loss_type": "grpo", "importance_sampling_level": "sequence"}),
    ],
)
def test_the_gradient_of_each_variant_of_grpo_is_trls(model, method, clips, theirs, monkeypatch):
    tuned, task = TunedModel(TextConfig(model=model, prompts=Path(), lora_rank=0)), TextTask(7, [0])
    drawn = tuned.sampler()(task, None, [Query([9, 7]), Query([8, 5])], rng=(rng := CPU.rng(0)), samples=4)
    noise, returns = 0.4 * torch.randn(drawn.valid.shape, generator=rng), torch.randn(8, 1, generator=rng)
    changes = {"logprobs": (drawn.logprobs + noise) * drawn.valid, "truncated": task.cut_off(drawn)}
    batch = replace(drawn, rewards=returns * (torch.arange(noise.shape[1]) == 0), **changes)
    monkeypatch.setattr(Optimizer, "step", lambda *_: {})
    optimizer = Optimizer(tuned.policy, 0.0, micro_batch=3)
    settings = {"method": method, "clip": clips[0], "clip_high": clips[1], "horizon": 7}
    assert 0 < GRPO(optimizer=optimizer, **settings).update(batch, 0, rng)["clip_fraction"] < 1
    assert 0 < batch.truncated.sum() < 8

    groups = returns.view(2, 4)
    spread = 1 if method == "dr-grpo" else groups.std(1, keepdim=True) + 1e-4
    mask = (batch.valid & ~(batch.truncated[:, None] & (method == "dapo"))).long()
    prompts = torch.tensor([[9, 7], [8, 5]])[batch.problem]
    inputs = {"prompt_ids": prompts, "prompt_mask": torch.ones_like(prompts), "completion_ids": batch.actions}
    inputs |= {
        "completion_mask": mask,
        "old_per_token_logps": batch.logprobs,
        "num_items_in_batch": mask.sum(),
    }
    inputs["advantages"] = ((groups - groups.mean(1, keepdim=True)) / spread).flatten()
    theirs = theirs | {"epsilon": clips[0], "epsilon_high": clips[1], "max_completion_length": 7}
    trainer = trl_trainer("GRPO", model, [{"prompt": " cat"}], {"reward_funcs": print}, **theirs)
    trainer._compute_loss(trainer.model.eval(), inputs).backward()
    ours, theirs = ([x.grad for x in each.parameters()] for each in (tuned.policy.model, trainer.model))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-3)


def test_tokens_between_turns_are_attended_to_and_not_scored(model):
    tuned, chat = (
        TunedModel(TextConfig(model=model, prompts=Path(), lora_rank=0)),
        said(" cat", " good", " dog", " bad ran"),
    )
    [example] = examples = Encoder(tuned.template, [0], 32).examples(Label(chat[:1], (chat[1:],), 0))
    plain = tuned.policy.model(torch.tensor([example.tokens])).logits[0].log_softmax(1)
    places = [place for stretch in example.learned for place in stretch]
    assert [WORDS[example.tokens[place]] for place in places] == [" good", "<end>", " bad", " ran", "<end>"]
    torch.testing.assert_close(
        tuned.policy.logprobs(as_episodes([examples * 2], CPU.device))[1],
        torch.stack([plain[place - 1, example.tokens[place]] for place in places]),
    )


def test_what_is_too_long_loses_as_little_as_it_can():
    using = tokenizer(chat_template=TEMPLATE)

    def examples(label, longest):
        found = Encoder(Template(using), [0], longest).examples(label)
        return [using.decode(example.tokens) for example in found]

    assert examples(Label("", (" the cat ran. dog",), 0), 4) == [" the cat ran.", ". dog<end>"]
    chat = said(" cat", " good", " dog", " bad")
    turns = ["<user> cat<end><assistant> good<end>", "<user> dog<end><assistant> bad<end>"]
    assert examples(Label(chat[:1], (chat[1:],), 0), 8) == turns
    assert examples(Label(chat[:3], (" bad", " good" * 8), 0), 13) == [
        turns[1],
        turns[1].replace(" bad", " good" * 8),
    ]
    assert examples(Label(" the cat ran", (" good",), 0), 3) == []


def test_each_kind_of_label_gives_its_pairs():
    def pairs(*rows):
        config = DPOConfig(model="", pairs=Path())
        return ["".join(x.responses) for x in read_pairs(config, write_rows("a.jsonl", rows))]

    samples = {"query": "q", "sample0": "a", "sample1": "b"}
    assert pairs(samples | {"sample2": "c", "best": 1}) == ["ba", "bc"]
    assert pairs(*(samples | {"difference": x} for x in (2, 0, -1))) == ["ba", "ab"]
    assert pairs(*({"query": "q", "sample": x, "score": n} for n, x in enumerate("abcd"))) == ["db", "ca"]
    with pytest.raises(InputError, match="no prompt has one response that is preferred"):
        pairs(*({"query": x, "sample": x, "score": n} for n, x in enumerate("ab")))


def test_each_form_of_demonstration_is_read():
    def read(path):
        return [x[:2] for x in read_demonstrations(SFTConfig(model="", data=Path()), Path(path))]

    chat = said("a", "b", "c", "d")
    assert read(write_rows("a.jsonl", [{"messages": chat, "prompt": "a"}])) == [(chat[:1], (chat[1:],))]
    assert read(write_rows("a.txt", [{"question": "a", "answer": "b"}])) == [("a", ("b",))]
    Path("b.txt").write_text("a\nb\n")
    assert read("b.txt") == [("", ("a",)), ("", ("b",))]
    with pytest.raises(InputError, match="expected the column messages, or prompt and completion, or text"):
        read(write_rows("a.jsonl", [{"prompt": "a"}]))


def logits(name):
    return Pretrained(str(name)).causal().eval()(TOKENS).logits


@pytest.mark.parametrize("kind", ["text-sft", "text-dpo"])
def test_bfloat16_gives_nearly_the_same_loss(cli, kind):
    for dtype in ("float32", "bfloat16"):
        cli(*kinds.command(kind), "--lora-rank", 2, "--dtype", dtype, "--out", dtype)
    single, half = logged("float32", "train/loss"), logged("bfloat16", "train/loss")
    assert single != half == pytest.approx(single, rel=0.02)


def test_a_model_that_was_taught_to_end_a_plain_text_ends_it_on_other_prompts_too(model):
    data = write_rows("shown.jsonl", [{"prompt": x, "completion": " good"} for x in PROMPTS])
    playout.train(SFTConfig(model=model, data=data, steps=30, learning_rate=0.03, threads=1), "run")
    Path("prompts.txt").write_text("\n".join(PROMPTS))
    found = text.sample(text.TextSampleConfig(model="run", prompts=Path("prompts.txt"), greedy=True))
    assert set(found["response"]) == {" good"}


def test_sft_then_dpo_then_rl_each_naming_the_last(cli, model):
    write_rows(
        "shown.jsonl", [{"prompt": x, "completion": (" good", " bad")[n % 2]} for n, x in enumerate(PROMPTS)]
    )
    write_rows("pairs.jsonl", [{"prompt": x, "chosen": " good", "rejected": " bad"} for x in PROMPTS])
    usual = ["--threads", 1, "--lr", 0.02, "--response-length", 4]
    printed = cli(
        "text", "sft", "shown.jsonl", "--model", model, "--chat", "--steps", 20, *usual, "--out", "sft"
    )
    assert "Held out: loss" in printed.out
    found = json.loads(cli("eval", "sft", "--problems", "shown.jsonl", "--json").out)
    assert found["gain_low"] > 0.5
    cli("text", "dpo", "pairs.jsonl", "--model", "sft", "--steps", 8, *usual, "--out", "dpo")
    assert logged("dpo", "train/loss")[0] == pytest.approx(0.693147)
    found = json.loads(cli("eval", "dpo", "--problems", "pairs.jsonl", "--json").out)
    assert (found["accuracy"], found["initial_accuracy"]) == (1, 0.5)
    assert found["gain_low"] == pytest.approx(found["ci95"][0] - 0.5)
    reward = ["--prompts", "pairs.jsonl", "--reward", "tests.tiny_text:goodness", "--steps", 1]
    cli("text", "train", "--model", "dpo", "--reference", "sft", *reward, *usual, "--out", "rl")
    assert logged("rl", "dev/kl")[0] > 0.1
    assert "<user>" not in cli("sample", "dpo", "--nsamples", 1).out
    assert "chat = true" in Path("rl/config.toml").read_text()

    for run in ("sft", "dpo", "rl"):
        own = playout.load(run, trust_code=True)._network.model(TOKENS).logits
        export(run, f"{run}-merged")
        for name in (f"{run}/policy", f"{run}-merged"):
            torch.testing.assert_close(
                AutoModelForCausalLM.from_pretrained(name)(TOKENS).logits, own, atol=1e-4, rtol=0
            )
        torch.testing.assert_close(logits(run), own, atol=1e-4, rtol=0)
    cli(
        "text",
        "dpo",
        "pairs.jsonl",
        "--model",
        "sft",
        "--reference",
        save_model("b", words=WORDS[::-1]),
        status=2,
    )
    Path("sft/run.json").write_text(Path("sft/run.json").read_text().replace("finished", "running"))
    assert "is not finished" in cli("text", "dpo", "pairs.jsonl", "--model", "sft", status=2).err


def adapted(loader, base, task, **options):
    with seeded_globals(0):
        config = peft.LoraConfig(task_type=task, init_lora_weights=False, fan_in_fan_out=True)
        wrapped = peft.get_peft_model(loader.from_pretrained(base, **options), config).eval()
    wrapped.save_pretrained("adapter")
    return wrapped


def test_an_adapters_folder_is_a_model_or_a_reward(tune, model):
    theirs = adapted(AutoModelForCausalLM, model, "CAUSAL_LM")(TOKENS).logits
    assert not theirs.allclose(logits(model), atol=0.01)
    torch.testing.assert_close(logits("adapter"), theirs, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        tune(model="adapter", steps=1)._recipe.module.model(TOKENS).logits, theirs, atol=0.2, rtol=0
    )
    assert len(sample(TextSampleConfig(model="adapter", prompts=Path("prompts.txt"), nsamples=2))) == 2

    theirs = adapted(AutoModelForSequenceClassification, save_model("plain"), "SEQ_CLS", num_labels=1)(TOKENS)
    assert score("adapter", [" the cat"], [" good. dog"]) == pytest.approx([theirs.logits.item()], abs=1e-4)


@pytest.mark.parametrize(("family", "rank"), [("gpt2", 0), ("llama", 2), ("bert", 0), ("distilbert", 2)])
def test_a_reward_run_is_continued_and_exported(family, rank):
    base = save_model("base", family, **{"loader": AutoModel} if "bert" in family else {})
    settings = {"labels": labelled("best", 60), "lora_rank": rank, **QUICK}
    playout.train(RewardConfig(model=base, learning_rate=0.01, epochs=3, **settings), "first")
    playout.train(RewardConfig(model="first", learning_rate=1e-9, steps=1, **settings), "second")
    texts = [PROMPTS[0]] * 3, [" good", " bad cat", " dog"]
    ours = score("second", *texts)
    assert ours == pytest.approx(score("first", *texts), abs=1e-3)

    export("second", "plain")
    assert score("plain", *texts) == pytest.approx(ours, abs=1e-3)
    plain = AutoModelForSequenceClassification.from_pretrained("plain")
    found = [
        plain(torch.tensor([tokenizer()(x + y).input_ids])).logits.item() for x, y in zip(*texts, strict=True)
    ]
    assert [x + plain.config.playout_reward["offset"] for x in found] == pytest.approx(ours, abs=1e-3)


def test_a_reward_run_reads_texts_as_it_read_its_labels(model):
    playout.train(RewardConfig(labels=labelled("best", 20), model=model, steps=1, **QUICK), "plain")
    assert score("plain", [said(" cat")], [" good"]) == score("plain", [" cat"], [" good"])
    rows = [{"chosen": said(x, " good"), "rejected": said(x, " bad")} for x in FEW]
    playout.train(RewardConfig(labels=rows, model=save_model("base"), steps=1, **QUICK), "chat")
    assert score("chat", [said(" cat")], [" good"]) == score("chat", [" cat"], [" good"])


def test_a_cross_encoder_gets_a_pair():
    name, pair = (
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        (["Where is Leith?"] * 2, ["By Edinburgh.", "Barley is a grain, and it grows."]),
    )
    inputs = AutoTokenizer.from_pretrained(name)(*pair, padding=True, return_tensors="pt")
    theirs = AutoModelForSequenceClassification.from_pretrained(name)(**inputs).logits[:, 0]
    assert score(name, *pair) == pytest.approx(theirs.tolist(), abs=1e-3)


def test_robertas_limit_allows_for_its_first_positions():
    save_model("judge", "roberta", AutoModelForSequenceClassification, num_labels=1, pad_token_id=1)
    long, kept = score("judge", [" cat" * 50, " cat" * 29], [" good"] * 2)
    assert long == pytest.approx(kept, abs=1e-6)
