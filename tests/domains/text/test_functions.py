"""A user's code in a text run: rewards, tools, environments, objects from Python, and trackers."""

import asyncio
import inspect
import json
import shutil
import sys
import threading
import time
from functools import wraps
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import combinations
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from transformers import AutoModelForCausalLM

import playout
from playout import InputError, PlayoutError
from playout.core.backend import CPU
from playout.core.episodes import sequences
from playout.domains.text import TextConfig
from playout.domains.text.data.prompts import Prompt
from playout.domains.text.data.queries import PromptFormat
from playout.domains.text.dialogue import Dialogue
from playout.domains.text.metrics import pass_at
from playout.domains.text.recipe import prepare
from playout.domains.text.rewards import verifiers
from playout.domains.text.rewards.functions import PythonReward, Response
from playout.domains.text.task import Detokenizer, Note, TextTask, Transcript, notes, transcribed
from playout.domains.text.tools import Tools, tool_call
from playout.domains.text.tuned import TunedModel
from playout.io.folder import RunFolder, read_metrics
from playout.io.objects import Given
from playout.parallel import threads
from playout.trainer.defaults import resolved
from tests.domains.text.test_conversations import family, said
from tests.kinds import learned
from tests.tiny_text import PROMPTS, WORDS, goodness, logged, save_model, tokenizer, write_rows
from tests.toys import named


def told(function, prompt="Q", style=None):
    """The arguments that `function` is called with."""
    got = {}

    def recorded(*arguments, **keywords):
        got.update(inspect.signature(function).bind(*arguments, **keywords).arguments)
        return [0]

    PythonReward("f", wraps(function)(recorded), style=style)(
        [Prompt(prompt, {"answer": 5})], [Response("R", [7])]
    )
    return {**got.pop("rest", {}), **got}


def test_each_parameter_gets_what_its_name_says_unless_the_released_reading_may_be_meant():
    trl = {"prompts": ["Q"], "completions": ["R"], "completion_ids": [[7]], "answer": [5]}
    for function in (
        lambda completions, answer, **rest: 0,
        lambda answer, completions, **rest: 0,
        lambda completions, prompts, **rest: 0,
        lambda prompts, completions, completion_ids, **rest: 0,
        lambda **rest: 0,
    ):
        assert told(function) == trl
    assert told(lambda answer, b: 0) == {"answer": ["Q"], "b": ["R"]}
    assert told(lambda completions: 0, said("Q")) == {"completions": [said("", "R")[1:]]}
    either = lambda prompts, completions: 0  # noqa: E731
    assert told(either, said("Q")) == {"prompts": ["Q"], "completions": ["R"]}
    assert told(either, said("Q"), "trl") == {"prompts": [said("Q")], "completions": [said("", "R")[1:]]}


def test_rewards_are_weighted_summed_and_logged_apart(cli, model):
    Path("prompts.txt").write_text("\n".join(PROMPTS))
    Path("mine.py").write_text(
        "def parts(queries, responses):\n"
        "    return {1: [0.5] * len(responses), 'b': [0.25] * len(responses)}\n"
        "async def some(completions, **kwargs):\n"
        "    return [{'dog': 1} if 'dog' in x else None for x in completions]\n"
    )
    rewards = ["--reward", "mine.py:parts", "--reward=mine.py:some", "--reward-weights", 2, -1]
    usual = [
        "--model",
        model,
        "--prompts",
        "prompts.txt",
        "--response-length",
        6,
        "--steps",
        2,
        "--threads",
        1,
    ]
    cli("text", "train", *usual, *rewards, "--out", "run")
    rows = pl.read_ndjson("run/completions.jsonl")
    assert rows["step"].to_list() == [1] * 16 + [2] * 16
    assert rows["reward"].to_list() == [1.5 - ("dog" in text) for text in rows["completion"]]
    assert [logged("run", f"train/reward/{x}") for x in ("parts/1", "parts/b", "some/dog")] == [
        [x] * 2 for x in (0.5, 0.25, 1)
    ]
    assert "Responses during training" in Path("run/report.html").read_text()

    assert "--code mine.py:parts --code mine.py:some" in cli("eval", "run", status=2).err
    printed = cli("eval", "run", "--trust-code", "--samples-per-problem", 4, "--json").out
    assert json.loads(printed)["pass@4/some/dog"] > json.loads(printed)["pass@1/some/dog"]
    again = ["text", "train", "--config", "run/config.toml", "--reward", "tests.tiny_text:constant"]
    assert "one for each of 1 reward, found 2 weights" in cli(*again, status=2).err


