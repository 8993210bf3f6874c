import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import playout
from playout import Forced, InputError, PlayoutError, rollout
from playout.domains.text import TextConfig, TextSampleConfig, export, sample, score
from playout.domains.text.engine.decoder import Decoder
from playout.domains.text.engine.policy import LanguagePolicy
from playout.domains.text.metrics import is_degenerate
from playout.domains.text.recipe import prepare
from playout.io.folder import read_metrics
from playout.trainer.storage import load_state
from tests.kinds import learned
from tests.tiny_text import PROMPTS, WORDS, goodness, save_model, write_rows

LEARNERS = ["ppo", "rloo", "grpo"]


def history(run):
    return read_metrics(run._workspace.folder)[1:]


@pytest.mark.parametrize(("learner", "rank"), [("ppo", 8), ("rloo", 8), ("grpo", 8), ("ppo", 0), ("rloo", 0)])
def test_each_learner_raises_the_reward(tune, learner, rank):
    run = tune(learner=learner, lora_rank=rank, steps=25, batch_size=16, learning_rate=0.02, kl_coef=0.05)
    found = run.evaluate(samples_per_problem=32).metrics
    assert found["initial_reward"] < 1 < 2 < found["reward"]
    assert found["gain"] == pytest.approx(found["reward"] - found["initial_reward"])
    assert found["kl"] > 1
    assert found["initial_kl"] == 0


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize("rank", [0, 8])
def test_the_ratio_is_one_and_the_kl_zero_before_the_first_update(tune, learner, rank):
    """Despite a temperature, dropout in the model, ragged queries, and the model's own ideas of sampling."""
    own = save_model("own", attn_pdrop=0.5, resid_pdrop=0.5)
    Path(own, "generation_config.json").write_text(
        '{"do_sample": true, "top_k": 2, "top_p": 0.5, "min_new_tokens": 5}'
    )
    Path("ragged.txt").write_text("\n".join(" cat" * n for n in range(1, 13)))
    settings = {"temperature": 0.6, "stop_at_eos": True, "epochs": 1, "batch_size": 8, "steps": 1}
    [first] = history(
        tune(model=own, prompts=Path("ragged.txt"), learner=learner, lora_rank=rank, **settings)
    )
    assert first["train/approx_kl"] < 1e-10
    assert first["train/clip_fraction"] == 0
    assert abs(first["train/kl"]) < 1e-5


def replay(run, responses):
    setup = run._setup
    actions = [[WORDS.index(word) for word in words] + [-1] * (6 - len(words)) for words in responses]
    query = setup.test[0]._replace(tokens=[0, 7, 0])  # with end tokens, which are also the pad
    options = {"choose": Forced(torch.tensor(actions)), "samples": len(actions), "reward": setup.reward}
    return rollout(run.task, run.policy, [query], rng=torch.Generator(), **options)


def test_only_an_end_token_in_the_response_ends_it_and_the_score_is_paid_there(tune):
    episodes = replay(tune(stop_at_eos=True), [[" good", " good", "<end>"], [" bad"] * 6, ["<end>"]])
    assert episodes.lengths.tolist() == [3, 6, 1]
    assert episodes.rewards.tolist() == [[0, 0, 2, 0, 0, 0], [0, 0, 0, 0, 0, -6], [0] * 6]
    assert (episodes.logprobs[episodes.valid] < 0).all()


def test_a_response_is_judged_up_to_its_truncate_token_or_gets_the_penalty(tune):
    run = tune(truncate_text=".", truncate_after=2, penalty=-9.0, reward_scale=0.5)
    g = " good"
    episodes = replay(
        run, [[g, ".", g, ".", g, g], [g, g, ".", " bad", ".", g], [g, ".", g, g, g, g], [g] * 5 + ["."]]
    )
    assert episodes.returns.tolist() == [1, 1, -9, 2.5]
    assert episodes.valid.all()  # so the KL and the losses cover every token
    assert 0 < run.evaluate(samples_per_problem=16).metrics["penalized"] < 1


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize(
    "trouble", [{"reward": "tests.tiny_text:constant"}, {"temperature": 1e-9}, {"batch_size": 1}], ids=str
)
def test_no_variance_and_a_tiny_temperature_leave_every_figure_finite(tune, learner, trouble):
    run = tune(learner=learner, **trouble)
    assert all(None not in row.values() for row in history(run))
    json.dumps(run.evaluate()._as_dict(), allow_nan=False)


