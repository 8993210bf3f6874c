import json
import math
import random
from pathlib import Path

import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification

import playout
from playout import InputError
from playout.domains.text import RewardConfig, TextSampleConfig, sample, score
from playout.domains.text.data.labels import Label, read_labels
from playout.domains.text.rewards.metrics import agreement, losses
from playout.io.folder import read_metrics
from tests.tiny_text import PROMPTS, WORDS, goodness, save_model, tokenizer, write_rows

QUICK = {"threads": 1, "normalize_samples": 32, "response_length": 4}


def labelled(kind, count=300):
    """Judged by `goodness`."""
    rng, rows = random.Random(0), []
    while len(rows) < count:
        texts = ["".join(rng.choices(WORDS[5:9], k=rng.randint(1, 4))) for _ in range(3)]
        if len(set(worth := goodness(None, texts))) == 3:
            fields = {
                "best": {f"sample{n}": text for n, text in enumerate(texts)}
                | {"best": worth.index(max(worth))},
                "difference": {"sample0": texts[0], "sample1": texts[1], "difference": worth[1] - worth[0]},
                "score": {"sample": texts[0], "score": 50 + 10 * worth[0]},
            }
            rows.append({"query": rng.choice(PROMPTS), **fields[kind]})
    return write_rows(f"{kind}.jsonl", rows)


def test_each_loss_is_its_formula():
    rewards = torch.tensor([1.0, 0.0, 2.0, 0.5, -0.5])
    best = losses("best", [Label("", ("a",) * 3, 2), Label("", ("a",) * 2, 0)], rewards)
    assert best.tolist() == pytest.approx([math.log(math.e + 1 + math.e**2) - 2, math.log(1 + math.exp(-1))])
    assert losses("difference", [Label("", ("a", "b"), 3)], rewards[:2]).tolist() == [16]
    assert losses("score", [Label("", ("a",), 3)], rewards[:1]).tolist() == [4]


def test_ties_earn_their_share_and_the_length_baseline_is_fitted_on_training_labels():
    short_wins, long_wins = Label("p", ("a", "bb"), 0), Label("q", ("a", "bb"), 1)
    found = agreement(
        "best", [short_wins] * 3 + [long_wins], torch.tensor([1.0, 0, 1, 0, 2, 2, 1, 0]), [long_wins]
    )
    assert (found.metrics["accuracy"], found.metrics["length_accuracy"]) == (0.625, 0.25)


@pytest.mark.parametrize(
    ("kind", "family", "rank"),
    [("best", "gpt2", 0), ("difference", "bert", 0), ("score", "llama", 0), ("best", "bert", 4)],
)
def test_a_reward_model_learns_each_kind_of_label(kind, family, rank):
    base = save_model("base", family, **{"loader": AutoModel} if family == "bert" else {})
    config = RewardConfig(
        labels=labelled(kind), model=base, epochs=8, learning_rate=0.01, lora_rank=rank, **QUICK
    )
    result = playout.train(config, "run").evaluate()
    name = "accuracy" if kind == "best" else "pearson"
    assert result.mean_return == result.metrics[name] > 0.85 > 0.6 > result.metrics[f"length_{name}"]
    assert playout.load("run").evaluate() == result
    good, bad = score("run", [PROMPTS[0]] * 2, [" good good", " bad bad"])
    assert good > bad + 1


def test_rewards_start_on_the_labels_scale_and_end_standard_on_the_policys_samples(model):
    config = RewardConfig(
        labels=labelled("score"), model=model, steps=3, **QUICK | {"normalize_samples": 256}
    )
    run = playout.train(config, "run")
    samples, train = (read_labels(Path(f"run/data/{name}.jsonl")).rows for name in ("samples", "train"))
    with torch.no_grad():
        drawn = run._network([x.prompt for x in samples], [x.responses[0] for x in samples])
    given = torch.tensor([label.value for label in train])
    torch.testing.assert_close(torch.std_mean(drawn), torch.std_mean(given), atol=0.5, rtol=0)

    Path("prompts.txt").write_text("\n".join(PROMPTS))
    fresh = sample(
        TextSampleConfig(model=model, prompts=Path("prompts.txt"), nsamples=960, response_length=4, seed=1)
    )
    rewards = torch.tensor(score("run", fresh["query"].to_list(), fresh["response"].to_list()))
    assert (rewards.mean().item(), rewards.std().item()) == pytest.approx((0, 1), abs=0.2)
    rates = [row["train/learning_rate"] for row in read_metrics(run._workspace.folder)[1:]]
    assert rates == pytest.approx([5e-5, 5e-5 * 2 / 3, 5e-5 / 3])


