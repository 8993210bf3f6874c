"""What goes wrong with servers, brought about by a mock. The tests against vLLM itself are in tests/vllm."""

import json
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import playout
from playout.domains.text.servers import client as server
from playout.domains.text.servers.collector import ServerRollouts
from playout.errors import InputError, UnavailableError
from tests.forked import Forked
from tests.tiny_text import logged

HANG_UP = object()


class Mock(ThreadingHTTPServer):
    """It takes whole weights only. `fault(route)` may give a status and a body to answer with, or HANG_UP."""

    def __init__(self, model):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.root, self.fault = f"http://127.0.0.1:{self.server_port}", model, lambda route: None
        self.model = AutoModelForCausalLM.from_pretrained(model)

    @torch.no_grad()
    def answer(self, route, request):
        if route == "/v1/models":
            return {"data": [{"id": "mock", "root": self.root, "max_model_len": 32}]}
        if route == "/collective_rpc":
            self.model = AutoModelForCausalLM.from_pretrained(request["kwargs"]["weights_path"])
        if route != "/v1/completions":
            return {}
        texts, found = torch.tensor([request["prompt"]] * request["n"]), []
        rng = torch.Generator().manual_seed(request["seed"])
        for _ in range(request["max_tokens"]):
            logp = (self.model(texts).logits[:, -1] / request["temperature"]).log_softmax(1)
            texts = torch.cat([texts, torch.multinomial(logp.exp(), 1, generator=rng)], 1)
            found.append(logp.gather(1, texts[:, -1:]))
        rows = enumerate(zip(texts[:, -len(found) :].tolist(), torch.cat(found, 1).tolist(), strict=True))
        return {
            "choices": [{"index": n, "token_ids": x, "logprobs": {"token_logprobs": y}} for n, (x, y) in rows]
        }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if (fault := self.server.fault(self.path)) is not HANG_UP:
            status, body = fault or (200, self.server.answer(self.path, request))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mock(model, monkeypatch):
    monkeypatch.setattr(server, "RETRY", server.RETRY.new(backoff_factor=0))
    monkeypatch.setattr("playout.domains.text.comparison._FEWEST_DEV_EPISODES", 1)
    with Mock(model) as mock:
        mock.socket.listen(128)
        threading.Thread(target=mock.serve_forever, args=(0.01,)).start()
        yield mock
        mock.shutdown()


@pytest.fixture
def served(tune, mock):
    Path("test.txt").write_text(" the cat.")
    usual = {"server": [mock.url], "lora_rank": 0, "learning_rate": 0.01, "test_prompts": Path("test.txt")}
    usual |= {"steps": 4, "eval_every": 3, "checkpoint_every": 2, "batch_size": 2, "response_length": 2}
    return lambda out="run", **settings: tune(out, **usual | settings)


def die_once_it_has_drawn(batch, mock, monkeypatch):
    collect = ServerRollouts.collect

    def collecting(self, step, rng):
        episodes = collect(self, step, rng)
        if step + 1 == batch:
            self.state_dict()  # which waits for a batch that overlaps
            mock.fault = lambda route: HANG_UP
        return episodes

    monkeypatch.setattr(ServerRollouts, "collect", collecting)


def weights(run):
    return Path(run, "policy/model.safetensors").read_bytes(), logged(run, "train/return")


def test_a_busy_server_and_a_dropped_connection_are_tried_again(mock):
    faults = [HANG_UP, (503, {}), (429, {})]
    mock.fault = lambda route: faults.pop() if faults else None
    assert server.Server(mock.url).card.id == "mock"
    assert not faults

    faults = [(400, {"error": {"message": "That is too long."}})] * 2
    with pytest.raises(UnavailableError, match=r"answered /v1/models with: That is too long$"):
        server.Server(mock.url).card  # noqa: B018
    assert len(faults) == 1


@pytest.mark.parametrize(
    ("overlap", "batch", "kept"), [(True, 1, 1), (False, 3, 2)], ids=["in sampling", "in validation"]
)
def test_a_run_whose_server_dies_keeps_a_checkpoint(served, mock, monkeypatch, cli, overlap, batch, kept):
    served("unbroken", overlap=overlap)
    line = ["text", "train", "--config", "unbroken/config.toml", "--trust-code", "--server", mock.url]
    with monkeypatch.context() as patch:
        die_once_it_has_drawn(batch, mock, patch)
        *_, advice, error = cli(*line, "--out", "run", status=1).err.splitlines()
    assert error.startswith(f"error: training stopped at update {batch}: {mock.url} does not answer (")
    assert error.endswith(f"The checkpoint of update {kept} is kept in run.")
    assert advice.endswith(f"playout resume run --trust-code --server {mock.url}")

    mock.fault = lambda route: None
    cli("resume", "run", "--trust-code", "--server", mock.url)
    assert weights("run") == weights("unbroken")
    assert not [file for file in Path("run").rglob("*.*") if mock.url.encode() in file.read_bytes()]


