import json
import shutil
import tempfile
from pathlib import Path

import polars as pl
import pytest
import urllib3
from safetensors.torch import load_file, save_file

import playout
from playout.domains.text import TextConfig, TextSampleConfig, sample
from playout.domains.text.servers.client import Server
from playout.domains.text.servers.collector import ServerRollouts
from playout.domains.text.servers.sampler import ServerSampler
from playout.errors import InputError, RewardError, UnavailableError
from tests.scale.test_ranks import run as on_two_ranks
from tests.tiny_text import PROMPTS, WORDS, logged, save_model

REWARD = "tests.tiny_text:goodness"
both_ways = pytest.mark.parametrize("rank", [8, 0], ids=["adapters", "all weights"])


@pytest.fixture
def url(servers, monkeypatch):
    """Every test must leave the server as it found it, and no weights on disk."""
    (scratch := Path("scratch").absolute()).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setenv("TMPDIR", str(scratch))
    url = servers["usual"].url
    before = state_of(url)
    yield url
    assert state_of(url) == before
    assert not [*scratch.glob("playout-*")]


def state_of(url):
    request = {"prompt": [5, 6, 7], "temperature": 0, "logprobs": 0}
    [choice] = urllib3.request("POST", f"{url}/v1/completions", json=request, timeout=120).json()["choices"]
    return choice["logprobs"], [
        card["id"] for card in urllib3.request("GET", f"{url}/v1/models").json()["data"]
    ]


@pytest.fixture
def tune(model, url):
    Path("prompts.txt").write_text("\n".join(PROMPTS))

    def run(out="run", **settings):
        usual = {"model": model, "prompts": Path("prompts.txt"), "reward": REWARD, "server": [url]}
        usual |= {"response_length": 6, "steps": 4, "learning_rate": 0.01, "threads": 1}
        return playout.train(TextConfig(**usual | settings), out)

    return run


def assert_same_training(*runs):
    """To rounding, since that depends on which requests vLLM happens to batch together."""
    for name in ("train/return", "train/kl", "train/sampler_gap", "dev/return"):
        first, second = (logged(run, name) for run in runs)
        assert first == pytest.approx(second, abs=2e-3)


@pytest.mark.parametrize(("learner", "rank"), [("grpo", 8), ("rloo", 0), ("ppo", 8)])
def test_each_update_is_drawn_from_the_weights_of_the_moment(tune, learner, rank):
    """The prompts share more tokens than a block of the prefix cache holds, so stale keys would show."""
    shape = {"prefix": " the cat ran" * 120, "temperature": 0.7, "stop_at_eos": True, "response_length": 20}
    tune(learner=learner, lora_rank=rank, batch_size=4, **shape)
    assert max(logged("run", "train/sampler_gap")) < 1e-4
    assert abs(logged("run", "train/kl")[-1]) > 0.05
    assert 1 < min(logged("run", "train/length")) < 20


@both_ways
def test_it_learns_and_the_result_compares_with_the_untuned_model(tune, url, cli, rank):
    tune(lora_rank=rank, steps=12, chat=True, learning_rate=0.03, kl_coef=0, test_prompts=Path("prompts.txt"))
    result = json.loads(Path("run/run.json").read_text())["result"]
    assert result["mean_return"] > 1 + result["initial_reward"]

    run, options = playout.load("run", trust_code=True), {"greedy": True, "samples_per_problem": 2}
    here, there = run.evaluate(**options), run.evaluate(**options, server=[url])
    assert there.mean_return == here.mean_return
    assert there.metrics == pytest.approx(here.metrics, abs=1e-3, nan_ok=True)
    assert run.sample(**options, server=[url]).equals(run.sample(**options))
    for command in (["eval", "run", "--trust-code"], ["text", "sample", "run", "--prompts", "prompts.txt"]):
        assert cli(*command, "--greedy", "--server", f"{url}/v1/").out == cli(*command, "--greedy").out


def test_samples_follow_the_whole_distribution_whatever_the_model_asks_for(model, servers):
    Path("prompts.txt").write_text(PROMPTS[0])
    options = {
        "model": model,
        "prompts": Path("prompts.txt"),
        "response_length": 1,
        "samples_per_problem": 1000,
    }
    table = sample(TextSampleConfig(**options, server=[servers["spare"].url])).explode("actions", "logprobs")
    seen = table.group_by("actions").agg(share=pl.len() / 1000, chance=pl.col("logprobs").first().exp())
    assert len(seen) == len(WORDS)
    assert seen["chance"].sum() == pytest.approx(1, abs=1e-4)
    assert seen["share"].to_list() == pytest.approx(seen["chance"].to_list(), abs=0.04)


@both_ways
def test_the_number_of_servers_changes_nothing(tune, servers, url, rank):
    tune("one", lora_rank=rank)
    tune("two", lora_rank=rank, server=[url, servers["spare"].url])
    assert_same_training("one", "two")


def as_a_rank(*arguments):
    from playout.cli.main import main
    from playout.parallel.ranks import launched_rank

    if launched_rank():
        urllib3.PoolManager.request = None
    return main([*map(str, arguments)])


