"""The command, on real models from the Hugging Face hub."""

import json
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

from playout import InputError
from playout.core.backend import seeded_globals
from playout.domains.text import TextSampleConfig, sample
from playout.domains.text.data.prompts import read_prompts
from tests.toys import PLAYOUT

GPT2, LLAMA = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["Rain", "The ferry left at dawn, and nobody on the quay waved.", "Two lines,\nhere: café"]


@pytest.fixture
def prompts():
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS))
    return Path("prompts.jsonl")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A folder with a tiny random model that has GPT-2's tokeniser and room for 32 tokens."""
    folder = tmp_path_factory.mktemp("model")
    with seeded_globals(0):
        GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=1, n_positions=32)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(GPT2).save_pretrained(folder)
    return str(folder)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "temperature"), [(GPT2, 0.7), (LLAMA, 1.3)])
def test_sampled_logprobs_equal_a_plain_forward_pass(prompts, caplog, name, temperature):
    config = TextSampleConfig(
        model=name, prompts=prompts, temperature=temperature, samples_per_problem=2, response_length=8
    )
    table = sample(config)
    assert "WARNING" not in caplog.text
    assert table.columns == ["problem", "actions", "logprobs", "query", "response", "query_tokens"]
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    for row in table.iter_rows(named=True):
        assert row["query"] == PROMPTS[row["problem"]] == tokenizer.decode(row["query_tokens"])
        assert row["response"] == tokenizer.decode(row["actions"])
        logits = model(torch.tensor([row["query_tokens"] + row["actions"]])).logits[0, -9:-1]
        plain = (logits / temperature).log_softmax(-1)[range(8), row["actions"]]
        assert row["logprobs"] == pytest.approx(plain.tolist(), abs=1e-3)


@pytest.mark.slow
def test_greedy_responses_equal_generates_on_real_passages(data):
    passages = data / "text" / "book_passages_test.jsonl"
    table = sample(TextSampleConfig(model=GPT2, prompts=passages, query_length=16, nsamples=4, greedy=True))
    tokens = torch.tensor(table["query_tokens"].to_list())
    model = AutoModelForCausalLM.from_pretrained(GPT2)
    plain = model.generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=24, eos_token_id=None
    )
    assert table["actions"].to_list() == plain[:, 16:].tolist()


def test_three_lines_are_printed_for_exactly_each_sample(cli, small, prompts):
    lines = cli(
        "text",
        "sample",
        small,
        "--prompts",
        prompts,
        "--nsamples",
        5,
        "--batch-size",
        4,
        "--response-length",
        8,
    )
    lines = lines.out.splitlines()
    assert len(lines) == 15
    assert lines[::3] == ["=" * 80] * 5
    assert lines[1::3] == [prompt.replace("\n", "⏎") for prompt in (PROMPTS * 2)[:5]]


def test_long_and_empty_prompts_are_handled_and_counted(small, caplog):
    Path("a.jsonl").write_text('{"text": ""}\n{"text": "one two three four five six seven eight nine"}\n')
    table = sample(TextSampleConfig(model=small, prompts=Path("a.jsonl")))
    assert table["query"].to_list() == ["", "one two three four five six seven eight"]
    assert table["query_tokens"][0].to_list() == [50256]
    assert "1 of 2 prompts were cut to their first 8 tokens" in caplog.text
    assert "1 of 2 prompts are empty" in caplog.text


def test_end_of_text_stops_a_response_only_on_request():
    Path("a.txt").write_text("<|im_start|>user Say hi.<|im_end|><|im_start|>assistant Hi!")
    settings = {"model": LLAMA, "prompts": Path("a.txt"), "greedy": True, "response_length": 24}
    [whole], [stopped] = (
        sample(TextSampleConfig(**settings, stop_at_eos=stop)).to_dicts() for stop in (False, True)
    )
    assert len(whole["actions"]) == 24 > len(stopped["actions"])
    assert stopped["actions"] == whole["actions"][: whole["actions"].index(2) + 1]
    assert whole["response"].startswith(stopped["response"] + "<|im_end|>")


@pytest.mark.slow
def test_workers_change_nothing(small, prompts):
    one, two = (
        sample(TextSampleConfig(model=small, prompts=prompts, batch_size=1, workers=n)) for n in (1, 2)
    )
    assert one["actions"].equals(two["actions"])


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "status"), [("closed pipe", 0), ("interrupt", 130)])
def test_endless_sampling_ends_quietly(small, prompts, ending, status):
    command = [
        *PLAYOUT,
        "text",
        "sample",
        small,
        "--prompts",
        prompts,
        "--nsamples",
        "0",
        "--response-length",
        "2",
    ]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8"
    ) as process:
        assert [process.stdout.readline() for _ in range(300)][-3] == "=" * 80 + "\n"
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        process.stdout.close()
        assert process.stderr.read().count("\n") == 2  # the prompts' column, and the settings
    assert process.returncode == status


def test_a_text_file_has_a_prompt_on_each_line(caplog):
    Path("a.txt").write_bytes(' one \r\n\r\n"two", 2\u2028b\r\n'.encode("utf-16"))
    assert [prompt.text for prompt in read_prompts(Path("a.txt"))] == [" one ", '"two", 2\u2028b']
    assert "blank lines skipped: 1" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"q": "a", "a": "b"}', r"found \['q', 'a'\]. Name theirs with --prompt-column"),
        ('{"text": "a"}\n{"other": "b"}', "line 2: text is missing"),
        ('{"prompt": [{"role": "user"}]}', "line 1: prompt should be text"),
    ],
)
def test_a_table_without_prompts_is_refused(content, message):
    Path("a.jsonl").write_text(content)
    with pytest.raises(InputError, match=message):
        read_prompts(Path("a.jsonl"))


def test_an_unsuitable_model_gets_one_line(cli, small, prompts):
    def refusal(*arguments):
        printed = cli("text", "sample", *arguments, "--prompts", prompts, status=2)
        [line] = [line for line in printed.err.splitlines() if "the prompts are in the column" not in line]
        return line

    assert "nowhere: no such file or folder" in refusal("./nowhere")
    assert "has room for 32 tokens" in refusal(small, "--query-length", 9)
    Path("remote").mkdir()
    Path("remote/code.py").write_text("open('imported', 'w').close()")
    classes = {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}
    Path("remote/config.json").write_text(json.dumps({"model_type": "theirs", "auto_map": classes}))
    assert "custom code" in refusal("remote")
    assert not Path("imported").exists()
