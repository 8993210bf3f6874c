"""The loop with a model as its labeller, and what reads the labels. tests/browser has those with people."""

import json
from pathlib import Path

import pytest
import torch

import playout
from playout import InputError
from playout.core.backend import CPU
from playout.core.collectors import next_rows
from playout.domains.text import DPOConfig, LoopConfig, RewardConfig, SFTConfig
from playout.domains.text.data.labels import read_labels
from playout.domains.text.labelling.answers import Question
from playout.domains.text.labelling.config import LabelConfig
from playout.domains.text.labelling.head import Head
from playout.domains.text.labelling.learned import Features
from playout.domains.text.labelling.schedule import Schedule
from playout.domains.text.labelling.session import _writers
from playout.domains.text.models import Pretrained
from playout.domains.text.offline.dpo import read_pairs
from playout.domains.text.offline.sft import read_demonstrations
from playout.domains.text.task import TextTask
from tests.labelling import OUT, choose, questions, rows, stocked
from tests.tiny_text import PROMPTS, goodness, logged, write_rows


@pytest.fixture(autouse=True)
def _prompts():
    Path("prompts.txt").write_text("\n".join(PROMPTS))


def test_a_loop_learns_a_taste_and_wins_the_blind_comparison(model):
    config = LoopConfig(
        model=model,
        prompts=Path("prompts.txt"),
        labeller="tests.tiny_text:goodness",
        labels=60,
        steps=24,
        response_length=6,
        learning_rate=0.02,
        test_prompts=write_rows("test.jsonl", [{"prompt": f"{x} cat"} for x in PROMPTS]),
        comparisons=24,
        threads=1,
    )
    run = playout.train(config, "run")
    given = rows("run/data/labels.jsonl")
    assert {(row["source"], row["labeller"]) for row in given} == {("model-labelled", config.labeller)}
    assert logged("run", "reward/labels") == list(Schedule(15, 60, 24).fits.values())
    early, late = (sum(goodness([], [row["sample0"] for row in part])) for part in (given[:15], given[-15:]))
    assert late > early + 15  # the questions follow the policy

    found = playout.load("run", trust_code=True).evaluate().metrics
    assert (found["comparisons"], found["win_rate_low"] > 0.5) == (24, True)
    stored = json.loads(Path("run/run.json").read_text())["result"]
    assert found == pytest.approx({name: stored[name] for name in found})
    assert "win_rate" not in run.evaluate(nsamples=2).metrics
    report = Path("run/report.html").read_text()
    for words in (
        "Better than the baseline",
        "24 model-labelled comparisons",
        "accuracy against labels spent",
    ):
        assert words in report


def test_chosen_questions_are_the_most_informative_of_those_drawn(model, monkeypatch):
    worth, information = [], Head.information
    monkeypatch.setattr(Head, "information", lambda *x: worth.append(information(*x)) or worth[-1])
    usual = {"model": model, "prompts": Path("prompts.txt"), "labeller": goodness, "response_length": 4}
    playout.train(LoopConfig(**usual, labels=8, first_labels=6, steps=2, candidates=3, comparisons=2), "run")
    train = [row["prompt"] for row in rows("run/data/train.jsonl")]
    drawn = [train[int(next_rows(len(train), 1, 0, place))] for place in range(18, 24)]
    best = [drawn[index] for index in worth[0].argsort(descending=True)[:2]]
    assert [row["prompt"] for row in rows("run/data/labels.jsonl")[6:]] == best


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("label MODEL --out labels.csv", "ending in .jsonl"),
        ("label MODEL --out labels.jsonl --responses 5", "less than or equal to 4"),
        ("label MODEL --out labels.jsonl --instructions none.md", "none.md: no such file"),
        ("label MODEL --out labels.jsonl --against ./none", "none: no such file"),
        ("label MODEL --out labels.jsonl --config shared.toml", "names the host localhost"),
        ("loop --model MODEL --labels 4 --config shared.toml", "names the host localhost"),
        ("loop --model MODEL --labels 4 --first-labels 5", "at most the 4 labels"),
        ("loop --model MODEL --labels 4 --reward-label x", "a setting of a --labeller"),
        ("loop --model MODEL --labels 4 --labeller tests.tiny_text:matches", "answer"),
    ],
)
def test_bad_settings_are_refused_and_leave_nothing(line, message, model, cli):
    Path("shared.toml").write_text('host = "localhost"')
    assert (
        message
        in cli("text", *line.replace("MODEL", model).split(), "--prompts", "prompts.txt", status=2).err
    )
    assert {path.name for path in Path().iterdir()} == {"prompts.txt", "shared.toml"}