def test_async_rewards_run_at_once_even_under_a_running_loop(tune):
    meeting = asyncio.Barrier(2)

    async def meets(completions):
        await asyncio.wait_for(meeting.wait(), 20)
        return [1] * len(completions)

    async def notebook():
        return tune(reward=[meets, meets], steps=1)

    found = asyncio.run(notebook()).evaluate().metrics
    assert (found["reward"], found["reward/meets"], found["reward/meets-2"]) == (2, 1, 1)


def test_coroutines_that_come_first_together_share_one_loop(monkeypatch):
    make = asyncio.new_event_loop
    monkeypatch.setattr(asyncio, "new_event_loop", lambda: time.sleep(0.1) or make())
    threads._loop.cache_clear()

    async def loop():
        return asyncio.get_running_loop()

    assert len({*threads.at_once([lambda: threads.awaited(loop())] * 4).get()}) == 1


def test_a_run_says_when_equal_rewards_are_why_it_learned_nothing(tune, caplog):
    tune(reward=lambda completions: [None] * len(completions), steps=10, response_length=1)
    assert "no reward judged the query" in caplog.text
    assert logged("run", "train/no_variance") == [1] * 10
    for words in (caplog.text, Path("run/report.html").read_text()):
        assert "every response got the same reward" in words


@pytest.mark.parametrize("learner", ["dapo", "dr-grpo", "gspo"])
def test_each_variant_learns_and_resumes_exactly(tune, learner):
    def starts_well(completions):
        return [float(text.startswith(" good")) for text in completions]

    def stop(step, metrics):
        if step == 13 and not Path("stopped").exists():
            Path("stopped").touch()
            raise KeyboardInterrupt

    settings = {
        "learner": learner,
        "reward": starts_well,
        "steps": 20,
        "learning_rate": 0.02,
        "response_length": 2,
    }
    whole = tune("whole", **settings)
    found = whole.evaluate(samples_per_problem=32).metrics
    assert found["initial_reward"] < 0.3 < 0.6 < found["reward"]
    with pytest.raises(KeyboardInterrupt):
        playout.train(whole._workspace.config, "cut", callbacks=[stop])
    playout.resume("cut", code=starts_well)
    torch.testing.assert_close(learned("cut"), learned("whole"), atol=0, rtol=0)
    assert Path("cut/completions.jsonl").read_text() == Path("whole/completions.jsonl").read_text()


def test_dapo_learns_only_from_groups_that_vary_and_logs_all_that_it_drew(tune):
    run = tune(
        learner="dapo", reward=lambda completions: [x == " good" for x in completions], response_length=1
    )
    stage = run._workspace.untrained().stages[0]
    collector, _ = stage.start()
    batch = collector.collect(0, CPU.rng(0))
    assert batch.returns.view(-1, 8).std(1).min() > 0
    assert collector.drawn > 1
    figures = stage.derived({}, 0)
    assert figures["no_variance"] > 0
    assert figures["return"] < batch.returns.mean()


@pytest.mark.parametrize("k", [1, 2, 5])
def test_pass_at_k_is_the_share_of_subsets_with_a_pass(k):
    groups = np.array([[1, 0, 0, 1, 0], [0] * 5, [0, 0, 0, 0, 1]])
    assert pass_at(k, groups.flatten(), 5) == pytest.approx(
        np.mean([any(x) for row in groups for x in combinations(row, k)])
    )