def test_a_gain_in_a_small_reward_is_kept_while_the_kl_is_within_its_target(tune):
    run = tune(reward_scale=0.01, steps=25, batch_size=16, learning_rate=0.02, kl_horizon=1)
    last = history(run)[-1]
    assert last["dev/return"] == last["dev/reward"] < 0.1 * last["dev/kl"]
    assert run.evaluate(problems="prompts.txt", samples_per_problem=4).metrics["gain_low"] > 0


def test_a_group_of_one_is_refused(tune):
    with pytest.raises(InputError, match="samples_per_problem should be 2 or more"):
        tune(samples_per_problem=1)
    assert not Path("run").exists()


@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16])
def test_a_model_saved_in_half_precision_learns_in_single(tune, model, precision):
    shutil.copytree(model, "half")
    AutoModelForCausalLM.from_pretrained(model, dtype=precision).save_pretrained("half")
    run = tune(model="half")
    assert {weight.dtype for weight in run.policy.parameters()} == {torch.float32}
    assert history(run)[0]["train/approx_kl"] < 1e-10


def test_a_gamed_reward_shows_beside_the_score(tune, cli):
    tune(reward="tests.tiny_text:blankness", steps=40, lora_rank=0, learning_rate=0.03, kl_coef=0.0)
    command = [
        "eval",
        "run",
        "--trust-code",
        *("--problems", "prompts.txt", "--samples-per-problem", 4),
        "--judge",
        "tests.tiny_text:constant",
    ]
    found = json.loads(cli(*command, "--json").out)
    assert found["gain"] > 1
    assert found["gain_low"] > 0
    assert found["degenerate"] >= found["blank"] > 0.9 > 0.1 > found["initial_blank"]
    assert found["diversity"] < found["initial_diversity"] / 2
    assert found["kl"] > 5
    assert (found["judge"], found["judge_gain"]) == (1, 0)
    assert "blank responses" in cli(*command).out
    assert "blank responses" in Path("run/report.html").read_text()


@pytest.mark.parametrize(
    ("response", "tokens", "expected"),
    [
        ("a b a b a b a b", [1, 2] * 4, True),
        ("...!", [1, 2], True),
        ("a b c a b", [1, 2, 3, 1, 2], False),
        ("a", [1], False),
    ],
)
def test_what_counts_as_degenerate(response, tokens, expected):
    assert is_degenerate(response, tokens) == expected


@pytest.mark.parametrize(
    ("fault", "rank", "message"),
    [("raise", 8, "raised ZeroDivisionError.*"), ("NaN", 0, "returned nan")],
)
def test_a_failing_reward_names_its_sample_and_the_run_resumes_to_the_same_state(
    tune, monkeypatch, fault, rank, message
):
    """The state includes the value head, the optimiser and β. The rest decides the next episodes."""
    settings = {
        "learner": "ppo",
        "lora_rank": rank,
        "kl_target": 0.01,
        "steps": 5,
        "checkpoint_every": 2,
        "batch_size": 8,
    }
    whole = tune("whole", reward="tests.tiny_text:fragile", **settings)
    monkeypatch.setenv("FAULT", fault)
    with pytest.raises(
        PlayoutError, match=f"update 3: .*{message} for the query ' the.*' and the response .*dog"
    ):
        tune(reward="tests.tiny_text:fragile", **settings)
    monkeypatch.delenv("FAULT")
    with pytest.raises(InputError, match="--trust-code"):
        playout.resume("run")
    resumed = playout.resume("run", trust_code=True)
    ours, theirs = (learned(run.path)[1] for run in (resumed, whole))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    assert ours["optimizer"]["weights"]["value_head.weight"].any()
    assert ours["kl"]["beta"] != history(whole)[0]["train/kl_coef"]


def test_micro_batches_bound_every_pass_of_the_model(tune, monkeypatch):
    sizes, score, decode = [], LanguagePolicy.score, Decoder._decode
    monkeypatch.setattr(LanguagePolicy, "score", lambda self, x: sizes.append(len(x)) or score(self, x))
    monkeypatch.setattr(Decoder, "_decode", lambda self, n, *a: sizes.append(n) or decode(self, n, *a))
    first, _ = history(tuned := tune(batch_size=5, micro_batch=8, stop_at_eos=True))
    assert len(tuned.sample(nsamples=30, best_of=2)) == 30
    assert max(sizes) == 8
    assert first["train/approx_kl"] < 1e-10