@pytest.mark.parametrize(("rank", "shard"), [(8, False), (8, True), (0, True)])
def test_the_number_of_ranks_changes_nothing_and_only_the_leader_talks_to_the_server(tune, url, rank, shard):
    tune("one", lora_rank=rank, shard=shard, overlap=True, eval_every=2, checkpoint_every=2)
    line = ["text", "train", "--config", "one/config.toml", "--trust-code", "--server", url, "--out", "two"]
    on_two_ranks(*line, function=as_a_rank)
    assert_same_training("one", "two")


def test_several_turns_and_dapo_on_a_server_call_the_environment_once_whatever_the_ranks(tune, url):
    tune("one", environment="tests.tiny_text:asks_twice", learner="dapo", response_length=12, steps=2)
    assert max(logged("one", "train/sampler_gap")) < 1e-3
    assert min(logged("one", "train/turns")) > 1
    turns = Path("turns.txt").read_text()
    line = ["text", "train", "--config", "one/config.toml", "--trust-code", "--server", url, "--out", "two"]
    on_two_ranks(*line, "--json", function=as_a_rank)  # which plays no examples
    assert Path("turns.txt").read_text() == 2 * turns
    for name in ("train/return", "train/reward/environment", "train/reward/goodness"):
        assert logged("two", name) == pytest.approx(logged("one", name), abs=2e-3)


@both_ways
def test_overlap_draws_one_update_behind_and_resumes_to_the_same_run(tune, url, monkeypatch, rank):
    settings = {"lora_rank": rank, "overlap": True, "checkpoint_every": 1, "eval_every": 3}
    settings |= {"reward": "tests.tiny_text:fragile"}
    tune("unbroken", **settings)
    first, *later = logged("unbroken", "train/sampler_gap")
    assert first < 1e-4 < 0.01 < min(later)
    tune("no validation", **settings | {"eval_every": 100})
    assert logged("no validation", "train/return") == logged("unbroken", "train/return")

    with monkeypatch.context() as patch:
        patch.setenv("FAULT", "raise")
        with pytest.raises(RewardError, match="update 2"):
            tune(**settings)
    playout.resume("run", trust_code=True, server=[url])
    assert_same_training("run", "unbroken")


@pytest.fixture
def other(model):
    """A model of the same shape."""
    weights = load_file(Path(shutil.copytree(model, "other"), "model.safetensors"))
    weights["model.norm.weight"] = -weights["model.norm.weight"]
    save_file(weights, "other/model.safetensors", metadata={"format": "pt"})
    return "other"


def test_weights_that_a_killed_run_left_on_the_server_do_no_harm(tune, url, other):
    tune("before", lora_rank=0)
    Server(url).load_weights(Path(other).absolute())
    with pytest.raises(InputError, match="does not sample as"):
        tune("adapters")
    tune("after", lora_rank=0)
    assert_same_training("before", "after")


def test_another_model_is_refused_by_name(tune, model, url, other):
    for wrong in (other, save_model("fewer words", words=WORDS[:11])):
        for rank in (8, 0):
            with pytest.raises(
                InputError, match=f"{url} serves {model}, and does not sample as .*{wrong} does"
            ):
                tune(model=wrong, lora_rank=rank)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("server", "settings", "message"),
    [
        ("bare", {}, "without --logprobs-mode processed_logprobs"),
        ("bare", {"lora_rank": 0}, "without VLLM_SERVER_DEV_MODE=1"),
        ("usual", {"lora_rank": 16}, "greater than max_lora_rank 8.* --lora-rank 16"),
        ("usual", {"response_length": 600}, "room for 512 tokens.* 604; raise its --max-model-len"),
        ("usual", {"temperature": 3}, "temperatures from 0.01 to 2"),
    ],
)
def test_wrong_flags_are_refused_by_name(tune, servers, server, settings, message):
    with pytest.raises(InputError, match=message):
        tune(server=[servers[server].url], **settings)
    assert not Path("run").exists()


def test_a_server_that_takes_no_adapters_is_told_so(servers):
    with pytest.raises(UnavailableError, match="without VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"):
        Server(servers["bare"].url).load_adapter(Path("adapter"))


@both_ways
def test_a_server_that_cannot_read_the_weights_is_refused_and_survives(tune, monkeypatch, rank):
    monkeypatch.setattr(
        "playout.domains.text.tuned.TunedModel.write", lambda self, folder, _: shutil.rmtree(folder)
    )
    with pytest.raises(InputError, match=r"must be able to read .*scratch \(TMPDIR\)"):
        tune(lora_rank=rank)


@both_ways
def test_a_server_on_which_the_weights_have_no_effect_is_refused(tune, monkeypatch, rank):
    monkeypatch.setattr(ServerSampler, "_send", lambda *_: None)
    with pytest.raises(InputError, match="does not sample as the tuned model does"):
        tune(lora_rank=rank)


def test_a_run_whose_server_is_killed_goes_on_with_another(tune, servers, url, monkeypatch):
    """This is the last test to need the spare."""
    tune("unbroken")
    collect = ServerRollouts.collect

    def killing(self, step, rng):
        if step == 2:
            servers["spare"].kill()
        return collect(self, step, rng)

    monkeypatch.setattr(ServerRollouts, "collect", killing)
    with pytest.raises(UnavailableError, match=r"8001 does not answer .* checkpoint of update 2 is kept"):
        tune(server=[url, servers["spare"].url])
    playout.resume("run", trust_code=True, server=[url])
    assert_same_training("run", "unbroken")