@pytest.mark.parametrize(
    ("name", "response", "answer", "expected"),
    [
        ("exact", "1 + 4 is 5.", 5, 1),
        ("exact", "5 or 6", "5", 0),
        ("exact", "15", "5", 0),
        ("exact", "It is -5", "5", 0),
        ("exact", "So 1,200.0", "Work.\n#### 1200", 1),
        ("exact", r"\boxed{5}, not 6", "5", 1),
        ("exact", "Hm. <answer> Paris. </answer>", "paris", 1),
        ("exact", "Not Paris", "Paris", 0),
        ("exact", "5", None, None),
        ("math", r"So \boxed{\frac{2}{4}}", "0.5", 1),
        ("math", "The answer is $(x+1)^2$", "x^2+2x+1", 1),
        ("math", "It is 1/2.", r"\frac12", 1),
        ("math", "It is 3.", "2", 0),
        ("math", "__import__('os').mkdir('ran')", "2", 0),
    ],
)
def test_the_shipped_verifiers(name, response, answer, expected):
    assert verifiers.SHIPPED[name](["?"], [response], answer=[answer]) == [expected]
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("settings", "coefficient"),
    [
        ({"reward": "exact"}, 0),
        ({"reward": ("exact", "math")}, 0),
        ({"reward": ("exact", "mine.py:brief")}, 0.1),
        ({"reward": "exact", "kl_target": 4}, 0.1),
        ({"reward": "exact", "reference": "other"}, 0.1),
        ({"reward": "exact", "kl_coef": 0.3}, 0.3),
    ],
)
def test_checked_answers_alone_have_no_kl_penalty(settings, coefficient):
    assert resolved(TextConfig(model="any", prompts=Path("any"), **settings)).kl_coef == coefficient


def test_a_shipped_reward_is_not_hidden_by_a_folder_of_its_name(tune):
    Path("exact").mkdir()
    table = tune(
        prompts=[{"prompt": x, "answer": "good"} for x in PROMPTS], reward="exact", response_length=1
    ).sample(nsamples=60)
    assert table["reward"].to_list() == (table["response"] == " good").to_list()
    with pytest.raises(InputError, match="needs a column named answer or solution"):
        tune("other", reward="exact")