def test_a_function_reads_the_prompts_other_columns(tune):
    rows = [
        {"prompt": text, "answer": WORDS[7 + n % 2], "weight": n, "note": "x"}
        for n, text in enumerate(PROMPTS)
    ]
    run = tune(
        prompts=write_rows("a.jsonl", rows), test_prompts=Path("a.jsonl"), reward="tests.tiny_text:matches"
    )
    table = run.sample()
    assert table["reward"].to_list() == [
        n * text.count(rows[n]["answer"]) for n, text in enumerate(table["response"])
    ]
    with pytest.raises(InputError, match=r"other columns \(none\): missing a required argument: 'answer'"):
        tune("other", reward="tests.tiny_text:matches")


def test_a_classifier_may_have_another_tokeniser(tune):
    save_model("judge", "bert", AutoModelForSequenceClassification, words=WORDS[::-1], pad_token_id=12)
    run = tune(reward="judge", prefix=" dog")
    table = playout.load("run").sample()
    assert table["reward"].to_list() == pytest.approx(
        score("judge", table["query"].to_list(), table["response"].to_list()), abs=1e-5
    )
    assert 0 < run.evaluate().metrics["probability"] < 1
    save_model("judge", "bert", AutoModelForSequenceClassification, words=WORDS[::-1], initializer_range=0.1)
    with pytest.raises(InputError, match="the reward's weights are not those"):
        playout.resume("run", steps=3)


def test_sampling_keeps_each_prompts_place_and_can_pick_the_best(tune):
    run = tune(end_text=".", suffix="\n")
    Path("new.txt").write_text(" cat\n the dog. ran\n")
    [row] = run.sample(problems="new.txt").to_dicts()
    assert (row["problem"], row["query"], row["query_tokens"]) == (1, " the dog.", [9, 8, 2, 3])
    assert row["reward"] == goodness(None, [row["response"]])[0]
    attempts, best = run.sample(samples_per_problem=8), run.sample(best_of=8)
    assert (
        best["reward"].to_list()
        == attempts.group_by("problem", maintain_order=True).max()["reward"].to_list()
    )


@pytest.mark.parametrize("rank", [0, 8])
def test_the_result_loads_without_playout(tune, rank):
    run = tune(
        lora_rank=rank, learning_rate=0.05, steps=6, kl_coef=0.0, chat=True, learner="ppo", batch_size=16
    )
    assert json.loads(Path("run/run.json").read_text())["selected"]["step"] == 6
    stored = load_state(run._workspace.folder.policy, "policy")
    assert all("lora_" in name or "value_head" in name for name in stored) == bool(rank)
    shutil.move("run", "moved")
    export("moved", "merged")
    [row] = sample(
        TextSampleConfig(model="moved", prompts=Path("prompts.txt"), nsamples=1, response_length=6)
    ).to_dicts()
    assert row["query_tokens"][0] == WORDS.index("<user>")
    for folder in ("moved/policy", "merged"):
        logits = AutoModelForCausalLM.from_pretrained(folder)(
            torch.tensor([row["query_tokens"] + row["actions"]])
        ).logits
        assert logits[0, -7:-1].log_softmax(1)[range(6), row["actions"]].tolist() == pytest.approx(
            row["logprobs"], abs=1e-4
        )
    assert not Path("merged/adapter_config.json").exists()
    with pytest.raises(InputError, match="not an empty folder"):
        export("moved", "merged")


