"""Real vLLM servers, from the Python that PLAYOUT_VLLM names. `make test-vllm` runs these tests."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import urllib3
from transformers import GenerationConfig

from tests.tiny_text import save_model

VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
# On a CPU, vLLM 0.32 dies when it splits the prompt of a request that has a seed.
ON_A_CPU = ("--dtype", "float32", "--enforce-eager", "--no-enable-chunked-prefill")
# The CPU build's own `vllm` command looks for a package of another name.
LAUNCHER = '#!/bin/sh\nshift\nexec "$PLAYOUT_VLLM" -m vllm.entrypoints.openai.api_server --model "$@"\n'


class Vllm:
    def __init__(self, home, port, *command):
        self.url, self.log = f"http://127.0.0.1:{port}", home / f"{port}.log"
        command = [*command, "--port", str(port), *ON_A_CPU]
        env = os.environ | VARIABLES | {"PATH": f"{home}{os.pathsep}{os.environ['PATH']}"}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, env=env, stdout=log, stderr=log, start_new_session=True)

    def wait(self):
        deadline = time.monotonic() + 900
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(urllib3.exceptions.HTTPError):
                return urllib3.request("GET", f"{self.url}/health")
            time.sleep(1)
        pytest.fail(self.log.read_text())

    def kill(self):
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Its output layer is tied, and it asks to be sampled in a way that would ruin training."""
    folder = tmp_path_factory.mktemp("llama")
    save_model(
        folder, "llama", chat=True, head_dim=32, max_position_embeddings=1024, tie_word_embeddings=True
    )
    GenerationConfig(do_sample=True, top_k=2, repetition_penalty=2.0, eos_token_id=0).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def servers(model, tmp_path_factory):
    """One for every test, a spare to be killed, and one that was started with none of Playout's flags."""
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    assert not routes, "vLLM may reach for the network, so it must have none: run `make test-vllm`"
    home = tmp_path_factory.mktemp("vllm")
    (home / "vllm").write_text(LAUNCHER)
    (home / "vllm").chmod(0o755)
    serve = [sys.executable, "-m", "playout", "text", "serve", model, "--max-model-len", "512"]
    started = {
        "usual": Vllm(home, 8000, *serve),
        "spare": Vllm(home, 8001, *serve, "--generation-config", "auto"),
        "bare": Vllm(home, 8002, "vllm", "serve", model, "--host", "127.0.0.1"),
    }
    try:
        for server in started.values():
            server.wait()
        yield started
    finally:
        for server in started.values():
            server.kill()