@pytest.fixture
def judge():
    """It gives a point for each good, and says nothing useful of a dog."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer({"data": [{"id": "wise"}]})

        def do_POST(self):
            server.asked.append(request := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            server.keys.add(self.headers["Authorization"])
            response = request["messages"][1]["content"].partition("<response>")[2]
            words = "1 dog? No." if "dog" in response else f"3 things. **Score:** {response.count('good')}/10"
            self.answer({"choices": [{"message": {"content": words}}]})

        def answer(self, body):
            self.send_response(server.status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size = 64
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.keys, server.status = [], set(), 200
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server, f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def test_a_judge_at_a_url_scores_and_is_not_asked_again_without_consent(tune, judge, monkeypatch):
    server, url = judge
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    table = tune(reward=url, judge_prompt="Be kind.", steps=1).sample(nsamples=20)
    assert table["reward"].to_list() == pytest.approx(
        [("dog" not in x) * x.count("good") / 10 for x in table["response"]]
    )
    assert {(x["model"], x["messages"][0]["content"][:8]) for x in server.asked} == {("wise", "Be kind.")}
    assert server.keys == {"Bearer secret"}
    assert "secret" not in Path("run/config.toml").read_text()
    with pytest.raises(InputError, match="--trust-code"):
        playout.load("run")
    server.status = 401
    with pytest.raises(InputError, match="answered 401"):
        tune("other", reward=url)
    assert not Path("other").exists()


def test_a_tool_that_fails_gives_the_model_an_error():
    def divide(a: int, b: int = 1):
        """Divide."""
        return a / b

    async def leave():
        sys.exit(3)

    def hang():
        time.sleep(3)

    tools = Tools(Given.of([divide, leave, hang]), timeout=0.3)
    assert tools.schemas[0]["function"]["parameters"]["required"] == ["a"]
    for name, arguments, words in [
        ("divide", {"a": "6", "b": 4}, "1.5"),
        ("divide", {"a": 1, "b": 0}, "Error: ZeroDivisionError"),
        ("divide", {"a": "__import__('os')"}, "Error: a: Input should be a valid integer"),
        ("leave", {}, "Error: RuntimeError: SystemExit"),
        ("hang", {}, "Error: hang gave no answer in 0.3 s"),
        ("exec", {}, "Error: there is no tool 'exec'"),
        ("", {}, "Error: write a call"),
    ]:
        message, failed = tools.answer(tool_call(name, arguments))
        assert (message["content"][: len(words)], failed) == (words, words.startswith("Error"))


def scripted(using, *replies):
    """A sampler whose every episode gives these replies, each followed by its end of turn."""

    def play(task, policy, queries, *, rng, choose, samples):
        turns = [using.decode(query.tokens).count("assistant\n") - 1 for query in queries]
        rows = [
            (n, using(replies[turn] + "</s>", add_special_tokens=False).input_ids)
            for n, turn in enumerate(turns)
        ]
        found = [Transcript(n, x, [0.0] * len(x), Note()) for n, x in rows for _ in range(samples[n])]
        return transcribed(queries, found, rng.device)

    return lambda: play


def test_calls_are_answered_at_once_in_the_templates_own_tokens_and_only_replies_are_steps():
    meeting, using = threading.Barrier(3, timeout=20), family("chatml")

    def pet(kind: str):
        """Find one."""
        meeting.wait()
        return f"a {kind}"

    save_model("model", "llama", words=["<end>", *map(str, range(len(using)))], max_position_embeddings=999)
    config = TextConfig(model="model", prompts=Path(), tools=Given.of([pet]), lora_rank=0, max_turns=3)
    using.save_pretrained("model")
    tuned, task = TunedModel(config), TextTask(99, [using.eos_token_id])
    dialogue = Dialogue(config, tuned, Detokenizer(task, using))
    queries = PromptFormat(chat=True, tools=dialogue.tools.schemas).encode([Prompt("Hi", {})], using)

    call = '<tool_call>{"name":"pet","arguments":{"kind":"cat"}}</tool_call>'  # not as the template spaces it
    play = dialogue.around(scripted(using, call, "<tool_call>{oops", "A cat."))()
    episodes = play(task, tuned.policy, queries, rng=CPU.rng(0), samples=3)
    [note, *_], [actions, *_] = notes(episodes), sequences(episodes)
    assert using.decode(actions) == f"{call}</s><tool_call>{{oops</s>A cat.</s>"
    assert using.decode(note.spliced(actions)[0]).startswith(
        f"{call}</s>\n<|im_start|>tool\na cat</s>\n<|im_start|>assistant\n<"
    )
    assert [x["role"] for x in note.messages] == ["assistant", "tool"] * 2 + ["assistant"]
    assert note.figures == {"turns": 3, "tool_calls": 2, "tool_errors": 1}
    endless = dialogue.around(scripted(using, call, call, call, call))()
    assert notes(endless(task, tuned.policy, queries, rng=CPU.rng(0), samples=3))[0].figures["turns"] == 3


class Echo:
    """It pays for each good in a turn, and after two asks no more."""

    def __init__(self, weight):
        self.weight, self.turns = weight, 0

    def respond(self, messages):
        self.turns += 1
        return " cat ran" if self.turns < 2 else None, self.weight * messages[-1]["content"].count("good")


@pytest.mark.parametrize("learner", ["ppo", "grpo"])
def test_an_environment_answers_and_pays_and_the_trainer_sees_what_the_sampler_saw(tune, learner):
    own = save_model("long", chat=True, max_position_embeddings=64)
    rows = [{"prompt": x, "weight": 2} for x in PROMPTS]
    settings = {"model": own, "prompts": rows, "reward": (), "learner": learner, "response_length": 12}
    run = tune(environment=Echo, **settings)
    assert max(logged("run", "train/sampler_gap")) < 1e-5
    assert 1 < logged("run", "train/turns")[0] < 2
    table = run.sample(nsamples=40).filter(pl.col("actions").list.last() == 0)
    assert table["response"].str.contains("user:  cat ran").all()
    assert table["reward"].to_list() == [
        2 * x.count(WORDS.index(" good")) for x in table["actions"].to_list()
    ]
    with pytest.raises(PlayoutError, match="should return text, messages or None"):
        tune("other", environment=lambda messages: 5, **settings)


@pytest.mark.parametrize("form", ["list", "polars", "pandas", "datasets"])
def test_a_list_a_frame_or_a_dataset_is_the_same_as_a_file(model, form):
    import datasets
    import pandas as pd

    rows = [{"messages": said(x, " good"), "n": n} for n, x in enumerate(PROMPTS)]
    make = {
        "list": list,
        "polars": pl.DataFrame,
        "pandas": pd.DataFrame,
        "datasets": datasets.Dataset.from_list,
    }
    for name, prompts in (("object", make[form](rows)), ("file", write_rows("a.jsonl", rows))):
        prepare(
            TextConfig(model=model, prompts=prompts if name == "file" else Given.of(prompts), reward="exact"),
            Path(name),
        )
    assert Path("object/train.jsonl").read_text() == Path("file/train.jsonl").read_text()


def test_a_run_of_objects_needs_only_its_functions_again(model):
    loaded, seen = AutoModelForCausalLM.from_pretrained(model), []
    loaded.name_or_path, before = "", {name: x.clone() for name, x in loaded.state_dict().items()}
    reward = lambda completions: goodness(None, completions)  # noqa: E731
    settings = {"model": loaded, "prompts": PROMPTS, "reward": reward, "response_length": 4, "steps": 2}
    with pytest.raises(InputError, match="give its tokenizer too"):
        playout.train(TextConfig(**settings), "run")
    config = TextConfig(tokenizer=tokenizer(), **settings)
    result = playout.train(config, "run", callbacks=[lambda *x: seen.append(x)]).evaluate()
    assert [{"step": step} | row for step, row in seen] == read_metrics(RunFolder(Path("run")))
    torch.testing.assert_close(loaded.state_dict(), before, atol=0, rtol=0)

    shutil.move("run", "moved")
    with pytest.raises(InputError, match=r"It needs <python>:lambda, in that order: pass them as code="):
        playout.resume("moved", trust_code=True)
    assert playout.load("moved", code=[reward]).evaluate() == result
    playout.resume("moved", steps=3, code="tests.tiny_text:goodness")
    with pytest.raises(InputError, match="the list, row 2: prompt is missing"):
        playout.train(TextConfig(**settings | {"model": model, "prompts": [{"prompt": " cat"}, {"a": 1}]}))


def test_mlflow_gets_one_run_however_often_it_resumes(cli, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Path("store").absolute().as_uri())
    cli("task", "train", named("climb"), "--steps", 2, "--log-to", "mlflow", "--out", "run")
    cli("resume", "run", "--steps", 3, "--trust-code", "--log-to", "mlflow")
    import mlflow

    [run] = (client := mlflow.MlflowClient()).search_runs(["0"])
    assert [x.value for x in client.get_metric_history(run.info.run_id, "train/return")] == logged(
        "run", "train/return"
    )
    assert (run.data.params["learner"], run.info.status) == ("ppo", "FINISHED")
    assert "test/mean_return" in run.data.metrics


def test_wandb_gets_the_metrics_offline(cli, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    cli("task", "train", named("climb"), "--steps", 2, "--log-to", "wandb", "--out", "run")
    sys.modules["wandb"].teardown()
    [stored] = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert json.loads(Path("run/run.json").read_text())["trackers"]["wandb"] in stored.name
    assert all(f"{x:.17g}"[:6].encode() in stored.read_bytes() for x in logged("run", "train/return"))
    assert b"test/mean_return" in stored.read_bytes()