def test_a_models_own_code_runs_only_on_request(tune, model, monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    shutil.copytree(model, "remote")
    Path("remote/theirs.py").write_text(
        "from transformers import GPT2Config, GPT2LMHeadModel\nopen('imported', 'w').close()\n"
        "class Config(GPT2Config):\n    model_type = 'theirs'\n"
        "class Model(GPT2LMHeadModel):\n    config_class = Config\n"
    )
    own = {
        "model_type": "theirs",
        "auto_map": {"AutoConfig": "theirs.Config", "AutoModelForCausalLM": "theirs.Model"},
    }
    Path("remote/config.json").write_text(
        json.dumps(json.loads(Path("remote/config.json").read_text()) | own)
    )
    judge = save_model("judge", "bert", AutoModelForSequenceClassification)
    with pytest.raises(InputError, match="add --trust-remote-code"):
        tune(model="remote", reward=judge)
    assert not Path("imported").exists()
    assert type(tune(model="remote", reward=judge, trust_remote_code=True).policy.model).__name__ == "Model"
    with pytest.raises(InputError, match="runs no code by itself"):
        playout.load("run")
    with pytest.raises(InputError, match="add --trust-remote-code"):
        export("run", "merged")


def test_presets_and_the_original_recipe():
    def resolved(**settings):
        config = prepare(TextConfig(model="m", prompts=Path(), reward="r", **settings), Path())
        assert prepare(config, Path()) == config
        return vars(config)

    original = {"learner": "ppo", "lora_rank": 0}
    usual = {
        "gamma": 1,
        "lam": 0.95,
        "epochs": 4,
        "minibatches": 1,
        "clip": 0.2,
        "value_clip": 0.2,
        "value_weight": 0.1,
    }
    usual |= {"entropy": 0, "max_grad_norm": 0, "adam_epsilon": 1e-5, "kl_horizon": 10_000, "penalty": -1}
    names = [
        "query_length",
        "response_length",
        "temperature",
        "truncate_after",
        "batch_size",
        "learning_rate",
        "kl_coef",
        "kl_target",
        "whiten_rewards",
        "steps",
    ]
    for preset, values in {
        None: [None, 24, 1, 0, 64, 5e-6, 0.2, None, True, 31250],
        "books": [64, 24, 0.7, 16, 512, 1e-5, 0.15, 6, True, 1954],
        "cnndm": [500, 75, 0.5, 55, 32, 2e-6, 0.01, None, False, 31250],
        "tldr": [500, 75, 0.7, 55, 32, 2e-6, 0.03, None, False, 31250],
    }.items():
        assert (
            resolved(preset=preset, **original).items()
            >= (usual | dict(zip(names, values, strict=True))).items()
        )
    assert resolved()["kl_target"] is not None
    assert resolved(kl_coef=0.3)["kl_target"] is None
    assert resolved(preset="books", start_text="")["start_text"] == ""
    with pytest.raises(InputError, match="value_clip is a setting of ppo"):
        resolved(value_clip=0.1)
    with pytest.raises(InputError, match="every response gets the penalty"):
        resolved(preset="books", response_length=8)


@pytest.mark.slow
def test_from_ratings_to_a_tuned_distilgpt2_by_the_commands(cli):
    gpt2 = "distilbert/distilgpt2"
    write_rows(
        "ratings.jsonl",
        [
            {"query": [464, 50259], "sample": [token, 13], "score": n}
            for n, token in enumerate([2089, 922, 1049])
        ],
    )
    write_rows(
        "books.jsonl", [{"text": "It rained. The ferry left at dawn. Nobody waved"}, {"text": "No stop"}]
    )
    cli(
        "text",
        "reward",
        "ratings.jsonl",
        "--model",
        gpt2,
        "--lora-rank",
        2,
        "--normalize-samples",
        4,
        "--response-length",
        2,
        "--out",
        "reward",
    )
    assert json.loads(Path("reward/data/train.jsonl").read_text().split("\n")[1]) == {
        "query": "The",
        "sample": " good.",
        "score": 1,
    }
    task = [
        "--preset",
        "books",
        "--response-length",
        3,
        "--truncate-after",
        1,
        "--learner",
        "ppo",
        "--batch-size",
        8,
    ]
    printed = cli(
        "text",
        "train",
        "--model",
        gpt2,
        "--prompts",
        "books.jsonl",
        "--reward",
        "reward",
        *task,
        "--steps",
        1,
        "--out",
        "run",
    )
    assert "1 of 2 prompts were skipped" in printed.err
    assert printed.out.split("\n")[:2] == ["=" * 80, " The ferry left at dawn."]
    assert tomllib.loads(Path("run/config.toml").read_text())["reward"] == str(Path("reward").resolve())
    script = (
        "import sys; sys.modules['playout'] = None; from transformers import pipeline; "
        "print(pipeline('text-generation', 'run/policy')('It', max_new_tokens=2)[0]['generated_text'])"
    )
    assert subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.startswith("It")