def test_a_batch_that_is_lost_with_its_server_is_drawn_again(served, mock, monkeypatch):
    begin = ServerRollouts._begin

    def beginning(self, step):
        if step == 2:
            mock.fault = lambda route: (500, {}) if route == "/v1/completions" else None
        return begin(self, step)

    with monkeypatch.context() as patch:
        patch.setattr(ServerRollouts, "_begin", beginning)
        with pytest.raises(UnavailableError, match="checkpoint of update 2 is kept"):
            served(overlap=True)
    mock.fault = lambda route: None
    with pytest.raises(InputError, match="overlap needs a server"):
        playout.resume("run", trust_code=True)
    playout.resume("run", trust_code=True, server=[mock.url])
    assert [gap < 1e-5 for gap in logged("run", "train/sampler_gap")] == [True, False, True, False]


def test_a_run_can_go_on_without_its_server_and_with_less_memory(served, mock, monkeypatch, cli):
    die_once_it_has_drawn(1, mock, monkeypatch)
    with pytest.raises(UnavailableError):
        served()
    assert "does not answer" in cli("resume", "run", "--trust-code", "--server", mock.url, status=2).err
    cli("resume", "run", "--trust-code", "--max-batch-tokens", 20)
    assert len(logged("run", "train/return")) == 4
    assert "max_batch_tokens = 20" in Path("run/config.toml").read_text()


SHORT = {"choices": [{"index": 0, "token_ids": [5], "logprobs": {"token_logprobs": [-1]}}]}


@pytest.mark.parametrize(
    ("route", "answer", "message"),
    [
        ("/v1/models", (200, {"data": [{"id": "another kind"}]}), "does not answer /v1/models as vLLM does"),
        ("/v1/models", (401, {"error": "Unauthorized"}), "401 Unauthorized"),
        ("/v1/completions", (200, {"choices": [{"index": 0, "token_ids": None}]}), "as vLLM does"),
        ("/v1/completions", (200, SHORT), "cut a response short"),
    ],
)
def test_a_server_that_answers_wrongly_is_refused(served, mock, route, answer, message):
    mock.fault = lambda asked: answer if asked == route else None
    with pytest.raises(InputError, match=message):
        served()
    assert not Path("run").exists()


def test_bad_input(served, model, mock, cli):
    sample = ["text", "sample", model, "--prompts", "prompts.txt", "--response-length", 2]
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        error = cli(*sample, "--server", f"127.0.0.1:{deaf.getsockname()[1]}", status=2).err
    assert f"Connection refused). Start it with: playout text serve {model}" in error
    for url in ("8000", "ftp://127.0.0.1", "http://127.0.0.1:port", ""):
        assert "server should be an address such as" in cli(*sample, "--server", url, status=2).err
    assert "the place of --workers" in cli(*sample, "--server", mock.url, "--workers", 2, status=2).err
    Path("theirs.toml").write_text(f'server = ["{mock.url}"]')
    assert "give it as --server too" in cli(*sample, "--config", "theirs.toml", status=2).err
    with pytest.raises(InputError, match="overlap needs a server"):
        served(server=[], overlap=True)

    cli("maze", "train", "--steps", 1, "--out", "maze")
    for command in (["eval", "maze"], ["resume", "maze", "--steps", 2]):
        assert "means nothing to" in cli(*command, "--server", mock.url, status=2).err


def test_serve_becomes_the_vllm_on_the_path(tune, model, cli, monkeypatch):
    tune(steps=1)
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda *_: Path("cache"))
    monkeypatch.setenv("PATH", os.fspath(Path.cwd()))
    assert cli("text", "serve", model, status=2).err.startswith("error: there is no `vllm` on the PATH")

    Path("vllm").write_text('#!/bin/sh\necho "$VLLM_SERVER_DEV_MODE $VLLM_NO_USAGE_STATS $*"; exit 7')
    Path("vllm").chmod(0o755)
    said = Forked("text", "serve", "a/b", "-tp", 2, "--lora-rank", 12, "--enforce-eager").wait(7).out
    assert said.startswith("1 1 serve a/b --host 127.0.0.1 --port 8000 ")
    assert said.endswith(" --enable-lora --max-lora-rank 16 -tp 2 --enforce-eager\n")

    started = []
    monkeypatch.setattr(os, "execve", lambda program, command, variables: started.append(command[2]))
    for name in ("run", "run/policy"):
        cli("text", "serve", name)
    assert started == [str(merged) for merged in Path("cache").iterdir()] * 2
    assert Path(started[0], "model.safetensors").exists()