def test_the_labels_of_a_prompt_are_all_on_one_side(model):
    playout.train(RewardConfig(labels=labelled("best"), model=model, steps=1, max_labels=200, **QUICK), "run")
    splits = [read_labels(Path(f"run/data/{name}.jsonl")).rows for name in ("train", "dev", "test")]
    assert sum(map(len, splits)) == 200
    assert sum(len({label.prompt for label in split}) for split in splits) == len(PROMPTS)


def test_a_resumed_reward_run_equals_an_unbroken_one(model, monkeypatch):
    config = RewardConfig(
        labels=labelled("best"), model=model, steps=5, checkpoint_every=2, learning_rate=0.01, **QUICK
    )
    playout.train(config, "whole")
    with monkeypatch.context() as patch:
        patch.setattr("playout.trainer.loop._status", lambda _, now: str(1 / (now.step - 4)))
        with pytest.raises(ZeroDivisionError):
            playout.train(config, "cut")
    Path("best.jsonl").unlink()  # the run has its own copy
    playout.resume("cut")
    assert len({Path(f"{run}/policy/weights.safetensors").read_bytes() for run in ("whole", "cut")}) == 1


@pytest.mark.parametrize("kind", ["causal run", "encoder run", "causal classifier", "encoder classifier"])
def test_a_score_ignores_padding_and_sees_a_real_end_token(kind):
    family = "bert" if "encoder" in kind else "gpt2"
    if "run" in kind:
        base = save_model("base", family, AutoModel)
        playout.train(RewardConfig(labels=labelled("best", 40), model=base, steps=1, **QUICK), "judge")
    else:
        save_model("judge", family, AutoModelForSequenceClassification, num_labels=1)
    responses = [" good", " good<end>", " cat ran the dog bad" * 2, ""]
    together = score("judge", [" the"] * 4, responses)
    assert together == pytest.approx([score("judge", [" the"], [text])[0] for text in responses], abs=1e-4)
    assert abs(together[0] - together[1]) > 1e-3


def test_a_long_text_keeps_its_end(caplog):
    save_model("judge", "bert", AutoModelForSequenceClassification, num_labels=1)
    long, kept = score("judge", [" cat" * 50, " cat" * 31], [" good"] * 2)
    assert long == pytest.approx(kept, abs=1e-6)
    assert "reads only the last 32 tokens" in caplog.text


def test_a_classifier_with_classes_gives_a_quarter_of_the_log_odds_of_the_response_alone():
    classes = {0: "Positive", 1: "neutral", 2: "negative"}
    save_model("judge", "bert", AutoModelForSequenceClassification, id2label=classes)
    logits = AutoModelForSequenceClassification.from_pretrained("judge")(
        **tokenizer()(" good cat", return_tensors="pt")
    ).logits
    assert score("judge", [" the"], [" good cat"]) == pytest.approx(
        [logits.softmax(1)[0, 0].logit().item() / 4], abs=1e-5
    )
    save_model("topics", "bert", AutoModelForSequenceClassification, id2label={0: "sport", 1: "news"})
    with pytest.raises(InputError, match="give --reward-label, one of sport, news"):
        score("topics", [""], ["a"])


def test_a_model_without_a_trained_head_is_no_classifier(model):
    with pytest.raises(InputError, match=r"not a whole text classifier: it has no weights for score\.weight"):
        score(model, [""], ["a"])


def test_the_command_reports_and_refuses(cli, model):
    ask, yes, no = (
        {"role": r, "content": c}
        for r, c in [("user", " cat"), ("assistant", " good"), ("assistant", " bad")]
    )
    write_rows("chat.jsonl", [{"chosen": [ask, yes], "rejected": [ask, no]}] * 4)
    command = ["text", "reward", "chat.jsonl", "--model", model, "--normalize-samples", 8, "--threads", 1]
    printed = cli(*command, "--steps", 20, "--learning-rate", 0.01, "--out", "run")
    assert "none is held out" in printed.err
    assert "those that it trained on" in printed.out
    assert "accuracy 100.0%" in printed.out
    assert "length alone 100.0%, chance 50.0%" in printed.out
    assert playout.load("run")._network.encoder.chat
    assert json.loads(cli("eval", "run", "--json", "--problems", labelled("best", 7)).out)["episodes"] == 7
    assert "expected 'best'" in cli("eval", "run", "--problems", labelled("score", 7), status=2).err
    assert "plays no episodes" in cli("sample", "run", status=2).err

    write_rows("flat.jsonl", [{"sample": "a", "score": 1}] * 3)
    assert (
        "every score is 1"
        in cli("text", "reward", "flat.jsonl", "--model", model, "--out", "b", status=2).err
    )
    assert "gone: no such file" in cli(*command, "--policy", "./gone", "--out", "b", status=2).err
    assert not Path("b").exists()