CHAT = [{"role": "user", "content": " the dog"}]
OPTIONS = {"chat_template_kwargs": {"enable_thinking": False}}


def test_every_trainer_reads_the_labels_as_they_are(model):
    asked = [*questions(4, (" good", " bad")), Question(CHAT, (" good", " bad", " cat"), 0, OPTIONS)]
    with stocked(asked, repeat=1) as store:
        store.undo(choose(store, "Ana", " bad").id, "Ana")
        choose(store, "Ana"), choose(store, "Bo")
        for verdict in ("same", "bad", "skip"):
            store.answer(store.ticket("Ana").id, "Ana", verdict)
        sft = SFTConfig(model=model, data=OUT)
        assert [x[:2] for x in read_demonstrations(sft, OUT)] == [
            ("prompt 0", (" good",))
        ]  # for want of edits
        store.answer(store.ticket("Ana").id, "Ana", "edited", 0, " the dog ran")

    assert read_demonstrations(sft, OUT) == [(CHAT, (" the dog ran",), 0, OPTIONS)]
    assert read_labels(OUT).rows == [
        *[("prompt 0", (" good", " bad"), 0, {})] * 2,
        (CHAT, (" good", " bad", " cat", " the dog ran"), 3, OPTIONS),
    ]
    dpo = DPOConfig(model=model, pairs=OUT, steps=1, threads=1)
    pairs = [(" good", " bad")] * 2 + [(" the dog ran", other) for other in (" good", " bad", " cat")]
    assert [x.responses for x in read_pairs(dpo, OUT)] == pairs
    reward = RewardConfig(labels=OUT, model=model, normalize_samples=2, response_length=2, threads=1)
    for config in (SFTConfig(model=model, data=OUT, steps=1, threads=1), dpo, reward):
        assert playout.train(config).evaluate().episodes > 0


def test_labels_that_prefer_nothing_say_so(model):
    with stocked(questions(1)) as store:
        store.answer(store.ticket("Ana").id, "Ana", "bad")
    for read in (read_labels, lambda path: read_demonstrations(SFTConfig(model=model, data=path), path)):
        with pytest.raises(InputError, match="names a best response"):
            read(OUT)


def test_a_responses_features_are_the_mean_of_its_own_states_in_any_batch(model):
    features = Features(Pretrained(model), CPU)
    prompts, responses = [" the cat ran.", CHAT, " dog"], [" good", " bad bad dog", ""]
    alone = torch.cat(
        [features([prompt], [response]) for prompt, response in zip(prompts, responses, strict=True)]
    )
    torch.testing.assert_close(features(prompts, responses), alone)

    tokens = torch.tensor([features.tokenizer(" the cat ran. good")["input_ids"]])
    trunk = Pretrained(model).trunk().eval()
    trunk.ln_f = torch.nn.LayerNorm(16, elementwise_affine=False)  # its one block is the one that is read
    torch.testing.assert_close(alone[0], trunk(tokens).last_hidden_state[0, -2:].mean(0).detach())


@pytest.mark.parametrize("given", [None, 3])
def test_a_blind_comparison_is_on_equal_terms_in_either_order(model, tune, given):
    tune(chat=True, query_length=5, response_length=7, stop_at_eos=False, steps=1)
    for first, second in [("run", model), (model, "run")]:
        config = LabelConfig(
            model=first, against=second, prompts=Path("prompts.txt"), out=OUT, response_length=given
        )
        ours, theirs = _writers(config)
        assert ours.queries == theirs.queries
        assert ours.texts.task == theirs.texts.task == TextTask(given or 7)
